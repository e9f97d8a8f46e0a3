"""A session under concurrent calls. `Session.step` is the path that every push takes."""

import contextlib
import math
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from optstep.aggregation import Elastic, Sync
from optstep.errors import Conflict, Error, InvalidArgument, Unavailable, quote
from optstep.settings import Group, SessionInfo, Settings
from optstep.tensors.layout import EMPTY_TENSORS, Layout, PackedTensors
from optstep_server.engine.execution_plan import NO_REPLY, ExecutionPlan, ReplySelection
from optstep_server.engine.pending_update import NO_STEP_OPTIONS, PendingUpdate
from optstep_server.engine.schema import Schema
from optstep_server.engine.step_options import StepOptions
from optstep_server.sessions.aggregation.base import Push, PushResult
from optstep_server.sessions.aggregation.factory import create_aggregator
from optstep_server.sessions.aggregation.traits import changes_rounds
from optstep_server.sessions.commit_log import CommitLog
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.deduplication import Guard
from optstep_server.sessions.export_limits import check_exportable
from optstep_server.sessions.failures import flag_errors_as_applied
from optstep_server.sessions.history import Assignment
from optstep_server.sessions.membership import Worker
from optstep_server.sessions.records import ConfigureRecord, RegroupRecord, TtlRecord
from optstep_server.sessions.references import SessionReferences
from optstep_server.sessions.shard_records import PrepareRecord
from optstep_server.sessions.shards.coordinator import Coordinator
from optstep_server.sessions.shards.participant import Participant
from optstep_server.sessions.speculation import SpeculativeStep
from optstep_server.sessions.state import SessionState, estimate_memory_bytes
from optstep_server.sessions.state_machine import Result, StateMachine
from optstep_server.system.executor import THREADED_WORK, run_blocking

_SHARD_EXPIRY_DELAY_SECONDS = 1.0

type ReceiveGradients = Callable[[ExecutionPlan, SpeculativeStep], Awaitable[PackedTensors]]


