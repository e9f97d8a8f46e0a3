"""optstep through its torch adapters, on the target `service`."""

from typing import Any

import torch

import optstep
from benchmarks.harness.oracle import LR
from benchmarks.harness.step_runner import StepRunner
from benchmarks.targets.torch_local import create_optimizer, to_tensors
from optstep.torch import LocalSGD, RemoteOptimizer


class Step(StepRunner):
    def open(self) -> None:
        model = torch.nn.ParameterList(to_tensors(self.job.create_parameters()))
        self.params, self.grads = list(model), to_tensors(self.job.create_gradients())
        self.optimizer = self.create_adapter(model)

    def create_adapter(self, model: torch.nn.Module) -> Any:
        local_optimizer = create_optimizer(self.job, self.params)
        return RemoteOptimizer(model, local_optimizer, self.connection, self.job.name, durable=False)

    def prepare(self) -> None:
        """Assign new gradient tensors, as `zero_grad` and `backward` would."""
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad.detach()

    def step(self) -> None:
        self.optimizer.step()

    def get_parameters(self) -> Any:
        return [param.detach() for param in self.params]

    def close(self) -> None:
        self.optimizer.session.delete()


class OuterStep(Step):
    """Federated averaging with one worker, whose local training is one gradient descent step."""

    def create_adapter(self, model: torch.nn.Module) -> Any:
        return LocalSGD(
            model, self.connection, self.job.name, outer=optstep.SGD(lr=1), aggregation=optstep.Sync(1), durable=False
        )

    @torch.no_grad()
    def prepare(self) -> None:
        torch._foreach_sub_(self.params, self.grads, alpha=LR)

    def step(self) -> None:
        self.optimizer.sync()
