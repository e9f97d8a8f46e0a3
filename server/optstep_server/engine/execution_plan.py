"""Validates a request's layout against a schema and translates it into kernel jobs. The result is cached."""

import math
from bisect import bisect_right
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from optstep import validation
from optstep.rules import Average
from optstep.tensors.cache import LRUCache
from optstep.tensors.layout import (
    BFLOAT16,
    FLOAT32,
    GRADIENT,
    MASTER,
    PARAMETER,
    ROWS,
    STEP,
    Array,
    Dtype,
    Layout,
    TensorSpec,
)
from optstep_server.engine.schema import Schema, Tensor
from optstep_server.rules import elementwise_loops
from optstep_server.rules.dense_kernel import (
    ABSENT,
    GRADIENT_OPERAND,
    JOB,
    OPERAND_COUNT,
    PARAMETER_OPERAND,
    STEP_OPERAND,
)
from optstep_server.rules.dtype_conversion import BF16, DTYPE_CODES, F32, RAW

SELECT_ALL = "*"
_OPERAND_INDICES = {PARAMETER: PARAMETER_OPERAND, STEP: STEP_OPERAND, GRADIENT: GRADIENT_OPERAND}


class ReplySelection(NamedTuple):
    """The contents of a reply. For a tensor with row indices in the request, it has only those rows."""

    names: tuple[str, ...] = ()
    of: str | None = None  # Before `names`: each tensor that has this role in the request, or all with SELECT_ALL.
    parameters: bool = True
    state: str | None = None  # The name of the state to include, or SELECT_ALL.
    rows: bool = False  # After `names`: each tensor that has row indices in the request.
    bfloat16: bool = False  # Whether to send optimized float32 parameters as bfloat16.


NO_REPLY = ReplySelection()


class SparseAccess(NamedTuple):
    """A tensor that has row indices in the request."""

    tensor: Tensor
    has_gradient: bool
    is_in_reply: bool


