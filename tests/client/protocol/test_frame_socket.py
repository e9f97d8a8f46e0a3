"""Frames on a socket pair, compared with a parser that sees all bytes at once."""

import contextlib
import socket
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import optstep
from optstep.protocol.frame_socket import ConnectionClosed, FrameSocket
from optstep.protocol.framing import Frame
from optstep.protocol.tls_socket import TlsSocket

MAX_FIELDS_BYTES = 40


@contextlib.contextmanager
def create_socket_pair():
    first, second = socket.socketpair()
    with first, second:
        for end in (first, second):
            end.setblocking(False)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        yield first, second


class FrameCollector:
    def __init__(self, frame_socket):
        self.frame_socket, self.frames, self._unread_bytes = frame_socket, [], 0

    def read_available(self):
        while True:
            if self._unread_bytes:
                buffer = bytearray(min(self._unread_bytes, 50_000))
                if not (size := self.frame_socket.receive_into(buffer)):
                    return
                self.frames[-1][1].extend(buffer[:size])
                self._unread_bytes -= size
            elif start := self.frame_socket.receive_frame():
                self.frames.append((start.fields, bytearray(start.chunk_prefix)))
                self._unread_bytes = start.chunk_size - len(start.chunk_prefix)
            else:
                return


def parse_all(data):
    """Return the frames in `data`, the last of which may lack part of its chunk, and whether one is too large."""
    frames = []
    while len(data) >= 8:
        fields_size, chunk_size = struct.unpack_from("<II", data)
        if fields_size > MAX_FIELDS_BYTES:
            return frames, True
        if len(data) < 8 + fields_size:
            break
        frames.append((data[8:][:fields_size], data[8 + fields_size :][:chunk_size]))
        data = data[8 + fields_size + chunk_size :]
    return frames, False


SIZES = st.integers(0, MAX_FIELDS_BYTES + 1) | st.sampled_from([2**31, 2**32 - 1])
HEADERS = st.builds(struct.Struct("<II").pack, SIZES, SIZES)
VALID_FRAMES = st.builds(
    lambda fields, chunk: struct.pack("<II", len(fields), len(chunk)) + fields + chunk,
    st.binary(max_size=MAX_FIELDS_BYTES),
    st.binary(max_size=60),
)


@given(parts=st.lists(VALID_FRAMES | HEADERS | st.binary(max_size=30), max_size=8), read_size=st.integers(1, 100))
def test_receive_frame_any_bytes_in_any_pieces_matches_reference_parser(parts, read_size):
    data = b"".join(parts)
    with create_socket_pair() as (sender, receiver):
        collector, is_too_large = FrameCollector(FrameSocket(receiver, MAX_FIELDS_BYTES)), False
        try:
            for start in range(0, len(data), read_size):
                sender.sendall(data[start : start + read_size])
                collector.read_available()
        except optstep.ResourceExhausted:
            is_too_large = True
        assert (collector.frames, is_too_large) == parse_all(data)
        if not is_too_large:
            sender.close()
            with pytest.raises(ConnectionClosed):
                collector.read_available()


def start_tls(first, second, first_key, second_key):
    ends = TlsSocket(first, first_key, server_side=False), TlsSocket(second, second_key, server_side=True)
    operations = [end.run_handshake() for end in ends]
    while operations:
        operations = [operation for operation in operations if next(operation, None)]
    return ends


@pytest.mark.parametrize("uses_tls", [False, True])
def test_flush_partial_sends_of_any_arrays_deliver_every_byte(uses_tls):
    random = np.random.default_rng(0)
    arrays = [
        np.array(1.5),
        np.zeros((0, 3)),
        *random.standard_normal((2500, 3, 5), np.float32),  # More buffers than one system call takes.
        random.standard_normal(300_001).astype(bfloat16),
        np.array([True]),
    ]
    chunk = b"".join(array.tobytes() for array in arrays)
    frames = [Frame(b"f" * 300_000, arrays, len(chunk)), Frame(b""), Frame(b"last", arrays[:1], 8)]
    with create_socket_pair() as ends:
        sender, receiver = map(FrameSocket, start_tls(*ends, b"k" * 32, b"k" * 32) if uses_tls else ends)
        collector = FrameCollector(receiver)
        for frame in frames:
            sender.queue_frame(frame)
            while not sender.flush():
                collector.read_available()
        collector.read_available()
    assert collector.frames == [(b"f" * 300_000, chunk), (b"", b""), (b"last", chunk[:8])]


def test_tls_handshake_different_keys_fails():
    with create_socket_pair() as ends, pytest.raises(OSError, match="SSL"):
        start_tls(*ends, b"k" * 32, b"x" * 32)
