"""When a client tries to open direct connections to one server, and how long a call waits for one."""

import time
from collections.abc import Callable

# A stream's first call waits this many seconds for the direct connection, and then starts on gRPC.
_CONNECT_WAIT = 0.05
# After a failure, calls use gRPC for this many seconds.
_RETRY_DELAY = 60.0
_MAX_CONSECUTIVE_BREAKS = 2


class DirectPolicy:
    """Tracks the outcomes of one server's direct connections. With `is_enabled` False, none is ever requested."""

    def __init__(self, is_enabled: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_enabled, self.clock = is_enabled, clock
        self._retry_time = float("-inf")
        self._consecutive_breaks = 0
        self._connects_quickly = True

    @property
    def should_connect(self) -> bool:
        return self.is_enabled and self.clock() >= self._retry_time

    @property
    def connect_wait(self) -> float:
        """The seconds that a call waits for a connection. After one wait in vain, such as for a filtered port, none."""
        return _CONNECT_WAIT if self._connects_quickly else 0

    def record_expired_wait(self) -> None:
        self._connects_quickly = False

    def record_connection(self, seconds: float) -> None:
        """Record a handshake that succeeded after `seconds`."""
        self._connects_quickly = seconds < _CONNECT_WAIT

    def record_unreachable(self) -> None:
        self._retry_time = self.clock() + _RETRY_DELAY

    def record_call(self, *, broke: bool) -> None:
        """Record a call that completed, or whose direct connection `broke` while the gRPC connection held."""
        self._consecutive_breaks = self._consecutive_breaks + 1 if broke else 0
        if self._consecutive_breaks >= _MAX_CONSECUTIVE_BREAKS:
            self.record_unreachable()
