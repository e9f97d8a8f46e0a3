"""Updates and reads of selected rows of a tensor: gather the rows, run the dense kernel on them, and scatter them."""

import math

import numpy as np

from optstep import validation
from optstep.tensors.layout import GRADIENT, INT64, PARAMETER, ROWS, Array, PackedTensors
from optstep_server.engine.execution_plan import SparseAccess, build_job
from optstep_server.engine.schema import Tensor, assign_slot_offsets
from optstep_server.engine.tensor_store import TensorStore
from optstep_server.engine.tensor_update import CoefficientGetter, build_non_finite_error
from optstep_server.rules import dense_kernel
from optstep_server.rules.dense_kernel import ABSENT, JOB
from optstep_server.rules.sparse_kernel import CoalescedGradient, coalesce_rows, gather_rows, scatter_rows
from optstep_server.rules.squared_sum import sum_in_order

# Kernel arguments for a single job that reads buffer 0, uses coefficient row 0 and writes no reply.
_BUFFER_INDICES = np.zeros(1, np.uint8)
_JOB_METADATA = np.zeros((1, 2), np.int64)
_EMPTY_REPLY = np.empty(0, np.uint8)


def get_row_indices(tensor: Tensor, request: PackedTensors) -> Array:
    """Return the request's row indices for `tensor`, flattened. Raises InvalidArgument if one is out of range."""
    indices = request.view(ROWS, tensor.name).ravel()
    validation.check_row_indices(indices, tensor.get_spec(PARAMETER))
    return indices.astype(INT64)


def coalesce_gradient(tensor: Tensor, request: PackedTensors) -> CoalescedGradient:
    """Return the request's sparse gradient for `tensor`, with rows of equal index summed."""
    indices = get_row_indices(tensor, request)
    rows = request.view(GRADIENT, tensor.name).reshape(len(indices), math.prod(tensor.shape[1:]))
    return coalesce_rows(indices, rows, tensor.slot_dtype)


def _gather_and_convert(matrix: Array, indices: Array, output: Array) -> None:
    """Copy `matrix[indices]` into `output`, of any shape and floating-point dtype. `indices` must be in range."""
    output = output.reshape(len(indices), matrix.shape[1])
    if output.dtype == matrix.dtype:
        gather_rows(matrix, indices, output)
    else:
        output[...] = matrix.take(indices, 0)


class SparseUpdate:
    """The `TensorUpdate` for one sparse gradient. It holds the new rows in scratch memory until the commit."""

    def __init__(self, store: TensorStore, access: SparseAccess, request: PackedTensors, reply: PackedTensors) -> None:
        self._store, self._request, self._reply = store, request, reply
        self._tensor = tensor = access.tensor
        self._is_in_reply = access.is_in_reply
        self._gradient = coalesce_gradient(tensor, request)
        self._step_count = int(store.steps[tensor.schema_index]) + 1
        sums = self._gradient.sums
        # The scratch memory is laid out as a store with one tensor, which consists of the gathered rows.
        slot_offsets, buffer_bytes = assign_slot_offsets(tensor.rule, sums.nbytes, 0)
        self._scratch = np.empty(2 * buffer_bytes, np.uint8)
        self._gradient_bytes = sums.reshape(-1).view(np.uint8)
        gathered = tensor._replace(schema_index=0, shape=sums.shape, slot_offsets=slot_offsets)
        self._jobs = np.array([build_job(gathered, {GRADIENT: (0, sums.dtype)}, {})], JOB)
        self._tile_norms = dense_kernel.allocate_tile_norms(sums.size, 1)
        self._new_rows: dict[int, Array] = {}
        for slot_index, offset in enumerate(slot_offsets):
            if offset != ABSENT:
                old_rows = np.ndarray(sums.shape, sums.dtype, self._scratch, offset)
                _gather_and_convert(store.get_matrix(tensor, slot_index), self._gradient.indices, old_rows)
                self._new_rows[slot_index] = np.ndarray(sums.shape, sums.dtype, self._scratch, buffer_bytes + offset)

    def squared_norm(self) -> float:
        return dense_kernel.compute_squared_norm(self._jobs, self._gradient_bytes)

    def advance(self, get_coefficients: CoefficientGetter, element_count: int, reply_shift: int) -> None:
        pass

    def prepare(self, get_coefficients: CoefficientGetter) -> None:
        coefficients = np.array(get_coefficients(self._tensor.group_index, self._step_count), np.float64)
        buffers = self._scratch, _BUFFER_INDICES, self._gradient_bytes, _EMPTY_REPLY
        failed_index = dense_kernel.run_jobs(
            self._jobs,
            0,
            self._gradient.sums.size,
            *buffers,
            _JOB_METADATA,
            coefficients,
            False,
            False,
            0,
            self._tile_norms,
        )
        if failed_index != ABSENT:
            raise build_non_finite_error(self._tensor, self._request)

    def get_measured_squared_norm(self) -> float:
        return sum_in_order(self._tile_norms)

    def write_reply(self) -> None:
        if self._is_in_reply:
            output = self._reply.view(PARAMETER, self._tensor.name)
            _gather_and_convert(self._new_rows[0], self._gradient.inverse, output)

    def commit(self) -> None:
        if self._store.observer:
            self._store.observer.before_row_write(self._tensor, self._gradient.indices)
        for slot_index, rows in self._new_rows.items():
            scatter_rows(self._store.get_matrix(self._tensor, slot_index), self._gradient.indices, rows)
        self._store.steps[self._tensor.schema_index] = self._step_count


class SparseRead:
    """The `TensorUpdate` for row indices without a gradient. It copies the current rows into the reply."""

    def __init__(self, store: TensorStore, tensor: Tensor, request: PackedTensors, reply: PackedTensors) -> None:
        self._store, self._tensor, self._request, self._reply = store, tensor, request, reply

    def squared_norm(self) -> float:
        return 0.0

    def advance(self, get_coefficients: CoefficientGetter, element_count: int, reply_shift: int) -> None:
        pass

    def prepare(self, get_coefficients: CoefficientGetter) -> None:
        self._indices = get_row_indices(self._tensor, self._request)

    def get_measured_squared_norm(self) -> float:
        return 0.0

    def write_reply(self) -> None:
        output = self._reply.view(PARAMETER, self._tensor.name)
        _gather_and_convert(self._store.get_matrix(self._tensor, 0), self._indices, output)

    def commit(self) -> None:
        pass
