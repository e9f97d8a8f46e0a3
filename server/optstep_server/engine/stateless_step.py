"""A step without a session: the request contains the parameters and state, and the reply returns them."""

from collections.abc import Hashable, Sequence

from optstep.rules import Rule
from optstep.settings import Group
from optstep.tensors.cache import LRUCache
from optstep.tensors.layout import EMPTY_LAYOUT, EMPTY_TENSORS, GRADIENT, PARAMETER, ROWS, Layout, PackedTensors
from optstep_server.engine.execution_plan import SELECT_ALL, ExecutionPlan, ReplySelection
from optstep_server.engine.pending_update import PendingUpdate, read_reply
from optstep_server.engine.schema import Schema
from optstep_server.engine.step_options import StepOptions
from optstep_server.engine.tensor_store import TensorStore

# No session references the schema of a stateless call, so a server keeps it and its plans alive in one of these.
type SchemaCache = LRUCache[Hashable, Schema]


def _get_rule_signature(rule: Rule | None) -> object:
    """Return the properties of `rule` that a schema depends on. Calls that differ only in, say, `lr` share a plan."""
    return rule and (type(rule), rule.slots, getattr(rule, "initial_accumulator_value", 0))


class StatelessStep:
    """The constructor validates `layout` before the tensors arrive. `state` is the name of the state to return."""

    def __init__(
        self,
        schema_cache: SchemaCache,
        layout: Layout,
        groups: Sequence[Group],
        default_rule: Rule | None,
        clip_norm: float | None,
        state: str | None,
    ) -> None:
        key = layout, _get_rule_signature(default_rule), *[(names, _get_rule_signature(rule)) for names, rule in groups]
        if (schema := schema_cache.get(key)) is None:
            schema = Schema.get_or_create(layout.filter_by_role(PARAMETER), groups, default_rule)
            schema_cache.put(key, schema, len(layout.entries))
        self._schema, self._selection = schema, ReplySelection(of=SELECT_ALL, state=state)
        self._step_options = StepOptions((*[group.rule for group in groups], default_rule), clip_norm)
        self._is_sparse = ROWS in layout.roles
        self._plan = ExecutionPlan.get_or_create(schema, EMPTY_LAYOUT if self._is_sparse else layout, self._selection)
        self.work = self._plan.work + layout.nbytes * self._is_sparse
        self.reply = self._plan.reply
        self.scratch = (layout.nbytes + 2 * schema.buffer_bytes) * self._is_sparse

    def run(self, request: PackedTensors) -> PackedTensors:
        if not self._is_sparse:
            store = TensorStore(self._schema, stateless=True)
            return PendingUpdate(store, self._plan, request, self._step_options).finish().reply
        # A sparse update gathers rows from a store, so load the parameters and state first, and then step.
        store, arrays = TensorStore(self._schema), request.to_dict()
        for is_step in (False, True):
            partial_request = PackedTensors.from_arrays(
                {key: array for key, array in arrays.items() if (key[0] in (GRADIENT, ROWS)) == is_step}
            )
            self._step_options.check(plan := ExecutionPlan.get_or_create(self._schema, partial_request.layout))
            PendingUpdate(store, plan, partial_request, self._step_options).finish().commit()
        return read_reply(store, EMPTY_LAYOUT, self._selection, EMPTY_TENSORS)
