"""A session's history: its step count, and when each tensor was changed or replaced."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from optstep.rules import Average
from optstep.tensors.layout import GRADIENT, PARAMETER, STEP, Array, PackedTensors
from optstep.tensors.parallel_copy import are_bitwise_equal
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.engine.tensor_store import TensorStore


class Assignment(NamedTuple):
    """The options of an AssignRequest that are journaled with it."""

    steps: int | None = None
    restore: bool = False
    checkpoint_id: str = ""
    discard_pushes: bool = False
    keep_pushes: bool = False
    clears_round: bool | None = None  # On a shard: whether no buffered sum remains on any shard.

    @property
    def discards_all_pushes(self) -> bool:
        return self.restore or self.discard_pushes


def get_highest_step_count(store: TensorStore) -> int:
    optimized = [
        tensor.schema_index for tensor in store.schema.tensor_list if not isinstance(tensor.rule, Average | None)
    ]
    return int(store.steps[optimized].max(initial=0))


def find_unchanged_tensors(store: TensorStore, request: PackedTensors) -> list[int]:
    """Return the indices of the tensors to which `request` assigns the values that they already have."""
    tensors = [store.schema.tensors.get(entry.name) for entry in request.layout.filter_by_role(PARAMETER)]
    return [
        tensor.schema_index
        for tensor in tensors
        if tensor
        and are_bitwise_equal(
            request.view(PARAMETER, tensor.name), store.get_slot(tensor, 0).astype(tensor.dtype, copy=False)
        )
    ]


@dataclass
class History:
    """Updated with each commit. Snapshots store the fields under their names.

    Attributes:
        modified_versions: For each tensor, the version at which its value last changed.
        assigned_versions: For each tensor, the version of the last assignment that invalidated its gradients.
        last_assigned_version: The highest of `assigned_versions`.
        round_version: The version at which the open Sync round began. Only assignments with `keep_pushes` follow it.
    """

    modified_versions: Array
    assigned_versions: Array
    steps: int = 0
    last_assigned_version: int = 0
    round_version: int = 0
    restored_version: int = 0
    restored_checkpoint_id: str = ""

    @classmethod
    def create(cls, store: TensorStore, version: int = 0) -> History:
        """Return the history of a store whose tensors may all have changed at `version`."""
        count = len(store.schema.tensors)
        modified_versions, assigned_versions = np.full(count, version, np.int64), np.zeros(count, np.int64)
        return cls(modified_versions, assigned_versions, get_highest_step_count(store), round_version=version)

    def copy_with_tensor_count(self, count: int) -> History:
        padding = 0, count - len(self.modified_versions)
        return replace(
            self,
            modified_versions=np.pad(self.modified_versions, padding),
            assigned_versions=np.pad(self.assigned_versions, padding),
        )

    def record_step(self, store: TensorStore, plan: ExecutionPlan, version: int) -> None:
        self.modified_versions[plan.written_indices] = self.round_version = version
        if GRADIENT in plan.layout.roles:
            self.steps += 1
        elif STEP in plan.layout.roles:  # A format 1 journal does not mark its assignments.
            self.steps = get_highest_step_count(store)

    def record_assignment(
        self,
        store: TensorStore,
        plan: ExecutionPlan,
        version: int,
        assignment: Assignment,
        unchanged_indices: list[int],
    ) -> None:
        self.modified_versions[np.setdiff1d(plan.written_indices, np.array(unchanged_indices, np.int64))] = version
        if assignment.steps is not None:
            self.steps = assignment.steps
        elif STEP in plan.layout.roles:
            self.steps = get_highest_step_count(store)
        if assignment.keep_pushes:
            return
        self.round_version = version
        self.assigned_versions[slice(None) if assignment.discards_all_pushes else plan.written_indices] = version
        self.last_assigned_version = int(self.assigned_versions.max())
        if assignment.restore:
            self.restored_version, self.restored_checkpoint_id = version, assignment.checkpoint_id

    def record_realignment(self, version: int, steps: int) -> None:
        """Record that any tensor may differ at `version` from what a worker has read."""
        self.modified_versions[:] = self.assigned_versions[:] = version
        self.round_version = self.last_assigned_version = version
        self.steps = steps

    def was_assigned_after(
        self, plan: ExecutionPlan, base_version: int, tensor_base_versions: Mapping[str, int]
    ) -> bool:
        """Return whether an assignment has replaced any tensor that the plan writes since that tensor was read."""
        indices = plan.written_indices[self.assigned_versions[plan.written_indices] > base_version]
        return any(
            self.assigned_versions[index] > tensor_base_versions.get(plan.schema.tensor_list[index].name, base_version)
            for index in indices.tolist()
        )

    def get_omitted_version(self, plan: ExecutionPlan) -> int:
        """Return the latest version at which a tensor changed that is not in the plan's reply."""
        return int(self.modified_versions[plan.omitted_indices].max()) if len(plan.omitted_indices) else 0

    def to_json(self) -> dict[str, Any]:
        return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> History:
        arrays = {name: np.array(values[name], np.int64) for name in ("modified_versions", "assigned_versions")}
        return cls(**{**values, **arrays})
