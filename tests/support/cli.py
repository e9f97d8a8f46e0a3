"""Running the `optstep` command."""

import os
import socket
import subprocess
import sys

from click.testing import CliRunner

from optstep_server.cli import main
from tests.support.servers import build_environment

# A long timeout, so that a busy machine is not reported as an unreachable server.
_TIMEOUT_VARIABLES = {"OPTSTEP_CONNECT_TIMEOUT": "60"}


def invoke(*args, **variables):
    """Run the command in this process, which is fast. The only OPTSTEP_* variables set are `variables`."""
    unset_variables = dict.fromkeys(name for name in os.environ if name.startswith("OPTSTEP_") or name == "FORCE_COLOR")
    env = unset_variables | _TIMEOUT_VARIABLES | {name: str(value) for name, value in variables.items()}
    return CliRunner().invoke(main, list(map(str, args)), env=env, prog_name="optstep", catch_exceptions=False)


def spawn(*args, python=()):
    """Run the command in a subprocess, which also captures what native libraries write to stderr."""
    command = [sys.executable, *python, "-m", "optstep_server", *map(str, args)]
    env = build_environment(**_TIMEOUT_VARIABLES)
    env.pop("GRPC_VERBOSITY", None)
    return subprocess.run(command, input="", capture_output=True, text=True, env=env, timeout=120)


def get_output(result):
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def get_error_line(result):
    """Assert that the command failed with one line on stderr, and return that line."""
    assert result.returncode if isinstance(result, subprocess.CompletedProcess) else result.exit_code
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert line.isprintable()
    assert not line.startswith("Error: unexpected")
    return line


def open_silent_listener():
    """Return a listening loopback socket that never responds, and its port."""
    listener = socket.create_server(("127.0.0.1", 0))
    return listener, listener.getsockname()[1]
