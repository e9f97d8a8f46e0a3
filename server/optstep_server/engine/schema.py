"""A session's tensors and groups, and the offsets of each tensor in a `TensorStore`."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import ml_dtypes

from optstep import validation
from optstep.errors import InvalidArgument, quote
from optstep.rules import Rule
from optstep.settings import Group
from optstep.tensors.cache import DEFAULT_CAPACITY, LRUCache
from optstep.tensors.layout import FLOATS, INT64, MASTER, PARAMETER, STEP, Dtype, Shape, TensorSpec, get_state_dtype
from optstep_server.rules.dense_kernel import ABSENT
from optstep_server.rules.elementwise_loops import SLOT_COUNT
from optstep_server.rules.jit.memory_intrinsics import CACHE_LINE_BYTES

_PAGE_BYTES = 4096


class Tensor(NamedTuple):
    """One tensor of a session. Slot 0 holds its master weights, and the following slots hold its optimizer state."""

    schema_index: int
    name: str
    dtype: Dtype
    shape: Shape
    group_index: int
    rule: Any  # None if the tensor is stored but not optimized.
    slot_offsets: tuple[int, ...]  # Each slot's byte offset within the store's front or back buffer, or ABSENT.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slot_dtype(self) -> Dtype:
        return self.dtype if self.rule is None else get_state_dtype(self.dtype)

    @property
    def weight_limit(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).max)

    @property
    def initial_state(self) -> float:
        """The initial value of slot 1. The other state slots start at zero."""
        return getattr(self.rule, "initial_accumulator_value", 0.0)

    @property
    def slots(self) -> dict[str, int]:
        """The slot index of each state name. It includes MASTER if the master weights have a wider dtype."""
        if self.rule is None:
            return {}
        slots = {
            slot: slot_index
            for slot_index, slot in enumerate(self.rule.SLOTS, 1)
            if self.slot_offsets[slot_index] != ABSENT
        }
        return slots if self.slot_dtype == self.dtype else {**slots, MASTER: 0}

    def get_spec(self, role: str) -> TensorSpec:
        if role == STEP:
            return TensorSpec(STEP, self.name, INT64, ())
        return TensorSpec(role, self.name, self.dtype if role == PARAMETER else self.slot_dtype, self.shape)


def assign_slot_offsets(rule: Any, nbytes: int, start: int) -> tuple[tuple[int, ...], int]:
    """Lay out the slots of `rule`, `nbytes` each, from offset `start`. Return their offsets and the end offset."""
    stride = -(-nbytes // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
    if stride and stride % _PAGE_BYTES == 0:
        stride += 5 * CACHE_LINE_BYTES  # Slots at a multiple of the page size would map to the same cache sets.
    is_present = [True, *(slot in rule.slots for slot in rule.SLOTS)] if rule else [True]
    slot_offsets = [
        start + sum(is_present[:slot_index]) * stride if has_slot else ABSENT
        for slot_index, has_slot in enumerate(is_present)
    ]
    return (*slot_offsets, *[ABSENT] * (SLOT_COUNT - len(slot_offsets))), start + sum(is_present) * stride


class Schema:
    """Schemas are interned and compared by identity, so sessions with the same tensors and groups share their plans."""

    _instances: ClassVar[WeakValueDictionary[Hashable, Schema]] = WeakValueDictionary()

    def __init__(self, parameters: tuple[TensorSpec, ...], groups: tuple[Group, ...]) -> None:
        self.parameters, self.groups = parameters, groups
        self.rules = tuple(group.rule for group in groups)
        self.tensors: dict[str, Tensor] = {}
        self.buffer_bytes = self.nbytes = 0
        # The dense `ExecutionPlan`s, with capacity for at least 16 that cover every tensor, unless the schema is huge.
        self.plans: LRUCache[Hashable, Any] = LRUCache(min(1024 + 16 * len(parameters), DEFAULT_CAPACITY))
        group_indices = validation.get_group_indices(parameters, groups)
        for schema_index, (_, name, dtype, shape) in enumerate(parameters):
            if name in self.tensors:
                raise InvalidArgument(f"parameter {quote(name)} is given more than once", "REPEATED_NAME")
            group_index = group_indices.get(name, ABSENT)
            rule = groups[group_index].rule if dtype in FLOATS else None
            nbytes = math.prod(shape) * (get_state_dtype(dtype) if rule else dtype).itemsize
            slot_offsets, self.buffer_bytes = assign_slot_offsets(rule, nbytes, self.buffer_bytes)
            self.tensors[name] = Tensor(schema_index, name, dtype, shape, group_index, rule, slot_offsets)
            self.nbytes += nbytes * (SLOT_COUNT - slot_offsets.count(ABSENT))

    @classmethod
    def get_or_create(
        cls, parameters: Sequence[TensorSpec], groups: Sequence[Group], default_rule: Rule | None = None
    ) -> Schema:
        """Return the interned schema of `parameters` and `groups`. `default_rule` applies to parameters in no group."""
        if default_rule is not None:
            grouped_names = {name for group in groups for name in group.names or ()}
            if names := tuple(entry.name for entry in parameters if entry.name not in grouped_names):
                groups = (*groups, Group(names, default_rule))
        key = tuple(parameters), tuple(groups)
        if (schema := cls._instances.get(key)) is None:
            schema = cls._instances[key] = cls(*key)
        return schema

    @cached_property
    def tensor_list(self) -> list[Tensor]:
        return list(self.tensors.values())

    def find(self, names: Sequence[str]) -> list[Tensor]:
        validation.check_known_names(names, self.tensors)
        return [self.tensors[name] for name in names]
