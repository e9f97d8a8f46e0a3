"""In-memory files, and an address range whose pages can be remapped while arrays point into it.

Creating an `AddressSpace` is portable, since shared arrays over TCP need one. Everything else requires Linux.
"""

import ctypes
import mmap
import os
from functools import cache
from io import FileIO

import numpy as np

# mremap moves entire page tables, and not single pages, between addresses that are aligned to this.
ALIGNMENT = 2**21
_MAP_FIXED = 0x10
_MAY_MOVE, _FIXED, _DONT_UNMAP = 1, 2, 4
# Portable builds of Python, such as uv's, lack these and `os.memfd_create`.
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1033, 1, 2, 4


@cache
def _load_libc() -> ctypes.CDLL:
    libc, size_t = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t
    libc.mmap.argtypes = size_t, size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    libc.mremap.argtypes = size_t, size_t, size_t, ctypes.c_int, size_t
    libc.mmap.restype = libc.mremap.restype = size_t
    return libc


def create_memory_file(size: int) -> FileIO:
    """Return a zero-filled memfd. Its size is sealed, so no process can cause SIGBUS in another by truncating it."""
    if (descriptor := _load_libc().memfd_create(b"optstep", _CLOSE_ON_EXEC | _ALLOW_SEALING)) < 0:
        raise OSError(error_number := ctypes.get_errno(), os.strerror(error_number))
    file = FileIO(descriptor, "r+")
    file.truncate(size)
    if _load_libc().fcntl(descriptor, _ADD_SEALS, _SEAL_SEAL | _SEAL_SHRINK | _SEAL_GROW):
        raise OSError(error_number := ctypes.get_errno(), os.strerror(error_number))
    return file


class AddressSpace:
    """Private zero pages, over which files can be mapped. It is unmapped when the last view of `memory` is freed."""

    def __init__(self, size: int) -> None:
        reserved = np.frombuffer(mmap.mmap(-1, size + ALIGNMENT, access=mmap.ACCESS_COPY), np.uint8)
        start = -reserved.ctypes.data % ALIGNMENT
        self.memory = reserved[start : start + size]
        self._address = self.memory.ctypes.data

    def map(self, start: int, size: int, descriptor: int, file_offset: int) -> None:
        """Map `size` bytes of a file, from `file_offset`, at the offset `start` of this range."""
        address, protection = self._address + start, mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if size and _load_libc().mmap(address, size, protection, flags, descriptor, file_offset) != address:
            raise MemoryError(f"cannot map shared memory (errno {ctypes.get_errno()})")

    def move(self, source: int, target: int, size: int) -> bool:
        """Remap the pages at offset `source`, which stays mapped, to `target`. Return False before Linux 5.13."""
        address, flags = self._address + target, _MAY_MOVE | _FIXED | _DONT_UNMAP
        return bool(_load_libc().mremap(self._address + source, size, size, flags, address) == address)
