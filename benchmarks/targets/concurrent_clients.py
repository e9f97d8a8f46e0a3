"""Many clients, or many sessions, on the target `service`."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

import optstep
from benchmarks.harness import oracle
from benchmarks.harness.step_runner import StepRunner
from benchmarks.targets import service


class ConcurrentClients(StepRunner):
    """Each step is one concurrent step by every client, on separate connections and with identical gradients.

    Job options: `clients`, and `session` for more arguments to `create_session`.
    """

    def open(self) -> None:
        self.grads = self.job.create_gradients()
        settings = self.job.options["session"]
        self.session = self.connection.create_session(
            self.job.name, self.job.create_parameters(), optstep.Momentum(), **settings
        )
        self.versions_per_step = 1 if "aggregation" in settings else self.job.options["clients"]
        self.asyncio_runner = asyncio.Runner()
        self.clients: list[Any] = []
        self.handles = self.asyncio_runner.run(self._open_sessions())

    async def _open_sessions(self) -> list[Any]:
        self.clients += [optstep.aio.connect(self.connection.address) for _ in range(self.job.options["clients"])]
        return [await client.session(self.job.name, worker=str(index)) for index, client in enumerate(self.clients)]

    async def _step(self) -> Any:
        return await asyncio.gather(*(handle.step(self.grads) for handle in self.handles))

    def step(self) -> Any:
        return self.asyncio_runner.run(self._step())

    def verify(self) -> None:
        # A round sums its pushes in float32. They are identical here, so the rounding errors accumulate.
        rounding_error = 2**-25 * len(self.handles) / self.versions_per_step
        for params in self.last_result if self.versions_per_step == 1 else [self.session.pull()]:
            oracle.check_parameters(params, self.job, self.step_count * self.versions_per_step, rounding_error)

    def close(self) -> None:
        for client in self.clients:
            self.asyncio_runner.run(client.close())
        self.asyncio_runner.close()
        self.session.delete()


class HealthChecker(StepRunner):
    """Checks the server's health every 10 ms, from a process that does nothing else."""

    def open(self) -> None:
        channel = grpc.insecure_channel(self.connection.address, [("grpc.enable_http_proxy", 0)])
        self.stub = health_pb2_grpc.HealthStub(channel)
        self.stopped = Event()
        self.step()

    def prepare(self) -> None:
        time.sleep(0.01)

    def step(self) -> None:
        response = self.stub.Check(health_pb2.HealthCheckRequest(), timeout=60)
        oracle.require(response.status == response.SERVING, "the server is not serving")

    def start_checks(self) -> None:
        self.stopped.clear()
        self.checks_future = ThreadPoolExecutor(1).submit(self._check_until_stopped)

    def _check_until_stopped(self) -> list[float]:
        times = self.run(1)
        while not self.stopped.is_set():
            times += self.run(1)
        return times

    def stop_checks(self) -> list[float]:
        """Return the duration in seconds of each check since `start_checks`."""
        self.stopped.set()
        return self.checks_future.result()


class Sessions(StepRunner):
    """Many durable sessions. Job option: `sessions`."""

    def open(self) -> None:
        self.params, self.grads = self.job.create_parameters(), self.job.create_gradients()
        self.names = [f"{self.job.name}-{index}" for index in range(self.job.options["sessions"])]
        self.handles: list[Any] = []

    def create_sessions(self) -> None:
        self.handles = [self.connection.create_session(name, self.params, optstep.Momentum()) for name in self.names]

    def step(self) -> None:
        for handle in self.handles:
            handle.push(self.grads)

    def list_sessions(self) -> None:
        listed = [info.session_id for info in self.connection.list_sessions()]
        oracle.require(sorted(listed) == sorted(self.names), "sessions are missing from the list")

    def verify(self) -> None:
        first, *others = (handle.pull() for handle in self.handles)
        oracle.check_parameters(first, self.job, self.step_count)
        all_equal = all(
            (expected == actual).all() for other in others for expected, actual in zip(first, other, strict=True)
        )
        oracle.require(all_equal, "sessions that took the same steps differ")


class LongRun(service.Step):
    def run_untimed(self, step_count: int) -> int:
        """Run steps without storing their times, and return this process's resident memory in bytes."""
        for _ in range(step_count):
            self.run(1)
        return int(psutil.Process().memory_info().rss)
