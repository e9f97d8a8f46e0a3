"""optstep's kernels with no transport: prepare a step in the back buffer, check it, and commit it."""

from typing import Any

import optstep
from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from benchmarks.harness.workloads import Array
from optstep.tensors.layout import GRADIENT, PARAMETER, PackedTensors
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.engine.pending_update import PendingUpdate
from optstep_server.engine.schema import Schema
from optstep_server.engine.step_options import StepOptions
from optstep_server.engine.tensor_store import TensorStore


def connect(_: ProcessConfig) -> None:
    pass


def _pack_tensors(role: str, arrays: list[Array]) -> PackedTensors:
    return PackedTensors.from_arrays({(role, str(index)): array for index, array in enumerate(arrays)})


class Step(StepRunner):
    def open(self) -> None:
        params = _pack_tensors(PARAMETER, self.job.create_parameters())
        schema = Schema.get_or_create(params.layout.entries, (), getattr(optstep, self.job.rule)())
        self.store, self.step_options = TensorStore(schema), StepOptions(schema.rules)
        PendingUpdate(self.store, ExecutionPlan.get_or_create(schema, params.layout), params).finish().commit()
        self.grads = _pack_tensors(GRADIENT, self.job.create_gradients())

    def step(self) -> None:
        PendingUpdate(
            self.store, ExecutionPlan.get_or_create(self.store.schema, self.grads.layout), self.grads, self.step_options
        ).finish().commit()

    def get_parameters(self) -> Any:
        return [self.store.get_slot(tensor, 0) for tensor in self.store.schema.tensor_list]
