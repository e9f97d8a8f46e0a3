"""Updates and reads of whole tensors."""

import functools

import numpy as np

from optstep.errors import InvalidArgument, quote
from optstep.tensors.layout import STEP, Array, PackedTensors
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.engine.tensor_store import TensorStore
from optstep_server.engine.tensor_update import CoefficientGetter, build_non_finite_error
from optstep_server.rules import dense_kernel
from optstep_server.rules.dense_kernel import (
    ABSENT,
    GRADIENT_OPERAND,
    NEW_STEP_COUNT,
    NO_TILE_NORMS,
    allocate_tile_norms,
)
from optstep_server.rules.formulas import COEFFICIENT_COUNT
from optstep_server.rules.jit.memory_intrinsics import MAX_CACHED_ELEMENTS
from optstep_server.rules.squared_sum import sum_in_order
from optstep_server.system.parallel import parallel_for

_MAX_STEP_COUNT = 2**53


class DenseUpdate:
    """The `TensorUpdate` for all of a plan's whole tensors, which one kernel call computes into the back buffer."""

    def __init__(
        self, store: TensorStore, plan: ExecutionPlan, request: PackedTensors, reply: PackedTensors, measures_norm: bool
    ) -> None:
        self._store, self._plan, self._request, self._reply = store, plan, request, reply
        self._job_metadata = np.empty((len(plan.jobs), 2), np.int64)
        self._coefficient_rows: Array | None = None
        self._computed_count = 0
        self._non_temporal_reply = False
        self._tile_norms = allocate_tile_norms(plan.element_count, len(plan.jobs)) if measures_norm else NO_TILE_NORMS
        if store.observer:
            store.observer.before_dense_write(plan.dense_written_indices)

    def squared_norm(self) -> float:
        return dense_kernel.compute_squared_norm(self._plan.jobs, self._request.buffer)

    def advance(self, get_coefficients: CoefficientGetter, element_count: int, reply_shift: int) -> None:
        if self._coefficient_rows is None:
            self._coefficient_rows = self._build_coefficient_rows(get_coefficients)
        if element_count > self._computed_count:
            self._non_temporal_reply = element_count - self._computed_count > MAX_CACHED_ELEMENTS
            results = parallel_for(functools.partial(self._run_jobs, reply_shift), self._computed_count, element_count)
            if failed_indices := [job_index for job_index in results if job_index != ABSENT]:
                raise build_non_finite_error(self._plan.tensors[min(failed_indices)], self._request)
            self._computed_count = element_count

    def prepare(self, get_coefficients: CoefficientGetter) -> None:
        self.advance(get_coefficients, self._plan.element_count, 0)

    def get_measured_squared_norm(self) -> float:
        return sum_in_order(self._tile_norms)

    def write_reply(self) -> None:
        """Do nothing: the kernel writes each tile to the reply while the tile is still in the CPU cache."""

    def commit(self) -> None:
        if self._store.observer:
            self._store.observer.before_dense_commit(self._plan.dense_written_indices)
        dense_kernel.commit_jobs(self._plan.jobs, self._job_metadata, self._store.buffer_indices, self._store.steps)

    def _build_coefficient_rows(self, get_coefficients: CoefficientGetter) -> Array:
        """Fill `_job_metadata`, and return the coefficient rows that it refers to, concatenated."""
        plan, row_keys = self._plan, np.empty(self._job_metadata.shape, np.int64)
        buffers = self._request.buffer, self._reply.buffer
        row_count = dense_kernel.assign_coefficient_rows(
            plan.jobs, self._store.steps, len(plan.schema.rules), *buffers, self._job_metadata, row_keys
        )
        if STEP in self._request.layout.roles:
            self._check_step_counts()
        coefficients = [0.0] * COEFFICIENT_COUNT
        for group_index, step_count in row_keys[:row_count].tolist():
            coefficients += get_coefficients(group_index, step_count)
        return np.array(coefficients, np.float64)

    def _check_step_counts(self) -> None:
        has_gradient = self._plan.jobs["input_offsets"][:, GRADIENT_OPERAND] != ABSENT
        new_counts = self._job_metadata[:, NEW_STEP_COUNT]
        if len(invalid_indices := np.flatnonzero((new_counts < has_gradient) | (new_counts > _MAX_STEP_COUNT))):
            name = self._plan.tensors[invalid_indices[0]].name
            raise InvalidArgument(f"step {quote(name)} must be a count from 0 to {_MAX_STEP_COUNT}")

    def _run_jobs(self, reply_shift: int, begin: int, end: int) -> int:
        assert self._coefficient_rows is not None
        return dense_kernel.run_jobs(
            self._plan.jobs,
            begin,
            end,
            self._store.memory,
            self._store.buffer_indices,
            self._request.buffer,
            self._reply.buffer,
            self._job_metadata,
            self._coefficient_rows,
            self._plan.element_count > MAX_CACHED_ELEMENTS,
            self._non_temporal_reply,
            reply_shift,
            self._tile_norms,
        )
