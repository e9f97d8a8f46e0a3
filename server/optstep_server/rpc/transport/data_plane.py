"""Data planes: how the tensor bytes of a call on the Exchange stream are transferred."""

import asyncio
import contextlib
from typing import Any, Protocol

import grpc
import numpy as np

from optstep.errors import InvalidArgument, Unavailable
from optstep.protocol import codec, framing
from optstep.protocol.frame_socket import ConnectionClosed, FrameStart
from optstep.tensors.layout import Array, Layout, PackedTensors
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.rpc.transport.call import IncrementalConsumer
from optstep_server.rpc.transport.connection import Connection
from optstep_server.rpc.transport.request_parser import parse_message
from optstep_server.rpc.transport.transfer_budget import MemoryReservation
from optstep_server.rules.jit.memory_intrinsics import MAX_CACHED_ELEMENTS, stream_bytes
from optstep_server.system.executor import run_blocking
from optstep_server.system.parallel import parallel_for

# The most request bytes that an `IncrementalConsumer` processes without yielding to the event loop.
_MAX_SLICE_BYTES = 3 * 2**19
# A direct connection reads this much at a time, which is still in the CPU cache when the consumer processes it.
_READ_BYTES = 2**20
_MIN_SLICE_BYTES = 2**19  # Each call of a consumer has a fixed cost, so smaller reads of one chunk are combined.
_RESPONSE_FIELD_NUMBERS = {field.name: field.number for field in pb.ExchangeResponse.DESCRIPTOR.fields}
_REPLY_IN_SHARED_MEMORY = pb.ExchangeResponse(placed=True).SerializeToString()


def encode_response_field(name: str, content: bytes) -> bytes:
    """Serialize the message field `name` of `ExchangeResponse`. Concatenated fields form a valid message."""
    return framing.encode_field_header(_RESPONSE_FIELD_NUMBERS[name], len(content)) + content


class DataPlane(Protocol):
    """Transfers the tensors of one call."""

    # A buffer that `send` transfers without a copy if the reply's tensors were written into it.
    reply_buffer: Array | None

    def estimate_buffer_bytes(self, request_bytes: int, reply_bytes: int) -> int:
        """Return the memory that the transfer needs in addition to the tensors themselves."""

    async def receive(
        self, layout: Layout, consumer: IncrementalConsumer | None, requires_private_copy: bool
    ) -> PackedTensors:
        """Return the request's tensors. A data plane that receives them in parts reports progress to `consumer`."""

    async def send(self, tensors: PackedTensors, final_fields: bytes) -> None:
        """Send the reply's tensors. The last message includes `final_fields`, a serialized `ExchangeResponse`."""

    def close(self) -> None:
        """Cancel any transfer that is still in progress."""