class Session:
    """One session: its state, its commit log, and the aggregator that turns pushes into steps.

    Attributes:
        reserved_bytes: The bytes that the session has reserved in the server's memory account.
        active_call_count: The number of calls in progress. The session expires only while this is 0.
        last_used_time: The time on the context's clock at which the last call ended.
        close_error: The error that every call raises once the session is closed.
        participant: Set if the session is a shard, whose every change then goes through it.
        on_configured: Called after a change of settings.
    """

    def __init__(self, state: SessionState, log: CommitLog, context: ServerContext) -> None:
        self.log, self._context = log, context
        self.machine = StateMachine(state, log, context.clock)
        self.lock = self.machine.lock
        self.aggregator = create_aggregator(self.machine, context)
        self.reserved_bytes = estimate_memory_bytes(state.store.schema, state.settings)
        self.references = SessionReferences(context.reference_cache)
        self.active_call_count = 0
        self.last_used_time = context.clock()
        self.close_error: Error | None = None
        self.on_configured: Callable[[Session], None] = lambda _: None
        self.participant: Participant | None = None
        if shard := state.settings.shard:
            # With no reference cycle, a deleted session's memory is freed at once.
            self.participant = (Participant if shard.index else Coordinator)(weakref.proxy(self), context)

    @property
    def expiry_delay(self) -> float:
        """How long a shard outlives its `ttl`, so that the coordinator, where pushes wait, expires first."""
        settings = self.state.settings
        if not settings.shard or not settings.shard.index:
            return 0
        if (shard := self.state.shard) and shard.prepared and isinstance(shard.prepared.change, ConfigureRecord):
            return math.inf  # The coordinator may have committed a longer `ttl`.
        round_timeout = settings.aggregation.timeout if isinstance(settings.aggregation, Sync | Elastic) else 0
        return round_timeout + _SHARD_EXPIRY_DELAY_SECONDS

    @property
    def state(self) -> SessionState:
        return self.machine.state

    @property
    def speculative_update(self) -> PendingUpdate | None:
        return self.machine.speculative_update

    async def step(self, push: Push, layout: Layout, receive_gradients: ReceiveGradients) -> PushResult:
        """Apply a push. The result is a future if the push has to wait for other workers."""
        machine, aggregator = self.machine, self.aggregator
        # Receive, after the checks that need no tensors. A large step starts to compute while its gradients arrive.
        machine.check_guard(push.guard)
        try:
            plan, _ = aggregator.check_push(push, layout)
        except InvalidArgument:
            # A regrouping can invalidate a push that has been applied, and its retry must still succeed.
            async with self.durable_transaction():
                if machine.check_guard_and_find_duplicate(push.guard._replace(expected_version=None)) is None:
                    raise
                plan = machine.get_read_plan(layout, push.selection)
        speculative_step = SpeculativeStep(aggregator, push)
        try:
            request = await receive_gradients(plan, speculative_step)
            await self.acquire_lock()
            try:
                if (committed_version := machine.check_guard_and_find_duplicate(push.guard)) is not None:
                    return await self.aggregator.reply_to_duplicate(push, request, committed_version)
                # Prepare (`SessionState.prepare_update`), then journal and apply (`StateMachine.commit`).
                return await self.aggregator.add_push(push, request, speculative_step.update)
            finally:
                # Reply only after the fsync, which the next step overlaps. An error waits too: it can show a version.
                self.release_lock()
                await self.log.wait_until_durable()
        finally:
            speculative_step.cancel()

    async def acquire_lock(self) -> None:
        """Take the lock for a call. Raises if the session is closed, or cannot recover from a failed fsync."""
        await self.lock.acquire()
        try:
            if self.close_error:
                raise type(self.close_error)(str(self.close_error), self.close_error.reason)
            if not self.log.is_writable():
                await self.log.wait_until_writable()
        except BaseException:
            self.lock.release()
            raise

    def release_lock(self) -> None:
        state = self.machine.state
        state.deduplication_table.trim(self._context.deduplication_window, state.version)
        self.lock.release()
        # A snapshot would have to copy a shard's prepared change, so it waits for the decision.
        if not self.close_error and not (state.shard and state.shard.prepared):
            self.log.start_snapshot_if_due(self.lock)

    @contextlib.asynccontextmanager
    async def durable_transaction(self) -> AsyncIterator[None]:
        """Hold the lock for a block, then wait until all that the block could read is durable, as `step` does."""
        await self.acquire_lock()
        try:
            yield
        finally:
            self.release_lock()
            await self.log.wait_until_durable()

    async def step_with_parameters(
        self,
        guard: Guard,
        request: PackedTensors,
        selection: ReplySelection,
        step_options: StepOptions,
        ttl: float | None,
    ) -> Result:
        """Apply a step whose request includes the parameters. A `ttl` other than None replaces the session's."""
        machine = self.machine
        async with self.durable_transaction():
            if (committed_version := machine.check_guard_and_find_duplicate(guard)) is None:
                result = await machine.prepare_and_commit(guard, request, selection, step_options)
            elif committed_version == self.state.version:
                result = await machine.read_result(request, selection, committed_version, repeated=True)
            else:
                raise Conflict(
                    f"this step was applied, as version {committed_version}, but the session is now at version "
                    f"{self.state.version}, so its result is no longer available",
                    "RESULT_SUPERSEDED",
                    may_have_applied=True,
                    metadata={"step_version": str(committed_version), "version": str(self.state.version)},
                )
            if ttl is not None and ttl != self.state.settings.ttl:
                with flag_errors_as_applied():
                    machine.commit(TtlRecord(ttl))
            return result

    async def pull(self, guard: Guard, request: PackedTensors, selection: ReplySelection) -> Result:
        async with self.durable_transaction():
            self.machine.check_guard(guard)
            return await self.machine.read_result(request, selection)

    async def export(
        self, guard: Guard, request: PackedTensors, selection: ReplySelection
    ) -> tuple[Result, SessionInfo, str]:
        """Return a pull with the open round's sums added, the session's description, and the round's metadata."""
        async with self.durable_transaction():
            self.machine.check_guard(guard)
            round_metadata, round_arrays = self.state.get_stored_round()
            tensors = await self.machine.read_tensors(request.layout, selection, request)
            if round_arrays:
                tensors = await run_blocking(THREADED_WORK, PackedTensors.from_arrays, tensors.to_dict() | round_arrays)
            return self.machine.build_result(tensors), self._build_info(self.state.version), round_metadata

    async def assign(
        self, guard: Guard, request: PackedTensors, assignment: Assignment, new_settings: dict[str, Any] | None = None
    ) -> Result:
        """Replace tensors. `new_settings` are the fields of `Settings` that a regrouping changes."""
        machine = self.machine
        async with self.durable_transaction():
            if (committed_version := machine.check_guard_and_find_duplicate(guard)) is not None:
                return machine.build_result(EMPTY_TENSORS, committed_version, repeated=True)
            if new_settings:
                await self.regroup(guard, request, new_settings, assignment)
            else:
                await machine.prepare_and_commit(guard, request, NO_REPLY, NO_STEP_OPTIONS, assignment=assignment)
            if not assignment.keep_pushes:
                await self.aggregator.handle_assignment()
            return machine.build_result(EMPTY_TENSORS, self.state.version)

    async def configure(self, guard: Guard, changes: Mapping[str, Any]) -> Result:
        """Change the fields of `Settings` in `changes`."""
        machine = self.machine
        async with self.durable_transaction():
            if machine.check_guard_and_find_duplicate(guard) is not None:
                return machine.build_result(EMPTY_TENSORS, repeated=True)
            previous_settings = self.state.settings
            machine.commit(await self.prepare_configuration(guard, changes))
            self.handle_configuration(previous_settings)
            return machine.build_result(EMPTY_TENSORS)

    async def prepare_configuration(self, guard: Guard, changes: Mapping[str, Any]) -> ConfigureRecord:
        """Raise if the session cannot have the new settings. The caller holds the lock."""
        state, schema, settings = self.state, self.state.store.schema, replace(self.state.settings, **changes)
        if type(settings.aggregation) is not type(state.settings.aggregation):
            await run_blocking(THREADED_WORK, check_exportable, schema, settings)
            added_bytes = max(estimate_memory_bytes(schema, settings) - self.reserved_bytes, 0)
            if added_bytes:
                self._context.memory.check(added_bytes, f"configuring session {quote(state.session_id)}")
            self._context.check_export_memory(state.session_id, schema, settings, added_bytes)
        return state.prepare_configuration(changes, guard.step_digest)

    def handle_configuration(self, previous_settings: Settings) -> None:
        """Follow a `ConfigureRecord` that has been applied. The caller holds the lock."""
        if changes_rounds(previous_settings, self.state.settings):
            self.machine.speculative_update = None
            self.aggregator.close(Unavailable("the session's settings have changed; resend the push", "RECONFIGURED"))
            self.aggregator = create_aggregator(self.machine, self._context)
            self.update_reserved_bytes()
            self._context.record_export_size(self.state)
        self.on_configured(self)

    def record_heartbeat(self, guard: Guard, worker: Worker) -> tuple[float, bool]:
        """Return the seconds until the next heartbeat, and whether `worker` is a member. This takes no lock."""
        self.machine.check_guard(guard)
        return self.aggregator.record_heartbeat(worker), self.state.membership.check_active(worker)

    def check_regrouping(self, layout: Layout, groups: Sequence[Group]) -> None:
        """Validate new groups before their tensors arrive."""
        state, schema = self.state, self._build_regrouped_schema(layout, groups)
        added_bytes = estimate_memory_bytes(schema, state.settings) - self.reserved_bytes
        self._context.check_export_memory(state.session_id, schema, state.settings, added_bytes)

    def _build_regrouped_schema(self, layout: Layout, groups: Sequence[Group]) -> Schema:
        schema = self.state.get_regrouped_schema(layout, groups)
        self._context.limits.check_tensors(schema.parameters)
        ExecutionPlan.get_or_create(schema, layout)  # Validates the layout.
        return schema

    async def regroup(
        self,
        guard: Guard,
        request: PackedTensors,
        new_settings: dict[str, Any],
        assignment: Assignment,
        wrap_record: Callable[[RegroupRecord], RegroupRecord | PrepareRecord] = lambda record: record,
    ) -> None:
        """Commit a regrouping, or on a shard the record that `wrap_record` makes of it. The caller holds the lock."""
        state, settings = self.state, replace(self.state.settings, **new_settings)
        schema = self._build_regrouped_schema(request.layout, settings.groups)
        if state.get_stored_round()[0] and not assignment.restore:
            raise Conflict("the groups cannot change while the buffer holds pushes; fill it first", "ROUND_OPEN")
        if state.velocity_only:
            raise InvalidArgument("a session that only keeps velocity has no groups to change")
        new_bytes = estimate_memory_bytes(schema, settings)
        self._context.memory.claim(new_bytes, f"regrouping session {quote(state.session_id)}")
        self.reserved_bytes += new_bytes
        try:
            arguments = settings, request, guard.step_digest, assignment
            record = wrap_record(await run_blocking(THREADED_WORK, state.prepare_regrouping, *arguments))
            # `commit` in two parts: calls read the state without the lock, so it is replaced on the event loop.
            await run_blocking(self.machine.estimate_commit_work(request, 0), self.log.append, record)
            state.apply(record)
            self.machine.speculative_update = None
        finally:
            self.update_reserved_bytes()

    def update_reserved_bytes(self) -> None:
        """Reserve memory for the current state, and for the copy of a regrouping that a shard has prepared."""
        state = self.state
        nbytes = estimate_memory_bytes(state.store.schema, state.settings)
        if state.shard and state.shard.prepared and isinstance(change := state.shard.prepared.change, RegroupRecord):
            nbytes += estimate_memory_bytes(change.new_state.store.schema, change.new_state.settings)
        if nbytes != self.reserved_bytes:
            self._context.memory.used += nbytes - self.reserved_bytes
            self.reserved_bytes = nbytes
            self._context.record_export_size(state)

    async def join(self, guard: Guard, worker: Worker, checkpoint_id: str) -> SessionInfo:
        async with self.durable_transaction():
            self.machine.check_guard(guard)
            self.aggregator.join(worker, checkpoint_id)
            return self._build_info(self.state.version)

    async def leave(self, guard: Guard, worker: Worker) -> None:
        async with self.durable_transaction():
            self.machine.check_guard(guard)
            await self.aggregator.leave(worker)

    def get_info(self, guard: Guard, *, brief: bool = False) -> SessionInfo:
        """Describe the session at its durable version. This takes no lock, so no large step or snapshot delays it."""
        self.machine.check_guard(guard)
        return self._build_info(self.log.get_durable_version(), brief=brief)

    async def get_latest_info(self) -> SessionInfo:
        """Describe the session at its latest version, once that is durable."""
        async with self.durable_transaction():
            return self._build_info(self.state.version)

    def _build_info(self, version: int, *, brief: bool = False) -> SessionInfo:
        """With `brief`, omit the fields whose size depends on the number of tensors."""
        state, schema, settings = self.state, self.state.store.schema, self.state.settings
        if brief:
            groups = tuple(Group((), rule) for rule in schema.rules)
            settings = replace(settings, groups=groups, structure="", model_spec="")
        info = SessionInfo(
            state.session_id,
            state.incarnation,
            version,
            settings,
            () if brief else schema.parameters,
            tensor_count=len(schema.tensors),
            size_bytes=schema.nbytes,
            velocity_only=state.velocity_only,
            round_pushes=state.accumulator.pushes if state.accumulator else 0,
            other_shards=state.settings.other_shard_count,
            steps=state.history.steps,
            tensor_versions=() if brief else tuple(state.history.modified_versions.tolist()),
            assigned_version=state.history.last_assigned_version,
            restored_version=state.history.restored_version,
            restored_checkpoint_id=state.history.restored_checkpoint_id,
            last_step=state.last_step,
            settings_revision=state.settings_revision,
            version_token=self.machine.build_version_token(version),
        )
        return self.aggregator.add_worker_info(info, brief=brief)

    def begin_call(self) -> None:
        """Keep the session from expiring until `end_call`."""
        self.active_call_count += 1

    def end_call(self) -> None:
        self.active_call_count -= 1
        self.last_used_time = self._context.clock()

    def close(self, error: Error) -> None:
        """Fail every waiting and future call with `error`. The caller holds the lock."""
        self.close_error = error
        self.aggregator.close(error)
        self.references.close()
        if self.participant:
            self.participant.close()
