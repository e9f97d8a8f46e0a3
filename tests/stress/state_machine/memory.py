"""Checks for leaked memory, in a process that runs both the server and its clients."""

import contextlib
import gc
import mmap
import tracemalloc

from tests.support.polling import wait_until

# Less than any buffer of a large tensor.
MIN_BUFFER_BYTES = 500_000


def get_mapped_bytes():
    """Return the size of this process's shared memory regions and mapped stores, which tracemalloc does not trace."""
    return sum(len(each) for each in gc.get_objects() if issubclass(type(each), mmap.mmap) and not each.closed)


@contextlib.contextmanager
def assert_buffers_freed():
    """Fail if a large buffer that the block allocates outlives it."""

    def find_leaks():
        gc.collect()
        leaks = [str(trace) for trace in tracemalloc.take_snapshot().traces if trace.size >= MIN_BUFFER_BYTES]
        growth = get_mapped_bytes() - mapped_bytes
        return [*leaks, f"{growth} mapped bytes"] if growth > 0 else leaks

    gc.collect()
    mapped_bytes = get_mapped_bytes()
    tracemalloc.start()
    try:
        yield
        with contextlib.suppress(AssertionError):  # The server frees a stream's buffers after its client has closed.
            wait_until(lambda: not find_leaks(), timeout=10)
        assert not find_leaks()
    finally:
        tracemalloc.stop()
