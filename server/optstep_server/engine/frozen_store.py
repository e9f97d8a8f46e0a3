"""A copy-on-write view of a store at one version, which another thread reads while steps continue."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from optstep.tensors.layout import Array
from optstep_server.engine.schema import Tensor
from optstep_server.engine.tensor_store import TensorStore, allocate_zeros
from optstep_server.rules.sparse_kernel import gather_rows

type _Allocator = Callable[[int, Any], Array]


def _allocate_resident_zeros(count: int, dtype: Any) -> Array:
    return np.full(count, 0, dtype)


def get_slot_indices(tensor: Tensor) -> set[int]:
    return {0, *tensor.slots.values()}


def get_row_bytes(tensor: Tensor) -> int:
    """Return the size of one row of one slot. A scalar is one row."""
    return tensor.size // (max(tensor.shape[0], 1) if tensor.shape else 1) * tensor.slot_dtype.itemsize


def _as_matrix(array: Array) -> Array:
    return array.reshape(len(array) if array.ndim else 1, -1)


class ChangeSet:
    """What has been written to a store since some version.

    Attributes:
        is_dense: For each tensor, whether all of it may have changed.
        row_masks: By tensor index, whether a sparse step has changed each row.
    """

    def __init__(self, tensor_count: int) -> None:
        self.is_dense = np.zeros(tensor_count, bool)
        self.row_masks: dict[int, Array] = {}


class _SavedRows:
    """The earlier values of a table's overwritten rows. They are stored densely, so memory grows with their number."""

    def __init__(self, tensor: Tensor, allocate: _Allocator = np.zeros) -> None:
        row_count, nbytes = tensor.shape[0], tensor.size * tensor.slot_dtype.itemsize
        self._count = 0
        self._numbers = allocate(row_count, np.min_scalar_type(row_count))  # Per row: 1 + its index in `_rows`, or 0.
        self._rows = {
            slot_index: allocate_zeros(nbytes).view(tensor.slot_dtype).reshape(row_count, -1)
            for slot_index in get_slot_indices(tensor)
        }

    def save(self, store: TensorStore, tensor: Tensor, row_indices: Array) -> None:
        new_indices = row_indices[self._numbers[row_indices] == 0]
        start, self._count = self._count, self._count + len(new_indices)
        for slot_index, rows in self._rows.items():
            gather_rows(store.get_matrix(tensor, slot_index), new_indices, rows[start : self._count])
        self._numbers[new_indices] = np.arange(start + 1, self._count + 1)

    def undo_writes(self, slot_index: int, selection: slice | Array, rows: Array) -> None:
        """Restore the saved values in `rows`, which were copied from `selection` before this call.

        A row is saved before it is overwritten, so this needs no lock.
        """
        numbers = np.array(self._numbers[selection])
        saved_indices = np.flatnonzero(numbers)
        rows[saved_indices] = self._rows[slot_index].take(numbers[saved_indices] - 1, 0)


