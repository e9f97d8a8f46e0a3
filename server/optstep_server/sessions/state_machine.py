"""A session's state together with its commit log: the operations that `Session` and its aggregator share."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from optstep.errors import Conflict, DataLoss, NotFound, quote
from optstep.settings import StepSummary
from optstep.tensors.layout import Array, Layout, PackedTensors
from optstep_server.engine.contributions import ANONYMOUS_CONTRIBUTION, Contribution
from optstep_server.engine.execution_plan import NO_REPLY, ExecutionPlan, ReplySelection
from optstep_server.engine.pending_update import PendingUpdate, read_reply
from optstep_server.engine.step_options import StepOptions
from optstep_server.sessions.commit_log import CommitLog
from optstep_server.sessions.deduplication import Guard
from optstep_server.sessions.history import Assignment
from optstep_server.sessions.records import Record
from optstep_server.sessions.shard_records import CommitFunction, ShardRecord
from optstep_server.sessions.state import SessionState
from optstep_server.sessions.worker_activity import WorkerActivity
from optstep_server.system.executor import run_blocking


class Result(NamedTuple):
    """A reply's tensors, and the fields of its `Outcome` message."""

    tensors: PackedTensors
    version: int
    step_version: int = 0
    repeated: bool = False
    missed: bool = False
    steps: int = 0
    omitted_version: int = 0
    last_step: StepSummary | None = None


class StateMachine:
    """The caller of a method that reads tensors or commits holds `lock`."""

    def __init__(self, state: SessionState, log: CommitLog, clock: Callable[[], float]) -> None:
        self.state, self.log = state, log
        self.worker_activity = WorkerActivity(clock, state.version)
        self.lock = asyncio.Lock()
        # The update that is being computed, without the lock, while its gradients arrive. Any other update overwrites
        # the back buffer, and so resets this to None.
        self.speculative_update: PendingUpdate | None = None

    def commit(self, record: Record | ShardRecord) -> None:
        """Journal a prepared record, then apply it in memory. It is durable only after `log.wait_until_durable`."""
        self.log.append(record)
        self.state.apply(record)

    async def prepare_and_commit(
        self,
        guard: Guard,
        request: PackedTensors,
        selection: ReplySelection,
        step_options: StepOptions,
        speculative_update: PendingUpdate | None = None,
        output_buffer: Array | None = None,
        assignment: Assignment | None = None,
        commit: CommitFunction | None = None,
        contribution: Contribution = ANONYMOUS_CONTRIBUTION,
    ) -> Result:
        """Make one request the next version. This continues `speculative_update` if that is still valid."""
        state, plan = self.state, self.get_plan(request.layout, selection)
        state.check_step_counts(plan)
        started_update = speculative_update if speculative_update is self.speculative_update else None
        self.speculative_update = None

        def run_update() -> PackedTensors:
            update = started_update or PendingUpdate(
                state.store, plan, request, step_options, output_buffer, measures_norm=assignment is None
            )
            if assignment is None:
                record = state.prepare_step(update, guard.step_digest, contribution)
            else:
                record = state.prepare_update(update, [guard.step_digest], assignment=assignment)
            (commit or self.commit)(record)
            return update.reply

        remaining_work = plan.work - (started_update.computed_element_count if started_update else 0)
        reply = await run_blocking(self.estimate_commit_work(request, remaining_work), run_update)
        return self.build_result(reply, state.version, plan=plan if state.traits.tracks_workers else None)

    def estimate_commit_work(self, request: PackedTensors, element_count: int) -> int:
        """Return the `work`, for `run_blocking`, of computing `element_count` elements and journaling `request`."""
        return max(element_count, request.layout.nbytes // 4 if self.log.is_persistent else 0)

    def check_guard(self, guard: Guard) -> None:
        """Raise if the client knows another incarnation of the session, a later version, or another history."""
        state = self.state
        if guard.incarnation and guard.incarnation != state.incarnation:
            raise NotFound(
                f"session {quote(state.session_id)} was deleted, and another has been created under its ID",
                "SESSION_REPLACED",
            )
        if guard.seen_version > state.version:
            raise DataLoss(
                f"session {quote(state.session_id)} is at version {state.version}, below the client's "
                f"seen_version={guard.seen_version}; the server has lost changes that it acknowledged. Open the "
                "session again to continue from its current state",
                "VERSION_REGRESSED",
            )
        if guard.version_token and (version := state.epochs.find_foreign_version(guard.version_token, state.version)):
            raise DataLoss(
                f"the version {version} that this client has seen is not in the history of session "
                f"{quote(state.session_id)}; the server has lost changes that it acknowledged, as when a backup is "
                "restored. Open the session again",
                "VERSION_REGRESSED",
            )

    def build_version_token(self, version: int) -> bytes:
        return self.state.epochs.build_token(version) if self.log.is_persistent else b""

    def check_guard_and_find_duplicate(self, guard: Guard) -> int | None:
        """Return the version that an earlier attempt of this change committed, or None if the change is new."""
        self.check_guard(guard)
        committed_version = self.state.deduplication_table.find_committed_version(guard, self.state.version)
        if committed_version is None:
            self.check_expected_version(guard)
        return committed_version

    def check_expected_version(self, guard: Guard) -> None:
        version = self.state.version
        if guard.expected_version not in (None, version):
            raise Conflict(
                f"session {quote(self.state.session_id)} is at version {version}, not {guard.expected_version}",
                "VERSION_MISMATCH",
                metadata={"version": str(version)},
            )

    def get_plan(self, layout: Layout, selection: ReplySelection = NO_REPLY) -> ExecutionPlan:
        return ExecutionPlan.get_or_create(self.state.store.schema, layout, selection, True)

    def get_read_plan(self, layout: Layout, selection: ReplySelection) -> ExecutionPlan:
        return ExecutionPlan.get_or_create(self.state.store.schema, layout, selection, False)

    def build_result(
        self,
        tensors: PackedTensors,
        step_version: int = 0,
        *,
        repeated: bool = False,
        missed: bool = False,
        plan: ExecutionPlan | None = None,
    ) -> Result:
        """Return a result at the current version, with the `omitted_version` of `plan`."""
        state = self.state
        omitted_version = state.history.get_omitted_version(plan) if plan else 0
        return Result(
            tensors,
            state.version,
            step_version,
            repeated,
            missed,
            state.history.steps,
            omitted_version,
            state.last_step,
        )

    async def read_tensors(self, layout: Layout, selection: ReplySelection, indices: PackedTensors) -> PackedTensors:
        """Return the current values that `selection` requests. Only the row indices in `indices` are used."""
        work = self.get_read_plan(layout, selection).work
        return await run_blocking(work, read_reply, self.state.store, layout, selection, indices)

    async def read_result(
        self,
        request: PackedTensors,
        selection: ReplySelection,
        step_version: int = 0,
        *,
        repeated: bool = False,
        missed: bool = False,
    ) -> Result:
        """Return the result for `request` from the current values, without applying it."""
        tensors = await self.read_tensors(request.layout, selection, request)
        plan = self.get_read_plan(request.layout, selection)
        return self.build_result(tensors, step_version, repeated=repeated, missed=missed, plan=plan)
