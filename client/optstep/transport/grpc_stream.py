"""A bidirectional gRPC call for the blocking client.

grpcio guards each call with a lock that a KeyboardInterrupt can leave held, which then blocks the whole channel. So
only other threads call grpcio, and the caller's thread exchanges messages with them through `SimpleQueue`s.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from optstep.protocol.framing import EXCHANGE_METHOD, Frame
from optstep.rpc.call import Messages
from optstep.system.threads import Job
from optstep.system.tracebacks import detach_frames

# The caller serializes the next message while gRPC sends the previous one.
_MAX_QUEUED_MESSAGES = 2
_SENT, _ENDED = object(), object()

type Metadata = Sequence[tuple[str, Any]]


class Status:
    """A copy of the status of a call that has ended. This has the status methods of `grpc.Call`."""

    def __init__(self, code: grpc.StatusCode, details: str, trailing_metadata: Metadata = ()) -> None:
        self.code, self.details, self.trailing_metadata = lambda: code, lambda: details, lambda: trailing_metadata


class BlockingStream:
    """An Exchange call on `channel`, with request `metadata`. When it ends, another thread calls `on_end`.

    One thread at a time may use it, and any thread may cancel it. After an exception, only `cancel` may be called.

    Attributes:
        status: The call's status, once it has ended.
    """

    def __init__(self, channel: grpc.Channel, metadata: Metadata, on_end: Callable[[Status], None]) -> None:
        self.status: Status | None = None
        self._events: SimpleQueue[Any] = SimpleQueue()  # The headers, then messages and `_SENT`, then `_ENDED`.
        self._outgoing: SimpleQueue[tuple[bytes, bool] | None] = SimpleQueue()
        self._messages: Messages = iter(())
        self._next_message: Frame | None = None
        self._queued_count = 0
        self._call: Any = None
        self._is_cancelled = False
        Job(lambda: self._run_call(channel, metadata, on_end))

    def _run_call(self, channel: grpc.Channel, metadata: Metadata, on_end: Callable[[Status], None]) -> None:
        status, headers = Status(grpc.StatusCode.CANCELLED, "the channel is closed"), None
        try:
            # grpcio raises ValueError if the channel is closed.
            with contextlib.suppress(ValueError):
                method: Any = channel.stream_stream(EXCHANGE_METHOD)
                self._call = call = method(self._iter_outgoing(), metadata=metadata)
                if self._is_cancelled:
                    call.cancel()
                self._events.put(headers := call.initial_metadata() or ())
                with contextlib.suppress(grpc.RpcError, StopIteration):
                    while True:
                        self._events.put(next(call))
                status = Status(call.code(), call.details(), call.trailing_metadata())
                detach_frames(call)  # The call has raised itself, which forms a cycle that includes this stream.
        finally:
            self.status, self._call = status, None
            self._outgoing.put(None)
            if headers is None:
                self._events.put(())
            self._events.put(_ENDED)
            on_end(status)

    def _iter_outgoing(self) -> Iterator[bytes]:
        while item := self._outgoing.get():
            yield item[0]
            if item[1]:
                self._events.put(_SENT)
            del item

    def receive_headers(self) -> Metadata:
        """Wait for the server's initial metadata, which is empty if the call failed. Call this once, before `send`."""
        return self._events.get()  # type: ignore[no-any-return]

    def send_last_message(self, message: bytes) -> None:
        """Send the serialized `message` in the background."""
        self._outgoing.put((message, False))

    def send(self, messages: Messages) -> None:
        """Queue `messages`, which the next calls of `receive` send. All earlier messages must have been sent."""
        self._messages, self._next_message = messages, next(messages)

    def receive(self) -> bytes | None:
        """Send queued messages until a message arrives, and return it. Return None if the stream has ended."""
        while True:
            # Messages are serialized on this thread, so the caller's arrays are not read after an interrupt.
            while (frame := self._next_message) and self._queued_count < _MAX_QUEUED_MESSAGES:
                self._next_message = next(self._messages, None)
                has_successor = self._next_message is not None
                self._queued_count += has_successor
                self._outgoing.put((frame.serialize(), has_successor))
            event = self._events.get()
            if event is not _SENT:
                return None if event is _ENDED else event
            self._queued_count -= 1

    def wait_for_end(self, timeout: float) -> bool:
        """Return True once the stream has ended, or False after `timeout` seconds without an event."""
        with contextlib.suppress(Empty):
            while self.status is None:
                self._events.get(timeout=timeout)
        return self.status is not None

    def cancel(self) -> None:
        """Cancel the call in the background, which makes `receive` return None."""
        self._is_cancelled = True
        if call := self._call:
            with contextlib.suppress(PythonFinalizationError):
                Job(call.cancel)
