"""The Exchange stream, and the calls that it carries one after another."""

from typing import Any, Self

from optstep.errors import InvalidArgument
from optstep.protocol import codec, framing, handshake
from optstep.protocol.frame_socket import FrameStart
from optstep.tensors.layout import EMPTY_LAYOUT, Array, Layout, PackedTensors
from optstep.v1 import optimizer_pb2 as pb
from optstep.version import __version__
from optstep_server.rpc.transport.call import Call, IncrementalConsumer, Reply
from optstep_server.rpc.transport.connection import Connection, GrpcConnection
from optstep_server.rpc.transport.data_plane import (
    ChunkDataPlane,
    DataPlane,
    SharedMemoryDataPlane,
    encode_response_field,
)
from optstep_server.rpc.transport.direct_listener import DirectListener
from optstep_server.rpc.transport.request_parser import RequestHeader
from optstep_server.rpc.transport.shared_memory import Region, RegionAllocator
from optstep_server.rpc.transport.transfer_budget import MemoryReservation

_MEMORY_RESERVED = framing.Frame(pb.ExchangeResponse(room=True).SerializeToString())
_SPARE_CAPACITY = pb.ExchangeResponse(uncrowded=True).SerializeToString()


class Stream:
    """The state that persists between the calls of the stream with gRPC's `context`.

    Exiting the context manager frees its shared memory, and closes its direct connection.
    """

    def __init__(self, context: Any, region_allocator: RegionAllocator, direct_listener: DirectListener) -> None:
        self._context, self._region_allocator, self._direct_listener = context, region_allocator, direct_listener
        self.connection: Connection = GrpcConnection(context)
        self._ticket = direct_listener.issue_ticket(context.invocation_metadata())
        self._region: Region | None = None
        self.last_reserved_bytes = 0  # What the stream's most recent large call reserved from the transfer budget.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.replace_shared_memory(0)
        if self._ticket:
            self._direct_listener.revoke_ticket(self._ticket)

    async def send_headers(self) -> None:
        ticket_headers = [(handshake.TICKET_HEADER, self._ticket.message.SerializeToString())] if self._ticket else []
        await self._context.send_initial_metadata(((framing.VERSION_HEADER, __version__), *ticket_headers))

    async def read_first_message(self) -> FrameStart | None:
        """Return the next call's first message, or None if the client has ended the stream."""
        while (frame := await self.connection.read_message()) and frame.fields == handshake.SWITCH_MESSAGE:
            connection = self._ticket.connection if self._ticket else None
            if connection is None or connection is self.connection:
                raise InvalidArgument("use_direct_connection needs a completed handshake, and is sent only once")
            self.connection = connection
        return frame

    def replace_shared_memory(self, nbytes: int) -> str:
        """Replace the stream's shared memory with `nbytes`. Return its ticket, or "" if none was allocated."""
        if self._region:
            self._region_allocator.free(self._region)
        self._region = self._region_allocator.allocate(nbytes)
        return self._region.ticket if self._region else ""

    def create_data_plane(self, header: RequestHeader, layout: Layout, reservation: MemoryReservation) -> DataPlane:
        """Return the data plane that a call's first message selects."""
        chunk_data_plane = ChunkDataPlane(self.connection, reservation, header.frame)
        if not header.message.HasField("placement"):
            return chunk_data_plane
        if header.frame.chunk_size:
            raise InvalidArgument("a request with a placement takes no chunks", "BAD_PLACEMENT")
        placement = header.message.placement
        request_buffer = self._get_shared_buffer(placement.request_offset, layout.nbytes)
        reply_buffer = self._get_shared_buffer(placement.reply_offset, placement.reply_capacity)
        return SharedMemoryDataPlane(self.connection, reservation, request_buffer, reply_buffer, chunk_data_plane)

    def _get_shared_buffer(self, offset: int, nbytes: int) -> Array:
        if not self._region or offset + nbytes > len(self._region.memory):
            raise InvalidArgument(
                f"the placement of {nbytes:,} bytes at offset {offset:,} lies outside this stream's shared memory",
                "BAD_PLACEMENT",
            )
        return self._region.memory[offset : offset + nbytes]


class StreamCall(Call):
    """One call on a stream. It reserves memory and encodes the response, and its data plane transfers the tensors."""

    def __init__(self, stream: Stream, header: RequestHeader, reservation: MemoryReservation) -> None:
        super().__init__(codec.decode_layout(header.encoded_layout), reservation)
        self.stream, self._request_name = stream, header.request_name
        self._data_plane = stream.create_data_plane(header, self.layout, reservation)
        self.reply_buffer = self._data_plane.reply_buffer
        self._has_unread_tensors = bool(header.frame.chunk_size or self.layout.entries)
        self._client_awaits_reservation = header.message.wait_for_room

    async def receive(
        self,
        reply: Layout | None = None,
        *,
        scratch_bytes: int = 0,
        consumer: IncrementalConsumer | None = None,
        requires_private_copy: bool = True,
    ) -> PackedTensors:
        self._has_unread_tensors = False
        request_bytes, reply_bytes = self.layout.nbytes, (reply or EMPTY_LAYOUT).nbytes
        buffer_bytes = self._data_plane.estimate_buffer_bytes(request_bytes, reply_bytes)
        await self.reservation.acquire(request_bytes + reply_bytes + scratch_bytes, buffer_bytes)
        if self._client_awaits_reservation:
            await self.stream.connection.write(_MEMORY_RESERVED)
        return await self._data_plane.receive(self.layout, consumer, requires_private_copy)

    async def send(self, reply: Reply, *, has_spare_capacity: bool) -> None:
        """Send `reply`. With `has_spare_capacity`, the client may upload its next request without waiting."""
        if self._has_unread_tensors:
            raise InvalidArgument(f"a {self._request_name} request takes no tensors")
        final_fields = encode_response_field(self._request_name, reply.message.SerializeToString())
        if has_spare_capacity:
            final_fields += _SPARE_CAPACITY
        await self._data_plane.send(reply.tensors, final_fields)

    def close(self) -> None:
        self._data_plane.close()
        super().close()
