"""The weighted sum of a round's pushes. Its memory does not grow with the number of pushes."""

import json
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from optstep.errors import InvalidArgument
from optstep.options import make_integer_validator, validate_positive
from optstep.rules import Average
from optstep.settings import Group
from optstep.tensors.cache import cache_per_instance
from optstep.tensors.layout import EMPTY_TENSORS, GRADIENT, PARAMETER, ROWS, Array, Key, Layout, PackedTensors
from optstep_server.engine import sparse_update
from optstep_server.engine.contributions import ANONYMOUS_CONTRIBUTION, Contribution, RoundContributions
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.engine.pending_update import NO_STEP_OPTIONS, PendingUpdate
from optstep_server.engine.schema import Schema, Tensor, assign_slot_offsets
from optstep_server.engine.step_options import RuleOverride, StepOptions, resolve_step_rules
from optstep_server.engine.tensor_store import TensorStore
from optstep_server.engine.tensor_update import build_non_finite_error
from optstep_server.rules.formulas import WeightedSum
from optstep_server.rules.sparse_kernel import coalesce_rows

# In a snapshot or an export, the roles of the round's tensors start with this prefix.
ROUND_PREFIX = "round."
_OPTIMIZED_GROUP, _AVERAGED_GROUP, _STORED_GROUP = range(3)


@cache_per_instance
def get_accumulator_schema(schema: Schema) -> Schema:
    """Return the schema of the sums. They are contiguous, so that one buffer can be the request of the round's step."""
    names: list[list[str]] = [[], [], []]
    for tensor in schema.tensor_list:
        if tensor.rule is None:
            names[_STORED_GROUP].append(tensor.name)
        else:
            names[_AVERAGED_GROUP if isinstance(tensor.rule, Average) else _OPTIMIZED_GROUP].append(tensor.name)
    tensors = schema.find([name for group in names for name in group])
    layout = Layout(tuple(tensor.get_spec(PARAMETER)._replace(dtype=tensor.slot_dtype) for tensor in tensors))
    rules = WeightedSum(), WeightedSum(), None
    sums = Schema(layout.entries, tuple(map(Group, names, rules, strict=True)))  # type: ignore[arg-type]
    for (name, tensor), offset in zip(sums.tensors.items(), layout.offsets, strict=False):
        sums.tensors[name] = tensor._replace(slot_offsets=(offset, *tensor.slot_offsets[1:]))
    _, sums.buffer_bytes = assign_slot_offsets(None, layout.nbytes, 0)
    return sums


@cache_per_instance
def _get_request_layout(schema: Schema, first: int, last: int) -> Layout:
    """Return the layout of a request that consists of the sums at indices `first` to `last`, inclusive."""
    return Layout.from_specs(
        tensor.get_spec(PARAMETER if tensor.group_index == _STORED_GROUP else GRADIENT)
        for tensor in schema.tensor_list[first : last + 1]
    )


class _RowSums:
    """The sparse gradients of one tensor. They are merged only when the row count has doubled, so that the amortized
    cost of a push is constant."""

    def __init__(self) -> None:
        self._gradients: list[tuple[Array, Array]] = []
        self._unmerged_row_count = 0

    def compact(self) -> _RowSums:
        if self._gradients and self._unmerged_row_count > len(self._gradients[0][0]):
            self.merge()
        return self

    def add(self, indices: Array, rows: Array) -> None:
        self._unmerged_row_count += len(indices) if self._gradients else 0
        self._gradients.append((indices, rows))

    def merge(self) -> tuple[Array, Array]:
        if len(self._gradients) > 1:
            indices, rows = map(np.concatenate, zip(*self._gradients, strict=True))
            self._gradients, self._unmerged_row_count = [coalesce_rows(indices, rows, rows.dtype)[:2]], 0
        return self._gradients[0]


