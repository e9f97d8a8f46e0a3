"""Real servers in child processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile

import optstep


def build_environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("OPTSTEP_")} | variables


class ServerProcess:
    """`optstep serve` with these flags, on a free loopback port that it keeps across restarts."""

    def __init__(self, *flags, data_dir=None, listen="127.0.0.1:0", env=None, command=None):
        self.flags = [*map(str, flags), "--scratch" if data_dir is None else f"--data-dir={data_dir}"]
        self.address, self.data_dir = listen, data_dir
        self.process = None
        # glibc then fills fresh and freed memory with a byte pattern, which exposes code that reads either.
        self._env = build_environment(**{"MALLOC_PERTURB_": "165"} | (env or {}))
        self._command = command or [sys.executable, "-m", "optstep_server"]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115

    def spawn(self):
        """Start without waiting until it listens."""
        self.process = subprocess.Popen(
            [*self._command, "serve", f"--listen={self.address}", "--stop-on-eof", *self.flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._env,
            text=True,
        )

    def start(self):
        self.spawn()
        line = self.process.stdout.readline()
        if not line:
            self.process.communicate()
            raise RuntimeError(f"the server exited with status {self.process.returncode}:\n{self.log()}")
        self.address = line.partition("listening on ")[2].split()[0]
        return self

    def stop(self, how=signal.SIGTERM):
        """Return the exit status."""
        if self.process.returncode is None:
            self.process.send_signal(how)
            self.process.communicate(timeout=120)
        return self.process.returncode

    def kill(self):
        return self.stop(signal.SIGKILL)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def get_data_port(self):
        """Return the data port of the last start, from the log."""
        return [json.loads(line) for line in self.log().splitlines() if '"server started"' in line][-1]["data_port"]

    def connect(self, **options):
        return optstep.connect(self.address, **options)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
