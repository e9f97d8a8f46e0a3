"""Running work on other threads, for a caller that a KeyboardInterrupt may interrupt.

An interrupt can leave a `ThreadPoolExecutor`'s lock held permanently, and a program cannot exit while that pool's
threads wait for a server. A raw `_thread` thread has neither problem, and starts only about 20 µs later.
"""

import _thread
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue


class Job[T]:
    """A function call that runs on a new thread."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.has_started = False
        self._exception: SimpleQueue[BaseException | None] = SimpleQueue()
        _thread.start_new_thread(self._run, (function,))

    def _run(self, function: Callable[[], T]) -> None:
        self.has_started = True
        try:
            self._result = function()
        except BaseException as exception:
            self._exception.put(exception)
        else:
            self._exception.put(None)

    def result(self) -> T:
        """Wait for the function, then return its result or raise its exception. Call this only once."""
        if (exception := self._exception.get()) is not None:
            try:
                raise exception
            finally:
                del exception  # Breaks a reference cycle: the traceback refers to this frame.
        return self._result


def parallel_for[T, R](process_items: Callable[[Iterator[T]], R], items: Iterable[T], thread_count: int) -> list[R]:
    """Call `process_items` on up to `thread_count` threads, the caller's included, and return each call's result.

    All calls consume one shared iterator, so each item is processed once. When this function returns or raises, no
    thread is still processing an item. It does not wait for threads that had not started when the items ran out.
    """
    pending = list(items)
    iterator = iter(pending)
    jobs: list[Job[R]] = []
    try:
        jobs += (Job(lambda: process_items(iterator)) for _ in range(min(thread_count, len(pending)) - 1))
        result = process_items(iterator)
    finally:
        pending.clear()  # Exhausts the iterator for any thread that starts late.
        other_results = [job.result() for job in jobs if job.has_started]
    return [result, *other_results]
