"""The memory of a session's tensors."""

import contextlib
import math
import mmap
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from optstep.errors import InvalidArgument
from optstep.tensors.layout import PARAMETER, STEP, Array, Key, TensorSpec
from optstep_server.engine.schema import Schema, Tensor

_MIN_MMAP_BYTES = 2**20
_EMPTY_MEMORY = np.empty(0, np.uint8)


def allocate_zeros(nbytes: int) -> Array:
    """Return aligned zeroed bytes. Large sizes use mmap, so pages are committed on first write and released on free."""
    if nbytes < _MIN_MMAP_BYTES:
        block = np.zeros(nbytes + 64, np.uint8)
        start = -block.ctypes.data % 64
        return block[start : start + nbytes]
    try:
        mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(error.strerror) from None
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


class WriteObserver(Protocol):
    """Is told of each write to a store before it happens."""

    def before_dense_write(self, tensor_indices: Array) -> None:
        """The back buffers of these tensors are about to be overwritten."""

    def before_dense_commit(self, tensor_indices: Array) -> None:
        """The back buffers of these tensors are about to become current."""

    def before_row_write(self, tensor: Tensor, row_indices: Array) -> None:
        """These distinct rows of the tensor's front buffer are about to be overwritten."""


class TensorStore:
    """A double buffer for every tensor. A dense step reads a tensor's front buffer and writes its back buffer, and the
    commit swaps the two, so a rejected step changes nothing. A sparse step writes the front buffer at its commit.

    `buffer_indices` holds the index of each tensor's front buffer, and `steps` holds its step count.
    A `stateless` store allocates no memory: its tensors have their initial values, and writes to them are discarded.
    Without `initialize`, all state starts at zero, for a caller that overwrites it.
    """

    def __init__(self, schema: Schema, *, stateless: bool = False, initialize: bool = True) -> None:
        self.schema = schema
        self.observer: WriteObserver | None = None
        self.buffer_indices = np.zeros(len(schema.tensors), np.uint8)
        self.steps = np.zeros(len(schema.tensors), np.int64)
        self.memory = _EMPTY_MEMORY if stateless else allocate_zeros(2 * schema.buffer_bytes)
        for tensor in schema.tensor_list if initialize and not stateless else ():
            if tensor.initial_state:
                self.get_slot(tensor, 1).fill(tensor.initial_state)

    def get_slot(self, tensor: Tensor, slot_index: int, buffer_indices: Array | None = None) -> Array:
        """Return a view of the current values of one slot: 0 for the weights, or 1 to 3 for optimizer state.

        With an earlier copy of `buffer_indices`, return the buffer that was current then.
        """
        buffer_index = (self.buffer_indices if buffer_indices is None else buffer_indices)[tensor.schema_index]
        offset = tensor.slot_offsets[slot_index] + (self.schema.buffer_bytes if buffer_index else 0)
        return np.ndarray(tensor.shape, tensor.slot_dtype, self.memory, offset)

    def get_matrix(self, tensor: Tensor, slot_index: int) -> Array:
        """Return a two-dimensional view of one slot, with each row flattened."""
        return self.get_slot(tensor, slot_index).reshape(tensor.shape[0], math.prod(tensor.shape[1:]))

    def arrays(self) -> Iterator[tuple[Key, Array]]:
        """Yield every parameter and its state. Most are views, which the next step may overwrite."""
        for tensor in self.schema.tensor_list:
            yield (PARAMETER, tensor.name), self.get_slot(tensor, 0).astype(tensor.dtype, copy=False)
            for slot, slot_index in tensor.slots.items():
                yield (slot, tensor.name), self.get_slot(tensor, slot_index)
            if tensor.rule is not None:
                yield (STEP, tensor.name), self.steps[tensor.schema_index, ...]

    def get_stored_slot(self, role: str, name: str) -> Array | None:
        """Return the slot that holds an item of `arrays`, or None for a step count or weights that are rounded."""
        tensor = self.schema.tensors[name]
        if role == STEP or (role == PARAMETER and tensor.slot_dtype != tensor.dtype):
            return None
        return self.get_slot(tensor, 0 if role == PARAMETER else tensor.slots[role])

    def restore(self, role: str, name: str, array: Array) -> None:
        """Load one of the items that `arrays` yielded. The order of the calls does not matter."""
        tensor = self.schema.tensors[name]
        if TensorSpec(role, name, array.dtype, array.shape) != (expected := tensor.get_spec(role)):
            raise InvalidArgument(
                f"{expected} has the wrong dtype or shape: {array.dtype} {array.shape}, but expected "
                f"{expected.dtype} {expected.shape}",
                "SHAPE_MISMATCH",
            )
        if role == STEP:
            self.steps[tensor.schema_index] = array
        elif (slot := self.get_stored_slot(role, name)) is not None and not np.may_share_memory(slot, array):
            slot[...] = array

    def copy_from(self, old_store: TensorStore) -> None:
        """Copy the weights of `old_store`, and the state of each tensor whose rule class is unchanged."""
        for old_tensor in old_store.schema.tensor_list:
            tensor = self.schema.tensors[old_tensor.name]
            self.get_slot(tensor, 0)[...] = old_store.get_slot(old_tensor, 0)
            if type(tensor.rule) is type(old_tensor.rule):
                self.steps[tensor.schema_index] = old_store.steps[old_tensor.schema_index]
                for slot in tensor.slots.keys() & old_tensor.slots.keys():
                    self.get_slot(tensor, tensor.slots[slot])[...] = old_store.get_slot(
                        old_tensor, old_tensor.slots[slot]
                    )
