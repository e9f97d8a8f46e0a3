"""Finds the workers whose heartbeats have stopped."""

import asyncio
from collections.abc import Callable, Iterable

from optstep_server.sessions.context import ServerContext

_CHECKS_PER_TIMEOUT, _MAX_CHECK_INTERVAL_SECONDS = 16, 0.5
# The limit is below `reconnect_seconds`, so that every worker learns of a lowered timeout before it applies.
_HEARTBEATS_PER_TIMEOUT, _MAX_HEARTBEAT_INTERVAL_SECONDS = 5, 2.0


class FailureDetector:
    """Calls `on_timeout` periodically while `get_expired_names` is not empty. No method needs the session's lock.

    Only time in which the server could have received a heartbeat counts. So the workers `names` get a whole `timeout`
    from construction plus the time to reconnect, and a stall of the event loop postpones every deadline.
    """

    def __init__(
        self, context: ServerContext, timeout: float, names: Iterable[str], on_timeout: Callable[[], None]
    ) -> None:
        self._clock, self._timeout, self._on_timeout = context.clock, timeout, on_timeout
        self._check_interval = min(timeout / _CHECKS_PER_TIMEOUT, _MAX_CHECK_INTERVAL_SECONDS)
        self.heartbeat_interval = min(timeout / _HEARTBEATS_PER_TIMEOUT, _MAX_HEARTBEAT_INTERVAL_SECONDS)
        self._deadlines = dict.fromkeys(names, self._clock() + timeout + context.reconnect_seconds)
        self._expired_names: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False
        self._schedule_check()

    def record_heartbeat(self, name: str) -> None:
        self._deadlines[name] = self._clock() + self._timeout
        self._expired_names.discard(name)
        self._schedule_check()

    def remove(self, name: str) -> None:
        self._deadlines.pop(name, None)
        self._expired_names.discard(name)

    def get_expired_names(self) -> list[str]:
        return sorted(self._expired_names)

    def close(self) -> None:
        self._is_closed = True
        self._expired_names.clear()
        self._on_timeout = lambda: None  # Breaks a reference cycle, so that the session's memory is freed at once.
        if self._timer:
            self._timer.cancel()

    def _schedule_check(self) -> None:
        if self._deadlines and not self._timer and not self._is_closed:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._check_interval, self._check, loop.time() + self._check_interval)

    def _check(self, scheduled_time: float) -> None:
        if (stall_seconds := asyncio.get_running_loop().time() - scheduled_time) > self._check_interval:
            self._deadlines = {name: deadline + stall_seconds for name, deadline in self._deadlines.items()}
        now, self._timer = self._clock(), None
        self._expired_names = {name for name, deadline in self._deadlines.items() if deadline < now}
        self._schedule_check()
        if self._expired_names:
            self._on_timeout()
