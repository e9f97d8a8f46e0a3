"""Splitting a range of elements over the CPU cores."""

from collections.abc import Callable, Iterator

from optstep.system import threads
from optstep_server.system import resources

_CHUNK_ELEMENTS = 2**19
_CORE_COUNT = resources.get_core_count()


def parallel_for[T](process_range: Callable[[int, int], T], begin: int, end: int) -> list[T]:
    """Call `process_range(chunk_begin, chunk_end)` on chunks of `begin` to `end`. Return the results in any order."""
    if end - begin <= _CHUNK_ELEMENTS:
        return [process_range(begin, end)]

    def process_chunks(starts: Iterator[int]) -> list[T]:
        return [process_range(start, min(start + _CHUNK_ELEMENTS, end)) for start in starts]

    thread_results = threads.parallel_for(process_chunks, range(begin, end, _CHUNK_ELEMENTS), _CORE_COUNT)
    return [result for results in thread_results for result in results]
