"""TLS with a pre-shared key, on a non-blocking socket.

`ssl.SSLSocket` has no `sendmsg`, and makes system calls for each record of 16 KiB. This class encrypts in memory, and
makes one for many records.
"""

import socket
import ssl
from collections.abc import Sequence
from typing import Any

from optstep.system.sockets import READABLE, SEND_FLAGS, WRITABLE, SocketOperation

# With a pre-shared key, OpenSSL's TLS 1.3 selects ChaCha20, which takes 2.4 times as long, and Python 3.14 cannot
# change that. This TLS 1.2 suite needs no key exchange for forward secrecy: each key is random and is used once.
_CIPHER = "PSK-AES128-GCM-SHA256"
_BATCH_BYTES = 256 * 1024  # The ciphertext of a batch stays in the CPU cache.


def _create_context(key: bytes, *, server_side: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    context.set_ciphers(_CIPHER)
    if server_side:
        context.set_psk_server_callback(lambda _identity: key)
    else:
        context.check_hostname = False  # The only permitted cipher suite has no certificates.
        context.set_psk_client_callback(lambda _hint: ("optstep", key))
    return context


class TlsSocket:
    """Encrypts `connection` with `key`. After `run_handshake`, its methods behave as those of a non-blocking socket."""

    def __init__(self, connection: socket.socket, key: bytes, *, server_side: bool) -> None:
        self._connection = connection
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _create_context(key, server_side=server_side).wrap_bio(self._incoming, self._outgoing, server_side)
        self._unsent_ciphertext = memoryview(b"")
        self._batch_plaintext_bytes = 0

    def run_handshake(self) -> SocketOperation[None]:
        """Run the TLS handshake, which fails unless the peer has the same key."""
        is_complete = False
        while not is_complete:
            try:
                self._tls.do_handshake()
                is_complete = True
            except ssl.SSLWantReadError:
                pass
            self._unsent_ciphertext = memoryview(self._outgoing.read())
            while self._unsent_ciphertext:
                try:
                    self._send_ciphertext()
                except BlockingIOError:
                    yield WRITABLE
            if not is_complete:
                try:
                    self._receive_ciphertext()
                except BlockingIOError:
                    yield READABLE

    def sendmsg(self, buffers: Sequence[Any], _ancillary_data: object = (), _flags: int = 0) -> int:
        """Send a prefix of `buffers`, and return its size. After BlockingIOError, call this with the same buffers."""
        if not self._unsent_ciphertext:
            self._batch_plaintext_bytes = self._tls.write(_gather_batch(buffers))
            self._unsent_ciphertext = memoryview(self._outgoing.read())
        self._send_ciphertext()
        return self._batch_plaintext_bytes

    def recv(self, size: int) -> bytes:
        while True:
            try:
                return self._tls.read(size)
            except ssl.SSLWantReadError:
                self._receive_ciphertext()

    def recv_into(self, buffer: Any) -> int:
        view, read, offset = memoryview(buffer), self._tls.read, 0
        while offset < len(view):
            try:
                record_bytes: int = read(len(view) - offset, view[offset:])  # type: ignore[assignment]
            except ssl.SSLWantReadError:
                if offset:
                    break
                self._receive_ciphertext()
                continue
            if not record_bytes:
                break
            offset += record_bytes
        return offset

    def _send_ciphertext(self) -> None:
        while self._unsent_ciphertext:
            sent_bytes = self._connection.send(self._unsent_ciphertext, SEND_FLAGS)
            self._unsent_ciphertext = self._unsent_ciphertext[sent_bytes:]
        self._unsent_ciphertext = memoryview(b"")  # An empty slice would keep the batch in memory.

    def _receive_ciphertext(self) -> None:
        if not (ciphertext := self._connection.recv(_BATCH_BYTES)):
            raise ConnectionResetError("the peer closed the connection")
        self._incoming.write(ciphertext)


def _gather_batch(buffers: Sequence[Any]) -> Any:
    """Return up to `_BATCH_BYTES` from the start of `buffers`, which are bytes or row-major arrays."""
    parts, free_bytes = [], _BATCH_BYTES
    for buffer in buffers:
        size = len(buffer) if type(buffer) is bytes else buffer.nbytes
        if size >= free_bytes:
            parts.append((buffer if type(buffer) is bytes else buffer.reshape(-1).view("u1"))[:free_bytes])
            break
        parts.append(buffer)
        free_bytes -= size
    return parts[0] if len(parts) == 1 else b"".join(parts)
