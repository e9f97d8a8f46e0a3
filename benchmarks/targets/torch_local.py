"""torch's optimizers with no transport. The torch RPC and Ray servers step with them too."""

from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.harness.oracle import LR, MOMENTUM
from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from benchmarks.harness.workloads import Array, Job


def to_tensors(arrays: Sequence[Array]) -> list[torch.Tensor]:
    return [torch.from_numpy(array) for array in arrays]


def create_optimizer(job: Job, params: Any, **options: Any) -> torch.optim.Optimizer:
    if job.rule in ("Momentum", "SGD"):
        # The workers' gradients are summed, and the learning rate is scaled to average them.
        return torch.optim.SGD(
            params, lr=LR / job.worker_count, momentum=MOMENTUM * (job.rule == "Momentum"), **options
        )
    return getattr(torch.optim, job.rule)(params, **options)


class Model:
    """Parameters and their optimizer."""

    def __init__(self, job: Job, fused: bool | None = True) -> None:
        self.params = to_tensors(job.create_parameters())
        self.optimizer = create_optimizer(job, self.params, **{"fused": True} if fused else {})

    def step(self, grads: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad
        self.optimizer.step()
        return self.params


def connect(_: ProcessConfig) -> None:
    pass


class Step(StepRunner):
    """Job option: `fused`."""

    def open(self) -> None:
        self.model = Model(self.job, self.job.options["fused"])
        for param, grad in zip(self.model.params, to_tensors(self.job.create_gradients()), strict=True):
            param.grad = grad

    def step(self) -> Any:
        self.model.optimizer.step()
        return self.model.params
