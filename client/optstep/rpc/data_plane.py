"""How a call's tensor bytes are transferred: as chunks in the stream's messages, or through shared memory.

To add a data plane, implement `DataPlane` and select it in
`DataPlaneSelector`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from optstep.errors import Error
from optstep.protocol import framing
from optstep.protocol.shared_memory import get_shared_memory_socket_path
from optstep.rpc.call import Call, Messages, Progress
from optstep.rpc.endpoint import Endpoint
from optstep.rpc.shared_memory import Placement, Region, SharedMemoryChannel
from optstep.tensors.layout import Layout, PackedTensors
from optstep.tensors.parallel_copy import copy_arrays
from optstep.v1 import optimizer_pb2 as pb

_WAIT_FOR_CAPACITY = pb.ExchangeRequest(wait_for_room=True).SerializeToString()


class DataPlane(ABC):
    """Transfers the tensors of one attempt of `call`. The methods are called in the order of their definitions.

    The server may send any reply in chunks, so this class receives those.

    Attributes:
        received_bytes: The number of bytes of `call.reply` that are valid.
        transport: The value for `Client.transport`, or None for that of the stream's connection.
    """

    transport: str | None = None

    def __init__(self, call: Call) -> None:
        self._call = call
        self.received_bytes = 0

    def stage_request(self) -> None:  # noqa: B027
        """Prepare the request's tensors for sending. This may copy all of them."""

    @abstractmethod
    def encode_request(self, header: bytes, *, server_has_capacity: bool) -> Messages:
        """Return the request's stream messages, which start with `header`.

        `server_has_capacity` is whether the previous reply allowed an upload without waiting for capacity.
        """

    def resume_request(self) -> Messages | None:
        """Return the messages that were deferred until the server granted capacity, if any."""
        return None

    def start_reply(self, layout: Layout, message: pb.ExchangeResponse | None) -> None:
        """Set `call.reply` to a buffer for `layout`. `message` holds the other fields that arrived with `layout`."""
        self._call.reply, self.received_bytes = _allocate_reply(self._call, layout), 0

    def get_chunk_buffer(self, size: int) -> memoryview:
        """Return the part of `call.reply` for its next `size` bytes."""
        reply, end = self._call.reply, self.received_bytes + size
        if end > reply.layout.nbytes:
            raise Error(
                f"the server's reply has more than the {reply.layout.nbytes:,} bytes that it declared",
                may_have_applied=self._call.changes,
            )
        return reply.buffer[self.received_bytes : end].data

    def record_chunk(self, size: int) -> None:
        """Record that the buffer from `get_chunk_buffer` has been filled with `size` bytes."""
        self.received_bytes += size
        if self._call.progress:
            self._call.progress(self.received_bytes, self._call.reply.layout.nbytes)

    def deliver_reply(self) -> None:
        """Copy the complete reply to its destination. The stream must not have been reused yet."""
        if self._call.deliver:
            self._call.deliver(self._call.reply, None)


class ChunkDataPlane(DataPlane):
    """Sends the tensors of `call` as chunks in the stream's messages."""

    def __init__(self, call: Call, chunk_size: int | None) -> None:
        super().__init__(call)
        self._chunk_size = chunk_size
        self._is_waiting_for_capacity = False

    def encode_request(self, header: bytes, *, server_has_capacity: bool) -> Messages:
        """Return `header` and the chunks. For a large request without `server_has_capacity`, defer the chunks."""
        if server_has_capacity or self._call.batch.layout.nbytes <= framing.SMALL_CALL_BYTES:
            return self._encode_chunks(header)
        self._is_waiting_for_capacity = True
        return iter([framing.Frame(header + _WAIT_FOR_CAPACITY)])

    def resume_request(self) -> Messages | None:
        """Return the deferred chunks, once."""
        if not self._is_waiting_for_capacity:
            return None
        self._is_waiting_for_capacity = False
        return self._encode_chunks(b"")

    def _encode_chunks(self, header: bytes) -> Messages:
        call = self._call
        layout, arrays, needs_conversion = call.shared.to_contiguous_batch(call.batch) if call.shared else call.batch
        messages = framing.iter_frames(
            layout, arrays, header, needs_conversion=needs_conversion, chunk_size=self._chunk_size
        )
        if call.progress and layout.nbytes:
            return _report_progress(messages, call.progress, layout.nbytes)
        return messages


