"""The handshake that binds a direct connection to the authenticated Exchange stream that issued its ticket.

1. The client sends the ticket's ID, which is not secret.
2. If the ticket requires TLS, both sides start it, with a key derived from the ticket's.
3. The server sends its proof that it has the ticket's key.
4. The client sends its own proof.
5. The server sends one byte, once the stream can use the connection.
"""

import hmac
import socket

from optstep.protocol.tls_socket import TlsSocket
from optstep.system.sockets import READABLE, SEND_FLAGS, WRITABLE, SocketOperation
from optstep.v1 import optimizer_pb2 as pb

# A stream's request metadata with a `DirectConnectionRequest`, and its response metadata with the ticket.
REQUEST_HEADER, TICKET_HEADER = "optstep-direct-request-bin", "optstep-direct-ticket-bin"
TICKET_ID_BYTES, TICKET_KEY_BYTES = 16, 32
HANDSHAKE_TIMEOUT = 5.0
# The last message on the gRPC stream before calls move to the direct connection.
SWITCH_MESSAGE = pb.ExchangeRequest(use_direct_connection=True).SerializeToString()

_ACKNOWLEDGEMENT = b"\1"

type Connection = socket.socket | TlsSocket


def get_data_socket_path(address: str) -> str:
    """Return the socket on which the server at the "unix:PATH" `address` accepts direct connections."""
    return address.removeprefix("unix:").removeprefix("//") + ".data"


def authenticate_to_server(raw_socket: socket.socket, ticket: pb.DirectConnectionTicket) -> SocketOperation[Connection]:
    """Run the client's side. Return the connection for frames, or raise OSError."""
    yield from _send(raw_socket, ticket.id)
    connection = yield from _start_encryption(raw_socket, ticket, server_side=False)
    yield from _expect(connection, _derive_secret(ticket, b"server"))
    yield from _send(connection, _derive_secret(ticket, b"client"))
    yield from _expect(connection, _ACKNOWLEDGEMENT)
    return connection


def receive_ticket_id(raw_socket: socket.socket) -> SocketOperation[bytes]:
    """Run the server's side of step 1."""
    return _receive(raw_socket, TICKET_ID_BYTES)


def authenticate_client(raw_socket: socket.socket, ticket: pb.DirectConnectionTicket) -> SocketOperation[Connection]:
    """Run the rest of the server's side. Return the connection for frames, or raise OSError."""
    connection = yield from _start_encryption(raw_socket, ticket, server_side=True)
    yield from _send(connection, _derive_secret(ticket, b"server"))
    yield from _expect(connection, _derive_secret(ticket, b"client"))
    yield from _send(connection, _ACKNOWLEDGEMENT)
    return connection


def _derive_secret(ticket: pb.DirectConnectionTicket, purpose: bytes) -> bytes:
    return hmac.digest(ticket.key, purpose, "sha256")


def _start_encryption(
    raw_socket: socket.socket, ticket: pb.DirectConnectionTicket, *, server_side: bool
) -> SocketOperation[Connection]:
    if not ticket.tls:
        return raw_socket
    connection = TlsSocket(raw_socket, _derive_secret(ticket, b"tls"), server_side=server_side)
    yield from connection.run_handshake()
    return connection


def _send(connection: Connection, data: bytes) -> SocketOperation[None]:
    while data:
        try:
            data = data[connection.sendmsg([data], (), SEND_FLAGS) :]
        except BlockingIOError:
            yield WRITABLE


def _receive(connection: Connection, size: int) -> SocketOperation[bytes]:
    data = b""
    while len(data) < size:
        try:
            received = connection.recv(size - len(data))
        except BlockingIOError:
            yield READABLE
            continue
        if not received:
            raise ConnectionResetError("the peer closed the connection")
        data += received
    return data


def _expect(connection: Connection, expected: bytes) -> SocketOperation[None]:
    if not hmac.compare_digest((yield from _receive(connection, len(expected))), expected):
        raise PermissionError("the peer does not have the ticket's key")
