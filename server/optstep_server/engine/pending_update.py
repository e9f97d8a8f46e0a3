"""A change to a store in two phases: prepare, which can fail and changes nothing, and commit, which cannot fail."""

import math
from collections.abc import Sequence

from optstep.tensors.layout import Array, Layout, PackedTensors
from optstep_server.engine.dense_update import DenseUpdate
from optstep_server.engine.execution_plan import ExecutionPlan, ReplySelection
from optstep_server.engine.sparse_update import SparseRead, SparseUpdate
from optstep_server.engine.step_options import JournaledCoefficients, StepOptions
from optstep_server.engine.tensor_store import TensorStore
from optstep_server.engine.tensor_update import TensorUpdate

NO_STEP_OPTIONS = StepOptions(())


def _create_tensor_updates(
    store: TensorStore, plan: ExecutionPlan, request: PackedTensors, reply: PackedTensors, measures_norm: bool
) -> list[TensorUpdate]:
    """Select the `TensorUpdate` implementation for each tensor of `plan`."""
    updates: list[TensorUpdate] = [DenseUpdate(store, plan, request, reply, measures_norm)] if plan.tensors else []
    for access in plan.sparse:
        if access.has_gradient:
            updates.append(SparseUpdate(store, access, request, reply))
        elif access.is_in_reply:
            updates.append(SparseRead(store, access.tensor, request, reply))
    return updates


class PendingUpdate:
    """An uncommitted change to `store`. A store can have only one at a time, because all write to its back buffer.

    Dense gradients need not have arrived at construction, unless the step is clipped: see `advance`.
    The reply is written to `reply_buffer` if that is large enough, and to a new buffer otherwise.
    `measures_norm` enables `get_gradient_norm`.
    """

    def __init__(
        self,
        store: TensorStore,
        plan: ExecutionPlan,
        request: PackedTensors,
        step_options: StepOptions | JournaledCoefficients = NO_STEP_OPTIONS,
        reply_buffer: Array | None = None,
        measures_norm: bool = False,
    ) -> None:
        self.store, self.plan, self.request = store, plan, request
        if reply_buffer is None or len(reply_buffer) < plan.reply.nbytes:
            self.reply = PackedTensors.allocate(plan.reply)
        else:
            self.reply = PackedTensors(plan.reply, reply_buffer[: plan.reply.nbytes])
        self.computed_element_count = 0
        # The coefficient rows by group index and step count, for the journal.
        self.coefficient_rows: dict[tuple[int, int], Sequence[float]] = {}
        self._tensor_updates = _create_tensor_updates(store, plan, request, self.reply, measures_norm)
        self._step_options = step_options
        self._compute_coefficients = step_options.resolve_coefficients(self.compute_squared_norm)

    def advance(self, element_count: int, reply_shift: int = 0) -> None:
        """Compute the plan's first `element_count` elements, while the rest of the request is still arriving.

        Their part of the reply is written `reply_shift` bytes before its offset. See `IncrementalConsumer.advance`.
        """
        for update in self._tensor_updates:
            update.advance(self._get_coefficients, element_count, reply_shift)
        self.computed_element_count = max(self.computed_element_count, element_count)

    def finish(self) -> PendingUpdate:
        """Compute the remaining values and the reply. Raises InvalidArgument if an input or result is not finite."""
        for update in self._tensor_updates:
            update.prepare(self._get_coefficients)
            update.write_reply()
        self.computed_element_count = self.plan.element_count
        return self

    def commit(self) -> None:
        """Make the new values current. `finish` must have succeeded."""
        for update in self._tensor_updates:
            update.commit()

    def compute_squared_norm(self) -> float:
        """Return the squared L2 norm of the gradients that clipping applies to."""
        return sum(update.squared_norm() for update in self._tensor_updates)

    def get_gradient_norm(self) -> float:
        """Return the L2 norm of the gradients before `clip_norm`. `finish` must have succeeded."""
        assert isinstance(self._step_options, StepOptions)
        squared_norm = 0.0
        for update in self._tensor_updates:
            squared_norm += update.get_measured_squared_norm()
        return math.sqrt(squared_norm) * self._step_options.pre_clip_scale

    def _get_coefficients(self, group_index: int, step_count: int) -> Sequence[float]:
        key = group_index, step_count
        row = self.coefficient_rows[key] = self.coefficient_rows.get(key) or self._compute_coefficients(*key)
        return row


def compute_squared_norm(store: TensorStore, plan: ExecutionPlan, request: PackedTensors) -> float:
    """Return the squared L2 norm of the gradients in `request` that clipping applies to."""
    return PendingUpdate(store, plan, request).compute_squared_norm()


def read_reply(store: TensorStore, layout: Layout, selection: ReplySelection, request: PackedTensors) -> PackedTensors:
    """Return the reply for `layout` and `selection` from the current values. `request` supplies only row indices."""
    plan = ExecutionPlan.get_or_create(store.schema, layout, selection, changes=False)
    return PendingUpdate(store, plan, request).finish().reply