class FrozenStore:
    """The values that `store` had at construction, which copies none of them.

    A sparse step first saves the rows that it overwrites. A dense step writes the other buffer, so only a tensor's
    second dense step needs the tensor to be copied. `copy_dense_tensors` does that earlier, off the step's path.

    Attributes:
        changes: What was written between the previous freeze and this one.
        steps: Each tensor's step count.
    """

    def __init__(self, store: TensorStore, changes: ChangeSet, saved_rows: dict[int, _SavedRows]) -> None:
        self._store, self.schema, self.changes = store, store.schema, changes
        self.steps, self._buffer_indices = store.steps.copy(), store.buffer_indices.copy()
        self._copy_lock = threading.Lock()  # Held to read or copy a buffer that a dense step could overwrite.
        self._is_copied = np.zeros(len(self.steps), bool)
        self._copies: dict[tuple[int, int], Array] = {}  # By tensor index and slot index.
        self._saved_rows = saved_rows  # By tensor index.

    def get_dense_bytes(self) -> int:
        """Return the memory that `copy_dense_tensors` allocates."""
        tensors = [self.schema.tensor_list[index] for index in np.flatnonzero(self.changes.is_dense).tolist()]
        return sum(tensor.size * tensor.slot_dtype.itemsize * len(get_slot_indices(tensor)) for tensor in tensors)

    def copy_dense_tensors(self) -> None:
        """Copy the tensors that had dense steps recently, and so are likely to have more."""
        self._copy_tensors(np.flatnonzero(self.changes.is_dense))

    def _copy_tensors(self, tensor_indices: Array) -> None:
        for index in tensor_indices.tolist():
            with self._copy_lock:
                if not self._is_copied[index]:
                    tensor = self.schema.tensor_list[index]
                    for slot_index in get_slot_indices(tensor):
                        slot = self._store.get_slot(tensor, slot_index, self._buffer_indices)
                        self._copies[index, slot_index] = slot.copy()
                    self._is_copied[index] = True

    def before_dense_write(self, tensor_indices: Array) -> None:
        is_back_buffer_frozen = (self._store.buffer_indices != self._buffer_indices) & ~self._is_copied
        self._copy_tensors(tensor_indices[is_back_buffer_frozen[tensor_indices]])

    def before_row_write(self, tensor: Tensor, row_indices: Array) -> None:
        index = tensor.schema_index
        if (
            tensor.size
            and not self._is_copied[index]
            and self._store.buffer_indices[index] == self._buffer_indices[index]
        ):
            if (saved_rows := self._saved_rows.get(index)) is None:
                saved_rows = self._saved_rows[index] = _SavedRows(tensor)
            saved_rows.save(self._store, tensor, row_indices)

    def release(self) -> None:
        """Free the copies in the calling thread, since that can take longer than a step. No read may follow."""
        with self._copy_lock:
            self._is_copied[:] = True
        self._copies, self._saved_rows = {}, {}

    def iterate_rows(
        self, tensor: Tensor, slot_index: int, row_indices: Array | None, chunk_bytes: int
    ) -> Iterator[Array]:
        """Yield the slot's rows at `row_indices`, or all of them, as matrices of about `chunk_bytes` each."""
        if not tensor.size:
            return
        index, step = tensor.schema_index, max(chunk_bytes // get_row_bytes(tensor), 1)
        if row_indices is None and self._is_copied[index] and index not in self._saved_rows:
            yield self._copies[index, slot_index]
            return
        matrix = _as_matrix(self._store.get_slot(tensor, slot_index, self._buffer_indices))
        for start in range(0, len(matrix if row_indices is None else row_indices), step):
            selection = slice(start, start + step) if row_indices is None else row_indices[start : start + step]
            with self._copy_lock:
                source = _as_matrix(self._copies[index, slot_index]) if self._is_copied[index] else matrix
                rows = source[selection].copy() if isinstance(selection, slice) else source.take(selection, 0)
            if saved_rows := self._saved_rows.get(index):
                saved_rows.undo_writes(slot_index, selection, rows)
            yield rows


class ChangeTracker:
    """The `WriteObserver` of a durable session's store. It records what changes, and maintains one `FrozenStore`."""

    def __init__(self, store: TensorStore) -> None:
        self._changes = ChangeSet(len(store.steps))
        self._frozen: FrozenStore | None = None
        self._tensors = store.schema.tensor_list
        self._spare_masks: dict[int, Array] = {}
        self._spare_saved_rows: dict[int, _SavedRows] = {}
        store.observer = self

    def get_row_count(self) -> int:
        """Return the total number of rows of the tables that have had sparse steps."""
        return sum(map(len, list(self._changes.row_masks.values())))

    def allocate_for_freeze(self) -> None:
        """Allocate the per-row arrays of the next `freeze`, so that no step takes their page faults. Needs no lock."""
        tensors = [self._tensors[index] for index in list(self._changes.row_masks) if self._tensors[index].size]
        self._spare_masks = {tensor.schema_index: _allocate_resident_zeros(tensor.shape[0], bool) for tensor in tensors}
        self._spare_saved_rows = {
            tensor.schema_index: _SavedRows(tensor, _allocate_resident_zeros) for tensor in tensors
        }

    def freeze(self, store: TensorStore, *, restart_changes: bool) -> FrozenStore:
        """Return a view that stays valid until `unfreeze`. No commit may run concurrently with this call."""
        saved_rows, self._spare_saved_rows = self._spare_saved_rows, {}
        self._frozen = FrozenStore(store, self._changes, saved_rows)
        if restart_changes:
            self._changes = ChangeSet(len(store.steps))
        return self._frozen

    def unfreeze(self) -> None:
        self._frozen = None

    def before_dense_write(self, tensor_indices: Array) -> None:
        if frozen := self._frozen:
            frozen.before_dense_write(tensor_indices)

    def before_dense_commit(self, tensor_indices: Array) -> None:
        self._changes.is_dense[tensor_indices] = True

    def before_row_write(self, tensor: Tensor, row_indices: Array) -> None:
        if frozen := self._frozen:
            frozen.before_row_write(tensor, row_indices)
        row_masks, index = self._changes.row_masks, tensor.schema_index
        if index not in row_masks:
            spare_mask = self._spare_masks.pop(index, None)
            row_masks[index] = np.zeros(tensor.shape[0], bool) if spare_mask is None else spare_mask
        row_masks[index][row_indices] = True
