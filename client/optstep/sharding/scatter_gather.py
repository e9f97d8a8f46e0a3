"""Scattering of a request's tensors to the shards by rows, and gathering of their replies."""

from collections.abc import Sequence
from itertools import accumulate, chain, groupby

import numpy as np

from optstep import validation
from optstep.errors import InvalidArgument
from optstep.sharding.shard_map import ShardMap
from optstep.tensors.batch import Batch
from optstep.tensors.buffer_pool import BufferPool
from optstep.tensors.layout import FLOATS, GRADIENT, ROWS, STEP, Array, Key, Layout, PackedTensors, TensorSpec
from optstep.tensors.parallel_copy import copy_arrays

# An export holds the buffered sparse gradients of a tensor under these two roles.
_ROUND_INDICES, _ROUND_ROWS = "round.indices", "round.rows"
# For each role that can be given by rows, the role of its indices.
_INDEX_ROLES = {GRADIENT: ROWS, ROWS: ROWS, _ROUND_ROWS: _ROUND_INDICES, _ROUND_INDICES: _ROUND_INDICES}


class ScatterGather:
    """Splits `batch` according to `shard_map`. It checks only what splitting would hide from the servers.

    Attributes:
        shard_map: The argument of that name.
        batches: The tensors of each shard's request.
    """

    def __init__(self, shard_map: ShardMap, batch: Batch) -> None:
        self.shard_map = shard_map
        self._output_buffer: Array | None = None
        self._shard_buffers: list[Array] = []
        validation.check_known_names((name for _, name in batch.layout.index), shard_map.parameters)
        self._indices: dict[Key, Array] = {}
        # For the indices of each split tensor and each of its row ranges, the positions of those in that range.
        self._selections: dict[Key, list[Array]] = {}
        for spec, array in zip(batch.layout.entries, batch.arrays, strict=True):
            if len(row_ranges := shard_map.row_ranges[spec.name]) > 1:
                self._check_split_tensor(batch, spec, array)
            if spec.role == _INDEX_ROLES.get(spec.role):
                self._indices[spec[:2]] = array
                self._selections[spec[:2]] = [
                    np.flatnonzero((array >= start) & (array < stop)) for _, start, stop in row_ranges if row_ranges[1:]
                ]
        parts: list[list[tuple[TensorSpec, Array]]] = [[] for _ in range(shard_map.shard_count)]
        for spec, array in zip(batch.layout.entries, batch.arrays, strict=True):
            for range_index, row_range in enumerate(shard_map.row_ranges[spec.name]):
                part = self._slice_array(spec, array, range_index)
                parts[row_range.shard].append((spec._replace(shape=part.shape), part))
        self.batches = [
            Batch(
                Layout.from_specs(spec for spec, _ in shard_parts),
                [array for _, array in shard_parts],
                batch.needs_conversion,
            )
            for shard_parts in parts
        ]

    def _check_split_tensor(self, batch: Batch, spec: TensorSpec, array: Array) -> None:
        parameter = self.shard_map.parameters[spec.name]
        index = batch.layout.index.get((_INDEX_ROLES.get(spec.role, ROWS), spec.name))
        rows = None if index is None else batch.layout.entries[index]
        if spec is rows:
            validation.check_tensor_spec(spec._replace(role=ROWS), parameter, None, None)
            validation.check_row_indices(array, parameter)
        elif rows and spec.role == _ROUND_ROWS:
            if spec.shape[: len(rows.shape)] != rows.shape:
                raise InvalidArgument(f"{spec} has shape {spec.shape}, but its indices have shape {rows.shape}")
        elif rows or (spec.role != STEP and spec.shape != parameter.shape):
            validation.check_tensor_spec(spec, parameter, [spec.role] if spec.dtype in FLOATS else None, rows)

    def _slice_array(self, spec: TensorSpec, array: Array, range_index: int) -> Array:
        row_ranges = self.shard_map.row_ranges[spec.name]
        if len(row_ranges) == 1 or spec.role == STEP:
            return array
        index_key = _INDEX_ROLES.get(spec.role, ROWS), spec.name
        if (indices := self._indices.get(index_key)) is None:
            return array[row_ranges[range_index].start : row_ranges[range_index].stop]
        # A shard with none of the rows still takes the step, so that all shards keep the same step count for it.
        selection: Array = array.reshape(indices.size, *array.shape[indices.ndim :])[
            self._selections[index_key][range_index]
        ]
        return selection - row_ranges[range_index].start if spec[:2] == index_key else selection

    def allocate_output_buffers(self, nbytes: int, buffer_pool: BufferPool) -> list[Array]:
        """Return adjacent buffers from `buffer_pool`, one per shard, for replies of `nbytes` in total.

        The list is empty if the size of each shard's reply cannot be predicted.
        """
        if not nbytes or self._indices:
            return []
        sizes = self.shard_map.shard_bytes
        if nbytes != sum(sizes):
            sizes = [sum(spec.nbytes for spec in batch.layout.filter_by_role(GRADIENT)) for batch in self.batches]
        if nbytes == sum(sizes):
            self._output_buffer = buffer_pool.take(nbytes)
            self._shard_buffers = np.split(self._output_buffer, list(accumulate(sizes[:-1])))
        return self._shard_buffers

    def _is_contiguous(self, replies: Sequence[PackedTensors], tensor_count: int) -> bool:
        """Return whether `replies` are in the output buffers, with the row ranges of each tensor adjacent."""
        keys = chain.from_iterable(reply.layout.index for reply in replies)
        are_in_buffers = all(reply.buffer is buffer for reply, buffer in zip(replies, self._shard_buffers, strict=True))
        return are_in_buffers and len(list(groupby(keys))) == tensor_count

    def gather(self, replies: Sequence[PackedTensors], buffer_pool: BufferPool) -> PackedTensors:
        """Concatenate the shards' `replies`: without a copy if they are contiguous, or else into `buffer_pool`."""
        parts: dict[Key, list[Array]] = {}
        for reply in replies:
            for key, view in reply.to_dict().items():
                parts.setdefault(key, []).append(view)
        layout = Layout.from_specs(
            TensorSpec(*key, shard_parts[0].dtype, self._get_gathered_shape(key, shard_parts))
            for key, shard_parts in parts.items()
        )
        if (
            self._output_buffer is not None
            and len(self._output_buffer) == layout.nbytes
            and self._is_contiguous(replies, len(parts))
        ):
            return PackedTensors(layout, self._output_buffer)
        gathered = PackedTensors(layout, buffer_pool.take(layout.nbytes))
        targets, sources = [], []
        for ((role, name), shard_parts), target in zip(parts.items(), gathered.views(), strict=True):
            if len(shard_parts) == 1 or role == STEP:
                targets.append(target)
                sources.append(shard_parts[0])
            elif (ROWS, name) in self._indices:
                rows = target.reshape(self._indices[ROWS, name].size, *shard_parts[0].shape[1:])
                for selection, part in zip(self._selections[ROWS, name], shard_parts, strict=True):
                    rows[selection] = part
            elif role == _ROUND_INDICES:
                pairs = zip(shard_parts, self.shard_map.row_ranges[name], strict=True)
                np.concatenate([part + row_range.start for part, row_range in pairs], out=target)
            else:
                targets += np.split(target, np.cumsum([len(part) for part in shard_parts[:-1]]))
                sources += shard_parts
        copy_arrays(targets, sources, layout.nbytes)
        return gathered

    def _get_gathered_shape(self, key: Key, parts: Sequence[Array]) -> tuple[int, ...]:
        role, name = key
        if len(parts) == 1 or role == STEP:
            return parts[0].shape
        rows = self._indices[ROWS, name].shape if (ROWS, name) in self._indices else (sum(map(len, parts)),)
        return (*rows, *parts[0].shape[1:])
