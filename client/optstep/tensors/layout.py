"""Many tensors in one flat buffer, with precomputed offsets."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from optstep.errors import InvalidArgument, quote
from optstep.tensors.cache import Interner

type Array = NDArray[Any]
type Dtype = np.dtype[Any]
type Shape = tuple[int, ...]

FLOAT64, FLOAT32, FLOAT16, BFLOAT16 = FLOATS = tuple(map(np.dtype, ("<f8", "<f4", "<f2", ml_dtypes.bfloat16)))
INT64 = np.dtype("<i8")
DTYPES: dict[str, Dtype] = {
    dtype.name: dtype
    for dtype in (*FLOATS, *map(np.dtype, ["<i8", "<i4", "<i2", "i1", "<u8", "<u4", "<u2", "u1", "?"]))
}

MAX_RANK, MAX_ELEMENTS = 64, 2**56  # NumPy rejects shapes much larger than these, even empty ones.

# A tensor's role is its relation to the parameter of the same name. Other roles are state slots, such as "velocity".
PARAMETER, GRADIENT, ROWS = "parameter", "gradient", "rows"
STEP, MASTER, VELOCITY = "step", "master", "velocity"

type Key = tuple[str, str]  # role, name


@lru_cache(64)
def get_dtype_name(dtype: Dtype) -> str:
    """Cache `dtype.name`. NumPy recomputes it each time, which takes longer than copying a small tensor."""
    return dtype.name


def get_state_dtype(dtype: Dtype) -> Dtype:
    """Return the dtype of a floating-point parameter's master weights and state."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


class TensorSpec(NamedTuple):
    """One tensor, without its elements."""

    role: str
    name: str
    dtype: Dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.role} {quote(self.name)}"


def get_wire_list_index(role: str) -> int:
    """Return which of a message's four tensor lists holds `role`."""
    return {PARAMETER: 0, GRADIENT: 1, ROWS: 3}.get(role, 2)


class Layout:
    """The order and offsets of tensors that are stored contiguously.

    `from_specs` interns layouts, so they are compared by identity and carry their derived data (see `cache.py`).
    """

    def __init__(self, entries: tuple[TensorSpec, ...]) -> None:
        self.entries = entries
        self.offsets = [0, *accumulate(entry.nbytes for entry in entries)]
        self.nbytes = self.offsets[-1]
        self.index: dict[Key, int] = {entry[:2]: i for i, entry in enumerate(entries)}
        self.roles = frozenset(entry.role for entry in entries)
        if len(self.index) < len(entries):
            (role, name), _ = Counter(entry[:2] for entry in entries).most_common(1)[0]
            raise InvalidArgument(f"{role} {quote(name)} is given more than once", "REPEATED_NAME")

    @classmethod
    def from_specs(cls, entries: Iterable[TensorSpec]) -> Layout:
        return _layouts.get_or_create(tuple(entries))

    def filter_by_role(self, role: str) -> list[TensorSpec]:
        return [entry for entry in self.entries if entry.role == role]

    @cached_property
    def placements(self) -> list[tuple[Shape, Dtype, int]]:
        """The (shape, dtype, byte offset) of each tensor."""
        return [(entry.shape, entry.dtype, offset) for entry, offset in zip(self.entries, self.offsets, strict=False)]

    @cached_property
    def is_aligned(self) -> bool:
        return all(offset % dtype.itemsize == 0 for _, dtype, offset in self.placements)


# Each 64 characters of a name take about as much memory as one more tensor.
_layouts = Interner(Layout, lambda layout: sum(1 + len(entry.name) // 64 for entry in layout.entries))
EMPTY_LAYOUT = Layout(())


class PackedTensors(NamedTuple):
    """A layout and its bytes."""

    layout: Layout
    buffer: Array

    @classmethod
    def allocate(cls, layout: Layout) -> PackedTensors:
        return cls(layout, np.empty(layout.nbytes, np.uint8))

    @classmethod
    def from_arrays(cls, arrays: Mapping[Key, Array]) -> PackedTensors:
        """Copy `arrays` into one buffer, in wire order."""
        keys = sorted(arrays, key=lambda key: get_wire_list_index(key[0]))
        packed = cls.allocate(Layout.from_specs(TensorSpec(*key, arrays[key].dtype, arrays[key].shape) for key in keys))
        for key, view in zip(keys, packed.views(), strict=True):
            view[...] = arrays[key]
        return packed

    def views(self, start_index: int = 0) -> list[Array]:
        buffer, view = self.buffer, np.ndarray
        return [view(shape, dtype, buffer, offset) for shape, dtype, offset in self.layout.placements[start_index:]]

    def arrays(self) -> list[Array]:
        """Return the tensors for users: views, except for a copy of any that mixed dtypes leave unaligned."""
        views = self.views()
        return views if self.layout.is_aligned else [view if view.flags.aligned else view.copy() for view in views]

    def view(self, role: str, name: str) -> Array:
        shape, dtype, offset = self.layout.placements[self.layout.index[role, name]]
        return np.ndarray(shape, dtype, self.buffer, offset)

    def to_dict(self) -> dict[Key, Array]:
        return dict(zip(self.layout.index, self.views(), strict=True))


EMPTY_TENSORS = PackedTensors.allocate(EMPTY_LAYOUT)
