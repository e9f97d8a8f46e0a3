"""A worker that trains with `LocalSGD`, on the target `service`."""

import statistics
import time

import torch
from torch import nn

import optstep
from benchmarks.harness.oracle import WrongResultError
from benchmarks.harness.workloads import Job
from optstep.torch import LocalSGD

BATCH_SIZE = 64


class Worker:
    """Trains a stack of linear layers, one for each tensor of the workload. The job's options go to `LocalSGD`."""

    def __init__(self, client: optstep.Client, job: Job) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        layers = [nn.Linear(inputs, outputs, bias=False) for inputs, outputs in job.shapes]
        self._model = nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))
        self._inputs = torch.randn(BATCH_SIZE, layers[0].in_features)
        self._targets = torch.rand(BATCH_SIZE, layers[-1].out_features) - 0.5
        self._inner = torch.optim.AdamW(self._model.parameters(), 1e-4, fused=True)
        self._outer = LocalSGD(self._model, client, job.name, aggregation=optstep.Sync(1), durable=False, **job.options)
        self._options, self._initial_loss = job.options, self._compute_loss().item()

    def _compute_loss(self) -> torch.Tensor:
        return nn.functional.mse_loss(self._model(self._inputs), self._targets)

    def _train_interval(self) -> tuple[float, float]:
        """Return the seconds that one sync interval took, and how many of them were spent in `LocalSGD.step`."""
        start, blocked_seconds = time.perf_counter(), 0.0
        for _ in range(self._options["sync_interval"]):
            self._inner.zero_grad()
            self._compute_loss().backward()  # type: ignore[no-untyped-call]
            self._inner.step()
            blocked_at = time.perf_counter()
            self._outer.step()
            blocked_seconds += time.perf_counter() - blocked_at
        return time.perf_counter() - start, blocked_seconds

    def measure_intervals(self, warm_up_count: int, interval_count: int) -> tuple[float, float]:
        """Return the median seconds of an interval, and the median fraction of one that was spent training."""
        timings = [self._train_interval() for _ in range(warm_up_count + interval_count)]
        self._outer.pull()
        expected_steps, loss = len(timings) * self._options.get("fragments", 1), self._compute_loss().item()
        if self._outer.steps != expected_steps or not loss < self._initial_loss:
            raise WrongResultError(
                f"the loss went from {self._initial_loss:g} to {loss:g} in {self._outer.steps} outer steps, "
                f"but should fall in {expected_steps}"
            )
        measured = timings[warm_up_count:]
        return (
            statistics.median(seconds for seconds, _ in measured),
            statistics.median(1 - blocked_seconds / seconds for seconds, blocked_seconds in measured),
        )

    def close(self) -> None:
        self._outer.session.delete()
