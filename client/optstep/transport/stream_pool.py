"""The reuse of streams between calls. Opening a stream takes as long as a small step."""

import contextlib
import time
from collections.abc import Callable
from typing import Protocol

from optstep.rpc.attempt import StreamState
from optstep.rpc.call import Call
from optstep.rpc.retry import ServerLink
from optstep.transport.direct_connection import DirectConnector


class _Stream(Protocol):
    state: StreamState
    connector: DirectConnector

    def close(self) -> None: ...


class StreamCheckout[S: _Stream]:
    """A context manager that provides a stream for one attempt, and returns it to the pool if the attempt succeeds.

    Args:
        link: The link to the server.
        call: The call. If it has shared arrays, their own pool replaces `idle_streams`.
        idle_streams: The pool.
        open_stream: Opens a stream if the pool is empty. Its argument selects the channel for slow links.

    Attributes:
        is_reusable: The driver clears this if the stream was cancelled, even after the reply arrived.
    """

    def __init__(self, link: ServerLink, call: Call, idle_streams: list[S], open_stream: Callable[[bool], S]) -> None:
        link.check_usable()
        self._call, self._open_stream = call, open_stream
        self._idle_streams: list[S] = call.shared.idle_streams if call.shared else idle_streams
        self.is_reusable = True
        self._detector = link.endpoint.slow_link_detector
        self._slow_link, self._start_time = self._detector.is_slow, time.monotonic()

    def __enter__(self) -> S:
        try:
            self._stream = self._idle_streams.pop()
        except IndexError:
            self._stream = self._open_stream(self._slow_link)
        return self._stream

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        selector = self._stream.state.data_plane_selector
        if not selector.bypasses_grpc:
            self._detector.record_attempt(self._call.nbytes, time.monotonic() - self._start_time, error)
        if self._slow_link != self._detector.is_slow:  # The pooled streams belong to the other channel.
            self.is_reusable = False
            with contextlib.suppress(IndexError):
                while True:
                    self._idle_streams.pop().close()
        if error is None and self.is_reusable and not self._stream.connector.should_reopen_stream:
            self._idle_streams.append(self._stream)
            return
        self._stream.close()
        selector.revoke_access(self._call, error)