class ChunkDataPlane:
    """Transfers tensors as the chunks of the messages on `connection`. `first_frame` is the call's first message."""

    reply_buffer: Array | None = None

    def __init__(self, connection: Connection, reservation: MemoryReservation, first_frame: FrameStart) -> None:
        self._connection, self._reservation = connection, reservation
        # The current chunk's bytes that are in memory, and the number of those that are still in the connection.
        self._buffered_chunk: Any = first_frame.chunk_prefix
        self._unread_bytes = first_frame.chunk_size - len(first_frame.chunk_prefix)
        self._current_reply: PackedTensors | None = None  # The reply whose layout was sent last.
        self._sent_bytes = 0
        self._ready_bytes = 0  # The length of the reply prefix that may be sent before the step commits.
        self._early_send_task: asyncio.Task[None] | None = None

    def estimate_buffer_bytes(self, request_bytes: int, reply_bytes: int) -> int:
        return self._connection.estimate_buffer_bytes(request_bytes, reply_bytes)

    async def receive(
        self, layout: Layout, consumer: IncrementalConsumer | None, requires_private_copy: bool
    ) -> PackedTensors:
        if len(chunk := self._buffered_chunk) == layout.nbytes and not self._unread_bytes:
            self._buffered_chunk = b""
            return PackedTensors(layout, np.frombuffer(chunk, np.uint8)) if chunk else PackedTensors.allocate(layout)
        del chunk
        request = PackedTensors.allocate(layout)
        try:
            async with self._reservation:
                await self._receive_chunks(request, consumer)
        except TimeoutError:
            raise _build_stall_error(may_have_applied=False) from None
        return request

    async def _receive_chunks(self, request: PackedTensors, consumer: IncrementalConsumer | None) -> None:
        total_bytes, received_bytes, consumed_bytes = request.layout.nbytes, 0, 0
        reply = consumer.begin(request) if consumer and total_bytes > framing.SMALL_CALL_BYTES else None
        while True:
            if received_bytes + len(self._buffered_chunk) + self._unread_bytes > total_bytes:
                raise InvalidArgument(
                    f"the chunks contain more than the {total_bytes:,} bytes of the declared tensors", "SIZE_MISMATCH"
                )
            received_bytes += (size := await self._read_slice(request.buffer[received_bytes:]))
            self._reservation.record_progress(size)
            is_complete = received_bytes == total_bytes
            has_slice = not self._unread_bytes or received_bytes - consumed_bytes >= _MIN_SLICE_BYTES
            if consumer and (consumer.waits_for_fsync if is_complete else has_slice):
                await self._advance_consumer(consumer, reply, consumed_bytes, received_bytes)
                consumed_bytes = received_bytes
            if is_complete:
                return
            if not self._unread_bytes:
                await self._read_next_message(request.layout, received_bytes)

    async def _read_slice(self, buffer: Array) -> int:
        """Move the current chunk's next bytes to the start of `buffer`, and return their number."""
        if size := len(self._buffered_chunk):
            buffer[:size], self._buffered_chunk = np.frombuffer(self._buffered_chunk, np.uint8), b""
        elif self._unread_bytes:
            size = await self._connection.read_chunk(buffer[: min(self._unread_bytes, _READ_BYTES)])
            self._unread_bytes -= size
        return size

    async def _read_next_message(self, layout: Layout, received_bytes: int) -> None:
        frame = await self._connection.read_message()
        await self._reservation.throttle_chunk()
        if frame is None:
            raise _build_truncation_error(layout, received_bytes)
        next_request, frame = parse_message(frame)
        if next_request is not None:
            raise _build_truncation_error(layout, received_bytes)
        self._buffered_chunk, self._unread_bytes = frame.chunk_prefix, frame.chunk_size - len(frame.chunk_prefix)

    async def _advance_consumer(
        self, consumer: IncrementalConsumer, reply: PackedTensors | None, start: int, end: int
    ) -> None:
        """Process request bytes `start` to `end`. The consumer blocks the event loop, so yield between slices."""
        for offset in range(start, end, _MAX_SLICE_BYTES):
            if offset > start:
                await asyncio.sleep(0)
            is_sending = self._early_send_task is not None and not self._early_send_task.done()
            reply_shift = 0 if is_sending or self._sent_bytes < self._ready_bytes else self._sent_bytes
            ready_bytes = consumer.advance(min(offset + _MAX_SLICE_BYTES, end), reply_shift)
            if reply and ready_bytes > self._ready_bytes:
                self._ready_bytes = ready_bytes
                if not is_sending:
                    # An eager task sends the bytes while they are still in the CPU cache.
                    send_bytes = self._send_ready_bytes(reply, reply_shift)
                    self._early_send_task = asyncio.create_task(send_bytes, eager_start=True)

    async def _send_ready_bytes(self, reply: PackedTensors, reply_shift: int) -> None:
        """Send the ready bytes. Those that are ready now are `reply_shift` bytes before their offsets."""
        # If the client has disconnected, the call's next read or write detects that too.
        with contextlib.suppress(grpc.aio.BaseError, ConnectionClosed):
            await self._send_chunk(reply, self._ready_bytes, reply_shift=reply_shift)
            while self._sent_bytes < self._ready_bytes:
                await self._send_chunk(reply, min(self._ready_bytes, self._sent_bytes + 2 * framing.CHUNK_BYTES))

    async def _send_chunk(self, reply: PackedTensors, end: int, fields: bytes = b"", reply_shift: int = 0) -> None:
        """Send the unsent bytes of `reply` up to offset `end`. The first chunk of a reply also carries its layout."""
        if reply is not self._current_reply:
            self._current_reply = reply
            fields = encode_response_field("tensors", codec.encode_layout(reply.layout)) + fields
        start, self._sent_bytes = self._sent_bytes, end
        chunk = reply.buffer[start - reply_shift : end - reply_shift]
        await self._connection.write(framing.Frame(fields, [chunk], end - start))
        self._reservation.record_progress(end - start)

    async def send(self, tensors: PackedTensors, final_fields: bytes) -> None:
        reservation, total_bytes = self._reservation, tensors.layout.nbytes
        chunk_bytes, buffer_bytes = framing.get_chunk_size(total_bytes), self.estimate_buffer_bytes(0, total_bytes)
        if total_bytes > framing.SMALL_CALL_BYTES:
            await reservation.reacquire(buffer_bytes)
        reservation.resize(total_bytes, buffer_bytes)
        if chunk_bytes >= total_bytes and not self._early_send_task and not reservation.nbytes:
            await self._send_chunk(tensors, total_bytes, final_fields)
            return
        try:
            async with reservation:
                self._ready_bytes = 0
                if self._early_send_task:
                    await self._early_send_task
                if tensors is not self._current_reply:  # The step was recomputed, so the reply restarts.
                    sent_reply = self._current_reply
                    assert not sent_reply or not np.may_share_memory(sent_reply.buffer, tensors.buffer)
                    self._sent_bytes = 0
                while total_bytes - self._sent_bytes > chunk_bytes * 1.25:
                    await self._send_chunk(tensors, self._sent_bytes + chunk_bytes)
                    await asyncio.sleep(0)  # A direct connection's write need not yield to the event loop.
                    await reservation.throttle_chunk()
                await self._send_chunk(tensors, total_bytes, final_fields)
        except TimeoutError:
            raise _build_stall_error(may_have_applied=True) from None  # The step has already committed.

    def close(self) -> None:
        if self._early_send_task:
            self._early_send_task.cancel()
            self._early_send_task = None  # A cancelled task's traceback refers to this object and to the reply.


