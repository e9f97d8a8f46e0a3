"""Flattening nested dicts, lists and tuples of tensors into named leaves, and rebuilding the nesting."""

import contextlib
import functools
import json
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optstep.errors import InvalidArgument, quote
from optstep.tensors.cache import Interner
from optstep.tensors.layout import ROWS
from optstep.tensors.types import Initializer, Rows

# A node is one of these leaf types, or (container type, keys or None, children). A namedtuple's keys are its fields.
ARRAY, NUMBER, SCALAR = "array", "number", "scalar"
Node = Any
# The most containers around a tensor. Traversal is recursive, so this is far below Python's recursion limit.
MAX_DEPTH = 100

_SEQUENCES = (list, tuple)
_ONLY_ARRAYS = {np.ndarray}
_PLAIN_NUMBERS = {float, int}


class TreeSpec:
    """The nesting of a set of tensors. `from_node` interns instances, so they are compared by identity."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.names = ["0"] if isinstance(node, str) else list(_iter_names(node, ""))
        self._is_flat = not isinstance(node, str) and set(node[2]) <= {ARRAY}

    @classmethod
    def from_node(cls, node: Node) -> TreeSpec:
        return _tree_specs.get_or_create(node)

    @classmethod
    def from_names(cls, names: Sequence[str]) -> TreeSpec:
        """Return the spec of a flat dict with the keys `names`."""
        return cls.from_node((dict, tuple(names), (ARRAY,) * len(names)))

    def build(self, leaves: Sequence[Any]) -> Any:
        """Return `leaves`, nested as this spec describes."""
        return _build_container(self.node, leaves) if self._is_flat else _build_tree(self.node, iter(leaves))

    def with_array_leaves(self) -> TreeSpec:
        """Return the same nesting, with arrays in place of Python numbers and NumPy scalars."""
        return self.from_node(_replace_leaves_with_arrays(self.node))

    def to_json(self) -> str:
        return json.dumps(_encode_node(self.node), separators=(",", ":"), default=str)

    @classmethod
    def from_json(cls, text: str, names: Sequence[str]) -> TreeSpec:
        """Parse `text`. Return a flat dict of `names` if it is invalid, or if it describes other tensors."""
        try:
            structure = cls.from_node(_decode_node(json.loads(text)))
            if sorted(structure.names) == sorted(names):
                return structure
        except ValueError, TypeError, LookupError, RecursionError:
            pass
        return cls.from_names(names)


_tree_specs = Interner(TreeSpec, lambda tree_spec: len(tree_spec.names))


def flatten(value: Any, like: TreeSpec | None = None, role: str = "tensor") -> tuple[TreeSpec, list[Any]]:
    """Return the nesting and leaves of `value`. `like` decides whether a list of numbers is one tensor or several."""
    leaves: list[Any] = []
    node = _flatten(value, like and like.node, leaves, role, depth=1)
    if isinstance(node, str) and like and len(like.names) > 1:
        # A single tensor is named "0", so it would be mistaken for the first item of a list.
        raise InvalidArgument(
            f"one {role} tensor is given for {len(like.names):,} parameters; nest it as they are nested",
            "SHAPE_MISMATCH",
        )
    return TreeSpec.from_node(node), leaves


def _flatten(value: Any, like: Node, leaves: list[Any], role: str, depth: int) -> Node:
    """`depth` is the nesting level that `value` has if it is a container, starting at 1."""
    child_templates: Any = None
    # JAX and Keras give a layer with no weights an empty list or tuple. As row indices, that is a tensor.
    if isinstance(value, _SEQUENCES) and _is_container(value, like, if_empty=depth > 1 and role != ROWS):
        items: Sequence[Any] = value
        keys = getattr(value, "_fields", None)
        if _is_sequence(like) and not (keys and like[1]):
            keys, child_templates = like[1], like[2]
            if len(child_templates) != len(items):
                raise InvalidArgument(
                    f"a list holds {len(items)} {role}{'s' * (len(items) != 1)} for {len(child_templates)} parameters; "
                    "use None to leave one out",
                    "SHAPE_MISMATCH",
                )
    elif isinstance(value, dict | Mapping):
        keys, items = tuple(value), list(value.values())
    elif value is None and isinstance(like, tuple):
        leaves.extend(None for _ in _iter_names(like, "."))
        return like
    else:
        leaves.append(value)
        if isinstance(value, np.generic):
            return SCALAR
        if value is None:
            return like or ARRAY
        return NUMBER if isinstance(value, int | float) else ARRAY
    _check_depth(depth)
    container_type = type(value)
    if set(map(type, items)) <= _ONLY_ARRAYS:
        leaves.extend(items)
        return container_type, keys, (ARRAY,) * len(items)
    if child_templates is None and keys is not None and isinstance(like, tuple):
        child_templates = map(dict(zip(like[1] or range(len(like[2])), like[2], strict=True)).get, keys)
    pairs = zip(items, child_templates or [None] * len(items), strict=True)
    return container_type, keys, tuple([_flatten(item, template, leaves, role, depth + 1) for item, template in pairs])


def _replace_leaves_with_arrays(node: Node) -> Node:
    return ARRAY if isinstance(node, str) else (*node[:2], tuple(map(_replace_leaves_with_arrays, node[2])))


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidArgument(
            f"dicts, lists and tuples are nested more than {MAX_DEPTH} levels deep, or one contains itself"
        )


def _is_sequence(node: Node) -> bool:
    return isinstance(node, tuple) and issubclass(node[0], _SEQUENCES)


def _is_container(items: Sequence[Any], like: Node, *, if_empty: bool) -> bool:
    if isinstance(like, str):
        return False
    # If `like` is a list of arrays, a list of numbers is a container only if it has the same length.
    if _is_sequence(like) and len(items) == len(like[2]):
        return True
    return _contains_tensors(items) if items else if_empty


def _contains_tensors(items: Sequence[Any], depth: int = 1) -> bool:
    _check_depth(depth)
    if hasattr(items, "_fields"):
        return True
    if set(map(type, items)) <= _PLAIN_NUMBERS:
        return False
    return any(
        _contains_tensors(item, depth + 1)
        if isinstance(item, list | tuple)
        else isinstance(item, Mapping | Rows | Initializer)
        or (hasattr(item, "__array__") and not isinstance(item, np.generic))
        for item in items
    )


def _iter_names(node: Node, prefix: str) -> Iterator[str]:
    _, keys, children = node
    for key, child in zip(keys or range(len(children)), children, strict=True):
        if not isinstance(child, str):
            yield from _iter_names(child, f"{prefix}{key}.")
        elif (name := f"{prefix}{key}") and name == name.encode(errors="replace").decode():
            yield name
        else:
            raise InvalidArgument(f"a tensor's name must be non-empty Unicode text, not {quote(name)}")


def _build_tree(node: Node, leaves: Iterator[Any]) -> Any:
    if not isinstance(node, str):
        return _build_container(node, [_build_tree(child, leaves) for child in node[2]])
    leaf = next(leaves)
    if node == ARRAY or not isinstance(leaf, np.ndarray) or leaf.ndim:
        return leaf
    return leaf.item() if node == NUMBER else leaf[()]


def _build_container(node: Node, items: Sequence[Any]) -> Any:
    container_type, keys, _ = node
    if container_type is list:
        return list(items)
    if hasattr(container_type, "_make"):
        return container_type._make(items)
    if _is_sequence(node):
        return tuple(items) if issubclass(container_type, tuple) else list(items)
    as_dict = dict(zip(keys, items, strict=True))
    if container_type is not dict:
        # Most mappings, such as OrderedDict and Flax's FrozenDict, can be built from a dict. Others become a dict.
        with contextlib.suppress(TypeError, ValueError):
            if (mapping := container_type(as_dict)).keys() == as_dict.keys():
                return mapping
    return as_dict


def _encode_node(node: Node) -> Any:
    if isinstance(node, str):
        return node
    container_type, keys, children = node
    label = "dict" if not _is_sequence(node) else "tuple" if issubclass(container_type, tuple) else "list"
    return [label, keys, [_encode_node(child) for child in children]]


def _decode_node(encoded: Any, depth: int = 1) -> Node:
    if isinstance(encoded, str):
        return encoded
    _check_depth(depth)
    label, keys, children = encoded
    container_type, keys = {"dict": dict, "tuple": tuple, "list": list}[label], _convert_lists_to_tuples(keys)
    if container_type is dict and keys is None:
        raise ValueError("a dict needs keys")
    nodes = tuple([_decode_node(child, depth + 1) for child in children])
    return _get_namedtuple_type(keys) if container_type is tuple and keys else container_type, keys, nodes


def _convert_lists_to_tuples(value: Any) -> Any:
    """Undo JSON's conversion of tuples, which can be dict keys, to lists."""
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


@functools.lru_cache(256)
def _get_namedtuple_type(fields: tuple[str, ...]) -> Any:
    """Return a substitute for the namedtuple class that the session's creator used."""
    return namedtuple("Tensors", fields, rename=True)
