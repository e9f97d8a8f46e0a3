"""Terminal output. User-supplied text is never interpreted as markup or as an escape sequence."""

import os
import select
import termios
import time
import tty
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich import progress
from rich.cells import cell_len, set_cell_size
from rich.console import Console

from optstep.errors import quote
from optstep.rpc.call import Progress

_STDIN = 0


def escape_name(text: str) -> str:
    """Return `text` unchanged, or quoted and escaped if a terminal would hide or interpret part of it."""
    is_plain = text.isprintable() and text == text.strip() and not text.startswith('"')
    return text if is_plain and text else quote(text, len(text))


def escape_message(message: str) -> str:
    """Escape line breaks and all other non-printable characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message.strip())


def truncate_middle(text: str, width: int) -> str:
    """Limit `text` to `width` cells, with an ellipsis in the middle. Names often differ only in a suffix."""
    if cell_len(text) <= width:
        return text
    suffix = text[len(text) - width // 2 :]
    while cell_len(suffix) > width // 2:
        suffix = suffix[1:]
    return f"{set_cell_size(text, max(width - cell_len(suffix) - 1, 0)).rstrip()}…{suffix}"


def create_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 100_000  # Disable wrapping: a program that reads a pipe expects one line per row.
    return console


@contextmanager
def read_keys() -> Iterator[Callable[[bytes, float], bool]]:
    """Yield a function that waits up to some seconds for a key, with no echo or Enter, and returns whether it came."""
    descriptors = [_STDIN] if os.isatty(_STDIN) else []

    def wait_for_key(key: bytes, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while select.select(descriptors, [], [], max(deadline - time.monotonic(), 0))[0]:
            typed_bytes = os.read(_STDIN, 1024)
            if not typed_bytes or key in typed_bytes.lower():  # There are no bytes if the terminal has closed.
                return True
        return False

    previous_mode = tty.setcbreak(_STDIN) if descriptors else None
    try:
        yield wait_for_key
    finally:
        if previous_mode:
            termios.tcsetattr(_STDIN, termios.TCSAFLUSH, previous_mode)


@contextmanager
def show_transfer_progress(label: str) -> Iterator[Progress]:
    """Show a progress bar on stderr if it is a terminal. Yield a callback that takes completed and total bytes."""
    console = create_console(stderr=True)
    columns = (progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn())
    with progress.Progress(label, *columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each warning of the block as one line on stderr, once the block has succeeded."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        yield
    for warning in caught:
        click.echo(f"Warning: {escape_message(str(warning.message))}", err=True)
