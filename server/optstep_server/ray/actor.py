"""The actor that supervises one server. When either exits so does the other, so Ray's actor restart covers both."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

import filelock

from optstep.errors import DataLoss, quote
from optstep.system.server_process import build_start_error, spawn_server
from optstep_server.ray.credentials import Credentials
from optstep_server.ray.node import MARKER_FILE_NAME

# How long to wait for a dead actor's server to finish its calls and snapshots, and to release its lock file.
_LOCK_TIMEOUT_SECONDS = 15.0
# The delay before retrying a server that failed to start.
_RESTART_DELAY_SECONDS = 2.0
_LISTENING_PREFIX = "optstep is listening"
# A Ray worker raises its own nice value to 15 at start. An unprivileged process cannot lower it again.
RUNTIME_ENV = {"env_vars": {"RAY_worker_niceness": "0"}}


class ShardActor:
    def __init__(self, directory: Path, address: str, credentials: Credentials, flags: Sequence[str]) -> None:
        self._directory, self._credentials = directory, credentials
        self._flags = [*flags, f"--listen={address}", f"--data-dir={directory}"]
        self._started: Future[subprocess.Popen[str]] = Future()
        self._stopping = threading.Event()
        # Ray does not restart an actor whose constructor raises, but a port or disk failure may be transient.
        threading.Thread(target=self._supervise_server, daemon=True).start()

    def wait_until_ready(self) -> None:
        self._started.result()

    def stop(self) -> None:
        self._stopping.set()
        if not self._started.exception():
            self._started.result().terminate()
            self._started.result().wait()

    def _supervise_server(self) -> None:
        try:
            process = self._start_server()
        except Exception as error:
            self._started.set_exception(error)
            print(error, file=sys.stderr, flush=True)
            time.sleep(_RESTART_DELAY_SECONDS)
        else:
            self._started.set_result(process)
            _forward_output(process)
        if not self._stopping.is_set():
            os._exit(1)

    def _start_server(self) -> subprocess.Popen[str]:
        if not (self._directory / MARKER_FILE_NAME).exists():
            raise DataLoss(
                f"{quote(self._directory, 500)} is missing, and its shard will not start empty", "SHARD_MISSING"
            )
        with (
            contextlib.suppress(filelock.Timeout),
            filelock.FileLock(self._directory / "lock", timeout=_LOCK_TIMEOUT_SECONDS),
        ):
            pass  # If the lock is still held, the server reports that.
        _reset_oom_score()
        with self._credentials.open_files() as descriptors:
            tls_flags = [f"{flag}=/proc/self/fd/{descriptor}" for flag, descriptor in descriptors.items()]
            process = spawn_server(
                [*self._flags, *tls_flags],
                token=self._credentials.client.token,
                stderr=subprocess.STDOUT,
                pass_fds=tuple(descriptors.values()),
            )
            if (line := _forward_output(process, stop_prefix=_LISTENING_PREFIX)).startswith(_LISTENING_PREFIX):
                return process
        raise build_start_error(process.wait(), line)


def _reset_oom_score() -> None:
    """Set this actor's oom_score_adj to the raylet's. The server inherits it.

    Ray raises each worker's value to 1000, so that the kernel kills workers first. Restoring it needs no privilege.
    """
    raylet_score = Path("/proc", os.environ["RAY_RAYLET_PID"], "oom_score_adj")
    try:
        Path("/proc/self/oom_score_adj").write_text(raylet_score.read_text())
    except OSError as error:
        print(f"cannot reset the server's oom_score_adj: {error}", file=sys.stderr, flush=True)


def _forward_output(process: subprocess.Popen[str], stop_prefix: str | None = None) -> str:
    """Copy the server's output to Ray's log until a line starts with `stop_prefix`. Return the last line."""
    line = ""
    for line in process.stdout or ():
        print(line, end="", file=sys.stderr, flush=True)
        if stop_prefix and line.startswith(stop_prefix):
            break
    return line
