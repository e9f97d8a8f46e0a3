"""Making files and directories survive power loss."""

import os
import sys
from pathlib import Path


def sync_descriptor(descriptor: int, *, data_only: bool = False) -> None:
    """Make what was written to an open file survive power loss."""
    if sys.platform == "darwin":
        import fcntl

        # On macOS, fsync does not flush the drive's cache.
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    elif data_only:
        os.fdatasync(descriptor)
    else:
        os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """Make a file's contents, or a directory's entries, survive power loss."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
