"""Remote procedure calls on objects in a child process."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

_ROOT = Path(__file__).parents[2]
_CALL_TIMEOUT_SECONDS = 900

# A call in progress. Calling it blocks until the result arrives, and returns that.
type PendingResult = Callable[[], Any]


class ActorError(Exception):
    """An actor raised an exception, exited or timed out."""


def wait_for_all(calls: Iterable[PendingResult]) -> list[Any]:
    """Start all the calls, then wait for each."""
    return [wait() for wait in list(calls)]


class Actor:
    """A Python child process that stores objects by name. `prefix` is prepended to its command line."""

    def __init__(
        self, label: str, prefix: Sequence[str], python: str = sys.executable, env: Mapping[str, str] | None = None
    ) -> None:
        self.label = label
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        parent_socket, child_socket = socket.socketpair()
        program = (
            f"from benchmarks.harness.actor_process import serve_requests; serve_requests({child_socket.fileno()})"
        )
        with child_socket:
            self._process = subprocess.Popen(
                [*prefix, python, "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[child_socket.fileno()],
                cwd=_ROOT,
                env={name: value for name, value in os.environ.items() if not name.startswith("OPTSTEP_")}
                | {"PYTHONDONTWRITEBYTECODE": ""}  # Cache bytecode, as an installed package does.
                | dict(env or {}),
            )
        self._connection = Connection(parent_socket.detach())
        self.pid = self._process.pid

    def create_object(self, name: str, factory: str, *args: Any) -> PendingResult:
        """Call `factory`, given as "module:callable", and store its result under `name`."""
        return self._send_request("create", name, factory, args)

    def call(self, name: str, method: str, *args: Any) -> PendingResult:
        return self._send_request("call", name, method, args)

    def close_object(self, name: str) -> PendingResult:
        return self._send_request("close", name, "", ())

    def _send_request(self, *request: Any) -> PendingResult:
        with contextlib.suppress(ConnectionError):  # `_receive_result` reports it, with the log.
            self._connection.send(request)
        return self._receive_result

    def _receive_result(self) -> Any:
        try:
            if self._connection.poll(_CALL_TIMEOUT_SECONDS):
                failed, result = self._connection.recv()
            else:
                failed, result = True, f"no reply within {_CALL_TIMEOUT_SECONDS} s"
        except EOFError, ConnectionError:
            failed, result = True, f"the process exited with status {self._process.poll()}"
        if failed:
            self._log.seek(0)
            raise ActorError(f"{self.label} failed: {result}\n{self._log.read()[-3000:]}")
        return result

    def signal_process_tree(self, action: Callable[[psutil.Process], None]) -> None:
        """Apply `action` (suspend, resume or kill) to the process and its descendants."""
        if self._process.poll() is not None:  # A NoSuchProcess error would mask the cause of the exit.
            return
        root = psutil.Process(self.pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)

    def close(self) -> None:
        self.signal_process_tree(psutil.Process.kill)
        self._process.wait()
        self._connection.close()
        self._log.close()
