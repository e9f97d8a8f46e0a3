"""`Sync` aggregation: a barrier for a fixed number of workers."""

from collections.abc import Iterable
from dataclasses import replace

from optstep.aggregation import Sync
from optstep.settings import SessionInfo
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.sessions.aggregation.barrier import BarrierAggregator
from optstep_server.sessions.aggregation.base import Push
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.membership import Worker
from optstep_server.sessions.state_machine import StateMachine


class SynchronousAggregator(BarrierAggregator):
    def __init__(self, machine: StateMachine, aggregation: Sync, context: ServerContext) -> None:
        super().__init__(machine, aggregation.timeout, context)
        self._aggregation = aggregation
        # The checkpoint that each worker asked to resume from, and the version at which they asked.
        self._requested_checkpoint_ids: dict[str, str] = {}
        self._requested_at_version = 0

    def _get_expected_workers(self) -> Iterable[str]:
        return self.machine.state.membership.get_active_workers()

    def _get_expected_count(self) -> int:
        return self.machine.state.membership.expected_worker_count

    def _is_complete(self) -> bool:
        pushed = self._barrier.digests_by_worker
        # A worker that pushed and then left is no longer expected, so its push does not count toward completion.
        departed_count = len(pushed.keys() & self.machine.state.membership.departed.keys())
        return len(pushed) - departed_count >= self._get_expected_count()

    def _can_close_on_timeout(self) -> bool:
        quorum = self._aggregation.quorum
        return quorum is not None and len(self._barrier.digests_by_worker) >= quorum

    def _get_grace_seconds(self) -> float | None:
        return self._aggregation.grace if self._can_close_on_timeout() else None

    def is_superseded(self, push: Push, plan: ExecutionPlan) -> bool:
        return self._get_round_staleness(push) > 0

    def join(self, worker: Worker, checkpoint_id: str) -> None:
        super().join(worker, checkpoint_id)
        if checkpoint_id:
            requested_ids = self._get_requested_checkpoint_ids()
            requested_ids.pop(worker.name, None)
            requested_ids[worker.name] = checkpoint_id
            if len(requested_ids) > self._aggregation.workers:
                del requested_ids[next(iter(requested_ids))]

    def _get_requested_checkpoint_ids(self) -> dict[str, str]:
        if self._requested_at_version != self.machine.state.version:
            self._requested_checkpoint_ids, self._requested_at_version = {}, self.machine.state.version
        return self._requested_checkpoint_ids

    def _get_connected_workers(self) -> list[str]:
        if self._aggregation.quorum is not None:
            return super()._get_connected_workers()
        return list({waiter.worker_name for waiter in self._barrier.waiters.values()})

    def add_worker_info(self, info: SessionInfo, *, brief: bool) -> SessionInfo:
        checkpoint_ids = () if brief else tuple(self._get_requested_checkpoint_ids().values())
        return replace(super().add_worker_info(info, brief=brief), requested_checkpoint_ids=checkpoint_ids)