class GradientAccumulator:
    """Adds each push as a `PendingUpdate` of a store of sums, so that a rejected push leaves the sums unchanged."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._sums = TensorStore(get_accumulator_schema(schema))
        self._is_averaged = np.array(
            [tensor.group_index == _AVERAGED_GROUP for tensor in self._sums.schema.tensor_list]
        )
        self._weights = np.zeros(len(schema.tensors))  # Per tensor, the total weight of its dense gradients.
        self._rows: dict[str, _RowSums] = {}
        self.pushes = 0
        self.weight = 0.0
        self.step_options: StepOptions | None = None  # Those of the first push.
        self.contributions = RoundContributions()
        # The sums for one push whose gradients are still arriving, and its weight. Any other use of the sums resets it.
        self._early_sums: tuple[PendingUpdate, float] | None = None

    def clear(self) -> None:
        self._early_sums = None
        # If all sums start in buffer 0, pushes that contain every tensor keep them in one buffer.
        self._sums.steps[:] = self._sums.buffer_indices[:] = self._weights[:] = 0
        self._rows, self.pushes, self.weight, self.step_options = {}, 0, 0.0, None
        self.contributions = RoundContributions()

    def count_sums_except(self, tensor_indices: Array) -> int:
        """Return the number of tensors that have a sum, besides those at `tensor_indices` in the session's schema."""
        names = {self._sums.schema.tensor_list[index].name for index in np.flatnonzero(self._weights).tolist()}
        return len(
            names.union(self._rows) - {self._schema.tensor_list[index].name for index in tensor_indices.tolist()}
        )

    def discard(self, tensor_indices: Array, clears_round: bool | None = None) -> None:
        """Remove the sums at `tensor_indices` in the session's schema.

        If no sums remain, clear the round. A shard cannot tell that, so it passes `clears_round`.
        """
        self._early_sums = None
        if clears_round is None:
            clears_round = len(tensor_indices) > 0 and not self.count_sums_except(tensor_indices)
        for index in tensor_indices.tolist():
            tensor = self._sums.schema.tensors[self._schema.tensor_list[index].name]
            self._weights[tensor.schema_index] = self._sums.steps[tensor.schema_index] = 0
            self._rows.pop(tensor.name, None)
        if clears_round:
            self.clear()

    def _get_sum_view(self, tensor: Tensor, buffer_index: int) -> Array:
        return np.ndarray(
            tensor.shape, tensor.dtype, self._sums.memory.reshape(2, -1)[buffer_index], tensor.slot_offsets[0]
        )

    def _create_update(self, request: PackedTensors, weight: float, scale: float) -> PendingUpdate:
        plan = ExecutionPlan.get_or_create(self._sums.schema, request.layout)
        return PendingUpdate(self._sums, plan, request, StepOptions((WeightedSum(weight * scale), WeightedSum(weight))))

    def _erase_back_buffers(self, plan: ExecutionPlan) -> None:
        """The first push of a later round multiplies either buffer by zero, so neither may keep NaN or infinity."""
        for tensor in plan.tensors:
            self._get_sum_view(tensor, 1 - self._sums.buffer_indices[tensor.schema_index])[...] = 0

    def begin_early_sums(self, request: PackedTensors, weight: float) -> None:
        """Start to add the dense `request` while it arrives, unless another has started. `prepare` continues this."""
        self._early_sums = self._early_sums or (self._create_update(request, weight, 1.0), weight)

    def advance_early_sums(self, request: PackedTensors, received_bytes: int) -> None:
        """Add the first `received_bytes` of `request`, if its early sums are valid. No other method may be running."""
        if self._early_sums and (update := self._early_sums[0]).request is request:
            try:
                update.advance(update.plan.get_computable_prefix(received_bytes)[0])
            except InvalidArgument:  # `prepare` raises it again.
                self._early_sums = None
                self._erase_back_buffers(update.plan)

    def cancel_early_sums(self, request: PackedTensors) -> None:
        if (early_sums := self._early_sums) and early_sums[0].request is request:
            self._early_sums = None

    def prepare(
        self,
        request: PackedTensors,
        weight: float,
        scale: float,
        step_options: StepOptions,
        contribution: Contribution = ANONYMOUS_CONTRIBUTION,
    ) -> Callable[[], None]:
        """Validate a push and compute the new sums. Return their commit function.

        `scale` is the factor for the push's staleness and for `clip_push_norm`.
        """
        self.contributions.check(contribution)
        schema, rows = self._sums.schema, []
        if ROWS in request.layout.roles:
            sparse_tensors = {entry.name: schema.tensors[entry.name] for entry in request.layout.filter_by_role(ROWS)}
            for name, tensor in sparse_tensors.items():
                sums = self._rows.get(name, _RowSums()).compact()
                rows.append((name, sums, _compute_weighted_rows(tensor, request, weight * scale)))
            request = PackedTensors.from_arrays(
                {key: array for key, array in request.to_dict().items() if key[1] not in sparse_tensors}
            )
        early_sums, self._early_sums = self._early_sums, None
        if early_sums and early_sums[0].request is request and (early_sums[1], 1.0) == (weight, scale):
            update = early_sums[0]
        else:
            update = self._create_update(request, weight, scale)
        try:
            update.finish()
        except InvalidArgument:
            self._erase_back_buffers(update.plan)
            raise

        def commit() -> None:
            update.commit()
            self._weights[update.plan.jobs["schema_index"]] += weight
            for name, sums, gradient in rows:
                self._rows.setdefault(name, sums).add(*gradient)
            self.contributions.add(contribution, weight)
            self.pushes += 1
            self.weight += weight
            self.step_options = self.step_options or step_options

        return commit

    def build_step_request(self) -> tuple[PackedTensors, StepOptions]:
        """Return the request and options of the round's step. An omitted gradient counts as zero.

        The request may be a view of the accumulator's memory, valid until the next push. The sums are not cleared.
        """
        self._early_sums = None
        step_options = (self.step_options or NO_STEP_OPTIONS)._replace(pre_clip_scale=1 / (self.weight or 1))
        tensor_indices, tensors = np.flatnonzero(self._weights), self._sums.schema.tensors
        rows = {name: sums.merge() for name, sums in self._rows.items()}
        mixed_rows = {name: rows.pop(name) for name in list(rows) if self._weights[tensors[name].schema_index]}
        dense = self._pack_gradients(tensor_indices, mixed_rows) if len(tensor_indices) else EMPTY_TENSORS
        if not rows and len(dense.layout.entries) == len(tensor_indices):
            return dense, step_options
        arrays = {key: array for key, array in dense.to_dict().items() if self._weights[tensors[key[1]].schema_index]}
        for name, (indices, sums) in rows.items():
            arrays[GRADIENT, name], arrays[ROWS, name] = sums.reshape(len(indices), *tensors[name].shape[1:]), indices
        return PackedTensors.from_arrays(arrays), step_options

    def _pack_gradients(self, tensor_indices: Array, rows: Mapping[str, tuple[Array, Array]]) -> PackedTensors:
        """Copy the aggregated gradient of each tensor in `tensor_indices` into the same half of the double buffer.

        Return a contiguous view from the first of those tensors to the last. Most sums need no copy. Where the
        gradient differs from the sum (an average, or a dense sum plus `rows`), the sum stays in the other half.
        """
        store, schema = self._sums, self._sums.schema
        first, last = int(tensor_indices[0]), int(tensor_indices[-1])
        buffer_index = int(store.buffer_indices[first])
        needs_copy = self._is_averaged | (store.buffer_indices != buffer_index)
        needs_copy[[schema.tensors[name].schema_index for name in rows]] = True
        for index in tensor_indices[needs_copy[tensor_indices]].tolist():
            tensor = schema.tensor_list[index]
            value, total = self._get_sum_view(tensor, buffer_index), self._get_sum_view(tensor, 1 - buffer_index)
            if store.buffer_indices[index] == buffer_index:
                total[...] = value
                store.buffer_indices[index] ^= 1
            value[...] = total / float(self._weights[index]) if tensor.group_index == _AVERAGED_GROUP else total
            if tensor.name in rows:
                indices, sums = rows[tensor.name]
                value[indices] += sums.reshape(len(indices), *tensor.shape[1:])
        layout = _get_request_layout(schema, first, last)
        start = buffer_index * schema.buffer_bytes + schema.tensor_list[first].slot_offsets[0]
        return PackedTensors(layout, store.memory[start : start + layout.nbytes])

    def record(self) -> str:
        """Return the round's metadata as JSON, for `restore`, or an empty string if the round is empty."""
        if self.step_options is None:
            return ""
        pairs = zip(self._sums.schema.tensors, self._weights.tolist(), strict=True)
        weights = {name: weight for name, weight in pairs if weight}
        totals = {"pushes": self.pushes, "weight": self.weight, "weights": weights}
        return json.dumps(totals | self.step_options.to_json() | self.contributions.to_json())

    def arrays(self) -> Iterator[tuple[Key, Array]]:
        for index in np.flatnonzero(self._weights).tolist():
            tensor = self._sums.schema.tensor_list[index]
            yield (f"{ROUND_PREFIX}sum", tensor.name), self._sums.get_slot(tensor, 0)
        for name, sums in self._rows.items():
            indices, rows = sums.merge()
            yield (f"{ROUND_PREFIX}indices", name), indices
            yield (f"{ROUND_PREFIX}rows", name), rows

    def restore(self, record: str, arrays: Mapping[Key, Array]) -> None:
        """Load a round from the results of `record` and `arrays`. A client can supply both, so validate them."""
        tensors = self._sums.schema.tensors
        try:
            values = json.loads(record)
            saved = StepOptions.from_json(values)
            clip_norm = None if saved.clip_norm is None else validate_positive("clip_norm", saved.clip_norm)
            overrides = [rule and RuleOverride(type(rule).__name__, rule.__dict__) for rule in saved.rules]
            self.step_options = StepOptions(resolve_step_rules(self._schema.rules, overrides, None), clip_norm)
            self.pushes = make_integer_validator(1)("pushes", values["pushes"])
            self.weight = validate_positive("weight", values["weight"])
            self.contributions.restore(values)
            for name, weight in values["weights"].items():
                self._sums.restore(PARAMETER, name, arrays[f"{ROUND_PREFIX}sum", name])
                index = tensors[name].schema_index
                self._weights[index], self._sums.steps[index] = validate_positive("weight", weight), 1
            for (role, name), indices in arrays.items():
                if role == f"{ROUND_PREFIX}indices":
                    rows = arrays[f"{ROUND_PREFIX}rows", name].reshape(len(indices), *tensors[name].shape[1:])
                    request = PackedTensors.from_arrays({(GRADIENT, name): rows, (ROWS, name): indices})
                    self.step_options.check(ExecutionPlan.get_or_create(self._schema, request.layout))
                    self._rows.setdefault(name, _RowSums()).add(
                        *sparse_update.coalesce_gradient(tensors[name], request)[:2]
                    )
            for (_, name), array in self.arrays():
                if tensors[name].group_index != _STORED_GROUP and not np.isfinite(array).all():
                    raise ValueError(f"the sum of {name} is not finite")
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise InvalidArgument(f"the record of the open round does not fit the session: {error!r:.200}") from None


def _compute_weighted_rows(tensor: Tensor, request: PackedTensors, factor: float) -> tuple[Array, Array]:
    indices, sums, _ = sparse_update.coalesce_gradient(tensor, request)
    if not (np.abs(sums) <= WeightedSum.MAX_GRADIENT).all():
        raise build_non_finite_error(tensor, request)
    sums *= factor
    return indices, sums
