"""A momentum step whose velocity the server keeps: a session step whose request includes the parameters."""

from optstep.errors import Conflict, InvalidArgument, NotFound, quote
from optstep.rules import Momentum
from optstep.settings import Settings
from optstep.tensors.layout import EMPTY_TENSORS, PARAMETER, VELOCITY, Layout, PackedTensors
from optstep_server.engine.execution_plan import ExecutionPlan, ReplySelection
from optstep_server.engine.pending_update import PendingUpdate
from optstep_server.engine.schema import Schema
from optstep_server.engine.step_options import StepOptions
from optstep_server.sessions.deduplication import Guard
from optstep_server.sessions.registry import Registry
from optstep_server.sessions.session import Session
from optstep_server.sessions.state import SessionState
from optstep_server.sessions.state_machine import Result

_REPLY_SELECTION = ReplySelection(of=PARAMETER, state=VELOCITY)


class VelocityStep:
    """The constructor validates the request before its tensors arrive."""

    def __init__(
        self,
        registry: Registry,
        session_id: str,
        layout: Layout,
        rule: Momentum,
        create_if_missing: bool,
        ttl: float | None,
    ) -> None:
        if VELOCITY in layout.roles:
            raise InvalidArgument(
                "give a velocity or a session_id, not both: with a session, the server keeps the velocity"
            )
        self._registry, self._session_id, self._step_options = registry, session_id, StepOptions((rule,))
        self._ttl = ttl
        self.session = registry.find_session(session_id)
        if self.session:
            self._plan = self._check_session(self.session, layout)
        elif not create_if_missing:
            raise self._build_not_found_error()
        elif PARAMETER not in layout.roles:
            raise InvalidArgument("a session needs at least one parameter")
        else:
            self._plan = ExecutionPlan.get_or_create(
                Schema.get_or_create(layout.filter_by_role(PARAMETER), (), rule), layout, _REPLY_SELECTION
            )
            registry.check_capacity(session_id, self._plan.schema, Settings(ttl=self._ttl))
        self.reply_layout = self._plan.reply

    def _build_not_found_error(self) -> NotFound:
        return NotFound(
            f"there is no session {quote(self._session_id)}, so no velocity is kept under that ID. "
            "To start with zero velocity, set create_if_missing (in Python: call "
            "delete_session with missing_ok=True first)"
        )

    def _check_session(self, session: Session, layout: Layout) -> ExecutionPlan:
        if not session.state.velocity_only:
            raise Conflict(
                f"session {quote(self._session_id)} keeps its own parameters, which this call would overwrite; "
                "step it instead",
                "WRONG_SESSION_KIND",
            )
        plan = session.machine.get_plan(layout, _REPLY_SELECTION)
        for entry in plan.converted_specs:
            stored_dtype = plan.schema.tensors[entry.name].dtype
            raise InvalidArgument(
                f"{entry} is {entry.dtype}, but was {stored_dtype} in the session's first step", "BAD_DTYPE"
            )
        return plan

    async def run(self, guard: Guard, request: PackedTensors) -> tuple[Session, Result]:
        session, reply = self.session, EMPTY_TENSORS
        if session is None:
            if guard.incarnation or guard.seen_version or guard.expected_version:
                raise self._build_not_found_error()

            def apply_first_step(state: SessionState) -> None:
                # This runs before the session is registered or stored, so a rejected step creates no session.
                nonlocal reply
                state.velocity_only = True
                update = PendingUpdate(state.store, self._plan, request, self._step_options)
                state.apply(state.prepare_update(update, [guard.step_digest]))
                reply = update.reply

            session, created = await self._registry.create_session(
                self._session_id, self._plan.schema, Settings(ttl=self._ttl), apply_first_step
            )
            if created:
                return session, Result(reply, 1, 1, steps=1)
            self._check_session(session, request.layout)
        previous_ttl = session.state.settings.ttl
        try:
            return session, await session.step_with_parameters(
                guard, request, _REPLY_SELECTION, self._step_options, self._ttl
            )
        finally:
            if self._ttl is not None and self._ttl != previous_ttl:
                self._registry.expiry.reschedule(session)
