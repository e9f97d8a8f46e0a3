"""Immediate aggregation, for sessions with no aggregation and for `Async`: each push is one step."""

from collections.abc import Awaitable

from optstep.aggregation import Async
from optstep.tensors.layout import PackedTensors
from optstep_server.engine.pending_update import PendingUpdate
from optstep_server.engine.step_options import StepOptions
from optstep_server.sessions.aggregation.base import Aggregator, Push
from optstep_server.sessions.shard_records import CommitFunction
from optstep_server.sessions.state_machine import Result


class ImmediateAggregator(Aggregator):
    async def _accept_push(
        self, push: Push, request: PackedTensors, step_options: StepOptions, speculative_update: PendingUpdate | None
    ) -> Result:
        return await self._run_step(push, request, step_options, speculative_update, self.machine.commit)

    async def prepare_push(
        self,
        push: Push,
        request: PackedTensors,
        step_options: StepOptions,
        speculative_update: PendingUpdate | None,
        commit: CommitFunction,
    ) -> PackedTensors:
        return (await self._run_step(push, request, step_options, speculative_update, commit)).tensors

    def _run_step(
        self,
        push: Push,
        request: PackedTensors,
        step_options: StepOptions,
        speculative_update: PendingUpdate | None,
        commit: CommitFunction,
    ) -> Awaitable[Result]:
        step_options = self._scale_for_staleness(push, step_options)
        if push.squared_norm is not None:
            factor = self._get_clip_factor(push)
            step_options = step_options._replace(squared_norm=push.squared_norm, pre_clip_scale=factor)
        return self.machine.prepare_and_commit(
            push.guard,
            request,
            push.selection,
            step_options,
            speculative_update,
            push.output_buffer,
            commit=commit,
            contribution=push.contribution,
        )

    def begin_speculative_update(self, push: Push, request: PackedTensors) -> PendingUpdate | None:
        plan, step_options = self.check_push(push, request.layout)
        if (
            self.is_clipped(step_options)  # Clipping needs the norm of all the gradients first.
            or self.machine.check_guard_and_find_duplicate(push.guard) is not None
            or self.is_superseded(push, plan)
        ):
            return None
        step_options = self._scale_for_staleness(push, step_options)
        return PendingUpdate(self.machine.state.store, plan, request, step_options, measures_norm=True)

    def _scale_for_staleness(self, push: Push, step_options: StepOptions) -> StepOptions:
        if isinstance(aggregation := self.machine.state.settings.aggregation, Async):
            return step_options._replace(post_clip_scale=self._get_staleness_scale(push, aggregation))
        return step_options
