"""Collecting a request's tensors from users' arguments without copying, and nesting a reply's tensors as results."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from optstep.errors import InvalidArgument, quote
from optstep.tensors.cache import LRUCache, cache_per_instance
from optstep.tensors.conversion import convert_integers, convert_tensor
from optstep.tensors.layout import (
    DTYPES,
    EMPTY_LAYOUT,
    GRADIENT,
    PARAMETER,
    ROWS,
    STEP,
    Array,
    Key,
    Layout,
    PackedTensors,
    TensorSpec,
    get_dtype_name,
    get_wire_list_index,
)
from optstep.tensors.pytree import TreeSpec, flatten
from optstep.tensors.types import Initializer, Rows

_get_signature = attrgetter("dtype", "shape", "strides")
# The layouts of recent batches whose arrays needed no conversion, by the arrays' names, dtypes, shapes and strides.
_layouts_by_signature: LRUCache[tuple[Any, ...], Layout] = LRUCache()


class Batch(NamedTuple):
    """A layout, and a row-major array for each of its entries."""

    layout: Layout
    arrays: Sequence[Array]
    needs_conversion: bool = False  # Whether some arrays must still be converted to their entries' dtypes.

    @classmethod
    def from_arrays(cls, arrays: Mapping[Key, Array]) -> Batch:
        keys = sorted(arrays, key=lambda key: get_wire_list_index(key[0]))
        layout = Layout.from_specs(TensorSpec(*key, arrays[key].dtype, arrays[key].shape) for key in keys)
        return cls(layout, [arrays[key] for key in keys])


EMPTY_BATCH = Batch(EMPTY_LAYOUT, ())


class FlattenedArgument(NamedTuple):
    """One argument of a call, such as its gradients, as a list of leaves and their nesting."""

    role: str
    structure: TreeSpec
    leaves: list[Any]

    @classmethod
    def from_value(cls, role: str, value: Any, like: TreeSpec | None = None) -> FlattenedArgument:
        """Flatten `value`, unless it is already a `FlattenedArgument`."""
        return value if type(value) is cls else cls(role, *flatten(value, like, role))

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self.structure.names, self.leaves, strict=True)


def flatten_state(state: Mapping[str, Any] | None, like: TreeSpec | None) -> list[FlattenedArgument]:
    if not isinstance(state, Mapping | None) or {PARAMETER, GRADIENT, ROWS, ""} & set(state or ()):
        raise InvalidArgument('state must be a dict from each kind of state, such as "velocity", to its tensors')
    return [FlattenedArgument.from_value(str(slot), tensors, like) for slot, tensors in (state or {}).items()]


def build_batch(*arguments: FlattenedArgument, promote: bool = False) -> Batch:
    """Collect the arguments' leaves that are not None. With `promote`, integer parameters become float64."""
    leaves = [leaf for argument in arguments for leaf in argument.leaves]
    key = None
    if set(map(type, leaves)) == {np.ndarray}:
        # Skip per-tensor validation if an earlier call had arrays of the same signatures and needed no conversion.
        key = (promote, *[argument[:2] for argument in arguments], *map(_get_signature, leaves))
        if layout := _layouts_by_signature.get(key):
            return Batch(layout, leaves)
    converted = [
        (TensorSpec(role, name, array.dtype, array.shape), array)
        for argument in arguments
        for name, leaf in argument.items()
        for role, array in _iter_leaf_arrays(argument.role, name, leaf, promote)
    ]
    converted.sort(key=lambda pair: get_wire_list_index(pair[0].role))
    batch = Batch(Layout.from_specs(entry for entry, _ in converted), [array for _, array in converted])
    if key and list(map(id, batch.arrays)) == list(map(id, leaves)):
        _layouts_by_signature.put(key, batch.layout, len(leaves))
    return batch


def _iter_leaf_arrays(role: str, name: str, leaf: Any, promote: bool) -> Iterator[tuple[str, Array]]:
    if leaf is None:
        return
    if isinstance(leaf, Rows) and role == GRADIENT:
        yield ROWS, convert_integers(leaf.indices, "the row indices of", name)
        leaf = leaf.values
    elif isinstance(leaf, Rows | Initializer):
        raise InvalidArgument(f"{role} {quote(name)} cannot be given as {type(leaf).__name__} in this call")
    if role in (ROWS, STEP):
        yield role, convert_integers(leaf, role, name)
        return
    array = convert_tensor(leaf, role, name, promote=promote or role != PARAMETER)
    # NumPy returns a new view if the dtype is equal but not identical. Keep the original, so the batch can be cached.
    if type(leaf) is np.ndarray and leaf.dtype == DTYPES[get_dtype_name(array.dtype)] and leaf.flags.c_contiguous:
        array = leaf
    yield role, array


def unpack_tensors(reply: PackedTensors, structure: TreeSpec, role: str = PARAMETER) -> Any:
    """Return the reply's tensors of one role, nested as `structure`, with None for any that it lacks."""
    return structure.build(select_arrays(reply.layout, reply.arrays(), structure, role))


@cache_per_instance
def _get_entry_indices(layout: Layout, tree_spec: TreeSpec, role: str) -> list[int | None]:
    return [layout.index.get((role, name)) for name in tree_spec.names]


def select_arrays(layout: Layout, arrays: Sequence[Array], tree_spec: TreeSpec, role: str) -> list[Any]:
    """Return the array with `role` for each name in `tree_spec`, or None where `layout` has none."""
    return [None if i is None else arrays[i] for i in _get_entry_indices(layout, tree_spec, role)]


def unpack_state(reply: PackedTensors, structure: TreeSpec) -> dict[str, Any]:
    """Return the reply's state: for each kind, its tensors nested as `structure`. Step counts are ints."""
    arrays = reply.arrays()
    state = {}
    for slot in sorted(reply.layout.roles - {PARAMETER}):
        leaves = select_arrays(reply.layout, arrays, structure, slot)
        state[slot] = structure.build([leaf if leaf is None or slot != STEP else int(leaf) for leaf in leaves])
    return state
