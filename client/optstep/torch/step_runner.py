"""Exactly-once steps for an adapter whose caller retries by calling `step` again."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from optstep.errors import Error


class PendingCall(NamedTuple):
    """A call that changes the session.

    Attributes:
        send: Sends the call, or sends it again under the same step ID, and returns its result.
        finish: Applies the result to the model. It may be repeated.
        is_step: Whether the call completes the caller's step, as opposed to preparing it.
    """

    send: Callable[[], Any]
    finish: Callable[[Any], None]
    is_step: bool


class StepRunner:
    """Keeps a call whose outcome is unknown, and completes it in place of the next step.

    Args:
        recover: Called with the error of a failed step. It returns True if it has completed the step another way.
    """

    def __init__(self, recover: Callable[[Error], bool]) -> None:
        self._recover = recover
        self._completed_count = 0
        self.pending: PendingCall | None = None

    def run_step(self, step: Callable[[], None], number: int | None = None) -> None:
        """Complete one step. The `retry()` of an error passes `number`, and does nothing if that step is complete."""
        number = self._completed_count if number is None else number
        if number != self._completed_count:
            return
        try:
            if pending := self.pending:
                self.send(pending)
            if not (pending and pending.is_step):
                step()
        except Error as error:
            if not self._recover(error):
                error.resend = partial(self.run_step, step, number)
                raise
        self._completed_count += 1

    def send(self, call: PendingCall) -> None:
        self.pending = None
        try:
            result = call.send()
        except Error as error:
            if error.may_have_applied and error.resend:
                self.pending = call._replace(send=error.resend)
            raise
        self.pending = call._replace(send=lambda: result)
        call.finish(result)
        self.pending = None
