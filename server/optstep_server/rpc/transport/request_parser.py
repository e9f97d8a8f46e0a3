"""Parsing the messages of the Exchange stream without copying their chunks."""

from typing import Any, NamedTuple

from optstep.errors import InvalidArgument
from optstep.protocol import codec, framing
from optstep.protocol.frame_socket import FrameStart
from optstep.v1 import optimizer_pb2 as pb

# Parsing an encoded layout of up to this size is as fast as comparing it with the cached one.
_MAX_UNCACHED_LAYOUT_BYTES = 512


def parse_message(frame: FrameStart) -> tuple[pb.ExchangeRequest | None, FrameStart]:
    """Return the message, or None if it contains no request, and `frame` with the message's chunk."""
    if not frame.fields:
        return None, frame
    message = pb.ExchangeRequest.FromString(frame.fields)
    return message if message.WhichOneof("request") else None, _merge_chunk(message, frame)


def _merge_chunk(message: pb.ExchangeRequest, frame: FrameStart) -> FrameStart:
    """Protobuf allows the chunk to be among the other fields, and the last value of a field is the one that counts."""
    if not (chunk := message.chunk):
        return frame
    if len(frame.chunk_prefix) < frame.chunk_size:
        raise InvalidArgument("a frame has a chunk both in its message and after it", "BAD_MESSAGE")
    return FrameStart(b"", chunk, len(chunk))


class RequestHeader(NamedTuple):
    """A call's first message."""

    message: pb.ExchangeRequest  # For a step, it may lack the tensor descriptors that `encoded_layout` has.
    request_name: str  # The field of the `request` oneof that is set.
    encoded_layout: bytes  # The request's tensor descriptors, as a serialized `Tensors`.
    frame: FrameStart  # Has the first chunk.


class RequestHeaderParser:
    """Caches the last step's tensor descriptors, and skips parsing them if the next step starts with the same bytes."""

    def __init__(self) -> None:
        self._cached_layout = b""

    def parse(self, frame: FrameStart) -> RequestHeader:
        if self._cached_layout and (header := self._parse_with_cached_layout(frame)):
            return header
        message, frame = parse_message(frame)
        if message is None:
            raise InvalidArgument("a call's first message must hold a request; this one is empty or has only a chunk")
        request_name = str(message.WhichOneof("request"))
        encoded_layout = _extract_encoded_layout(getattr(message, request_name))
        if request_name == "step":
            self._cached_layout = encoded_layout if len(encoded_layout) > _MAX_UNCACHED_LAYOUT_BYTES else b""
        return RequestHeader(message, request_name, encoded_layout, frame)

    def _parse_with_cached_layout(self, frame: FrameStart) -> RequestHeader | None:
        """Return None unless `frame` is a step that starts with the cached descriptors."""
        fields = frame.fields
        step, other_fields = framing.split_field(fields, pb.ExchangeRequest.STEP_FIELD_NUMBER)
        step_end = len(fields) - len(other_fields)
        if not fields.startswith(self._cached_layout, step_end - len(step), step_end):
            return None
        message = pb.ExchangeRequest.FromString(other_fields)
        if message.WhichOneof("request"):
            return None
        message.step.SetInParent()
        message.step.MergeFromString(bytes(step[len(self._cached_layout) :]))
        encoded_layout = self._cached_layout + _extract_encoded_layout(message.step)
        return RequestHeader(message, "step", encoded_layout, _merge_chunk(message, frame))


def _extract_encoded_layout(request: Any) -> bytes:
    return codec.extract_tensors(request).SerializeToString()
