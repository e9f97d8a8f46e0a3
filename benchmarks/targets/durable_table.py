"""A durable Adagrad table under steady steps, and its server's files. Job option: `rows`, the table's row count."""

import contextlib
import os
import signal
import threading
import time
from typing import Any

import numpy as np

import optstep
from benchmarks.harness import oracle
from benchmarks.harness.oracle import require
from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from benchmarks.targets import service
from benchmarks.targets.embedding import INITIAL_VALUE, WIDTH

connect = service.connect


class Server(service.Server):
    """It samples the size of its data directory 20 times a second."""

    def __init__(self, config: ProcessConfig) -> None:
        super().__init__(config)
        self._peak_disk_bytes = 0
        threading.Thread(target=self._sample_disk_bytes, daemon=True).start()

    def _sample_disk_bytes(self) -> None:
        while True:
            with contextlib.suppress(FileNotFoundError):
                self._peak_disk_bytes = max(self._peak_disk_bytes, self.get_disk_bytes())
            time.sleep(0.05)

    def get_peak_disk_bytes(self) -> int:
        return self._peak_disk_bytes

    def _evict_files(self) -> None:
        for path in self.data_directory.glob("sessions/*/*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def measure_recovery(self, is_cached: bool) -> tuple[float, float]:
        """Kill the server. Return the seconds to read its full snapshot, and to start and load its sessions."""
        self.stop(signal.SIGKILL)
        if not is_cached:
            self._evict_files()
        start, buffer = time.perf_counter(), bytearray(2**20)
        with next(self.data_directory.glob("sessions/*/snapshot-*")).open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        read_seconds = time.perf_counter() - start
        if not is_cached:
            self._evict_files()
        return read_seconds, self.start_and_load()


serve = Server


class TableStep(StepRunner):
    """Each step has a gradient of 1 for new random rows, so that snapshots soon have to write much of the table."""

    def open(self) -> None:
        row_count = self.job.options["rows"]
        self.random, self.update_counts = np.random.default_rng(0), np.zeros(row_count, np.int32)
        self.grads = np.ones((self.job.options["rows_per_step"], WIDTH), np.float32)
        table = optstep.Normal((row_count, WIDTH), mean=INITIAL_VALUE, std=0)
        self.session = self.connection.create_session(self.job.name, {"table": table}, optstep.Adagrad(), durable=True)

    def run_for(self, seconds: float) -> list[float]:
        """Step for this long, and return each step's seconds."""
        durations, end = [], time.perf_counter() + seconds
        while time.perf_counter() < end:
            self.indices = self.random.choice(len(self.update_counts), len(self.grads), replace=False)
            self.update_counts[self.indices] += 1
            durations += self.run(1)
        return durations

    def step(self) -> Any:
        return self.session.step({"table": optstep.Rows(self.indices, self.grads)})

    def verify(self) -> None:
        require(self.session.info().version == self.step_count, "the session's version is not the number of steps")
        rows = self.random.choice(np.flatnonzero(self.update_counts), 1000)
        initial = np.full(WIDTH, INITIAL_VALUE)
        for actual, count in zip(
            self.session.pull(rows={"table": rows})["table"], self.update_counts[rows], strict=True
        ):
            expected = oracle.compute_expected_weights("Adagrad", initial, self.grads[0], count)
            oracle.assert_close(actual, initial, expected, count)

    def close(self) -> None:
        self.session.delete()
