"""gRPC channel options, chiefly the timeout for the acknowledgement of a keepalive ping.

A short timeout detects a hung server quickly. But a ping queues behind up to several megabytes of tensors, so on a slow
link it also expires for a healthy server, and gRPC reports both cases alike.
"""

from typing import Any

from optstep.protocol.connection_failure import ConnectionFailure, classify_connection_failure
from optstep.protocol.framing import SMALL_CALL_BYTES

# Part of the protocol: a server closes a connection whose pings are more frequent than this.
MIN_PING_INTERVAL_MS = 5_000
# A client detects a hung server within the keepalive interval plus the short timeout, which is 17 s.
_KEEPALIVE_INTERVAL_MS = MIN_PING_INTERVAL_MS + 1_000
_SHORT_TIMEOUT_MS, _LONG_TIMEOUT_MS = 11_000, 60_000


def get_keepalive_options(slow_link: bool) -> list[tuple[str, Any]]:
    timeout_ms = _LONG_TIMEOUT_MS if slow_link else _SHORT_TIMEOUT_MS
    options = [
        ("grpc.keepalive_time_ms", _KEEPALIVE_INTERVAL_MS),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        # This sets TCP_USER_TIMEOUT, which closes a connection whose ping cannot be written behind a blocked upload.
        ("grpc.keepalive_timeout_ms", timeout_ms),
    ]
    # An unused connection must close, or a later retry could find it still attached to the server that has hung.
    return [*options, ("grpc.client_idle_timeout_ms", 1_000)] if slow_link else options


class SlowLinkDetector:
    """Presumes a slow link from a large call's ping timeout, until a call as large ends within the short timeout.

    After a real hang, the retry on the replacement server is such a call.
    """

    def __init__(self) -> None:
        self.is_slow = False
        self._failed_bytes = 0

    def record_attempt(self, nbytes: int, seconds: float, failure: BaseException | None) -> None:
        if failure is None:
            if self.is_slow and nbytes >= self._failed_bytes and seconds * 1000 < _SHORT_TIMEOUT_MS:
                self.is_slow = False
        elif nbytes > SMALL_CALL_BYTES and classify_connection_failure(str(failure)) is ConnectionFailure.TIMED_OUT:
            self.is_slow, self._failed_bytes = True, nbytes


# Used by both clients and servers.
CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_frame_size", 1 << 20),
]
