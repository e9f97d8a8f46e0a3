"""The aggregator interface: the strategy that turns a session's pushes into steps, and tracks its workers."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from optstep import validation
from optstep.aggregation import Async, Buffered
from optstep.errors import Conflict, DataLoss, Error, InvalidArgument, quote
from optstep.settings import SessionInfo
from optstep.tensors.layout import Array, Layout, PackedTensors
from optstep_server.engine.contributions import ANONYMOUS_CONTRIBUTION, Contribution
from optstep_server.engine.execution_plan import ExecutionPlan, ReplySelection
from optstep_server.engine.pending_update import PendingUpdate, compute_squared_norm
from optstep_server.engine.step_options import RuleOverride, StepOptions, compute_clip_factor, resolve_step_rules
from optstep_server.sessions.deduplication import Guard
from optstep_server.sessions.membership import ANONYMOUS_WORKER, Worker
from optstep_server.sessions.shard_records import CommitFunction
from optstep_server.sessions.state_machine import Result, StateMachine
from optstep_server.sessions.worker_activity import MAX_LISTED_WORKERS
from optstep_server.system.executor import run_blocking

# Within this range, weighted sums neither underflow nor overflow in float32.
MIN_WEIGHT, MAX_WEIGHT = 1e-12, 1e15

type PushResult = Result | asyncio.Future[Result]


class Push(NamedTuple):
    """The fields of a `StepRequest`, without its tensors."""

    guard: Guard
    selection: ReplySelection
    rules: Sequence[RuleOverride | None] = ()
    lr: float | None = None
    clip_norm: float | None = None
    worker: Worker = ANONYMOUS_WORKER
    weight: float = 1.0
    base_version: int | None = None
    follow_round: bool = False
    output_buffer: Array | None = None  # Memory into which the reply may be written directly.
    tensor_base_versions: Mapping[str, int] = {}
    early_reply: bool = False
    contribution: Contribution = ANONYMOUS_CONTRIBUTION
    squared_norm: float | None = None  # That of the push's gradients, on all shards, where clipping has needed it.


class Aggregator(ABC):
    """A subclass implements `_accept_push` and `prepare_push`. Methods that commit need the session's lock."""

    def __init__(self, machine: StateMachine) -> None:
        self.machine = machine
        self.is_closed = False
        # The task that served each worker's last push. A stream's task runs until the stream ends.
        self._worker_tasks: WeakValueDictionary[str, asyncio.Task[Any]] = WeakValueDictionary()

    def check_push(self, push: Push, layout: Layout) -> tuple[ExecutionPlan, StepOptions]:
        """Run the checks that need no tensor data, and return the push's plan and options."""
        state = self.machine.state
        if state.velocity_only:
            raise Conflict(
                f"session {quote(state.session_id)} only keeps velocity; step it with momentum_step",
                "WRONG_SESSION_KIND",
            )
        plan = self.machine.get_plan(layout, push.selection)
        validation.check_not_optimized(plan.overwritten_names)
        if not MIN_WEIGHT <= push.weight <= MAX_WEIGHT and not (push.weight == 0 and state.traits.has_barrier):
            raise InvalidArgument(
                f"weight must be from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}, not {push.weight:g}", "BAD_WEIGHT"
            )
        step_options = StepOptions(
            resolve_step_rules(plan.schema.rules, push.rules, push.lr), push.clip_norm or state.settings.clip_norm
        )
        if plan.sparse:
            step_options.check(plan)
        return plan, step_options

    async def add_push(
        self, push: Push, request: PackedTensors, speculative_update: PendingUpdate | None
    ) -> PushResult:
        """Apply or accumulate a push that is not a duplicate."""
        # The session may have been regrouped while the gradients were arriving.
        plan, step_options = self.check_push(push, request.layout)
        self.admit_push(push)
        if self.is_superseded(push, plan):
            return await self._reply_to_superseded(push, request)
        if self.machine.state.settings.clip_push_norm is not None:
            arguments = self.machine.state.store, plan, request
            push = push._replace(squared_norm=await run_blocking(plan.work, compute_squared_norm, *arguments))
        return await self._accept_push(push, request, step_options, speculative_update)

    def admit_push(self, push: Push) -> None:
        """Check and record the worker that sent `push`."""
        if push.worker.name:
            self._admit_worker(push.worker)
            if task := asyncio.current_task():
                self._worker_tasks[push.worker.name] = task

    @property
    def is_round_due(self) -> bool:
        """Whether a round is complete, but its step has not been committed."""
        return False

    def is_clipped(self, step_options: StepOptions) -> bool:
        """Return whether `prepare_push` can need the norm of a push that has `step_options`."""
        return step_options.clip_norm is not None or self.machine.state.settings.clip_push_norm is not None

    def _get_clip_factor(self, push: Push) -> float:
        """Return the factor by which `clip_push_norm` scales the push's gradients."""
        if (max_norm := self.machine.state.settings.clip_push_norm) is None:
            return 1.0
        assert push.squared_norm is not None
        return compute_clip_factor(math.sqrt(push.squared_norm), max_norm)

    @abstractmethod
    async def prepare_push(
        self,
        push: Push,
        request: PackedTensors,
        step_options: StepOptions,
        speculative_update: PendingUpdate | None,
        commit: CommitFunction,
    ) -> PackedTensors | None:
        """Compute a push's change, and pass it to `commit`. Return its reply, unless the push only joins a round."""

    @abstractmethod
    async def _accept_push(
        self, push: Push, request: PackedTensors, step_options: StepOptions, speculative_update: PendingUpdate | None
    ) -> PushResult:
        """Apply or accumulate a push that has passed the common checks."""

    def begin_speculative_update(self, push: Push, request: PackedTensors) -> PendingUpdate | None:
        """Return an update that can be computed while `request` arrives, or None if this push cannot have one."""
        return None

    async def reply_to_duplicate(self, push: Push, request: PackedTensors, committed_version: int) -> Result:
        return await self.machine.read_result(request, push.selection, committed_version, repeated=True)

    def is_superseded(self, push: Push, plan: ExecutionPlan) -> bool:
        """Return whether the push was computed from weights that an assignment has since replaced."""
        state = self.machine.state
        if push.base_version is None or push.base_version >= state.history.last_assigned_version:
            return False
        return state.history.was_assigned_after(plan, push.base_version, push.tensor_base_versions)

    async def _reply_to_superseded(self, push: Push, request: PackedTensors) -> Result:
        """Return the current weights, with `missed` set."""
        return await self.machine.read_result(request, push.selection, missed=True)

    def _get_staleness(self, push: Push) -> int:
        """Return how many versions were committed after the push's `base_version`."""
        version = self.machine.state.version
        if push.base_version is not None and push.base_version > version:
            raise DataLoss(
                f"the gradients have base_version={push.base_version}, but the session is at version {version}",
                "VERSION_REGRESSED",
            )
        return 0 if push.base_version is None else version - push.base_version

    def _get_staleness_scale(self, push: Push, aggregation: Async | Buffered) -> float:
        """Return the factor on the push's gradients. Raises if its staleness exceeds `max_staleness`."""
        staleness = self._get_staleness(push)
        if aggregation.max_staleness is not None and staleness > aggregation.max_staleness:
            raise Conflict(
                f"the gradients are {staleness} versions old, and max_staleness is {aggregation.max_staleness}; "
                "pull the parameters and compute them again",
                "TOO_STALE",
                metadata={"version": str(self.machine.state.version)},
            )
        return float((1 + staleness) ** -aggregation.staleness_exponent)

    def _admit_worker(self, worker: Worker) -> None:
        """Make the sender of a push a member, unless it is one."""
        state = self.machine.state
        if state.traits.tracks_workers and not state.membership.check_active(worker):
            self.machine.commit(state.prepare_join(worker))
        self._record_activity(worker.name, state.version + 1)

    def _record_activity(self, name: str, reply_version: int) -> None:
        if self.machine.state.traits.tracks_workers:
            self.machine.worker_activity.record_call(name, reply_version)

    def record_heartbeat(self, worker: Worker) -> float:
        """Return the seconds until the worker's next heartbeat is due, or 0 if it needs none. This needs no lock."""
        return 0.0

    def join(self, worker: Worker, checkpoint_id: str) -> None:
        """Give `worker` its name, replacing any earlier holder. `checkpoint_id` is what it asks to resume from."""
        state = self.machine.state
        if state.traits.tracks_workers and state.membership.members.get(worker.name) != worker.token:
            self.machine.commit(state.prepare_join(worker))
        self._record_activity(worker.name, state.version)

    async def leave(self, worker: Worker) -> None:
        state = self.machine.state
        state.membership.check_active(worker)
        if state.traits.tracks_workers and worker.name not in state.membership.departed:
            self.machine.commit(state.prepare_leave(worker))
            self.machine.worker_activity.remove(worker.name)
            await self._handle_departure()

    def _get_connected_workers(self) -> list[str]:
        departed = self.machine.state.membership.departed
        return [name for name, task in self._worker_tasks.items() if not task.done() and name not in departed]

    def _get_listed_workers(self) -> Iterable[str]:
        return self.machine.worker_activity.get_recent_names()

    def _get_pushed_workers(self) -> Container[str]:
        return ()

    def add_worker_info(self, info: SessionInfo, *, brief: bool) -> SessionInfo:
        """Return `info` with the fields that describe workers and the open round."""
        names, pushed = self._get_listed_workers(), self._get_pushed_workers()
        info = replace(info, workers=self.machine.worker_activity.get_statuses(names, info.version, pushed))
        if brief:
            return info
        return replace(info, active_workers=tuple(sorted(self._get_connected_workers())[:MAX_LISTED_WORKERS]))

    async def _handle_departure(self) -> None:  # noqa: B027
        """Called after a worker has left."""

    async def handle_assignment(self) -> None:  # noqa: B027
        """Called after an assignment without `keep_pushes`."""

    def fail_waiting_pushes(self, error: Error) -> None:  # noqa: B027
        """Fail every push that waits for other workers."""

    def close(self, error: Error) -> None:
        """Fail the waiting pushes, and stop all timers. The session is closed, or has another aggregator."""
        self.is_closed = True
        self.fail_waiting_pushes(error)