class ExecutionPlan:
    """The kernel jobs and the reply layout for one request layout. If `changes` is False, the plan only reads.

    `work` estimates the cost in dense elements, and `scratch` is the temporary memory in bytes.
    """

    # Each number of rows is a different layout, so one table can need thousands of plans. To bound their memory
    # whatever the number of sessions, plans with row indices share this cache instead of using `Schema.plans`.
    _sparse_plans: ClassVar[LRUCache[Hashable, ExecutionPlan]] = LRUCache()

    def __init__(self, schema: Schema, layout: Layout, selection: ReplySelection, changes: bool) -> None:
        self.schema, self.layout = schema, layout
        row_specs = {entry.name: entry for entry in layout.filter_by_role(ROWS)}
        inputs: dict[str, dict[str, tuple[int, Dtype]]] = {}
        tensors = schema.find([entry.name for entry in layout.entries])
        for entry, tensor, offset in zip(layout.entries, tensors, layout.offsets, strict=False):
            slots = None if tensor.rule is None else tensor.slots
            validation.check_tensor_spec(entry, tensor.get_spec(PARAMETER), slots, row_specs.get(entry.name))
            if changes and entry.name not in row_specs:
                inputs.setdefault(entry.name, {})[entry.role] = offset, entry.dtype

        self.reply = _build_reply_layout(schema, layout, selection, row_specs)
        outputs: dict[str, dict[str, int]] = {}
        for entry, offset in zip(self.reply.entries, self.reply.offsets, strict=False):
            if entry.name not in row_specs:
                outputs.setdefault(entry.name, {})[entry.role] = offset

        self.tensors = schema.find(list({**inputs, **outputs}))
        # The schema indices of the whole tensors whose weights or state the request changes.
        self.dense_written_indices = np.array([schema.tensors[name].schema_index for name in inputs], np.int64)
        self.jobs = np.array(
            [
                build_job(tensor, inputs.get(tensor.name, {}), outputs.get(tensor.name, {}), selection.bfloat16)
                for tensor in self.tensors
            ],
            JOB,
        )
        self.jobs["start"] = self.jobs["element_count"].cumsum() - self.jobs["element_count"]
        self.element_count = int(self.jobs["element_count"].sum())
        self.sparse = [
            SparseAccess(
                tensor,
                changes and (GRADIENT, tensor.name) in layout.index,
                (PARAMETER, tensor.name) in self.reply.index,
            )
            for tensor in schema.find(list(row_specs))
        ]
        # Coalescing and gathering one row costs about as much as updating 32 elements.
        row_count = sum(math.prod(entry.shape) for entry in row_specs.values())
        self.work = self.element_count + ((layout.nbytes + self.reply.nbytes) // 4 + 32 * row_count) * bool(row_specs)
        # A sparse step allocates the coalesced gradient, and the old and new rows of each slot.
        self.scratch = layout.nbytes * (1 + 2 * elementwise_loops.SLOT_COUNT) * bool(row_specs)
        parameters = [(entry, schema.tensors[entry.name]) for entry in layout.filter_by_role(PARAMETER)]
        self._parameter_count = len(parameters)
        # The optimized parameters that the request overwrites, and the parameters that it sends in another dtype.
        self.overwritten_names = [tensor.name for _, tensor in parameters if tensor.rule is not None]
        self.converted_specs = [entry for entry, tensor in parameters if entry.dtype != tensor.dtype]

    @classmethod
    def get_or_create(
        cls, schema: Schema, layout: Layout, selection: ReplySelection = NO_REPLY, changes: bool = True
    ) -> ExecutionPlan:
        key = schema, layout, selection, changes
        cache = cls._sparse_plans if ROWS in layout.roles else schema.plans
        if (plan := cache.get(key)) is None:
            plan = cls(*key)
            # An entry of the shared cache also keeps its schema alive.
            schema_size = len(schema.tensors) // 8 if plan.sparse else 0
            cache.put(key, plan, len(plan.tensors) + len(plan.sparse) + schema_size)
        return plan

    @cached_property
    def written_indices(self) -> Array:
        """The schema indices of the tensors whose weights the request changes."""
        names = {entry.name for entry in self.layout.entries if entry.role in (PARAMETER, GRADIENT, MASTER)}
        return np.array(sorted(self.schema.tensors[name].schema_index for name in names), np.int64)

    @cached_property
    def omitted_indices(self) -> Array:
        """The schema indices of the tensors that are not in the reply."""
        omitted = [tensor for tensor in self.schema.tensor_list if (PARAMETER, tensor.name) not in self.reply.index]
        return np.array([tensor.schema_index for tensor in omitted], np.int64)

    def get_computable_prefix(self, received_bytes: int) -> tuple[int, int]:
        """Return how many elements the first `received_bytes` of a request contain, and their size in the reply.

        The request must consist of parameters that have no rule, if any, followed by dense gradients.
        """
        entries, offsets, reply = self.layout.entries, self.layout.offsets, self.reply
        index = min(bisect_right(offsets, received_bytes), len(entries)) - 1
        if (reply_index := index - self._parameter_count) < 0:
            return 0, 0
        count = (received_bytes - offsets[index]) // entries[index].dtype.itemsize
        reply_bytes = 0
        if reply.entries:
            reply_bytes = reply.offsets[reply_index] + count * reply.entries[reply_index].dtype.itemsize
        return int(self.jobs["start"][index]) + count, reply_bytes


def build_job(
    tensor: Tensor, inputs: Mapping[str, tuple[int, Dtype]], outputs: Mapping[str, int], bfloat16: bool = False
) -> tuple[Any, ...]:
    """Return one JOB record. By role, `inputs` has offsets and dtypes in the request, and `outputs` reply offsets."""
    operand_indices = _OPERAND_INDICES | tensor.slots
    is_raw, has_gradient = tensor.rule is None, GRADIENT in inputs
    input_offsets, output_offsets = [ABSENT] * OPERAND_COUNT, [ABSENT] * OPERAND_COUNT
    input_dtypes = [RAW] * OPERAND_COUNT
    for role, (offset, dtype) in inputs.items():
        input_offsets[operand_indices[role]] = offset
        input_dtypes[operand_indices[role]] = RAW if is_raw else DTYPE_CODES.get(dtype, RAW)
    for role, offset in outputs.items():
        output_offsets[operand_indices[role]] = offset
    if is_raw:
        element_count, weight_limit = tensor.size * tensor.dtype.itemsize, 0.0
        slot_dtype, parameter_dtype, loop_address = RAW, RAW, 0
    else:
        element_count, weight_limit = tensor.size, tensor.weight_limit
        slot_dtype, parameter_dtype = DTYPE_CODES[tensor.slot_dtype], DTYPE_CODES[tensor.dtype]
        loop_address = elementwise_loops.get_loop_address(tensor.rule if has_gradient else None, slot_dtype)
    reply_dtype = BF16 if bfloat16 and parameter_dtype == F32 else parameter_dtype
    writes_store, is_clipped = bool(inputs), has_gradient and not isinstance(tensor.rule, Average)
    return (
        tensor.schema_index,
        tensor.group_index,
        0,  # ExecutionPlan sets `start` once it has all jobs.
        element_count,
        slot_dtype,
        parameter_dtype,
        reply_dtype,
        writes_store,
        loop_address,
        is_clipped,
        weight_limit,
        tensor.initial_state,
        tensor.slot_offsets,
        input_offsets,
        input_dtypes,
        output_offsets,
    )


def _build_reply_layout(
    schema: Schema, layout: Layout, selection: ReplySelection, row_specs: Mapping[str, TensorSpec]
) -> Layout:
    leading_names = (
        list(schema.tensors)
        if selection.of == SELECT_ALL
        else [entry.name for entry in layout.filter_by_role(selection.of or "")]
    )
    tensors = schema.find([*leading_names, *selection.names, *(row_specs if selection.rows else ())])
    entries = []
    for tensor in tensors:
        entry = tensor.get_spec(PARAMETER)
        if selection.bfloat16 and tensor.rule is not None and tensor.dtype == FLOAT32:
            entry = entry._replace(dtype=BFLOAT16)
        if tensor.name in row_specs:
            entries.append(entry._replace(shape=row_specs[tensor.name].shape + tensor.shape[1:]))
        elif selection.parameters:
            entries.append(entry)
    for tensor in tensors:
        if selection.state and tensor.rule is not None and tensor.name not in row_specs:
            entries += [
                tensor.get_spec(slot) for slot in (*tensor.slots, STEP) if selection.state in (slot, SELECT_ALL)
            ]
    return Layout.from_specs(entries)
