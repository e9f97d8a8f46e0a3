"""The part of a benchmark target that runs in a child process."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness import oracle
from benchmarks.harness.workloads import Job


@dataclass(frozen=True)
class ProcessConfig:
    """Configuration of one process of a group. Each group has its own network, so every port is free."""

    server_ip: str
    client_ip: str
    interface: str
    directory: Path
    socket_directory: Path  # Its path is short enough for a Unix socket.
    client_count: int
    options: dict[str, Any] = field(default_factory=dict)
    rank: int = 0
    other_shards: tuple[ProcessConfig, ...] = ()  # For a client of several servers.


class StepRunner:
    """Runs and times a job's steps. By default, `step` returns the new parameters."""

    rounding_error = 0.0  # The relative error of a format that is coarser than float32.

    def __init__(self, connection: Any, job: Job) -> None:
        self.connection, self.job = connection, job
        self.step_count = 0
        self.last_result: Any = None
        self.open()

    def open(self) -> None:
        """Load the job."""

    def prepare(self) -> None:
        """Do untimed work before each step."""

    def step(self) -> Any:
        raise NotImplementedError

    def get_parameters(self) -> Any:
        return self.last_result

    def verify(self) -> None:
        oracle.check_parameters(self.get_parameters(), self.job, self.step_count, self.rounding_error)

    def close(self) -> None:
        """Release the job's resources in other processes."""

    def run(self, step_count: int) -> list[float]:
        """Return the duration in seconds of each step, including the time to free the previous result."""
        times = []
        for _ in range(step_count):
            self.prepare()
            start = time.perf_counter()
            self.last_result = None
            self.last_result = self.step()
            times.append(time.perf_counter() - start)
            self.step_count += 1
        return times
