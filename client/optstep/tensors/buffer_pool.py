"""Buffers for large replies.

Newly allocated memory costs one page fault per page, which can take longer than the transfer. So a buffer is reused
once the caller has released every view of it.
"""

import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np

from optstep.tensors.layout import Array, Layout, PackedTensors
from optstep.tensors.parallel_copy import copy_arrays

_MIN_POOLED_BYTES = 128 * 1024


class BufferPool:
    """Retains the most recently released buffer."""

    def __init__(self) -> None:
        self._free_buffers: deque[Array] = deque(maxlen=1)

    def take(self, size: int) -> Array:
        """Return `size` uninitialized bytes. They return to the pool when no array refers to them."""
        if size < _MIN_POOLED_BYTES:
            return np.empty(size, np.uint8)
        try:
            memory = self._free_buffers.pop()
        except IndexError:
            memory = None
        if memory is None or not size <= len(memory) <= size * 1.25:
            memory = np.empty(size, np.uint8)
        # A NumPy view's `base` is the array that owns the memory. Going through a memoryview makes `buffer` that
        # owner, so it lives exactly as long as its views do.
        buffer = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(buffer, self._free_buffers.append, memory).atexit = False
        return buffer

    def copy(self, layout: Layout, sources: Sequence[Array]) -> PackedTensors:
        """Copy `sources` into a pooled buffer, converting them to the dtypes of `layout`."""
        packed = PackedTensors(layout, self.take(layout.nbytes))
        copy_arrays(packed.views(), sources, layout.nbytes)
        return packed

    def close(self) -> None:
        self._free_buffers.clear()
        self._free_buffers = deque(maxlen=0)
