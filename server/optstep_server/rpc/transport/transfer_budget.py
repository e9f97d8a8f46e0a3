"""Backpressure: a bound on the memory of all requests and replies in flight, for any number of clients."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from optstep.errors import ResourceExhausted
from optstep.protocol.framing import SMALL_CALL_BYTES
from optstep_server.limits import Limits, MemoryAccount, format_size
from optstep_server.rpc.transport.throttle import MAX_CHUNKS_PER_ITERATION, Throttle
from optstep_server.system.allocator import return_freed_memory

# While calls are queued for the budget, a transfer is aborted if it lags `_MAX_LAG_SECONDS` behind this rate.
_MIN_BYTES_PER_SECOND = 1e6
_MAX_LAG_SECONDS = 2.0
_STALL_CHECK_INTERVAL_SECONDS = 0.25
# Freed memory is returned to the operating system once the budget has been unused for this long.
_TRIM_DELAY_SECONDS = 30.0


class MemoryReservation:
    """One call's part of the transfer budget. Calls up to `SMALL_CALL_BYTES` reserve none: --max-streams bounds them.

    Transfer chunks inside `async with reservation`, which raises TimeoutError if the client stalls.
    """

    def __init__(self, budget: TransferBudget) -> None:
        self._budget = budget
        self.nbytes = 0  # Currently reserved.
        self.borrowed_bytes = 0  # The part of `nbytes` that exceeds the budget, and is charged to --max-memory.
        self.initial_bytes = 0  # What `acquire` reserved.
        self._release_transfer_slot: Callable[[], None] | None = None
        self.timeout: asyncio.Timeout | None = None
        self.last_progress_time = self.rate_deadline = 0.0

    async def __aenter__(self) -> None:
        self.timeout = await asyncio.timeout(None).__aenter__()
        self.last_progress_time = self._budget.clock()
        self.rate_deadline = self.last_progress_time + _MAX_LAG_SECONDS
        self._budget.monitor_transfer(self)

    async def __aexit__(self, *exception_info: object) -> None:
        self._budget.active_transfers.discard(self)
        assert self.timeout
        await self.timeout.__aexit__(*exception_info)  # type: ignore[arg-type]

    def record_progress(self, nbytes: int) -> None:
        self.last_progress_time = now = self._budget.clock()
        self.rate_deadline = min(self.rate_deadline + nbytes / _MIN_BYTES_PER_SECOND, now + _MAX_LAG_SECONDS)

    async def throttle_chunk(self) -> None:
        """Call this between chunks: transfers that have lost their slots can all be ready in one loop iteration."""
        if len(self._budget.active_transfers) > MAX_CHUNKS_PER_ITERATION:
            await self._budget.throttle.wait_to_process_chunk()

    async def acquire(self, tensor_bytes: int, buffer_bytes: int = 0) -> None:
        """Wait until the budget has capacity for the tensors and for the transport's buffers."""
        if tensor_bytes > SMALL_CALL_BYTES:
            self.initial_bytes = self._compute_total_bytes(tensor_bytes, buffer_bytes)
            await self._wait_for_capacity(self.initial_bytes)

    async def reacquire(self, buffer_bytes: int) -> None:
        """Reserve a reply's buffers if the reservation was released. It never raises, as the step has committed."""
        if not self.nbytes and buffer_bytes > SMALL_CALL_BYTES:
            await self._wait_for_capacity(self._compute_total_bytes(0, buffer_bytes))

    async def _wait_for_capacity(self, nbytes: int) -> None:
        self._budget.check_excess_bytes(nbytes)
        self._release_transfer_slot = await self._budget.throttle.acquire_transfer_slot(nbytes)
        await self._budget.acquire(self, nbytes)

    def _compute_total_bytes(self, tensor_bytes: int, buffer_bytes: int) -> int:
        """Return `tensor_bytes + buffer_bytes`, capped at the budget's limit but never below `tensor_bytes`.

        A call at the limit runs exclusively, so the fixed process overhead covers its buffers.
        """
        return max(tensor_bytes, min(tensor_bytes + buffer_bytes, self._budget.limit))

    def resize(self, tensor_bytes: int, buffer_bytes: int) -> None:
        """Replace the reservation without waiting, to account for memory that is already allocated."""
        if tensor_bytes > SMALL_CALL_BYTES:
            self._budget.resize(self, self._compute_total_bytes(tensor_bytes, buffer_bytes))
        else:
            self.release()

    def release(self) -> None:
        if self._release_transfer_slot:
            self._release_transfer_slot()
        if self.nbytes:
            self._budget.resize(self, 0)


