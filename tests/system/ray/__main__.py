"""Runs these tests in separate namespaces, since Ray listens on every available address."""

import os
import sys

from benchmarks.harness.network import build_sandbox_prefix
from tests.system.ray.nodes import HOSTS, SANDBOX_VARIABLE

# The shell remains as PID 1, to reap orphaned processes.
script = "; ".join(["ip link set lo up", *(f"ip address add {host}/32 dev lo" for host in HOSTS), '"$@"', "exit"])
# The first test may have to wait while two servers compile their kernels.
pytest = [sys.executable, "-m", "pytest", "tests/system/ray", "--timeout=900", *sys.argv[1:]]
command = [*build_sandbox_prefix(), "sh", "-ec", script, "sh", *pytest]
os.execvpe(command[0], command, os.environ | {SANDBOX_VARIABLE: "1"})
