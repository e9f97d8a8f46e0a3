"""Starting `optstep serve` in a child process that cannot outlive its parent."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from optstep.errors import Unavailable


def spawn_server(flags: Sequence[str], *, token: str | None = None, **popen_options: Any) -> subprocess.Popen[str]:
    """Start a server with these flags. Its `stdout` is a pipe, on which it prints a line once it is listening."""
    # This process's OPTSTEP_* variables, such as a token, are meant for another server.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPTSTEP_")}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "optstep_server", "serve", "--log-level=warning", *flags, "--stop-on-eof"],
        stdin=subprocess.PIPE,  # Closed on any exit of this process, which stops the server.
        stdout=subprocess.PIPE,
        env=environment | ({"OPTSTEP_TOKEN": token} if token else {}),
        text=True,
        errors="replace",
        **popen_options,
    )


def build_start_error(exit_status: int, output: str) -> Unavailable:
    """Return the error for a server that exited before it listened. The last line of its `output` is the cause."""
    cause = output.strip().rpartition("\n")[2].removeprefix("Error: ")
    return Unavailable(f"the server did not start: {cause} (exit status {exit_status})", "START_FAILED")
