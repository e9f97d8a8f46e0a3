"""What shard 0 does in addition: it grants the lock, records each decision, and decides when a round is complete."""

import asyncio
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from optstep.errors import Error, NotFound, Unavailable, quote
from optstep.tensors.layout import EMPTY_TENSORS
from optstep.v1.shard_pb2 import CoordinateRequest as Request
from optstep.v1.shard_pb2 import CoordinateResponse as Response
from optstep_server.sessions.aggregation.base import Push
from optstep_server.sessions.aggregation.coordinated import CoordinatedBarrier
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.deduplication import Guard
from optstep_server.sessions.membership import Worker
from optstep_server.sessions.records import ConfigureRecord, UpdateRecord
from optstep_server.sessions.shard_records import DecisionRecord, Head, PrepareRecord
from optstep_server.sessions.shards.participant import Participant
from optstep_server.sessions.state_machine import Result

if TYPE_CHECKING:
    from optstep_server.sessions.session import Session

# Locks and aborts are not journaled, so after a restart the term skips more than they can have added.
_TERM_RESTART_INCREMENT = 2**32


class Command(NamedTuple):
    """The fields of a `CoordinateRequest`."""

    guard: Guard
    worker: Worker
    transaction_id: str
    decision: Request.Decision.ValueType
    term: int
    intent: Request.Intent.ValueType
    lease: float
    min_term: int
    postpone_round: bool
    round_error: Error | None


class Directive(NamedTuple):
    """The fields of a `CoordinateResponse`."""

    head: Head
    action: Response.Action.ValueType = Response.ACTION_UNSPECIFIED
    result: Result | None = None
    has_result: bool = False


class _Lease(NamedTuple):
    transaction_id: str = ""
    term: int = -1
    expiry_time: float = 0.0
    is_for_change: bool = False  # If so, no other change can be prepared in `term`, even after `expiry_time`.


