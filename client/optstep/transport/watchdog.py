"""Per-call deadlines for blocking calls. A gRPC deadline would apply to the whole stream, which outlives a call."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from optstep.rpc.call import Call

# A call whose deadline is later than the next poll does not have to wake the thread.
_POLL_INTERVAL = 1.0


class Watchdog:
    """A thread that expires each call that has passed its deadline or been cancelled."""

    def __init__(self) -> None:
        self._callbacks: dict[Call, Callable[[], None]] = {}
        # Unlike `threading.Event`, this has no lock that a KeyboardInterrupt could leave held.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._next_poll_time = math.inf
        self._is_stopped = False
        threading.Thread(target=self._run, name="optstep-deadlines", daemon=True).start()

    def register(self, call: Call, expire: Callable[[], None]) -> None:
        """Call `expire` on the watchdog's thread when `call` passes its deadline or is cancelled."""
        self._callbacks[call] = expire
        if call.deadline < self._next_poll_time or call.is_cancelled:
            self.wake()

    def unregister(self, call: Call) -> bool:
        """Stop watching `call`. Return False if its `expire` has been called, or is about to be."""
        return self._callbacks.pop(call, None) is not None

    def wake(self) -> None:
        """Make the thread check all calls now."""
        self._wakeups.put(None)

    def stop(self) -> None:
        """End the thread."""
        self._is_stopped = True
        self.wake()

    def _run(self) -> None:
        while not self._is_stopped:
            self._next_poll_time = math.inf  # A call that registers during the scan must wake the thread.
            self._next_poll_time = next_poll_time = self._expire_calls()
            with contextlib.suppress(Empty):
                self._wakeups.get(timeout=max(next_poll_time - time.monotonic(), 0))

    def _expire_calls(self) -> float:
        """Expire the overdue and cancelled calls, and return the time of the next poll."""
        now = time.monotonic()
        next_poll_time = now + _POLL_INTERVAL
        for call in self._callbacks.copy():
            if call.deadline > now and not call.is_cancelled:
                next_poll_time = min(next_poll_time, call.deadline)
            elif expire := self._callbacks.pop(call, None):
                expire()
        return next_poll_time
