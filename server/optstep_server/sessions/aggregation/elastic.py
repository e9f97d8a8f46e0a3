"""`Elastic` aggregation: the barrier of `Sync`, among the workers that are alive.

An expiry is journaled as the worker's departure. Heartbeats are not, since a restart renews every deadline.
"""

import logging
from collections.abc import Iterable

from optstep.aggregation import Elastic
from optstep.errors import Error
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.sessions.aggregation.barrier import BarrierAggregator
from optstep_server.sessions.aggregation.base import Push
from optstep_server.sessions.aggregation.failure_detector import FailureDetector
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.membership import Worker
from optstep_server.sessions.state_machine import StateMachine

logger = logging.getLogger(__name__)

_STALENESS_EXPONENT = 0.5  # As in FedBuff.


class ElasticAggregator(BarrierAggregator):
    def __init__(self, machine: StateMachine, aggregation: Elastic, context: ServerContext) -> None:
        super().__init__(machine, aggregation.timeout, context)
        self._aggregation = aggregation
        self._is_expiring = False
        shard = machine.state.settings.shard
        names = () if shard and shard.index else machine.state.membership.members
        self._detector = FailureDetector(context, aggregation.heartbeat_timeout, names, self._start_expiry)

    def _get_expected_workers(self) -> Iterable[str]:
        return self.machine.state.membership.members

    def _get_expected_count(self) -> int:
        return self._aggregation.min_workers

    def _is_complete(self) -> bool:
        pushed = self._barrier.digests_by_worker
        return self._can_close_on_timeout() and self.machine.state.membership.members.keys() <= pushed.keys()

    def _can_close_on_timeout(self) -> bool:
        return len(self._barrier.digests_by_worker) >= self._aggregation.min_workers

    def _get_grace_seconds(self) -> float | None:
        # If late pushes alone started the grace period, a slow worker would make the fast ones late.
        return self._aggregation.grace if self._barrier.has_current_push and self._can_close_on_timeout() else None

    def is_superseded(self, push: Push, plan: ExecutionPlan) -> bool:
        is_too_stale = self._get_round_staleness(push) > self._aggregation.max_staleness
        return is_too_stale or super().is_superseded(push, plan)

    def _get_discount(self, push: Push) -> float:
        return float((1 + self._get_round_staleness(push)) ** -_STALENESS_EXPONENT)

    def _record_activity(self, name: str, reply_version: int) -> None:
        super()._record_activity(name, reply_version)
        self._detector.record_heartbeat(name)

    def _get_listed_workers(self) -> Iterable[str]:
        return self._get_expected_workers()

    def _get_connected_workers(self) -> list[str]:
        return list(self._get_expected_workers())

    def record_heartbeat(self, worker: Worker) -> float:
        if self.machine.state.membership.members.get(worker.name) == worker.token:
            self.machine.worker_activity.record_heartbeat(worker.name)
            self._detector.record_heartbeat(worker.name)
        return self._detector.heartbeat_interval

    async def leave(self, worker: Worker) -> None:
        await super().leave(worker)
        self._detector.remove(worker.name)

    def _start_expiry(self) -> None:
        if not self._is_expiring:
            self._is_expiring = True
            self._context.start_background_task(self._expire_workers())

    async def _expire_workers(self) -> None:
        machine = self.machine
        try:
            async with machine.lock:
                while names := self._detector.get_expired_names():
                    await self._expire_worker(names[0])
            await machine.log.wait_until_durable()
        except Error:
            pass  # The journal cannot be written, which the workers' own calls report. The next check tries again.
        finally:
            self._is_expiring = False

    async def _expire_worker(self, name: str) -> None:
        state = self.machine.state
        if (token := state.membership.members.get(name)) is None:
            self._detector.remove(name)
        elif any(waiter.worker_name == name for waiter in self._barrier.waiters.values()):
            self._detector.record_heartbeat(name)  # The round does not wait for it, and its call is still open.
        else:
            await self.leave(Worker(name, token))
            logger.warning("a worker expired", extra={"session": state.session_id, "worker": name})

    def close(self, error: Error) -> None:
        super().close(error)
        self._detector.close()
