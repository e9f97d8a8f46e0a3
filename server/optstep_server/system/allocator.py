"""Process-wide settings of the C allocator."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory. Returning it to the kernel would cause page faults in every large step."""
    if _GLIBC:
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            _GLIBC.mallopt(option, value)


def return_freed_memory() -> None:
    """Return the heap's free pages to the kernel."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