class Coordinator(Participant):
    def __init__(self, session: Session, context: ServerContext) -> None:
        super().__init__(session, context)
        self._lease = _Lease()
        self._has_skipped_terms = False
        self._lock_waiter_count = 0
        self._wakeup: asyncio.Future[None] | None = None
        self._last_push: Push | None = None

    @property
    def _barrier(self) -> CoordinatedBarrier | None:
        return aggregator if isinstance(aggregator := self._aggregator, CoordinatedBarrier) else None

    def _wake_waiters(self) -> None:
        if self._wakeup:
            self._wakeup.set_result(None)
            self._wakeup = None

    def _get_lease_seconds(self) -> float:
        """Return the time until the lock can be granted."""
        return max(self._lease.expiry_time - time.monotonic(), 0) if self._lease.term == self.head.term else 0

    def _accepts_unlocked(self, guard: Guard, push: Push | None) -> bool:
        if not self._has_skipped_terms or self._get_lease_seconds() or self._lock_waiter_count:
            return False
        if self._lease.is_for_change and self._lease.term == self.head.term:
            return False
        if push and (self._aggregator.is_round_due or (self._barrier and self._barrier.has_push(guard, push.worker))):
            return False
        return self._machine.check_guard_and_find_duplicate(guard) is None

    def _admit_worker(self, push: Push) -> None:
        self._aggregator.admit_push(push)
        self._last_push = push._replace(output_buffer=None)

    def _get_round_digests(self) -> list[bytes]:
        return self._barrier.get_step_digests() if self._barrier else []

    async def _follow_coordinator(self, head: Head) -> None:
        """Ignore a head that is ahead of the coordinator's own, which was then restored from a backup."""

    async def coordinate(self, command: Command) -> Directive:
        """Record the command's decision, and wait until the client can proceed with its intent."""
        round_result: asyncio.Future[Result] | None = None
        is_decided = False
        try:
            while True:
                async with self._session.durable_transaction():
                    if not is_decided:
                        await self._record_decision(command)
                        is_decided = True
                    if not command.intent:
                        return Directive(self.head)
                    self.check_guard(command.guard)
                    if self._barrier and command.intent == Request.INTENT_PUSH:
                        round_result = round_result or self._barrier.join_round(command.guard, command.worker)
                        await self._barrier.end_round_without_mean()
                    if round_result and round_result.done():
                        return Directive(self.head, result=round_result.result())
                    if directive := await self._choose_action(command, round_result):
                        return directive
                    wakeup = self._wakeup = self._wakeup or asyncio.get_running_loop().create_future()
                await self._wait_for_change(wakeup, round_result)
        finally:
            if round_result:
                round_result.cancel()

    async def _wait_for_change(self, wakeup: asyncio.Future[None], round_result: asyncio.Future[Result] | None) -> None:
        if self._barrier and round_result and not self._barrier.must_close(round_result):
            events: list[asyncio.Future[Any]] = [round_result, self._barrier.due_signal]
            await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
            return
        self._lock_waiter_count += 1
        try:
            await asyncio.wait([wakeup], timeout=self._get_lease_seconds())
        finally:
            self._lock_waiter_count -= 1

    async def _choose_action(self, command: Command, round_result: asyncio.Future[Result] | None) -> Directive | None:
        """Return None if the call has to wait, for the lock or for `round_result`."""
        if self._barrier and round_result:
            must_close = self._barrier.must_close(round_result)
            return await self._grant_lock(command, Response.ACTION_CLOSE_ROUND) if must_close else None
        if command.intent == Request.INTENT_READ:
            return await self._grant_lock(command, Response.ACTION_PROCEED)
        committed_version = self._machine.check_guard_and_find_duplicate(command.guard)
        closes_round = command.intent == Request.INTENT_PUSH and self._aggregator.is_round_due
        if closes_round and not command.postpone_round:
            return await self._grant_lock(command, Response.ACTION_CLOSE_ROUND)
        if committed_version is None:
            return await self._grant_lock(command, Response.ACTION_PROCEED)
        layout = self.get_result_layout(command.transaction_id)
        if layout and not layout.entries:
            return Directive(self.head, result=self.take_result(command.transaction_id), has_result=True)
        return Directive(self.head, result=self._machine.build_result(EMPTY_TENSORS, committed_version))

    async def _grant_lock(self, command: Command, action: Response.Action.ValueType) -> Directive | None:
        if self._get_lease_seconds():
            return None
        await self._start_term()
        expiry_time, is_for_change = time.monotonic() + command.lease, command.intent != Request.INTENT_READ
        self._lease = _Lease(command.transaction_id, self.head.term, expiry_time, is_for_change)
        return Directive(self.head, action)

    async def _start_term(self) -> None:
        await self._advance_head(self.head._replace(term=self.head.term + 1))

    async def _record_decision(self, command: Command) -> None:
        machine = self._machine
        machine.check_guard(command.guard)
        if not self._has_skipped_terms or command.min_term > self.head.term:
            term = max(self.head.term, command.min_term) + _TERM_RESTART_INCREMENT
            machine.commit(DecisionRecord(self.head._replace(term=term)))
            self._session.update_reserved_bytes()
            self._has_skipped_terms = True
        if self._lease.transaction_id == command.transaction_id:
            self._lease = self._lease._replace(expiry_time=0)
        self._wake_waiters()
        head, prepared, is_current = self.head, self._shard.prepared, command.term == self.head.term
        match command.decision:
            case Request.DECISION_COMMIT if (
                is_current and prepared and prepared.transaction_id == command.transaction_id
            ):
                await self._commit_change(prepared)
            case Request.DECISION_ABORT if is_current:
                await self._start_term()
                if self._barrier and command.worker.name and not command.intent:
                    self._barrier.activate_missed_worker(command.worker)
            case Request.DECISION_FAIL_ROUND if is_current:
                lost_round_error = Unavailable("a shard has restarted, and lost the open round", "ROUND_LOST")
                self._aggregator.fail_waiting_pushes(command.round_error or lost_round_error)
            case Request.DECISION_COMMIT_CREATION if not head.sequence and not head.deleted:
                machine.commit(DecisionRecord(head._replace(term=head.term + 1, sequence=1)))
            case Request.DECISION_ABORT_CREATION if not head.sequence:
                self._commit_deletion()
            case Request.DECISION_DELETE:
                self._commit_deletion()

    def _commit_deletion(self) -> None:
        self._machine.commit(DecisionRecord(self.head._replace(term=self.head.term + 1, deleted=True)))
        self._aggregator.fail_waiting_pushes(NotFound(f"session {quote(self._machine.state.session_id)} was deleted"))

    async def _commit_change(self, prepared: PrepareRecord) -> None:
        barrier, change, push = self._barrier, prepared.change, self._last_push
        if barrier and push and not prepared.is_durable:
            barrier.register_push(push, has_zero_weight=change is None and bool(prepared.roles))
        await self._advance_head(self._build_committed_head(prepared))
        if not barrier or isinstance(change, ConfigureRecord):
            return
        if not prepared.is_durable:
            await barrier.close_round_if_complete()
        elif isinstance(change, UpdateRecord) and change.closes_round:
            await barrier.release_waiters(stepped=True)
        elif not (isinstance(change, UpdateRecord) and change.assignment and change.assignment.keep_pushes):
            await barrier.handle_assignment()
