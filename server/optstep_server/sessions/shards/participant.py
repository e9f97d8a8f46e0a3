"""What every shard does in atomic commit: it prepares a change, and later applies or discards it."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from optstep.errors import DataLoss, InvalidArgument, NotFound, quote
from optstep.tensors.layout import EMPTY_TENSORS, GRADIENT, MASTER, PARAMETER, Layout, PackedTensors
from optstep.v1.shard_pb2 import Vote as VoteMessage
from optstep_server.engine.execution_plan import NO_REPLY, ExecutionPlan
from optstep_server.engine.pending_update import NO_STEP_OPTIONS, compute_squared_norm
from optstep_server.sessions.aggregation.base import Aggregator, Push
from optstep_server.sessions.aggregation.round import RoundAggregator
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.deduplication import Guard
from optstep_server.sessions.history import Assignment
from optstep_server.sessions.shard_records import (
    ChangeRecord,
    DecisionRecord,
    Head,
    PrepareRecord,
    RealignRecord,
    ShardState,
)
from optstep_server.sessions.shards.staging import StagedChange, StagingArea
from optstep_server.sessions.speculation import SpeculativeStep
from optstep_server.sessions.state_machine import Result
from optstep_server.system.executor import run_blocking

if TYPE_CHECKING:
    from optstep_server.sessions.session import ReceiveGradients, Session


class Totals(NamedTuple):
    """The fields of a `ShardTotals` message."""

    squared_norm: float = 0.0
    gradient_count: int = 0
    remaining_sum_count: int = 0


class Transaction(NamedTuple):
    """The fields of a `Transaction` message."""

    id: str
    head: Head | None
    staged: bool
    roles: tuple[str, ...]
    totals: Totals | None


class Preparation(NamedTuple):
    """The result of computing a change. `reply` and `plan` are as in `StagedChange`."""

    status: VoteMessage.Status.ValueType
    totals: Totals = Totals()
    reply: PackedTensors | None = None
    plan: ExecutionPlan | None = None


class Vote(NamedTuple):
    """The fields of a `Vote` message, and the tensors that are sent with it."""

    status: VoteMessage.Status.ValueType
    head: Head
    staged: bool
    totals: Totals = Totals()
    tensors: PackedTensors = EMPTY_TENSORS


class Participant:
    """A shard other than the coordinator, which extends this class. It tracks no workers and no step IDs."""

    def __init__(self, session: Session, context: ServerContext) -> None:
        self._session, self._machine = session, session.machine
        self._staging_area = StagingArea(context.memory)

    @property
    def _aggregator(self) -> Aggregator:
        return self._session.aggregator

    @property
    def _shard(self) -> ShardState:
        assert self._machine.state.shard
        return self._machine.state.shard

    @property
    def head(self) -> Head:
        return self._shard.head

    def check_guard(self, guard: Guard) -> None:
        self._machine.check_guard(guard)
        if self.head.deleted:
            raise NotFound(f"session {quote(self._machine.state.session_id)} was deleted")

    def close(self) -> None:
        self._staging_area.clear()

    async def prepare_push(
        self, transaction: Transaction, push: Push, layout: Layout, receive_gradients: ReceiveGradients
    ) -> Vote:
        if transaction.head:  # The client holds the lock, so it receives the reply after the commit.
            push = push._replace(early_reply=False, output_buffer=None)
        speculative_step = SpeculativeStep(self._aggregator, push)
        try:
            if not transaction.staged:
                plan, _ = self._aggregator.check_push(push, layout)
                request = await receive_gradients(plan, speculative_step)
                entry = self._staging_area.add(transaction.id, request, plan.reply.nbytes)
            elif (staged := self._get_staged_request(transaction)) is None:
                return Vote(VoteMessage.STATUS_NEEDS_TENSORS, self.head, staged=False)
            else:
                entry, request = staged
            compute = functools.partial(self._compute_push, transaction, push, request, speculative_step)
            return await self._vote(transaction, push.guard, entry, compute, push)
        finally:
            speculative_step.cancel()

    async def prepare_assignment(
        self,
        transaction: Transaction,
        guard: Guard,
        request: PackedTensors,
        assignment: Assignment,
        new_settings: dict[str, Any],
    ) -> Vote:
        if not transaction.staged:
            entry = self._staging_area.add(transaction.id, request, 0)
        elif (staged := self._get_staged_request(transaction)) is None:
            return Vote(VoteMessage.STATUS_NEEDS_TENSORS, self.head, staged=False)
        else:
            entry, request = staged
        compute = functools.partial(self._compute_assignment, transaction, guard, request, assignment, new_settings)
        return await self._vote(transaction, guard, entry, compute)

    async def prepare_configuration(self, transaction: Transaction, guard: Guard, changes: Mapping[str, Any]) -> Vote:
        async def compute_configuration() -> Preparation:
            self._hold_change(transaction, await self._session.prepare_configuration(guard, changes))
            return Preparation(VoteMessage.STATUS_PREPARED)

        return await self._vote(transaction, guard, None, compute_configuration)

    async def prepare_round(self, transaction: Transaction, guard: Guard) -> Vote:
        if not isinstance(self._aggregator, RoundAggregator) or not transaction.head:
            raise InvalidArgument("closes_round needs a session with rounds, and the head of the lock")
        compute = functools.partial(self._compute_round, transaction, self._aggregator)
        return await self._vote(transaction, guard, None, compute)

    def _get_staged_request(self, transaction: Transaction) -> tuple[StagedChange, PackedTensors] | None:
        entry = self._staging_area.get(transaction.id)
        return (entry, entry.request) if entry and entry.request is not None else None

    async def _vote(
        self,
        transaction: Transaction,
        guard: Guard,
        entry: StagedChange | None,
        compute: Callable[[], Awaitable[Preparation]],
        push: Push | None = None,
    ) -> Vote:
        """Run `compute` under the session's lock, unless another change or term is in the way."""
        is_staged = entry is not None and entry.request is not None
        async with self._session.durable_transaction():
            self.check_guard(guard)
            is_current = transaction.head == self.head if transaction.head else self._accepts_unlocked(guard, push)
            prepared = self._shard.prepared
            if is_current and transaction.head and prepared and prepared.transaction_id != transaction.id:
                await self._advance_head(self.head)  # Only the lock's holder can commit in this term.
            if not is_current or self._shard.prepared:
                return Vote(VoteMessage.STATUS_CONFLICT, self.head, is_staged)
            status, totals, reply, plan = await compute()
            tensors = EMPTY_TENSORS
            if reply is not None and not transaction.head:
                tensors, reply = reply, EMPTY_TENSORS
            if entry:
                entry.reply, entry.plan = reply if is_staged or reply is EMPTY_TENSORS else None, plan
            return Vote(status, self.head, is_staged, totals, tensors)

    def _accepts_unlocked(self, guard: Guard, push: Push | None) -> bool:
        """Return whether a change may be prepared by a client that does not hold the lock."""
        return True

    def _admit_worker(self, push: Push) -> None:
        """Check and record the sender of a push."""

    def _get_round_digests(self) -> list[bytes]:
        """Return the step digests that the step of the open round records."""
        return []

    def _hold_change(self, transaction: Transaction, change: ChangeRecord | None, *, is_durable: bool = True) -> None:
        """Make `change` the prepared change. This can run on a worker thread."""
        record = PrepareRecord(transaction.id, self.head.term, change, transaction.roles, is_durable)
        (self._machine.commit if is_durable else self._machine.state.apply)(record)
        self._machine.speculative_update = None

    async def _compute_push(
        self, transaction: Transaction, push: Push, request: PackedTensors, speculative_step: SpeculativeStep
    ) -> Preparation:
        aggregator, state, totals = self._aggregator, self._machine.state, Totals()
        plan, step_options = aggregator.check_push(push, request.layout)
        self._admit_worker(push)
        if aggregator.is_superseded(push, plan):
            return Preparation(VoteMessage.STATUS_SUPERSEDED)
        if transaction.totals:
            push = push._replace(squared_norm=transaction.totals.squared_norm)
        elif aggregator.is_clipped(step_options):
            totals = Totals(await run_blocking(plan.work, compute_squared_norm, state.store, plan, request))
            return Preparation(VoteMessage.STATUS_NEEDS_TOTALS, totals)
        hold_change = functools.partial(self._hold_change, transaction, is_durable=not state.traits.has_barrier)
        if state.traits.has_barrier and not (transaction.roles and push.weight):
            hold_change(None)
            return Preparation(VoteMessage.STATUS_PREPARED)
        reply = await aggregator.prepare_push(push, request, step_options, speculative_step.update, hold_change)
        return Preparation(VoteMessage.STATUS_PREPARED, totals, reply, plan if state.traits.tracks_workers else None)

    async def _compute_assignment(
        self,
        transaction: Transaction,
        guard: Guard,
        request: PackedTensors,
        assignment: Assignment,
        new_settings: dict[str, Any],
    ) -> Preparation:
        machine, state = self._machine, self._machine.state
        if new_settings:
            wrap_record = functools.partial(PrepareRecord, transaction.id, self.head.term, roles=transaction.roles)
            await self._session.regroup(guard, request, new_settings, assignment, wrap_record)
            return Preparation(VoteMessage.STATUS_PREPARED, reply=EMPTY_TENSORS)
        if state.accumulator and state.traits.stores_open_round and state.accumulator.pushes:
            # The buffer is cleared if the assignment leaves no sum on any shard.
            if not transaction.totals:
                sum_count = state.accumulator.count_sums_except(machine.get_plan(request.layout).written_indices)
                return Preparation(VoteMessage.STATUS_NEEDS_TOTALS, Totals(remaining_sum_count=sum_count))
            has_weights = not {PARAMETER, MASTER}.isdisjoint(transaction.roles)
            assignment = assignment._replace(clears_round=has_weights and not transaction.totals.remaining_sum_count)
        hold_change = functools.partial(self._hold_change, transaction)
        await machine.prepare_and_commit(
            guard, request, NO_REPLY, NO_STEP_OPTIONS, assignment=assignment, commit=hold_change
        )
        return Preparation(VoteMessage.STATUS_PREPARED, reply=EMPTY_TENSORS)

    async def _compute_round(self, transaction: Transaction, aggregator: RoundAggregator) -> Preparation:
        totals = transaction.totals
        if totals is None:
            gradient_count, squared_norm = await aggregator.measure_round()
            totals = Totals(squared_norm or 0.0, gradient_count)
            # Whether the round counts as a step depends on the other shards only if this one has no gradient.
            if squared_norm is not None or not gradient_count:
                return Preparation(VoteMessage.STATUS_NEEDS_TOTALS, totals)
        transaction = transaction._replace(roles=(GRADIENT,) if totals.gradient_count else ())
        hold_change = functools.partial(self._hold_change, transaction)
        await aggregator.commit_round(self._get_round_digests(), NO_REPLY, totals.squared_norm, hold_change)
        return Preparation(VoteMessage.STATUS_PREPARED, totals)

    async def resolve(self, guard: Guard, head: Head) -> None:
        """Advance to the coordinator's `head`. This waits for no fsync, since the coordinator has the decision."""
        self.check_guard(guard)
        if head.term > self.head.term:
            await self._session.acquire_lock()
            try:
                if head.term > self.head.term:
                    await self._follow_coordinator(head)
            finally:
                self._session.release_lock()

    async def _follow_coordinator(self, head: Head) -> None:
        state, own_head = self._machine.state, self.head
        if (prepared := self._shard.prepared) and prepared.is_committed_at(head):
            own_head = self._build_committed_head(prepared)
        elif not own_head.sequence and head.sequence:
            own_head = own_head._replace(sequence=1)
        if (own_head.sequence, own_head.transaction_id) != (head.sequence, head.transaction_id):
            session_id = quote(state.session_id)
            raise DataLoss(
                f"a shard of session {session_id} has {own_head.sequence:,} changes, but its first shard has "
                f"{head.sequence:,}{' others' * (own_head.sequence == head.sequence)}: a server has lost data. Restore "
                f"its data directory, or call client.session({session_id}, accept_partial=True) and then restore a "
                "checkpoint",
                "SHARDS_DIVERGED",
            )
        # After a restart, this shard keeps its own `push_id`, which shows the client that it has lost the round.
        await self._advance_head(head._replace(push_id=head.push_id and own_head.push_id))
        if own_head.push_id and not head.push_id and state.accumulator:
            state.accumulator.clear()

    def _build_committed_head(self, prepared: PrepareRecord) -> Head:
        head = self.head._replace(term=prepared.term + 1)
        if prepared.is_durable:
            return head._replace(sequence=head.sequence + 1, transaction_id=prepared.commit_id)
        return head._replace(push_id=prepared.commit_id)

    async def _advance_head(self, head: Head) -> None:
        """Apply the prepared change if `head` names it, and otherwise discard it."""
        machine, prepared = self._machine, self._shard.prepared
        apply_record = machine.state.apply if head.sequence == self.head.sequence else machine.commit
        settings, settings_revision = machine.state.settings, machine.state.settings_revision
        apply_record(DecisionRecord(head))
        if machine.state.settings_revision != settings_revision:
            self._session.handle_configuration(settings)
        self._session.update_reserved_bytes()
        if prepared and prepared.is_committed_at(head) and (entry := self._staging_area.get(prepared.transaction_id)):
            if entry.reply is None:
                self._staging_area.remove(prepared.transaction_id)
            else:
                entry.result = machine.build_result(entry.reply, machine.state.version, plan=entry.plan)
                entry.request = entry.reply = None

    def take_result(self, transaction_id: str) -> Result | None:
        """Free what is staged for the transaction. Return its result, if it has committed and that is still staged."""
        return self._staging_area.remove(transaction_id)

    def get_result_layout(self, transaction_id: str) -> Layout | None:
        entry = self._staging_area.get(transaction_id)
        return entry.result.tensors.layout if entry and entry.result else None

    async def realign(self, guard: Guard, record: RealignRecord) -> None:
        async with self._session.durable_transaction():
            self.check_guard(guard)
            if record.head.term < self.head.term or record.head == self.head:
                return
            if record.version <= self._machine.state.version:
                raise InvalidArgument(
                    f"realigned_version={record.version} must exceed the shard's version, {self._machine.state.version}"
                )
            self._machine.speculative_update = None
            self._machine.commit(record)
            self._session.update_reserved_bytes()
            await self._aggregator.handle_assignment()
