"""`optstep top`."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor, wait

import click
from rich.console import Console
from rich.live import Live

from optstep.client import Client
from optstep.errors import DeadlineExceeded, Unavailable
from optstep_server.cli.activity import ActivityTracker
from optstep_server.cli.connection import Connection, with_connection
from optstep_server.cli.flags import SECONDS
from optstep_server.cli.terminal import create_console, escape_message, read_keys
from optstep_server.cli.top_view import Screen, build_view

_QUIT_KEY = b"q"
_KEY_POLL_SECONDS = 0.1


def _poll_sessions(client: Client, activity: ActivityTracker) -> float:
    """Return the minimum delay before the next poll, which keeps listing below a fifth of the server's time."""
    start_time = time.monotonic()
    activity.record(client.list_sessions(allow_partial=True), end_time := time.monotonic())
    return 4 * (end_time - start_time)


def _show_live_view(
    client: Client, address: str, activity: ActivityTracker, terminal: Console, interval: float
) -> None:
    """Return when the user presses q. Polls run on another thread, so that the key works while one is unanswered."""
    executor, error_message, min_delay = ThreadPoolExecutor(1), "", 0.0
    with contextlib.ExitStack() as exit_stack:
        exit_stack.callback(executor.shutdown, wait=False)
        wait_for_key = exit_stack.enter_context(read_keys())
        live = exit_stack.enter_context(Live(console=terminal, screen=True, auto_refresh=False))
        while True:
            screen = Screen(terminal.width, terminal.height, terminal.options.ascii_only)
            live.update(build_view(address, activity, screen, error_message), refresh=True)
            if wait_for_key(_QUIT_KEY, max(interval, min_delay)):
                return
            poll = executor.submit(_poll_sessions, client, activity)
            while not wait([poll], _KEY_POLL_SECONDS).done:
                if wait_for_key(_QUIT_KEY, 0):
                    return
            try:
                min_delay, error_message = poll.result(), ""
            except (Unavailable, DeadlineExceeded) as error:
                activity.rates, min_delay, error_message = {}, 0, escape_message(str(error))


@click.command(short_help="Watch sessions live.")
@click.option("--interval", type=SECONDS, default=1.0, show_default=True, help="Time between updates.")
@click.option(
    "--once", is_flag=True, help="Print one table and exit, which is the default when the output is not a terminal."
)
@with_connection
def top(connection: Connection, interval: float, once: bool) -> None:
    """Watch each session's steps per second, metrics and gradient norm, and its workers' liveness and lag. q quits."""
    terminal, activity = create_console(), ActivityTracker()
    with connection.create_client(connection.connect_timeout) as client:
        _poll_sessions(client, activity)
        if once or not terminal.is_terminal:
            time.sleep(interval)
            _poll_sessions(client, activity)
            screen = Screen(terminal.width, None, terminal.options.ascii_only)
            terminal.print(build_view(connection.address, activity, screen))
            return
        with contextlib.suppress(KeyboardInterrupt):
            _show_live_view(client, connection.address, activity, terminal, interval)