class SharedMemoryDataPlane:
    """Transfers tensors through shared memory. A reply that is empty or exceeds `reply_buffer` uses `fallback`."""

    def __init__(
        self,
        connection: Connection,
        reservation: MemoryReservation,
        request_buffer: Array,
        reply_buffer: Array,
        fallback: DataPlane,
    ) -> None:
        self._connection, self._reservation, self._fallback = connection, reservation, fallback
        self._request_buffer = request_buffer
        self.reply_buffer: Array | None = reply_buffer

    def estimate_buffer_bytes(self, request_bytes: int, reply_bytes: int) -> int:
        return 0

    async def receive(
        self, layout: Layout, consumer: IncrementalConsumer | None, requires_private_copy: bool
    ) -> PackedTensors:
        if not requires_private_copy:
            return PackedTensors(layout, self._request_buffer)
        request = PackedTensors.allocate(layout)
        await _copy_bytes(self._request_buffer, request.buffer)
        return request

    async def send(self, tensors: PackedTensors, final_fields: bytes) -> None:
        reply_buffer, total_bytes = self.reply_buffer, tensors.layout.nbytes
        assert reply_buffer is not None
        if not 0 < total_bytes <= len(reply_buffer):
            await self._fallback.send(tensors, final_fields)
            return
        if not np.may_share_memory(tensors.buffer, reply_buffer):
            await _copy_bytes(tensors.buffer, reply_buffer[:total_bytes])
        self._reservation.release()
        layout_field = encode_response_field("tensors", codec.encode_layout(tensors.layout))
        await self._connection.write(framing.Frame(layout_field + final_fields + _REPLY_IN_SHARED_MEMORY))

    def close(self) -> None:
        self._fallback.close()


async def _copy_bytes(source: Array, destination: Array) -> None:
    word_count = -(-len(source) // 4)

    def copy_words(start: int, end: int) -> None:
        byte_range = slice(4 * start, 4 * end)
        if word_count > MAX_CACHED_ELEMENTS:
            stream_bytes(source[byte_range], destination[byte_range])
        else:
            destination[byte_range] = source[byte_range]

    await run_blocking(word_count, parallel_for, copy_words, 0, word_count)


def _build_stall_error(*, may_have_applied: bool) -> Unavailable:
    return Unavailable(
        "the transfer stalled (--stall-timeout), or was too slow while other calls waited for memory "
        "(--transfer-budget)",
        "STALLED",
        may_have_applied=may_have_applied,
    )


def _build_truncation_error(layout: Layout, received_bytes: int) -> InvalidArgument:
    spec = next(spec for spec, end in zip(layout.entries, layout.offsets[1:], strict=True) if end > received_bytes)
    return InvalidArgument(
        f"the chunks stopped within {spec}, after {received_bytes:,} of {layout.nbytes:,} bytes", "SIZE_MISMATCH"
    )
