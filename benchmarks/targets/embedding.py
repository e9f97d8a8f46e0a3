"""Steps on a few rows of a table, with Adagrad. Job option: `rows`, the table's row count."""

from typing import Any

import numpy as np

import optstep
from benchmarks.harness import oracle
from benchmarks.harness.step_runner import StepRunner
from benchmarks.harness.workloads import Array, generate_values

WIDTH, ROWS_PER_STEP, INITIAL_VALUE = 32, 4096, 0.5
# Enough batches that a large table's rows are evicted from the CPU caches before they are reused.
_BATCH_COUNT = 128


class RowStepRunner(StepRunner):
    """Pushes gradients for random rows, and receives the updated rows. Each row's gradient is constant."""

    def open(self) -> None:
        random = np.random.default_rng(0)
        self.indices = [
            random.choice(self.job.options["rows"], ROWS_PER_STEP, replace=False) for _ in range(_BATCH_COUNT)
        ]
        self.grads = [generate_values(1, WIDTH * rows[:, None] + np.arange(WIDTH)) for rows in self.indices]
        self.create_table()
        self.run(_BATCH_COUNT)  # Touch every page, so that timed steps cause no page faults.

    def create_table(self) -> None:
        raise NotImplementedError

    def step_rows(self, indices: Array, grads: Array) -> Any:
        raise NotImplementedError

    def step(self) -> Any:
        return self.step_rows(self.indices[self.step_count % _BATCH_COUNT], self.grads[self.step_count % _BATCH_COUNT])

    def verify(self) -> None:
        batch = (self.step_count - 1) % _BATCH_COUNT
        sample = slice(None, None, ROWS_PER_STEP // 16)
        rows = self.indices[batch][sample]
        batch_uses = np.bincount(np.arange(self.step_count) % _BATCH_COUNT)
        update_counts = sum(
            count * np.isin(rows, indices) for count, indices in zip(batch_uses, self.indices, strict=True)
        )
        initial = np.full(WIDTH, INITIAL_VALUE)
        for actual, grad, step_count in zip(
            np.asarray(self.last_result)[sample], self.grads[batch][sample], update_counts, strict=True
        ):
            oracle.assert_close(
                actual, initial, oracle.compute_expected_weights("Adagrad", initial, grad, step_count), step_count
            )


class RowStep(RowStepRunner):
    def create_table(self) -> None:
        table = optstep.Normal((self.job.options["rows"], WIDTH), mean=INITIAL_VALUE, std=0)
        self.session = self.connection.create_session(self.job.name, {"table": table}, optstep.Adagrad(), durable=False)

    def step_rows(self, indices: Array, grads: Array) -> Any:
        return self.session.step({"table": optstep.Rows(indices, grads)})["table"].values

    def close(self) -> None:
        self.session.delete()
