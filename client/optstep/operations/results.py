"""Converting a step's reply to its return value, or copying it into the caller's `out=` arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optstep.errors import InvalidArgument, quote
from optstep.protocol.compression import TensorEncoding
from optstep.rpc.shared_memory import SharedArrays
from optstep.tensors.batch import Batch, FlattenedArgument, select_arrays
from optstep.tensors.buffer_pool import BufferPool
from optstep.tensors.layout import (
    EMPTY_LAYOUT,
    GRADIENT,
    PARAMETER,
    ROWS,
    Array,
    Layout,
    PackedTensors,
    Shape,
    TensorSpec,
)
from optstep.tensors.parallel_copy import compute_digests, copy_arrays
from optstep.tensors.pytree import TreeSpec
from optstep.tensors.types import Rows


def get_rows_spec(table: TensorSpec | None, indices_shape: Shape) -> TensorSpec | None:
    """Return the spec of the rows that indices of `indices_shape` select from `table`."""
    return table and table._replace(shape=indices_shape + table.shape[1:])


class ReplySpec:
    """The expected reply to a step whose request has `layout`, and whose gradients are nested as `structure`."""

    def __init__(self, layout: Layout, structure: TreeSpec, parameters: Mapping[str, TensorSpec]) -> None:
        self.layout, self.structure, self._parameters = layout, structure, parameters
        # Tensors whose gradient is None, which the request must ask for by name.
        self.fetched_names = [name for name in structure.names if (GRADIENT, name) not in layout.index]
        shapes = {entry.name: entry.shape for entry in layout.filter_by_role(ROWS)}
        # None is a tensor that this handle does not know. Another handle may have added it, so the server decides.
        self.entries = {
            name: get_rows_spec(parameters.get(name), shapes[name]) if name in shapes else parameters.get(name)
            for name in structure.names
        }
        self.has_unknown_tensors = None in self.entries.values()
        self.nbytes = sum(entry.nbytes for entry in self.entries.values() if entry)
        self._last_layouts = EMPTY_LAYOUT, EMPTY_LAYOUT
        self._last_exclusion: tuple[TreeSpec | None, list[str]] = None, []

    def get_names_excluding(self, excluded: TreeSpec) -> list[str]:
        """Return the reply's tensor names that are not in `excluded`."""
        if self._last_exclusion[0] is not excluded:
            excluded_names = set(excluded.names)
            self._last_exclusion = excluded, [name for name in self.entries if name not in excluded_names]
        return self._last_exclusion[1]

    def _get_result_layout(self, reply_layout: Layout) -> Layout:
        """Return `reply_layout` with the parameters' own dtypes."""
        last_reply_layout, layout = self._last_layouts
        if last_reply_layout is not reply_layout:
            entries = tuple(
                entry._replace(dtype=self._parameters.get(entry.name, entry).dtype) for entry in reply_layout.entries
            )
            layout = reply_layout if entries == reply_layout.entries else Layout.from_specs(entries)
            self._last_layouts = reply_layout, layout
        return layout

    def build_result(
        self, reply: PackedTensors, request_batch: Batch, encoding: TensorEncoding, buffer_pool: BufferPool
    ) -> Any:
        """Return the decoded parameters, nested as the gradients were."""
        reply = encoding.decode_parameters(reply, self._get_result_layout(reply.layout), buffer_pool)
        leaves = select_arrays(reply.layout, reply.arrays(), self.structure, PARAMETER)
        if ROWS in self.layout.roles:
            for i, name in enumerate(self.structure.names):
                if (index := self.layout.index.get((ROWS, name))) is not None:
                    leaves[i] = Rows(request_batch.arrays[index].copy(), leaves[i])
        return self.structure.build(leaves)


EMPTY_REPLY_SPEC = ReplySpec(EMPTY_LAYOUT, TreeSpec.from_names([]), {})


class ChecksummedArrays(dict[str, Array]):
    """Row-major arrays for `out=`. The step also sets `digests`, while the values are still in the CPU cache."""

    digests: Mapping[str, int] = {}


class OutputArrays:
    """The arrays that a caller passed as `out=`, checked before the step and written only after it succeeds."""

    def __init__(self, out: Any, reply_spec: ReplySpec, shared: SharedArrays | None) -> None:
        self._out, self._flattened = out, FlattenedArgument.from_value("out", out, reply_spec.structure)
        unshared = (
            shared.get_other_leaves(self._flattened, shared.parameters)
            if shared and ROWS not in reply_spec.layout.roles
            else None
        )
        self._shared = None if unshared is None else shared
        self._arrays = dict(self._flattened.items()) if unshared is None else unshared
        for name in reply_spec.get_names_excluding(self._shared.structure) if self._shared else reply_spec.entries:
            entry = reply_spec.entries[name]
            if not isinstance(array := self._arrays.get(name), np.ndarray) or not array.flags.writeable:
                raise InvalidArgument(f"out must hold a writable NumPy array for {quote(name)}")
            if entry and (array.shape != entry.shape or array.dtype != entry.dtype):
                raise InvalidArgument(
                    f"out {quote(name)} is {array.dtype} {array.shape}, but the result is {entry.dtype} {entry.shape}",
                    "SHAPE_MISMATCH",
                )

    def fill(self, reply: PackedTensors, region: object) -> None:
        """Copy `reply` into the arrays, converting dtypes. `region` is the shared memory that holds it, if any."""
        arrays, shared_count = self._arrays, 0
        if self._shared and self._shared.publish_parameters(reply, placed=region is self._shared):
            shared_count = len(self._shared.names)
        elif self._shared:
            arrays = dict(self._flattened.items())
        names = [entry.name for entry in reply.layout.entries[shared_count:]]
        targets, sources = [arrays[name] for name in names], reply.views(shared_count)
        if isinstance(self._out, ChecksummedArrays):
            self._out.digests = dict(zip(names, compute_digests(targets, sources), strict=True))
        else:
            copy_arrays(targets, sources, reply.layout.nbytes - reply.layout.offsets[shared_count])
