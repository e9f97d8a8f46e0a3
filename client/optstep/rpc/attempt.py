"""The messages of one attempt of a call on an `Exchange` stream. Both drivers use this, and add only the waiting."""

from collections.abc import Callable, Iterable
from typing import Any

from optstep.errors import Error
from optstep.protocol import codec, framing
from optstep.protocol.server_support import check_server_support
from optstep.rpc.call import Call, Messages
from optstep.rpc.data_plane import DataPlaneSelector
from optstep.rpc.retry import ServerLink
from optstep.v1 import optimizer_pb2 as pb

_FIELDS_BY_REQUEST_TYPE: dict[Any, Any] = {
    field.message_type: field for field in pb.ExchangeRequest.DESCRIPTOR.oneofs_by_name["request"].fields
}
_NO_CHUNK = memoryview(bytearray())


class StreamState:
    """The state that a stream keeps between calls.

    Args:
        link: The link to the stream's server.
        send: Queues messages on the stream.

    Attributes:
        is_established: Whether the server has sent its version header. No request is sent before that.
        server_has_capacity: Whether the last reply allowed the next upload to start without waiting for capacity.
    """

    def __init__(self, link: ServerLink, send: Callable[[Messages], object]) -> None:
        self._link, self.send = link, send
        self.data_plane_selector = DataPlaneSelector(link.endpoint)
        self.is_established = self.server_has_capacity = False
        self.server_version = ""
        self.transport = "grpc"
        self.chunk_size: int | None = None

    def use_direct_connection(self, send: Callable[[Messages], object]) -> None:
        """Queue all later messages with `send`."""
        self.send, self.transport, self.chunk_size = send, "socket", framing.DIRECT_CHUNK_BYTES

    def handle_headers(self, headers: Iterable[tuple[str, Any]]) -> None:
        """Mark the stream as established if `headers`, its initial metadata, come from an optstep server."""
        self.server_version = dict(headers).get(framing.VERSION_HEADER, "")
        if self.server_version:
            self.is_established = self._link.has_connected = True


class Attempt:
    """One attempt of `call` on `stream`.

    A driver calls `data_plane.stage_request`, `send_request`, `handle_message` (or `begin_message` and `end_message`)
    until that returns True, and then `data_plane.deliver_reply`.
    """

    def __init__(self, call: Call, stream: StreamState) -> None:
        self._call, self._stream = call, stream
        self._field = _FIELDS_BY_REQUEST_TYPE[call.request.DESCRIPTOR]
        check_server_support(stream.server_version, self._field, call.request)
        self.data_plane = stream.data_plane_selector.create_data_plane(call, stream.chunk_size)
        self.transport = self.data_plane.transport or stream.transport
        self._message: pb.ExchangeResponse | None = None
        self._chunk_size = 0

    def send_request(self) -> None:
        """Queue the request on the stream."""
        call, stream = self._call, self._stream
        request = codec.encode_layout(call.batch.layout) + call.request.SerializeToString()
        header = framing.encode_field_header(self._field.number, len(request)) + request
        stream.send(self.data_plane.encode_request(header, server_has_capacity=stream.server_has_capacity))

    def handle_message(self, data: bytes) -> bool:
        """Process `data`, the server's next serialized message. Return True when the reply is complete."""
        chunk, fields = framing.split_field(data)
        self.begin_message(fields, len(chunk))[:] = chunk
        return self.end_message()

    def begin_message(self, fields: bytes, chunk_size: int) -> memoryview:
        """Process the next message's `fields` other than its chunk, and return the buffer to fill with the chunk."""
        # The layout is the first field. It is split off as bytes, which are the key of the cache of parsed layouts.
        encoded_layout, other_fields = framing.split_field(fields, pb.ExchangeResponse.TENSORS_FIELD_NUMBER)
        self._message = pb.ExchangeResponse.FromString(other_fields) if other_fields else None
        self._chunk_size = chunk_size
        # An empty layout matters only if it replaces the layout of an early reply.
        if encoded_layout or (self.data_plane.received_bytes and len(other_fields) < len(fields)):
            self.data_plane.start_reply(codec.decode_layout(bytes(encoded_layout)), self._message)
        return self.data_plane.get_chunk_buffer(chunk_size) if chunk_size else _NO_CHUNK

    def end_message(self) -> bool:
        """Process the rest of the message, once its chunk has arrived. Return True when the reply is complete."""
        call, data_plane, message = self._call, self.data_plane, self._message
        if self._chunk_size:
            data_plane.record_chunk(self._chunk_size)
        if message is None:
            return False
        if not message.HasField(self._field.name):
            if message.room and (deferred_messages := data_plane.resume_request()):
                self._stream.send(deferred_messages)
            return False
        self._stream.server_has_capacity = message.uncrowded
        if data_plane.received_bytes != call.reply.layout.nbytes:
            raise Error(
                f"the server's reply ended early, after {data_plane.received_bytes:,} of "
                f"{call.reply.layout.nbytes:,} bytes",
                may_have_applied=call.changes,
            )
        call.response = getattr(message, self._field.name)
        return True
