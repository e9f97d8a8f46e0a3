"""optstep, through its NumPy client.

Target options: `unix` or `tls` for the transport, `data_plane` for the client, and `flags` for the server.
"""

import re
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

import grpc
import psutil

import optstep
from benchmarks.harness import oracle
from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from optstep.v1.optimizer_pb2 import ListSessionsRequest
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub

SERVE = [sys.executable, "-m", "optstep_server", "serve", "--stop-on-eof"]
BFLOAT16_ROUNDING = 2**-8


def get_address(config: ProcessConfig) -> str:
    return f"unix:{config.socket_directory}/optstep" if config.options.get("unix") else f"{config.server_ip}:50051"


class Server:
    """`optstep serve`, with a data directory."""

    def __init__(self, config: ProcessConfig) -> None:
        self.data_directory, self._address = config.directory / "data", get_address(config)
        flags = [
            f"--listen={self._address}",
            f"--data-dir={self.data_directory}",
            *config.options.get("flags", ()),
        ]
        if tls := config.options.get("tls"):
            flags += [f"--tls-cert={tls.certificate}", f"--tls-key={tls.key}"]
        if config.interface != "lo":
            flags.append("--insecure")
        self._command = [*SERVE, *flags]
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdout
        if not self._process.stdout.readline():
            raise RuntimeError("optstep serve did not start")

    def start_and_load(self) -> float:
        """Return the seconds that it took to listen and to load every stored session."""
        start = time.perf_counter()
        self._start()
        with grpc.insecure_channel(self._address, [("grpc.enable_http_proxy", 0)]) as channel:
            OptimizerServiceStub(channel).ListSessions(ListSessionsRequest(page_size=1))  # It waits for the loading.
        return time.perf_counter() - start

    def stop(self, stop_signal: signal.Signals) -> float:
        start = time.perf_counter()
        self._process.send_signal(stop_signal)
        self._process.communicate()
        return time.perf_counter() - start

    def restart(self, stop_signal: signal.Signals) -> tuple[float, float]:
        """Return the seconds that it took to stop, and to serve every session again."""
        return self.stop(stop_signal), self.start_and_load()

    def get_resident_bytes(self) -> int:
        return int(psutil.Process(self._process.pid).memory_info().rss)

    def get_peak_bytes(self) -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    def get_disk_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.data_directory.rglob("*") if path.is_file())

    def scrape_metrics(self, address: str) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}/metrics") as response:
            return str(response.read().decode())


serve = Server


def connect(config: ProcessConfig, api: Any = optstep) -> Any:
    tls = config.options.get("tls")
    addresses = [get_address(shard_config) for shard_config in (config, *config.other_shards)]
    return api.connect(
        addresses,
        tls=tls and optstep.TLS(ca=tls.certificate),
        timeout=600,
        data_plane=config.options.get("data_plane", True),
    )


class Step(StepRunner):
    """A session step. Job options: `session` and `step` hold more arguments for those calls."""

    def open(self) -> None:
        job = self.job
        self.grads = job.create_gradients()
        self.arguments = dict(job.options.get("step", {}))
        if "bfloat16" in self.arguments.values():
            self.rounding_error = BFLOAT16_ROUNDING
        settings = {"durable": False, "exist_ok": True} | job.options.get("session", {})
        self.session = self.connection.create_session(
            job.name, self.create_initial_parameters(), getattr(optstep, job.rule)(), **settings
        )

    def create_initial_parameters(self) -> Any:
        return self.job.create_parameters()

    def step(self) -> Any:
        return self.session.step(self.grads, **self.arguments)

    def close(self) -> None:
        if self.job.rank == 0:
            self.session.delete()


class QuantizedStep(Step):
    """A `Momentum` step with int4 in both directions."""

    def verify(self) -> None:
        # Each direction is off by at most half a level, or 1/14 of the largest update. A missing step is off by more.
        max_gradient = max(float(abs(gradient).max()) for gradient in self.grads)
        max_update = oracle.LR * max_gradient * (1 - oracle.MOMENTUM**self.step_count) / (1 - oracle.MOMENTUM)
        oracle.check_parameters(self.last_result, self.job, self.step_count, absolute_error=max_update / 7)

    def get_link_bytes(self) -> int:
        """Return the bytes that all workers' host has sent and received on its links."""
        counters = psutil.net_io_counters(pernic=True)
        return sum(each.bytes_sent + each.bytes_recv for name, each in counters.items() if name != "lo")


class StepWithOut(Step):
    """Ordinary arrays, and `out=`."""

    def open(self) -> None:
        super().open()
        self.arguments["out"] = self.job.create_parameters()


class SharedStep(Step):
    """Gradient and output arrays in memory shared with the server."""

    def open(self) -> None:
        super().open()
        shared, self.arguments["out"] = self.session.shared_arrays()
        for target, grad in zip(shared, self.grads, strict=True):
            target[...] = grad
        self.grads = shared
