"""Ray nodes, each with a separate address and disk."""

import contextlib
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.polling import wait_until

HOSTS = "10.77.0.1", "10.77.0.2"
HEAD = f"{HOSTS[0]}:6379"
SANDBOX_VARIABLE = "RAY_TESTS_SANDBOXED"


class Node:
    """A Ray node in a separate mount namespace, in which `disk` is mounted at `mount`."""

    def __init__(self, host, disk, mount, *flags):
        self.host, self.disk = host, disk
        disk.mkdir()
        mount_prefix = [
            "unshare",
            "--mount",
            "sh",
            "-ec",
            'mount --bind "$1" "$2"; shift 2; exec "$@"',
            "sh",
            disk,
            mount,
        ]
        # Like most clusters, the node has no capability to raise a process's priority.
        unprivileged_prefix = ["setpriv", "--bounding-set=-sys_nice,-sys_resource"]
        self._command = [
            *mount_prefix,
            *unprivileged_prefix,
            Path(sys.executable).with_name("ray"),
            "start",
            "--block",
            *flags,
        ]
        self._command += [f"--node-ip-address={host}", f"--labels=host={host}", "--num-cpus=2"]
        self._command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]

    def start(self):
        log = self.disk.with_suffix(".log")
        with log.open("w") as output:
            self._process = psutil.Popen(self._command, stdout=output, stderr=subprocess.STDOUT)
        wait_until(lambda: "Ray runtime started" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def list_processes(self):
        return [self._process, *self._process.children(recursive=True)]

    def kill(self):
        for process in (processes := self.list_processes()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, 60)


def find_servers():
    """The server processes in the tests' process namespace, by address."""
    processes = {}
    for process in psutil.process_iter(["cmdline"]):
        if "optstep_server" in (command := process.info["cmdline"] or []):
            processes |= {
                argument.removeprefix("--listen="): process for argument in command if argument.startswith("--listen=")
            }
    return processes


def list_log_files(root, pattern="*"):
    return [path for path in (root / "session_latest/logs").rglob(pattern) if path.is_file()]
