"""Speculative steps: the prepare phase of a large step runs while its gradients are still arriving.

For a push to a round, that phase is its addition to the round's sums.
"""

import contextlib

from optstep.errors import Error, InvalidArgument
from optstep.tensors.layout import GRADIENT, PARAMETER, PackedTensors
from optstep_server.engine.gradient_accumulator import GradientAccumulator
from optstep_server.engine.pending_update import PendingUpdate
from optstep_server.sessions.aggregation.base import Aggregator, Push


class SpeculativeStep:
    """The transport calls `begin` and `advance` on the event loop, without the session's lock.

    The step continues `update` if no other change was committed in the meantime, and otherwise computes it again.
    """

    def __init__(self, aggregator: Aggregator, push: Push) -> None:
        self._aggregator, self._machine, self._push = aggregator, aggregator.machine, push
        self.update: PendingUpdate | None = None
        self._staged_request: PackedTensors | None = None
        self._early_sums: tuple[GradientAccumulator, PackedTensors] | None = None
        self.waits_for_fsync = self._machine.log.is_persistent

    def begin(self, request: PackedTensors) -> PackedTensors | None:
        """Start the update if possible. Return its reply if the client accepts that before the commit."""
        machine = self._machine
        if machine.speculative_update or machine.lock.locked() or request.layout.roles - {PARAMETER} != {GRADIENT}:
            return None
        if self._aggregator.is_closed or (machine.state.shard and machine.state.shard.prepared):
            return None
        with contextlib.suppress(Error):  # The step repeats these checks under the lock, and raises the error then.
            if (accumulator := machine.state.accumulator) and self._push.weight:
                accumulator.begin_early_sums(request, self._push.weight)
                self._early_sums = accumulator, request
            self.update = machine.speculative_update = self._aggregator.begin_speculative_update(self._push, request)
        if self.update and self.waits_for_fsync:
            self._staged_request = request
            machine.log.stage_payload(request, 0)
        return self.update.reply if self.update and self._push.early_reply else None

    def advance(self, received_bytes: int, reply_shift: int) -> int:
        """Compute the elements that the first `received_bytes` allow. Return how many reply bytes are ready."""
        if self._staged_request and received_bytes:
            self._machine.log.stage_payload(self._staged_request, received_bytes)
        if self._early_sums:
            self._advance_early_sums(*self._early_sums, received_bytes)
        update = self.update
        if update is None or update is not self._machine.speculative_update:
            return 0
        element_count, ready_bytes = update.plan.get_computable_prefix(received_bytes)
        try:
            update.advance(element_count, reply_shift)
        except InvalidArgument:
            self.cancel()
            return 0
        return ready_bytes

    def _advance_early_sums(
        self, accumulator: GradientAccumulator, request: PackedTensors, received_bytes: int
    ) -> None:
        if self._machine.lock.locked():  # Its holder may be using the sums, on another thread.
            accumulator.cancel_early_sums(request)
        else:
            accumulator.advance_early_sums(request, received_bytes)

    def cancel(self) -> None:
        """Release the back buffer, if this step still owns it, and what the journal has staged for it."""
        if self._early_sums:
            (accumulator, request), self._early_sums = self._early_sums, None
            accumulator.cancel_early_sums(request)
        if self._staged_request:
            self._machine.log.release_payload(self._staged_request)
            self._staged_request = None
        if self.update is self._machine.speculative_update:
            self._machine.speculative_update = None
