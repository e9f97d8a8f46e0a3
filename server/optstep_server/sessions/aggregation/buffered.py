"""`Buffered` aggregation: each push is journaled and acknowledged at once, and every `size` pushes make a step."""

import contextlib
import logging

from optstep.aggregation import Buffered
from optstep.errors import InvalidArgument, ResourceExhausted
from optstep.tensors.layout import PackedTensors
from optstep_server.engine.pending_update import PendingUpdate
from optstep_server.engine.step_options import StepOptions
from optstep_server.sessions.aggregation.base import Push
from optstep_server.sessions.aggregation.round import RoundAggregator
from optstep_server.sessions.shard_records import CommitFunction
from optstep_server.sessions.state_machine import Result, StateMachine
from optstep_server.system.executor import run_blocking

logger = logging.getLogger(__name__)


class BufferedAggregator(RoundAggregator):
    def __init__(self, machine: StateMachine, aggregation: Buffered) -> None:
        super().__init__(machine)
        self._aggregation = aggregation

    async def _accept_push(
        self, push: Push, request: PackedTensors, step_options: StepOptions, speculative_update: PendingUpdate | None
    ) -> Result:
        machine = self.machine
        # A crash, an import or a failed step can leave a full buffer.
        if await self._commit_round_if_full():
            machine.check_expected_version(push.guard)
        step_version = machine.state.version + 1
        await self.prepare_push(push, request, step_options, None, machine.commit)
        return await self._acknowledge_push(push, request, step_version, repeated=False)

    @property
    def is_round_due(self) -> bool:
        return self._accumulator.pushes >= self._aggregation.size

    async def prepare_push(
        self,
        push: Push,
        request: PackedTensors,
        step_options: StepOptions,
        speculative_update: PendingUpdate | None,
        commit: CommitFunction,
    ) -> None:
        machine, state = self.machine, self.machine.state
        scale = self._get_staleness_scale(push, self._aggregation) * self._get_clip_factor(push)
        # Reject a push that would overflow as a step by itself, because it would postpone the other pushes' step.
        round_options = self._resolve_round_options(push, request, step_options)
        await self._dry_run_step(push, request, round_options._replace(pre_clip_scale=scale))

        def commit_push() -> None:
            commit(
                state.prepare_push(request, push.weight, scale, step_options, push.guard.step_digest, push.contribution)
            )

        await run_blocking(machine.estimate_commit_work(request, machine.get_plan(request.layout).work), commit_push)

    async def reply_to_duplicate(self, push: Push, request: PackedTensors, committed_version: int) -> Result:
        return await self._acknowledge_push(push, request, committed_version, repeated=True)

    async def _acknowledge_push(
        self, push: Push, request: PackedTensors, step_version: int, *, repeated: bool
    ) -> Result:
        # The push is already committed to the buffer, so a failure of the step must not fail the call.
        with contextlib.suppress(ResourceExhausted, MemoryError):
            await self._commit_round_if_full()
        return await self.machine.read_result(request, push.selection, step_version, repeated=repeated)

    async def _commit_round_if_full(self) -> bool:
        """Return whether a step was committed."""
        push_count = self._accumulator.pushes
        if not self.is_round_due:
            return False
        try:
            await self.commit_round()
        except InvalidArgument as error:
            # Each push was in range when it arrived, but the weights or state may have been assigned since. The buffer
            # stays open: later pushes are in range for the new values, so they move the mean back into range.
            if push_count % self._aggregation.size == 0:
                details = {"session": self.machine.state.session_id, "pushes": push_count, "cause": str(error)}
                logger.warning("the step of a full buffer is postponed", extra=details)
            return False
        return True
