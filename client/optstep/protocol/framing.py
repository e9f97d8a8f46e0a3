"""Messages of the Exchange stream.

They are ordinary protobuf, but the chunk field is encoded and parsed here, because protobuf copies a `bytes` field on
every read and write.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from optstep.tensors.layout import Array, Dtype, Layout

CHUNK_BYTES = 2**20
DIRECT_CHUNK_BYTES = 4 * 2**20  # A direct connection copies no chunk, and its server can start on part of one.
# A call of up to this many bytes never waits for the server's transfer budget.
SMALL_CALL_BYTES = 64 * 1024
EXCHANGE_METHOD = "/optstep.v1.OptimizerService/Exchange"
# The server's first header on a stream. The client sends no request before it arrives.
VERSION_HEADER = "optstep-version"

_CHUNK_FIELD = 1
_EMPTY_CHUNK = memoryview(b"")


@lru_cache(1024)
def encode_field_header(number: int, size: int) -> bytes:
    """Return the tag and length prefix of a length-delimited field of `size` bytes."""
    header = []
    for value in (number << 3 | 2, size):
        remainder = value
        while remainder > 0x7F:
            header.append(remainder & 0x7F | 0x80)
            remainder >>= 7
        header.append(remainder)
    return bytes(header)


class Frame(NamedTuple):
    """A message to send, whose chunk has not been copied."""

    fields: bytes  # The serialized message, without the chunk.
    buffers: Sequence[Array] = ()  # Row-major arrays, whose concatenated bytes are the chunk.
    chunk_size: int = 0

    def serialize(self) -> bytes:
        """Return the complete protobuf message."""
        if not self.chunk_size:
            return self.fields
        return b"".join([encode_field_header(_CHUNK_FIELD, self.chunk_size), *self.buffers, self.fields])


def split_field(message: bytes, number: int = _CHUNK_FIELD) -> tuple[memoryview, bytes]:
    """Return (field `number`, the other fields). The field is empty unless it is the first in `message`."""
    if message and message[0] == number << 3 | 2:
        size, start = 0, 1
        for byte in message[1:6]:
            size |= (byte & 0x7F) << 7 * (start - 1)
            start += 1
            if byte < 0x80:
                if start + size <= len(message):
                    return memoryview(message)[start : start + size], message[start + size :]
                break
    return _EMPTY_CHUNK, message


@lru_cache(1024)
def get_chunk_size(total_bytes: int) -> int:
    """Return a size that divides `total_bytes` evenly, since a short last chunk costs as many wake-ups as a full one.

    A request of only a few chunks uses half the size, so that the server can start before the client has finished.
    """
    count = max(1, round(total_bytes / CHUNK_BYTES), min(round(2 * total_bytes / CHUNK_BYTES), 4))
    return -(-total_bytes // (count * 64)) * 64


def iter_frames(
    layout: Layout,
    arrays: Sequence[Array],
    other_fields: bytes,
    *,
    needs_conversion: bool = False,
    chunk_size: int | None = None,
) -> Iterator[Frame]:
    """Yield the messages that carry `arrays`, the first with `other_fields`.

    With `needs_conversion`, some arrays have other dtypes than the layout gives them, and are converted by the chunk.
    `chunk_size` defaults to the best size for gRPC.
    """
    offsets, total_bytes = layout.offsets, layout.nbytes
    size = chunk_size or get_chunk_size(total_bytes)
    if size >= total_bytes and not (needs_conversion and total_bytes):
        yield Frame(other_fields, arrays, total_bytes)
        return
    first = 0
    for start in range(0, total_bytes, size):
        end = min(start + size, total_bytes)
        while offsets[first + 1] <= start:
            first += 1
        last = first
        while offsets[last + 1] < end:
            last += 1
        buffers = list(arrays[first : last + 1])
        for i in range(first, last + 1) if needs_conversion else {first, last}:
            dtype, offset = layout.entries[i].dtype, offsets[i]
            buffers[i - first] = _slice_bytes(arrays[i], dtype, max(start - offset, 0), end - offset)
        yield Frame(other_fields, buffers, end - start)
        first, other_fields = last, b""


def _slice_bytes(array: Array, dtype: Dtype, start: int, end: int) -> Array:
    """Return the bytes from `start` to `end` of `array` converted to `dtype`."""
    first, last = start // dtype.itemsize, -(-end // dtype.itemsize)
    skipped = first * dtype.itemsize
    return array.reshape(-1)[first:last].astype(dtype, copy=False).view(np.uint8)[start - skipped : end - skipped]
