"""A request to create a session: its validation, the initial state, and the comparison with an existing session."""

from collections.abc import Mapping
from dataclasses import dataclass

from optstep import validation
from optstep.errors import AlreadyExists, InvalidArgument, quote
from optstep.rules import Momentum
from optstep.settings import Settings
from optstep.tensors.layout import Layout, PackedTensors
from optstep.tensors.types import Initializer
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.engine.gradient_accumulator import ROUND_PREFIX
from optstep_server.engine.initializers import initialize_tensor
from optstep_server.engine.pending_update import PendingUpdate
from optstep_server.engine.schema import Schema
from optstep_server.sessions.aggregation.traits import get_aggregation_traits
from optstep_server.sessions.history import get_highest_step_count
from optstep_server.sessions.membership import ANONYMOUS_WORKER, Worker
from optstep_server.sessions.state import SessionState


@dataclass
class CreationRequest:
    schema: Schema
    settings: Settings
    initializers: Mapping[str, Initializer]
    step_id: str
    round_metadata: str
    velocity_only: bool = False
    steps: int | None = None
    worker: Worker = ANONYMOUS_WORKER

    def validate(self, layout: Layout) -> None:
        if not self.schema.tensors:
            raise InvalidArgument("a session needs at least one parameter")
        if self.round_metadata and not get_aggregation_traits(self.settings).stores_open_round:
            raise InvalidArgument("the export holds pushes in an open round, so its session must be Buffered too")
        if self.velocity_only and (self.settings.aggregation or list(map(type, self.schema.rules)) != [Momentum]):
            raise InvalidArgument("a session that only keeps velocity has one Momentum rule, and no aggregation")
        entries = [
            entry for entry in layout.entries if not (self.round_metadata and entry.role.startswith(ROUND_PREFIX))
        ]
        ExecutionPlan.get_or_create(self.schema, Layout.from_specs(entries))

    def initialize_state(self, state: SessionState, request: PackedTensors) -> None:
        state.created_by, state.velocity_only = self.step_id, self.velocity_only
        for name, initializer in self.initializers.items():
            initialize_tensor(name, state.store.get_slot(self.schema.tensors[name], 0).reshape(-1), initializer)
        if self.round_metadata and state.accumulator:
            arrays = request.to_dict()
            state.accumulator.restore(self.round_metadata, arrays)
            request = PackedTensors.from_arrays(
                {key: array for key, array in arrays.items() if not key[0].startswith(ROUND_PREFIX)}
            )
        PendingUpdate(state.store, ExecutionPlan.get_or_create(self.schema, request.layout), request).finish().commit()
        state.history.steps = get_highest_step_count(state.store) if self.steps is None else self.steps
        if self.worker.name and state.traits.tracks_workers:
            state.apply(state.prepare_join(self.worker))

    def check_existing_session(self, state: SessionState, *, exist_ok: bool) -> bool:
        """Return whether an earlier attempt of this call created `state`. Raises if the call cannot use the session."""
        if self.step_id and state.created_by == self.step_id:
            return True
        message = f"session {quote(state.session_id)} already exists"
        if not exist_ok:
            raise AlreadyExists(f"{message}; open it, delete it, or choose another ID")
        if state.velocity_only != self.velocity_only:
            session_kind = "only keeps velocity" if state.velocity_only else "keeps its own parameters"
            raise AlreadyExists(f"{message}, and {session_kind}", "SESSION_DIFFERS")
        existing = state.store.schema.parameters, state.settings
        validation.check_same_session(state.session_id, *existing, self.schema.parameters, self.settings)
        return False
