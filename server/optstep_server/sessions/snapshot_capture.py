"""A session's state at one version, from which another thread builds a snapshot while steps continue."""

import json
from collections.abc import Iterator

import numpy as np

from optstep.files import archive
from optstep.tensors.layout import INT64, PARAMETER, STEP, Array, Key
from optstep_server.engine.frozen_store import FrozenStore, get_row_bytes, get_slot_indices
from optstep_server.engine.schema import Tensor
from optstep_server.sessions.snapshot import CHANGED_ROWS, encode_snapshot
from optstep_server.sessions.state import SessionState
from optstep_server.storage.session_files import SnapshotContent


class SnapshotCapture:
    """The constructor needs the session's lock. It copies everything but the tensors, which `store` freezes."""

    def __init__(self, state: SessionState, store: FrozenStore, sequence: int) -> None:
        self.store, self.sequence, self.version = store, sequence, state.version
        metadata, arrays = encode_snapshot(state)
        self._metadata_text = json.dumps(metadata)
        self._arrays = {key: array.copy() for key, array in arrays.items()}

    def estimate_incremental_bytes(self) -> int:
        changes, tensors = self.store.changes, self.store.schema.tensor_list
        return self.store.get_dense_bytes() + sum(
            int(np.count_nonzero(mask)) * (get_row_bytes(tensors[index]) * len(get_slot_indices(tensors[index])) + 8)
            for index, mask in changes.row_masks.items()
            if not changes.is_dense[index]
        )

    def build_content(self, *, is_incremental: bool) -> SnapshotContent:
        """Return every tensor or, with `is_incremental`, the tensors and rows that changed since the last snapshot."""
        tensors: dict[Key, Array | archive.ChunkedTensor] = {**self._arrays}
        changes = self.store.changes
        for index, tensor in enumerate(self.store.schema.tensor_list):
            if not is_incremental or changes.is_dense[index]:
                tensors.update(self._iterate_entries(tensor, None))
            elif index in changes.row_masks:
                tensors[CHANGED_ROWS, tensor.name] = row_indices = np.flatnonzero(changes.row_masks[index]).astype(
                    INT64
                )
                tensors.update(self._iterate_entries(tensor, row_indices))
        return SnapshotContent(json.loads(self._metadata_text), tensors, is_incremental)

    def _iterate_entries(
        self, tensor: Tensor, row_indices: Array | None
    ) -> Iterator[tuple[Key, Array | archive.ChunkedTensor]]:
        shape = tensor.shape if row_indices is None else (len(row_indices), *tensor.shape[1:])
        for role, slot_index in {PARAMETER: 0, **tensor.slots}.items():
            chunks = self.store.iterate_rows(tensor, slot_index, row_indices, archive.CHUNK_BYTES)
            yield (role, tensor.name), archive.ChunkedTensor(tensor.get_spec(role).dtype, shape, chunks)
        if tensor.rule is not None:
            yield (STEP, tensor.name), self.store.steps[tensor.schema_index, ...]