class _Waiter(NamedTuple):
    reservation: MemoryReservation
    nbytes: int
    future: asyncio.Future[None]


class TransferBudget:
    """Grants reservations in FIFO order, and aborts stalled transfers, which it times with `clock`.

    A call that exceeds the entire budget runs exclusively, and borrows the excess from unused session memory.
    """

    def __init__(self, limits: Limits, memory: MemoryAccount, clock: Callable[[], float] = time.monotonic) -> None:
        self.limit, self._stall_timeout, self._memory = limits.transfer_budget, limits.stall_timeout, memory
        self.clock = clock
        self.used = 0
        self.active_transfers: set[MemoryReservation] = set()
        self.throttle = Throttle()
        self._waiters: deque[_Waiter] = deque()
        self._stall_check_timer: asyncio.TimerHandle | None = None
        self._trim_timer: asyncio.TimerHandle | None = None
        self._has_borrowed_since_trim = False

    def check_excess_bytes(self, nbytes: int) -> int:
        """Return how far `nbytes` exceeds the budget. Raise ResourceExhausted if that much cannot be borrowed."""
        excess_bytes = max(nbytes - self.limit, 0)
        if excess_bytes > (available_bytes := max(self._memory.limit - self._memory.used, 0)):
            raise ResourceExhausted(
                f"the call needs {format_size(nbytes)} for its tensors, but the server has {format_size(self.limit)} "
                f"for transfers (--transfer-budget) and {format_size(available_bytes)} that sessions are not using "
                "(--max-memory)",
                "TRANSFER_BUDGET",
            )
        return excess_bytes

    def _has_capacity(self, nbytes: int) -> bool:
        return not self.used or self.used + nbytes <= self.limit

    async def acquire(self, reservation: MemoryReservation, nbytes: int) -> None:
        if self._waiters or not self._has_capacity(nbytes):
            future = asyncio.get_running_loop().create_future()
            self._waiters.append(_Waiter(reservation, nbytes, future))
            try:
                await future
            finally:
                self._wake_waiters()
        else:
            self.resize(reservation, nbytes)
        reservation.borrowed_bytes = self.check_excess_bytes(nbytes)
        self._memory.used += reservation.borrowed_bytes

    def resize(self, reservation: MemoryReservation, nbytes: int) -> None:
        self.used += nbytes - reservation.nbytes
        # A reply that itself exceeds the budget keeps the borrowed bytes that it needs.
        borrowed_bytes = min(reservation.borrowed_bytes, max(nbytes - self.limit, 0))
        self._memory.used -= reservation.borrowed_bytes - borrowed_bytes
        if reservation.borrowed_bytes:
            self._has_borrowed_since_trim = True
        if self._trim_timer:
            self._trim_timer.cancel()
        if not self.used:
            # Trim immediately if memory was borrowed. Otherwise wait, so that the next large call can reuse the pages.
            delay = 0 if self._has_borrowed_since_trim else _TRIM_DELAY_SECONDS
            self._trim_timer = asyncio.get_running_loop().call_later(delay, self._trim_memory)
        reservation.nbytes, reservation.borrowed_bytes = nbytes, borrowed_bytes
        self._wake_waiters()

    def _trim_memory(self) -> None:
        self._has_borrowed_since_trim = False
        asyncio.get_running_loop().run_in_executor(None, return_freed_memory)

    def _wake_waiters(self) -> None:
        while self._waiters and (self._waiters[0].future.done() or self._has_capacity(self._waiters[0].nbytes)):
            reservation, nbytes, future = self._waiters.popleft()
            if not future.done():
                self.used += nbytes
                reservation.nbytes = nbytes
                future.set_result(None)

    def monitor_transfer(self, reservation: MemoryReservation) -> None:
        self.active_transfers.add(reservation)
        if not self._stall_check_timer:
            self._schedule_stall_check()

    def _schedule_stall_check(self) -> None:
        loop = asyncio.get_running_loop()
        self._stall_check_timer = loop.call_later(_STALL_CHECK_INTERVAL_SECONDS, self._abort_stalled_transfers)

    def _abort_stalled_transfers(self) -> None:
        now, self._stall_check_timer = self.clock(), None
        for reservation in self.active_transfers:
            is_stalled = now - reservation.last_progress_time > self._stall_timeout
            blocks_waiters = self._waiters and reservation.nbytes and now > reservation.rate_deadline
            if (is_stalled or blocks_waiters) and reservation.timeout and not reservation.timeout.expired():
                reservation.timeout.reschedule(0)
        if self.active_transfers:
            self._schedule_stall_check()
