"""Running the asyncio client's blocking work on threads."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from optstep.rpc.call import BlockingCall, Call, ConcurrentCalls

# A call that transfers more bytes than this copies them in a thread, since the copies would block the event loop.
_MAX_INLINE_BYTES = 16 * 2**20


async def execute_in_thread(call: BlockingCall[Any]) -> None:
    """Execute `call` in a thread. Cancellation waits for it, since it may use resources that the caller then frees."""
    future = asyncio.get_running_loop().run_in_executor(None, call.execute)
    try:
        await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        raise


async def call_in_thread[T](function: Callable[[], T]) -> T:
    await execute_in_thread(call := BlockingCall(function))
    return call.take_result()


async def copy_tensors(call: Call, copy: Callable[[], None]) -> None:
    if is_large(call):
        await call_in_thread(copy)
    else:
        copy()


def is_large(action: object) -> bool:
    if isinstance(action, ConcurrentCalls):
        return sum(call.nbytes for call in action.calls) > _MAX_INLINE_BYTES
    return isinstance(action, Call) and action.nbytes > _MAX_INLINE_BYTES
