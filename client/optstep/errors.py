"""The catalogue of errors. The server raises these, and the client raises the same class."""

import json
from collections.abc import Callable, Collection, Mapping
from itertools import islice
from typing import Any


class Error(Exception):
    """Base class of every optstep error.

    Attributes:
        args: The message, which is the constructor's first argument.
        reason: A stable code such as "SHAPE_MISMATCH", for programs to branch on.
        may_have_applied: False means that the call changed nothing. True means that the outcome is unknown: call
            `retry()`, which cannot apply the change a second time.
        metadata: Details, such as the session's current "version".
    """

    default_reason = "INTERNAL"

    def __init__(
        self,
        message: str,
        reason: str | None = None,
        *,
        may_have_applied: bool = False,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason or self.default_reason
        self.may_have_applied = may_have_applied
        self.metadata = dict(metadata or {})
        self.resend: Callable[[], Any] | None = None

    def retry(self) -> Any:
        """Send the failed call again under the same step ID, and return its result. Await it with asyncio.

        The arrays that were passed to the call must not have changed since. An error that cannot be retried raises
        itself again.
        """
        if self.resend is None:
            raise self
        return self.resend()

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors cross process boundaries in worker pools; the connection behind `resend` cannot.
        return type(self), self.args, {**self.__dict__, "resend": None}


class InvalidArgument(Error, ValueError):
    """The request is invalid, or the step would produce NaN or infinity."""

    default_reason = "INVALID_ARGUMENT"


class NotFound(Error):
    """The session does not exist, or has been deleted and created again since the caller opened it."""

    default_reason = "SESSION_NOT_FOUND"


class AlreadyExists(Error):
    """The session ID is already in use."""

    default_reason = "SESSION_EXISTS"


class Conflict(Error):
    """A precondition of the call, such as `expected_version`, does not hold."""

    default_reason = "CONFLICT"


class ResourceExhausted(Error):
    """The call exceeds one of the server's limits, or its disk is full."""

    default_reason = "LIMIT_EXCEEDED"


class Unauthenticated(Error):
    """The credentials are missing or invalid."""

    default_reason = "BAD_TOKEN"


class Unavailable(Error):
    """The server could not be reached, or could not serve the call, before the deadline."""

    default_reason = "UNAVAILABLE"


class DeadlineExceeded(Error):
    """The call, or its round, timed out."""

    default_reason = "DEADLINE_EXCEEDED"


class DataLoss(Error):
    """Stored data is damaged, or the session is behind a version that the caller has seen."""

    default_reason = "DAMAGED"


def quote(text: object, max_length: int = 120) -> str:
    """Format users' text for a message: quoted, truncated to `max_length`, and with control characters escaped."""
    text = str(text)
    quoted = json.dumps(text if len(text) <= max_length else text[:max_length] + "…", ensure_ascii=False)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in quoted)


def format_names(names: Collection[str], max_count: int = 5) -> str:
    """Format the first `max_count` names, followed by the number of the others."""
    listed = ", ".join(map(quote, islice(names, max_count)))
    return listed if len(names) <= max_count else f"{listed} and {len(names) - max_count:,} more"
