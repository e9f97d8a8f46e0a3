"""A server that fails to start prints the cause."""

import os
import subprocess
import sys

import pytest

from tests.support.servers import build_environment

pytestmark = pytest.mark.slow

FAILING_START = """
import os
from optstep_server.cli import main
from optstep_server.server import Server

async def start(_):
    {}

Server.start = start
main()
"""


def run_server(*python_args, **options):
    command = [sys.executable, *python_args, "serve", "--scratch", "--listen=127.0.0.1:0"]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, env=build_environment(), timeout=240, **options)


@pytest.mark.parametrize(
    ("statement", "exit_status", "cause"),
    [
        ("raise EOFError('Ran out of input')", 1, "Error: unexpected EOFError: Ran out of input"),
        ("import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()", -6, "Aborted"),
    ],
    ids=["eof", "native_crash"],
)
def test_serve_start_fails_prints_cause(statement, exit_status, cause):
    result = run_server("-c", FAILING_START.format(statement))
    assert result.returncode == exit_status
    assert cause in result.stderr


def test_serve_stdout_is_broken_pipe_prints_cause():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "wb") as stdout:
        result = run_server("-m", "optstep_server", stdout=stdout)
    assert result.returncode != 0
    assert "Error: cannot write to standard output: Broken pipe" in result.stderr
