"""Tuning glibc's allocator, so that gRPC's buffers do not cause page faults."""

from functools import cache

import numpy as np


@cache
def raise_mmap_threshold() -> None:
    """Allocate and free one untouched block of 8 MiB, once per process.

    gRPC allocates and frees a few copies of each chunk. glibc returns their pages to the kernel every time, unless
    the process has once freed a block that is larger than all of them.
    """
    np.empty(8 * 2**20, np.uint8)
