"""Breaking the reference cycles that would keep a failed call's buffers until a garbage collection."""

import traceback


def clear_error_frames(error: BaseException | None, stop_at: BaseException | None = None) -> None:
    """Clear the local variables of the finished frames of `error`, and of each exception in its `__context__` chain.

    A frame that has an exception in a local variable forms a cycle with that exception's traceback. The tracebacks
    still print in full. `stop_at` is an exception that the caller was already handling, which is left intact.
    """
    while error is not None and error is not stop_at:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def detach_frames[E: BaseException](error: E) -> E:
    """Return `error` with no reference to any frame, so that its catcher's callers can store it without a cycle."""
    error.__traceback__ = error.__context__ = None
    return error
