"""The client's one retry loop (`ServerLink.run_call`), and the policy that decides each retry (`RetryPolicy`).

A retry resends the same step ID, by which the server deduplicates it, so every call is idempotent.
"""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from optstep.errors import Conflict, DeadlineExceeded, Error, Unavailable
from optstep.protocol.connection_failure import TLS_HANDSHAKE_FAILURES, classify_connection_failure
from optstep.rpc.call import Call, ConnectionState, Operation, run_blocking
from optstep.rpc.endpoint import Endpoint
from optstep.rpc.shared_memory import SharedArrays
from optstep.tensors.layout import EMPTY_TENSORS

# The server returns these reasons only after deduplication has found that no earlier attempt committed.
_NOT_APPLIED_REASONS = ("NOT_FINITE", "VERSION_MISMATCH")


@dataclass(frozen=True)
class RetryPolicy:
    """Decides whether a failed attempt is retried, and after what delay.

    Attributes:
        min_backoff: The delay before the second retry, in seconds. The first retry is immediate.
        max_backoff: The limit of the delay, which doubles with each retry.
        clock: Returns the time that is compared with `Call.deadline`.
    """

    min_backoff: float = 0.02
    max_backoff: float = 1.0
    clock: Callable[[], float] = time.monotonic

    def should_retry(self, call: Call, error: Error, backoff: float, *, has_connected: bool) -> bool:
        """Return whether to resend `call` after `backoff` seconds: only for `Unavailable`, and before the deadline.

        Unless the client `has_connected` to this server before, a TLS failure is a configuration error, and is final.
        """
        if not isinstance(error, Unavailable) or self.clock() + backoff >= call.deadline:
            return False
        return has_connected or classify_connection_failure(str(error)) not in TLS_HANDSHAKE_FAILURES

    def refresh_seen_version(self, call: Call, error: Error) -> bool:
        """Handle an `error` with reason RETRY_WINDOW_PASSED, and return whether to resend `call` at once.

        If no earlier attempt can have committed, this sets `guard.seen_version` to the server's current version.
        """
        if not isinstance(error, Conflict) or error.reason != "RETRY_WINDOW_PASSED" or call.may_have_applied:
            return False
        call.request.guard.seen_version = int(error.metadata["version"])
        return self.clock() < call.deadline

    def get_next_backoff(self, backoff: float) -> float:
        """Return the delay that follows one of `backoff` seconds."""
        return min(max(2 * backoff, self.min_backoff), self.max_backoff)


DEFAULT_RETRY_POLICY = RetryPolicy()


class ServerLink(ConnectionState):
    """The link to the one server at `endpoint`. It retries calls as `retry_policy` decides.

    Attributes:
        has_connected: Whether an optstep server has ever answered at this address.
    """

    endpoint: Endpoint

    def __init__(self, endpoint: Endpoint, retry_policy: RetryPolicy) -> None:
        super().__init__(endpoint)
        self.has_connected = False
        self._retry_policy = retry_policy

    def run_call[T](self, call: Call, finish: Callable[[Call], T]) -> Operation[T]:
        """Send `call` until it succeeds or the policy stops retrying, and return `finish(call)`."""
        call.deadline = time.monotonic() + call.timeout
        policy, backoff, transcoder = self._retry_policy, 0.0, call.transcoder
        if transcoder:
            yield from run_blocking(partial(transcoder.encode_request, call))
        while not call.is_cancelled:
            try:
                if call.shared:
                    yield from _send_exclusively(call, call.shared)
                else:
                    yield call
            except Error as error:
                resend_now = policy.refresh_seen_version(call, error)
                record_failure(call, error)
                if resend_now:
                    continue
                if not policy.should_retry(call, error, backoff, has_connected=self.has_connected):
                    error.args = (self._describe_failure(call, error),)
                    raise attach_retry(error, call, finish) from None
            else:
                if transcoder:
                    yield from run_blocking(partial(transcoder.decode_reply, call))
                return finish(call)
            yield backoff * random.uniform(0.5, 1)
            backoff = policy.get_next_backoff(backoff)
        raise build_timeout_error(call, sent=True)

    def get_membership_server(self, session_id: str, incarnation: str) -> tuple[Endpoint, str]:
        """Return this server and `incarnation`."""
        return self.endpoint, incarnation

    def _describe_failure(self, call: Call, error: Error) -> str:
        message = str(error)
        if error.reason == "CONNECTION_FAILED":
            hint = "" if self.has_connected else " (is the server running, and do both sides agree on TLS?)"
            message = f"cannot reach {self.endpoint.address}{hint}: {message}"
        if call.may_have_applied and isinstance(error, Unavailable | DeadlineExceeded):
            message += ". The change may have applied; this error's retry() finds out, and cannot apply it twice"
        return message


def _send_exclusively(call: Call, shared: SharedArrays) -> Operation[None]:
    # There is no function call between the test and the assignment, so no thread switch or KeyboardInterrupt either.
    if shared.is_in_use:
        raise Conflict("another step is using these shared arrays", "ARRAYS_IN_USE")
    shared.is_in_use = True
    try:
        yield call
    finally:
        shared.is_in_use = False


def record_failure(call: Call, error: Error) -> None:
    """Update `call.may_have_applied` from `error`, and free the incomplete reply, which a retry does not need."""
    call.reply = EMPTY_TENSORS
    call.may_have_applied = (
        call.changes and error.reason not in _NOT_APPLIED_REASONS and (call.may_have_applied or error.may_have_applied)
    )


def attach_retry[T](error: Error, call: Call, finish: Callable[[Call], T]) -> Error:
    """Return `error` as the final error of `call`, with a `retry()` that runs `call.run(finish)` again."""
    error.may_have_applied = call.may_have_applied
    error.resend = lambda: call.run(finish)
    return error


def build_timeout_error(call: Call, *, sent: bool) -> Error:
    """Return the error for a `call` that passed its deadline. `sent` is whether it can have reached the server."""
    if not sent:
        return Unavailable("no answer", "CONNECTION_FAILED")
    message = f"{call.link.endpoint.address} did not reply within {call.timeout:g} s"
    return DeadlineExceeded(message, may_have_applied=call.changes)
