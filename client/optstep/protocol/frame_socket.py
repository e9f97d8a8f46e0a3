"""The Exchange stream's messages on a direct connection, for both the client and the server.

A frame is a header of two little-endian uint32 values, which are the sizes of the two parts that follow: the serialized
message without its chunk, and the chunk. So a chunk is sent from, and received into, the tensors' own memory.
"""

import socket
import struct
from typing import Any, NamedTuple

from optstep.errors import ResourceExhausted
from optstep.protocol.framing import Frame
from optstep.protocol.tls_socket import TlsSocket
from optstep.system.sockets import SEND_FLAGS

_HEADER = struct.Struct("<II")
# One read returns all of a small call. Of a large chunk, up to this many bytes are copied an extra time.
_READ_AHEAD_BYTES = 16 * 1024
_MAX_READ_BYTES = 2**20
_MAX_BUFFERS_PER_SEND = 1024  # IOV_MAX


class ConnectionClosed(Exception):
    """The peer has closed the connection, or it has failed."""


class FrameStart(NamedTuple):
    """A received message, whose chunk may still be arriving."""

    fields: bytes  # The serialized message, without the chunk.
    chunk_prefix: Any  # The bytes of the chunk that have been read.
    chunk_size: int


class FrameSocket:
    """Sends and receives frames on a non-blocking `connection`. No method waits. All can raise `ConnectionClosed`.

    A received frame may have up to `max_fields_bytes` besides its chunk.
    """

    def __init__(self, connection: socket.socket | TlsSocket, max_fields_bytes: int = 2**31) -> None:
        self._connection, self._max_fields_bytes = connection, max_fields_bytes
        self._input = bytearray()
        self._unsent_buffers: list[Any] = []
        self._unsent_bytes = 0

    def queue_frame(self, frame: Frame) -> None:
        """Make `frame` the next to send. `flush` must have returned True for the previous one."""
        fields, buffers, chunk_size = frame
        self._unsent_buffers = [_HEADER.pack(len(fields), chunk_size) + fields, *buffers]
        self._unsent_bytes = _HEADER.size + len(fields) + chunk_size

    def flush(self) -> bool:
        """Send as much of the queued frame as the socket accepts. Return whether all of it has been sent."""
        while self._unsent_bytes:
            buffers = self._unsent_buffers
            try:
                sent_bytes = self._connection.sendmsg(buffers[:_MAX_BUFFERS_PER_SEND], (), SEND_FLAGS)
            except BlockingIOError:
                return False
            except OSError as error:
                raise ConnectionClosed(str(error)) from None
            self._unsent_bytes -= sent_bytes
            self._unsent_buffers = _drop_prefix(buffers, sent_bytes) if self._unsent_bytes else []
        return True

    def receive_frame(self) -> FrameStart | None:
        """Return the next frame, or None until its fields have arrived. Read its chunk's rest with `receive_into`."""
        data, fields_end = self._input, _HEADER.size
        while True:
            if len(data) >= _HEADER.size:
                fields_size, chunk_size = _HEADER.unpack_from(data)
                if fields_size > self._max_fields_bytes:
                    raise ResourceExhausted(
                        f"a message has {fields_size:,} bytes besides its chunk, and the limit is "
                        f"{self._max_fields_bytes:,}",
                        "MESSAGE_TOO_LARGE",
                    )
                fields_end = _HEADER.size + fields_size
                if len(data) >= fields_end:
                    break
            try:
                received = self._connection.recv(min(fields_end - len(data), _MAX_READ_BYTES) + _READ_AHEAD_BYTES)
            except BlockingIOError:
                return None
            except OSError as error:
                raise ConnectionClosed(str(error)) from None
            if not received:
                raise ConnectionClosed("end of stream")
            data += received
        chunk_end = fields_end + chunk_size
        self._input = data[chunk_end:]
        return FrameStart(bytes(data[_HEADER.size : fields_end]), data[fields_end:chunk_end], chunk_size)

    def receive_into(self, buffer: Any) -> int:
        """Read the current chunk's next bytes into `buffer`, which must not exceed them. Return their number, or 0."""
        try:
            received_bytes = self._connection.recv_into(buffer)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise ConnectionClosed(str(error)) from None
        if not received_bytes:
            raise ConnectionClosed("end of stream")
        return received_bytes


def _drop_prefix(buffers: list[Any], nbytes: int) -> list[Any]:
    """Return `buffers`, which are bytes or row-major arrays, without their first `nbytes`. Some bytes must remain."""
    for index, buffer in enumerate(buffers):
        size = len(buffer) if type(buffer) is bytes else buffer.nbytes
        if nbytes < size:
            remainder = buffer[nbytes:] if type(buffer) is bytes else buffer.reshape(-1).view("u1")[nbytes:]
            return [remainder, *buffers[index + 1 :]]
        nbytes -= size
    raise AssertionError("a frame's buffers are smaller than its chunk_size")
