"""Errors for failures of the operating system, and for failures that follow a commit."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from optstep.errors import DataLoss, Error, ResourceExhausted, quote

# safetensors reports an errno only in the text of its error.
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")
# These mean that a session's file is missing, or is not a regular file.
_DAMAGE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL)


def _get_errno(error: Exception) -> int | None:
    if isinstance(error, MemoryError):
        return errno.ENOMEM
    if isinstance(error, OSError) and error.errno:
        return error.errno
    match = _RUST_ERRNO.search(str(error))
    return int(match[1]) if match else None


def _build_system_error(context: str, error: Exception) -> ResourceExhausted:
    code = _get_errno(error)
    message = f"{context}: {os.strerror(code) if code else str(error).partition(' at path ')[0]}"
    match code:
        case errno.ENOSPC | errno.EDQUOT | errno.EFBIG:
            return ResourceExhausted(message, "DISK_FULL")
        case errno.EMFILE | errno.ENFILE:
            return ResourceExhausted(f"{message}; raise the limit on open files (ulimit -n)", "TOO_MANY_OPEN_FILES")
        case errno.ENOMEM:
            return ResourceExhausted(f"{message}; give the server more memory", "OUT_OF_MEMORY")
    return ResourceExhausted(message, "STORAGE_ERROR")


def build_write_error(session_id: str, error: OSError) -> ResourceExhausted:
    context = f"the server cannot write session {quote(session_id)} to its data directory (--data-dir)"
    return _build_system_error(context, error)


def build_allocation_error(session_id: str) -> ResourceExhausted:
    return _build_system_error(f"the server cannot allocate session {quote(session_id)}", MemoryError())


def build_load_error(session_id: str, error: Exception) -> DataLoss | ResourceExhausted:
    """Return `DataLoss` if the cause is in the session's files, and otherwise an error that a retry may not repeat."""
    code = _get_errno(error)
    # RuntimeError is what Python raises when it cannot start a thread.
    if code not in _DAMAGE_ERRNOS and (code or isinstance(error, OSError) or type(error) is RuntimeError):
        context = f"session {quote(session_id)} is stored, and each call tries to load it again, but loading failed"
        return _build_system_error(context, error)
    return DataLoss(str(error) if isinstance(error, Error) else f"its files cannot be read ({quote(error, 200)})")


@contextlib.contextmanager
def flag_errors_as_applied(applied: bool = True) -> Iterator[None]:
    """Set `may_have_applied` on errors in a block that runs after its call's change was committed."""
    try:
        yield
    except Error as error:
        error.may_have_applied |= applied
        raise
