"""Runs blocking functions off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# Work is measured in tensor elements. Stepping this many takes as long as a few round trips to a thread.
MAX_INLINE_WORK = 2**19
THREADED_WORK = MAX_INLINE_WORK + 1  # For a function that must always run in a thread, such as file I/O.

_pool = ThreadPoolExecutor(64, "optstep-work")


async def run_blocking[T](work: int, function: Callable[..., T], *args: Any) -> T:
    """Call `function`, in a thread if `work` exceeds `MAX_INLINE_WORK`.

    Cancellation is deferred until `function` returns, so that the caller releases no lock while it runs.
    """
    if work <= MAX_INLINE_WORK:
        return function(*args)
    future = asyncio.get_running_loop().run_in_executor(_pool, function, *args)
    cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled and not future.exception():
        # Return the result, so that the caller can record it. The task is cancelled at its next await.
        task = asyncio.current_task()
        assert task
        task.uncancel()
        task.cancel()
    try:
        return future.result()
    finally:
        del future  # An exception's traceback refers to this frame, and so would form a cycle through the future.
