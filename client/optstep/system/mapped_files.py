"""Arrays that are backed by files, so that tensors of any size pass through a process with little resident memory.

One thread unmaps the pages that have been touched. They stay in the page cache, which the kernel can reclaim.
"""

import mmap
import os
import tempfile
import threading
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Less than this is simply kept in memory.
MIN_MAPPED_BYTES = 2**24
_RELEASE_INTERVAL_SECONDS = 0.005


class _PageReleaser:
    """Its thread runs only while a mapping exists."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._mappings = threading.Lock(), weakref.WeakSet[mmap.mmap]()
        self._is_running = False

    def add_mapping(self, mapping: mmap.mmap) -> None:
        with self._lock:
            self._mappings.add(mapping)
            if not self._is_running:
                threading.Thread(target=self._run, name="optstep-unmap", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while self._release_pages():
            time.sleep(_RELEASE_INTERVAL_SECONDS)

    def _release_pages(self) -> bool:
        with self._lock:
            mappings = list(self._mappings)
            self._is_running = bool(mappings)
        for mapping in mappings:
            mapping.madvise(mmap.MADV_DONTNEED)
        return bool(mappings)


_releaser = _PageReleaser()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_releaser.reset)


def map_file(descriptor: int, *, writable: bool = False) -> NDArray[Any]:
    """Return the bytes of a file that is not empty. The descriptor may be closed afterwards."""
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_DONTNEED"):
        _releaser.add_mapping(mapping)
    return np.frombuffer(mapping, np.uint8)


def allocate_temporary_bytes(nbytes: int, directory: Path | None = None) -> NDArray[Any]:
    """Return `nbytes` uninitialized bytes. A large size is backed by an unnamed file in `directory`."""
    if nbytes < MIN_MAPPED_BYTES:
        return np.empty(nbytes, np.uint8)
    with tempfile.TemporaryFile(dir=directory) as file:
        file.truncate(nbytes)
        if hasattr(os, "posix_fallocate"):  # A full disk then raises here, and not SIGBUS at a later write.
            os.posix_fallocate(file.fileno(), 0, nbytes)
        return map_file(file.fileno(), writable=True)
