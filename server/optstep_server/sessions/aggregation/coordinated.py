"""`Sync` and `Elastic` aggregation on the coordinator of a sharded session.

The barrier is that of one server. But the step of a complete round needs every shard, so the round only becomes due,
and one of its workers, or else the next push, commits the step.
"""

import asyncio

from optstep.tensors.layout import EMPTY_LAYOUT, EMPTY_TENSORS
from optstep_server.engine.execution_plan import NO_REPLY
from optstep_server.sessions.aggregation.barrier import Barrier, BarrierAggregator, Waiter
from optstep_server.sessions.aggregation.base import Push
from optstep_server.sessions.aggregation.elastic import ElasticAggregator
from optstep_server.sessions.aggregation.synchronous import SynchronousAggregator
from optstep_server.sessions.deduplication import Guard
from optstep_server.sessions.membership import Worker
from optstep_server.sessions.shard_records import DecisionRecord
from optstep_server.sessions.state_machine import Result


class CoordinatedBarrier(BarrierAggregator):
    """A mixin for a subclass of `BarrierAggregator`."""

    _due_signal: asyncio.Future[None] | None = None

    @property
    def due_signal(self) -> asyncio.Future[None]:
        """A future that is done while the open round is due."""
        self._due_signal = self._due_signal or asyncio.get_running_loop().create_future()
        return self._due_signal

    @property
    def is_round_due(self) -> bool:
        return self.due_signal.done()

    def must_close(self, round_result: asyncio.Future[Result]) -> bool:
        """Return whether `round_result`, from `join_round`, waits for a round that is due."""
        return self.is_round_due and round_result in self._barrier.waiters

    def admit_push(self, push: Push) -> None:
        super().admit_push(push)
        if self.is_superseded(push, self.machine.get_plan(EMPTY_LAYOUT)):
            self.activate_missed_worker(push.worker)

    def has_push(self, guard: Guard, worker: Worker) -> bool:
        """Return whether the open round has this push, or another from `worker`."""
        return guard.step_digest in self._barrier.step_digests or worker.name in self._barrier.digests_by_worker

    def join_round(self, guard: Guard, worker: Worker) -> asyncio.Future[Result] | None:
        """Return the future result of a push for which `has_push` holds, and otherwise None."""
        if not self.has_push(guard, worker) or self.machine.check_guard_and_find_duplicate(guard) is not None:
            return None
        self.machine.state.membership.check_active(worker)
        counted = guard.step_digest in self._barrier.step_digests
        return self._barrier.add_waiter(Waiter(worker.name, EMPTY_LAYOUT, NO_REPLY, EMPTY_TENSORS, counted, False))

    async def end_round_without_mean(self) -> None:
        """End a due round whose total weight is 0. It has no step, so it needs no other shard."""
        if self.is_round_due and self._has_no_mean():
            await super()._close_round()

    async def _close_round(self) -> None:
        if not self.is_round_due:
            self.due_signal.set_result(None)

    async def _handle_timer(self, barrier: Barrier) -> None:
        if not self.is_round_due:
            await super()._handle_timer(barrier)

    def _reset_round(self) -> Barrier:
        """Also start a term with no pushes, so that the other shards discard their sums."""
        state = self.machine.state
        assert state.shard
        head = state.shard.head
        state.apply(DecisionRecord(head._replace(term=head.term + 1, push_id="")))
        if self._due_signal and self._due_signal.done():
            self._due_signal = None
        return super()._reset_round()


class CoordinatedSynchronousAggregator(CoordinatedBarrier, SynchronousAggregator):
    pass


class CoordinatedElasticAggregator(CoordinatedBarrier, ElasticAggregator):
    pass
