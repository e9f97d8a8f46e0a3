"""Limits on the work per event loop iteration, so that health checks stay responsive with many concurrent calls."""

import asyncio
from collections.abc import Callable

MAX_CALL_STARTS_PER_ITERATION = 16
MAX_CHUNKS_PER_ITERATION = 4
MAX_CONCURRENT_TRANSFERS = 8
# A transfer holds its slot for the time that its reserved bytes take at this rate, up to `_MAX_SLOT_SECONDS`.
_EXPECTED_BYTES_PER_SECOND = 4e8
_MAX_SLOT_SECONDS = 0.05


async def _acquire_for_one_iteration(slots: asyncio.Semaphore) -> None:
    await slots.acquire()
    asyncio.get_running_loop().call_soon(slots.release)


class Throttle:
    def __init__(self) -> None:
        self._call_start_slots = asyncio.Semaphore(MAX_CALL_STARTS_PER_ITERATION)
        self._chunk_slots = asyncio.Semaphore(MAX_CHUNKS_PER_ITERATION)
        self._transfer_slots = asyncio.Semaphore(MAX_CONCURRENT_TRANSFERS)

    async def wait_to_start_call(self) -> None:
        await _acquire_for_one_iteration(self._call_start_slots)

    async def wait_to_process_chunk(self) -> None:
        await _acquire_for_one_iteration(self._chunk_slots)

    async def acquire_transfer_slot(self, nbytes: int) -> Callable[[], None]:
        """Wait for a slot for a transfer of `nbytes`, and return an idempotent function that releases it.

        A slow transfer loses its slot and continues without one, so that slow or stalled clients do not block others.
        """
        await self._transfer_slots.acquire()

        def release_slot() -> None:
            if not timer.cancelled():
                timer.cancel()
                self._transfer_slots.release()

        slot_seconds = min(nbytes / _EXPECTED_BYTES_PER_SECOND, _MAX_SLOT_SECONDS)
        timer = asyncio.get_running_loop().call_later(slot_seconds, release_slot)
        return release_slot
