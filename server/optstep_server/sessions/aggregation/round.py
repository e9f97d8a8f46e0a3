"""What `Sync`, `Elastic` and `Buffered` aggregation share: a round accumulates several pushes into one step."""

from collections.abc import Sequence

from optstep.errors import InvalidArgument
from optstep.tensors.layout import GRADIENT, ROWS, PackedTensors
from optstep_server.engine.execution_plan import NO_REPLY, ReplySelection
from optstep_server.engine.gradient_accumulator import GradientAccumulator
from optstep_server.engine.pending_update import PendingUpdate, compute_squared_norm
from optstep_server.engine.step_options import StepOptions
from optstep_server.sessions.aggregation.base import Aggregator, Push
from optstep_server.sessions.shard_records import CommitFunction
from optstep_server.system.executor import run_blocking


def _list_options(step_options: StepOptions) -> list[tuple[str, object]]:
    rule_options = (item for rule in step_options.rules if rule for item in vars(rule).items())
    return [("clip_norm", step_options.clip_norm), *rule_options]


def _build_disagreement_error(round_options: StepOptions, push_options: StepOptions) -> InvalidArgument:
    pairs = zip(_list_options(round_options), _list_options(push_options), strict=True)
    (name, round_value), (_, push_value) = next(pair for pair in pairs if pair[0] != pair[1])
    return InvalidArgument(
        f"this push has {name}={push_value}, but its round's first had {name}={round_value}; send the same options, "
        "or pass follow_round",
        "OPTIONS_DISAGREE",
    )


class RoundAggregator(Aggregator):
    @property
    def _accumulator(self) -> GradientAccumulator:
        assert self.machine.state.accumulator
        return self.machine.state.accumulator

    def _resolve_round_options(self, push: Push, request: PackedTensors, step_options: StepOptions) -> StepOptions:
        """Return the options of the round's step, which its first push sets. Raises if this push conflicts."""
        round_options = self._accumulator.step_options or step_options
        if not push.follow_round and round_options != step_options:
            raise _build_disagreement_error(round_options, step_options)
        round_options.check(self.machine.get_plan(request.layout))
        return round_options

    def is_clipped(self, step_options: StepOptions) -> bool:
        return super().is_clipped(self._accumulator.step_options or step_options)

    async def _dry_run_step(self, push: Push, request: PackedTensors, step_options: StepOptions) -> None:
        """Raise if the push, as a step by itself, would overflow a weight. It could otherwise fail the whole round."""
        state, plan = self.machine.state, self.machine.get_plan(request.layout)
        state.check_step_counts(plan)
        step_options = step_options._replace(squared_norm=push.squared_norm)
        await run_blocking(plan.work, lambda: PendingUpdate(state.store, plan, request, step_options).finish())

    async def measure_round(self) -> tuple[int, float | None]:
        """Return the number of tensors that have a gradient in the round, and their squared norm if it is clipped."""
        store = self.machine.state.store

        def measure_sums() -> tuple[int, float | None]:
            request, step_options = self._accumulator.build_step_request()
            gradient_count = len(request.layout.filter_by_role(GRADIENT))
            if step_options.clip_norm is None:
                return gradient_count, None
            return gradient_count, compute_squared_norm(store, self.machine.get_plan(request.layout), request)

        return await run_blocking(store.schema.nbytes // 8, measure_sums)

    async def commit_round(
        self,
        step_digests: Sequence[bytes] = (),
        selection: ReplySelection = NO_REPLY,
        squared_norm: float | None = None,
        commit: CommitFunction | None = None,
    ) -> PackedTensors:
        """Commit the round's step, or raise and change nothing. Only a shard passes `squared_norm` and `commit`.

        Returns:
            The tensors in `selection`, written in the same pass. A sparse step returns none.
        """
        machine, state = self.machine, self.machine.state

        def run_update() -> PackedTensors:
            request, step_options = self._accumulator.build_step_request()
            plan = machine.get_plan(request.layout, NO_REPLY if ROWS in request.layout.roles else selection)
            state.check_step_counts(plan)
            update = PendingUpdate(
                state.store, plan, request, step_options._replace(squared_norm=squared_norm), measures_norm=True
            )
            (commit or machine.commit)(state.prepare_round_step(update, step_digests))
            return update.reply

        return await run_blocking(state.store.schema.nbytes // 8, run_update)
