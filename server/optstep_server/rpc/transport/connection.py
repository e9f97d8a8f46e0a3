"""The connections that carry an Exchange stream's messages: gRPC itself, or a direct socket."""

import socket
from collections.abc import Awaitable
from typing import Any, Protocol

import grpc

from optstep.protocol import framing, handshake
from optstep.protocol.frame_socket import FrameSocket, FrameStart
from optstep.system.sockets import READABLE, WRITABLE, SocketWaiter
from optstep.tensors.layout import Array
from optstep_server.limits import MAX_MESSAGE_BYTES

_GRPC_READ_AHEAD_BYTES = 12 * 10**6
# A direct connection that is always ready yields to the event loop after reading this many bytes.
_MAX_BYTES_PER_ITERATION = 4 * 2**20


class Connection(Protocol):
    """One task may read while another writes."""

    def estimate_buffer_bytes(self, request_bytes: int, reply_bytes: int) -> int:
        """Return the memory that a transfer needs in addition to the tensors themselves."""

    async def read_message(self) -> FrameStart | None:
        """Return the next message, or None if the client has ended the stream."""

    async def read_chunk(self, buffer: Array) -> int:
        """Read bytes of the last message's chunk, beyond its prefix, into `buffer`. Return their number."""

    async def write(self, frame: framing.Frame) -> None:
        """Send `frame`. Its buffers must not change until this returns."""


def split_message(data: bytes) -> FrameStart:
    """Separate a serialized message's chunk from its other fields, without copying the chunk."""
    chunk, fields = framing.split_field(data)
    return FrameStart(fields, chunk, len(chunk))


class GrpcConnection:
    """The messages of the gRPC call with `context`. Each arrives with its entire chunk."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def estimate_buffer_bytes(self, request_bytes: int, reply_bytes: int) -> int:
        """Return the bytes held in gRPC's buffers, and in the messages that are copied to and from them."""
        return min(2 * request_bytes, _GRPC_READ_AHEAD_BYTES) + min(2 * reply_bytes, 3 * framing.CHUNK_BYTES)

    async def read_message(self) -> FrameStart | None:
        data = await self._context.read()
        return None if data is grpc.aio.EOF else split_message(data)

    async def read_chunk(self, buffer: Array) -> int:
        raise AssertionError("a gRPC message has no unread bytes")

    async def write(self, frame: framing.Frame) -> None:
        await self._context.write(frame.serialize())


class DirectConnection:
    """The frames of an authenticated `connection`, which is `raw_socket` or its TLS wrapper.

    Every method raises `ConnectionClosed` if the client has closed the connection.
    """

    def __init__(self, raw_socket: socket.socket, connection: handshake.Connection) -> None:
        self._raw_socket, self._waiter = raw_socket, SocketWaiter(raw_socket)
        self._frames = FrameSocket(connection, MAX_MESSAGE_BYTES)
        self._bytes_since_wait = 0

    def estimate_buffer_bytes(self, request_bytes: int, reply_bytes: int) -> int:
        return 0

    async def read_message(self) -> FrameStart:
        while self._bytes_since_wait > _MAX_BYTES_PER_ITERATION or (frame := self._frames.receive_frame()) is None:
            await self._wait_to_read()
        self._bytes_since_wait += framing.SMALL_CALL_BYTES
        return frame

    async def read_chunk(self, buffer: Array) -> int:
        while self._bytes_since_wait > _MAX_BYTES_PER_ITERATION or not (size := self._frames.receive_into(buffer)):
            await self._wait_to_read()
        self._bytes_since_wait += size
        return size

    def _wait_to_read(self) -> Awaitable[None]:
        events, self._bytes_since_wait = 0 if self._bytes_since_wait > _MAX_BYTES_PER_ITERATION else READABLE, 0
        return self._waiter.wait(events)

    async def write(self, frame: framing.Frame) -> None:
        self._frames.queue_frame(frame)
        while not self._frames.flush():
            await self._waiter.wait(WRITABLE)

    def close(self) -> None:
        self._waiter.unregister()
        self._raw_socket.close()
