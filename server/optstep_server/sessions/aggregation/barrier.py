"""The barrier of `Sync` and `Elastic` aggregation: workers wait until their round closes.

Only the round's step is journaled. No push is acknowledged before that, so after a crash the workers' retries fill the
round again.

A round changes only under the session's lock, and the call that closes it awaits only `run_blocking`, which defers
cancellation. So that call closes the round for all workers even if its own connection is lost.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from optstep.errors import DeadlineExceeded, Error, InvalidArgument, Unavailable, format_names
from optstep.settings import SessionInfo
from optstep.tensors.cache import cache_per_instance
from optstep.tensors.layout import EMPTY_TENSORS, FLOAT16, ROWS, Layout, PackedTensors
from optstep_server.engine.execution_plan import NO_REPLY, ExecutionPlan, ReplySelection
from optstep_server.engine.pending_update import PendingUpdate
from optstep_server.engine.schema import Schema
from optstep_server.engine.sparse_update import get_row_indices
from optstep_server.engine.step_options import StepOptions
from optstep_server.sessions.aggregation.base import Push
from optstep_server.sessions.aggregation.round import RoundAggregator
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.membership import Worker
from optstep_server.sessions.records import PushRecord
from optstep_server.sessions.shard_records import CommitFunction
from optstep_server.sessions.state_machine import Result, StateMachine
from optstep_server.sessions.worker_activity import MAX_LISTED_WORKERS
from optstep_server.system.executor import run_blocking

type _ResultFuture = asyncio.Future[Result]
type _Outcomes = dict[_ResultFuture, Result | Exception]
# With a learning rate up to this, no gradient that a round accepts can overflow a float32 weight.
_MAX_OVERFLOW_SAFE_LR = 1e12


class Waiter(NamedTuple):
    """A call that waits for the round. It holds no reference to its gradients."""

    worker_name: str
    layout: Layout
    selection: ReplySelection
    row_indices: PackedTensors
    counted: bool  # False for a worker's second push in one round.
    repeated: bool


@dataclass
class Barrier:
    """The pushes of the open round. A push stays even if its call ends, and a retry then waits for its result."""

    digests_by_worker: dict[str, bytes] = field(default_factory=dict)
    step_digests: set[bytes] = field(default_factory=set)  # The values of `digests_by_worker`.
    zero_weight_workers: set[str] = field(default_factory=set)  # Workers that sent tensors with weight 0.
    waiters: dict[_ResultFuture, Waiter] = field(default_factory=dict)
    has_current_push: bool = False  # Whether any push has a staleness of 0.
    timeout_timer: asyncio.TimerHandle | None = None
    grace_timer: asyncio.TimerHandle | None = None  # Set once the quorum is reached.

    def add_waiter(self, waiter: Waiter) -> _ResultFuture:
        future: _ResultFuture = asyncio.get_running_loop().create_future()
        self.waiters[future] = waiter
        future.add_done_callback(self._remove_waiter)
        return future

    def _remove_waiter(self, future: _ResultFuture) -> None:
        del self.waiters[future]
        if not future.cancelled():
            future.exception()  # The call may have ended, and asyncio logs an exception that nobody retrieves.

    def fail_waiters(self, error: Exception) -> None:
        _resolve_futures(dict.fromkeys(self.waiters, error))


@cache_per_instance
def _has_float16(schema: Schema) -> bool:
    return any(tensor.dtype == FLOAT16 for tensor in schema.tensor_list)


def _resolve_futures(outcomes: _Outcomes) -> None:
    for future, outcome in outcomes.items():
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


class BarrierAggregator(RoundAggregator):
    """A subclass decides which workers a round waits for, and which pushes count."""

    def __init__(self, machine: StateMachine, timeout: float, context: ServerContext) -> None:
        super().__init__(machine)
        self._timeout, self._context = timeout, context
        self._barrier = Barrier()

    @abstractmethod
    def _get_expected_workers(self) -> Iterable[str]:
        """Return the known names of the workers that a round waits for."""

    @abstractmethod
    def _get_expected_count(self) -> int:
        """Return the number of pushes that a round which times out has failed to reach."""

    @abstractmethod
    def _is_complete(self) -> bool:
        """Return whether the open round waits for nobody."""

    @abstractmethod
    def _can_close_on_timeout(self) -> bool:
        """Return whether the open round takes its step when a timer fires. Otherwise it fails."""

    @abstractmethod
    def _get_grace_seconds(self) -> float | None:
        """Return how long the open round still waits for the other workers, or None if it has no quorum."""

    def _get_discount(self, push: Push) -> float:
        """Return the factor on the push's gradients for its staleness."""
        return 1.0

    def check_push(self, push: Push, layout: Layout) -> tuple[ExecutionPlan, StepOptions]:
        if not push.worker.name:
            raise InvalidArgument("a push to a Sync or Elastic session must name its worker", "WORKER_REQUIRED")
        return super().check_push(push, layout)

    def _admit_worker(self, worker: Worker) -> None:
        """Check only the name, so that rounds do not start to wait for a worker whose push is then rejected."""
        self.machine.state.membership.check_active(worker)

    def _activate_worker(self, worker: Worker) -> None:
        super()._admit_worker(worker)
        self.machine.state.membership.record_activity(worker)

    def activate_missed_worker(self, worker: Worker) -> None:
        """Make the open round wait for a worker whose push is not counted, since it gets the current weights."""
        self._activate_worker(worker)
        self._record_activity(worker.name, self.machine.state.version)

    def _get_round_staleness(self, push: Push) -> int:
        """Return how many versions the push's weights precede the step or assignment that began the open round."""
        state = self.machine.state
        return max(state.history.round_version - (state.version - self._get_staleness(push)), 0)

    async def _reply_to_superseded(self, push: Push, request: PackedTensors) -> Result:
        result = await self.machine.read_result(request, push.selection, missed=True)
        self.activate_missed_worker(push.worker)
        return result

    async def _accept_push(
        self, push: Push, request: PackedTensors, step_options: StepOptions, speculative_update: PendingUpdate | None
    ) -> _ResultFuture:
        barrier, name, step_digest = self._barrier, push.worker.name, push.guard.step_digest
        row_indices = self._copy_row_indices(request)
        repeated = bool(step_digest) and step_digest in barrier.step_digests
        is_first_push = not repeated and name not in barrier.digests_by_worker
        if is_first_push:
            await self._accumulate_push(push, request, step_options)
        counted = is_first_push or repeated
        future = barrier.add_waiter(Waiter(name, request.layout, push.selection, row_indices, counted, repeated))
        await self.close_round_if_complete()
        return future

    def _copy_row_indices(self, request: PackedTensors) -> PackedTensors:
        """Validate the request's row indices, and return a copy for reading the reply."""
        sparse_tensors = [tensor for tensor, _, _ in self.machine.get_plan(request.layout).sparse]
        for tensor in sparse_tensors:
            get_row_indices(tensor, request)
        keys = [(ROWS, tensor.name) for tensor in sparse_tensors]
        return PackedTensors.from_arrays({key: request.view(*key) for key in keys}) if keys else EMPTY_TENSORS

    async def _accumulate_push(self, push: Push, request: PackedTensors, step_options: StepOptions) -> None:
        """Add a push to the round, or raise and change nothing."""
        has_tensors = bool(request.layout.entries)
        record = await self._compute_sums(push, request, step_options) if has_tensors and push.weight else None
        self.register_push(push, has_zero_weight=has_tensors and not push.weight)
        if record:
            record.commit_to_accumulator()

    async def prepare_push(
        self,
        push: Push,
        request: PackedTensors,
        step_options: StepOptions,
        speculative_update: PendingUpdate | None,
        commit: CommitFunction,
    ) -> None:
        commit(await self._compute_sums(push, request, step_options))

    async def _compute_sums(self, push: Push, request: PackedTensors, step_options: StepOptions) -> PushRecord:
        """The record has no step digest, since the push is deduplicated by the barrier until its round closes."""
        round_options = self._resolve_round_options(push, request, step_options)
        scale = self._get_discount(push) * self._get_clip_factor(push)
        # A dry run costs a pass over the tensors, so it is done only where a step could overflow.
        if _has_float16(self.machine.state.store.schema) or any(
            getattr(rule, "lr", 0) > _MAX_OVERFLOW_SAFE_LR for rule in round_options.rules
        ):
            await self._dry_run_step(push, request, round_options._replace(pre_clip_scale=scale))
        work = self.machine.get_plan(request.layout).work
        arguments = request, push.weight, scale, step_options, b"", push.contribution
        return await run_blocking(work, self.machine.state.prepare_push, *arguments)

    def register_push(self, push: Push, *, has_zero_weight: bool) -> None:
        """Count a push toward the barrier, or raise and change nothing."""
        self._activate_worker(push.worker)
        self._barrier.digests_by_worker[push.worker.name] = push.guard.step_digest
        self._barrier.step_digests.add(push.guard.step_digest)
        self._barrier.has_current_push |= not self._get_round_staleness(push)
        if has_zero_weight:
            self._barrier.zero_weight_workers.add(push.worker.name)

    def get_step_digests(self) -> list[bytes]:
        return list(self._barrier.digests_by_worker.values())

    def _has_no_mean(self) -> bool:
        return bool(self._barrier.zero_weight_workers) and not self._accumulator.weight

    async def close_round_if_complete(self) -> None:
        """Close the round if every expected worker has pushed, and otherwise start its timers."""
        if self._is_complete():
            await self._close_round()
            return
        barrier = self._barrier
        barrier.timeout_timer = barrier.timeout_timer or self._start_timer(self._timeout)
        if (grace_seconds := self._get_grace_seconds()) is not None:
            barrier.grace_timer = barrier.grace_timer or self._start_timer(grace_seconds)

    def _start_timer(self, seconds: float) -> asyncio.TimerHandle:
        barrier = self._barrier
        return asyncio.get_running_loop().call_later(
            seconds, lambda: self._context.start_background_task(self._handle_timer(barrier))
        )

    async def _handle_timer(self, barrier: Barrier) -> None:
        async with self.machine.lock:
            if barrier is not self._barrier:
                return  # The round ended while this task waited for the lock.
            if self._can_close_on_timeout():
                await self._close_round()
            else:
                self.fail_waiting_pushes(self._build_timeout_error())

    def _build_timeout_error(self) -> Error:
        arrived, missing = self._barrier.digests_by_worker, self._get_missing_workers()
        expected_count = self._get_expected_count()
        return DeadlineExceeded(
            f"the round timed out after {self._timeout:g} s with {len(arrived)} of {expected_count} "
            f"workers: {format_names(arrived)} pushed" + (f", {format_names(missing)} did not" if missing else ""),
            "ROUND_TIMEOUT",
        )

    def _reset_round(self) -> Barrier:
        """Open the next round, and return the previous round's barrier."""
        barrier, self._barrier = self._barrier, Barrier()
        for timer in filter(None, (barrier.timeout_timer, barrier.grace_timer)):
            timer.cancel()
        if accumulator := self.machine.state.accumulator:  # A new aggregation may have none.
            accumulator.clear()
        return barrier

    async def _close_round(self) -> None:
        barrier = self._barrier
        if self._has_no_mean():
            error = InvalidArgument("the round's total weight is 0, so it has no mean", "BAD_WEIGHT")
            rejected_futures = [
                future
                for future, waiter in barrier.waiters.items()
                if waiter.worker_name in barrier.zero_weight_workers
            ]
            _resolve_futures(dict.fromkeys(rejected_futures, error))
            await self.release_waiters(stepped=False)
            return
        try:
            reply = await self.commit_round(self.get_step_digests(), self._choose_shared_selection())
        except Exception as step_error:
            self._reset_round().fail_waiters(step_error)
        else:
            await self.release_waiters(reply, stepped=True)

    def _choose_shared_selection(self) -> ReplySelection:
        """Return the first dense selection, for the step's own pass to write. Most workers request the same one."""
        for waiter in self._barrier.waiters.values():
            plan = self.machine.get_plan(waiter.layout, waiter.selection)
            if plan.reply.entries and not plan.sparse:
                return waiter.selection._replace(names=tuple(entry.name for entry in plan.reply.entries), of=None)
        return NO_REPLY

    async def release_waiters(self, step_reply: PackedTensors = EMPTY_TENSORS, *, stepped: bool) -> None:
        """End the round, and give each waiter the current parameters. Equal selections share one copy."""
        barrier, version = self._reset_round(), self.machine.state.version
        replies = {step_reply.layout: step_reply}
        outcomes: _Outcomes = {}
        for future, waiter in list(barrier.waiters.items()):
            counted = stepped and waiter.counted
            try:
                tensors = await self._read_reply(waiter, replies)
                outcomes[future] = self.machine.build_result(
                    tensors,
                    version if counted else 0,
                    repeated=counted and waiter.repeated,
                    missed=not counted,
                    plan=self.machine.get_plan(waiter.layout, waiter.selection),
                )
            except Error as error:  # A regrouping can have made the waiter's request invalid.
                outcomes[future] = error
            except MemoryError:
                outcomes[future] = Unavailable("the server has no memory for the reply", may_have_applied=counted)
        self._context.start_background_task(self._resolve_when_durable(barrier, outcomes))

    async def _read_reply(self, waiter: Waiter, replies: dict[Layout, PackedTensors]) -> PackedTensors:
        if waiter.row_indices is not EMPTY_TENSORS:
            return await self.machine.read_tensors(waiter.layout, waiter.selection, waiter.row_indices)
        reply_layout = self.machine.get_plan(waiter.layout, waiter.selection).reply
        if reply_layout not in replies:
            replies[reply_layout] = await self.machine.read_tensors(waiter.layout, waiter.selection, EMPTY_TENSORS)
        return replies[reply_layout]

    async def _resolve_when_durable(self, barrier: Barrier, outcomes: _Outcomes) -> None:
        try:
            await self.machine.log.wait_until_durable()
        except Error as error:
            barrier.fail_waiters(error)
        else:
            _resolve_futures(outcomes)

    async def handle_assignment(self) -> None:
        """End the round with every push missed, because its gradients are of the weights that were replaced."""
        await self.release_waiters(stepped=False)

    def fail_waiting_pushes(self, error: Error) -> None:
        self._reset_round().fail_waiters(error)

    async def _handle_departure(self) -> None:
        if self._barrier.digests_by_worker:
            await self.close_round_if_complete()

    def _get_missing_workers(self) -> list[str]:
        arrived = self._barrier.digests_by_worker
        return sorted(name for name in self._get_expected_workers() if name not in arrived) if arrived else []

    def _get_pushed_workers(self) -> Container[str]:
        return self._barrier.digests_by_worker

    def add_worker_info(self, info: SessionInfo, *, brief: bool) -> SessionInfo:
        return replace(
            super().add_worker_info(info, brief=brief),
            round_pushes=len(self._barrier.digests_by_worker),
            waiting_for=tuple(self._get_missing_workers()[:MAX_LISTED_WORKERS]),
        )