class SharedMemoryDataPlane(DataPlane):
    """Passes the tensors of `call` through a `region` that the server has mapped, and sends only their offsets."""

    transport = "shared_memory"
    _placement: Placement
    _is_reply_in_region = False

    def __init__(self, call: Call, region: Region) -> None:
        super().__init__(call)
        self._region = region

    def stage_request(self) -> None:
        """Copy the request's tensors into the region, unless they are there already."""
        self._placement = self._region.write_request(self._call.batch)

    def encode_request(self, header: bytes, *, server_has_capacity: bool) -> Messages:
        """Return one message with `header` and the offsets. `server_has_capacity` is irrelevant, with no upload."""
        request_offset, reply_offset, reply_buffer = self._placement
        offsets = pb.Placement(
            request_offset=request_offset, reply_offset=reply_offset, reply_capacity=len(reply_buffer)
        )
        return iter([framing.Frame(header + pb.ExchangeRequest(placement=offsets).SerializeToString())])

    def start_reply(self, layout: Layout, message: pb.ExchangeResponse | None) -> None:
        """Set `call.reply` to the tensors of `layout` in the region, if `message` says that the server wrote them."""
        self._is_reply_in_region = message is not None and message.placed
        if self._is_reply_in_region:
            self._call.reply = PackedTensors(layout, self._placement.reply_buffer[: layout.nbytes])
            self.received_bytes = layout.nbytes
        else:
            super().start_reply(layout, message)

    def deliver_reply(self) -> None:
        """Move the reply out of the region, which the stream's next call overwrites."""
        call, reply = self._call, self._call.reply
        if not self._is_reply_in_region:
            super().deliver_reply()
        elif call.deliver:
            call.deliver(reply, self._region)
        else:
            call.reply = _allocate_reply(call, reply.layout)
            copy_arrays([call.reply.buffer], [reply.buffer], reply.layout.nbytes)


class Setup(NamedTuple):
    """A `call` that sets up a data plane on a stream, and a blocking function to `finish` with after its reply."""

    call: Call
    finish: Callable[[], None]


class DataPlaneSelector:
    """Chooses the data plane of each call on one stream to `endpoint`, and owns that stream's shared memory."""

    def __init__(self, endpoint: Endpoint) -> None:
        is_enabled = endpoint.direct_policy.is_enabled
        self._shared_memory = SharedMemoryChannel(
            get_shared_memory_socket_path(endpoint.address) if is_enabled else None
        )

    @property
    def bypasses_grpc(self) -> bool:
        """Whether large tensors bypass the gRPC connection, so that a call's duration does not measure it."""
        return self._shared_memory.is_attached

    def get_setup(self, call: Call) -> Setup | None:
        """Return the setup to run on the stream before `call`, if a faster data plane needs one."""
        # Progress is reported per chunk, so a call with a callback always uses chunks.
        region = None if call.progress else self._shared_memory.get_region_to_request(call.shared, call.nbytes)
        return None if region is None else self._build_setup(call, region)

    def _build_setup(self, call: Call, region: Region) -> Setup:
        share_call = Call(call.link, pb.ShareRequest(size=region.size))
        return Setup(share_call, lambda: self._shared_memory.attach_region(region, share_call.response.ticket))

    def create_data_plane(self, call: Call, chunk_size: int | None) -> DataPlane:
        """Return the data plane for one attempt of `call`. `chunk_size` is as for `iter_frames`."""
        region = None if call.progress else self._shared_memory.get_attached_region(call.shared, call.nbytes)
        return SharedMemoryDataPlane(call, region) if region else ChunkDataPlane(call, chunk_size)

    def revoke_access(self, call: Call, error: BaseException | None) -> None:
        """After the stream was closed with `error`, stop the server from reading the caller's arrays of `call`."""
        was_rejected = isinstance(error, Error) and not error.may_have_applied
        if call.shared and self._shared_memory.is_attached and not was_rejected:
            call.shared.detach()


def _allocate_reply(call: Call, layout: Layout) -> PackedTensors:
    if call.output_buffer is not None and len(call.output_buffer) == layout.nbytes:
        return PackedTensors(layout, call.output_buffer)
    return PackedTensors(layout, call.reply_pool.take(layout.nbytes))


def _report_progress(messages: Messages, progress: Progress, total_bytes: int) -> Messages:
    sent_bytes = 0
    for message in messages:
        yield message
        progress(sent_bytes := sent_bytes + message.chunk_size, total_bytes)
