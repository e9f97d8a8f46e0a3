"""A private server in a child process."""

import importlib.util
import os
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path

from optstep.client import Client
from optstep.errors import Unavailable
from optstep.options import optional, validate_positive
from optstep.protocol.address import StrPath
from optstep.rpc.endpoint import Endpoint
from optstep.system.server_process import build_start_error, spawn_server


def local(data_dir: StrPath | None = None, *, timeout: float | None = None) -> Client:
    """Start a private server on a private Unix socket, and return its client. Closing the client stops the server.

    Args:
        data_dir: The directory that stores sessions. With None, they are in memory only.
        timeout: As for `connect`.
    """
    if importlib.util.find_spec("optstep_server") is None:
        raise Unavailable("local() needs the server: install the optstep package instead of optstep-client")
    timeout = optional(validate_positive)("timeout", timeout)  # Validate before creating the directory.
    directory = Path(tempfile.mkdtemp(prefix="optstep-"))
    endpoint = Endpoint(f"unix:{directory / 'socket'}", None, None, timeout, insecure=False)
    storage_flag = "--scratch" if data_dir is None else f"--data-dir={os.fspath(data_dir)}"
    with (directory / "log").open("w") as log:
        # A new session keeps Ctrl-C from stopping the server, since the caller may still save a checkpoint.
        process = spawn_server([f"--listen={endpoint.address}", storage_flag], stderr=log, start_new_session=True)
    stop_server = weakref.finalize(endpoint, _stop_server, process, directory, os.getpid())
    assert process.stdout
    if not process.stdout.readline():
        error = build_start_error(process.wait(), (directory / "log").read_text(errors="replace"))
        stop_server()
        raise error
    return Client(endpoint, on_close=stop_server)


def _stop_server(process: subprocess.Popen[str], directory: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        process.terminate()
        process.communicate()
        shutil.rmtree(directory, ignore_errors=True)
