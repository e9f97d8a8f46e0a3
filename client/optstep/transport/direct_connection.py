"""The client's end of a stream's direct connection, which both drivers use.

The gRPC stream stays open beside it. That stream carries the status of a failed call, and its keepalive detects a hung
server, so the direct connection needs neither.
"""

import contextlib
import socket
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from optstep.errors import Error, Unavailable
from optstep.protocol import handshake
from optstep.protocol.address import split_host_port
from optstep.protocol.frame_socket import ConnectionClosed, FrameSocket
from optstep.protocol.framing import Frame
from optstep.protocol.status import DIRECT_CONNECTION_FAILED
from optstep.rpc.attempt import Attempt
from optstep.rpc.call import Messages
from optstep.rpc.endpoint import Endpoint
from optstep.system.sockets import READABLE, WRITABLE, SocketOperation, run_until_complete
from optstep.system.threads import Job
from optstep.v1 import optimizer_pb2 as pb

# After the direct connection has closed, a call waits this many seconds for the gRPC stream's status.
STATUS_TIMEOUT = 2.0
# These detect a path that drops this connection's packets but not gRPC's, and keep a NAT's mapping alive.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 15_000}


class DirectConnection:
    """An authenticated `connection`, which is `raw_socket` or its TLS wrapper. It closes when it is released."""

    def __init__(self, raw_socket: socket.socket, connection: handshake.Connection) -> None:
        self.raw_socket, self._frames = raw_socket, FrameSocket(connection)
        self._messages: Messages = iter(())
        self._next_message: Frame | None = None
        # Only the last reference closes the descriptor, so `shut_down` on another thread cannot hit a reused one.
        weakref.finalize(self, raw_socket.close)

    def send(self, messages: Messages) -> None:
        """Queue `messages`, which `run_attempt` sends. All earlier messages must have been sent."""
        self._messages, self._next_message = messages, next(messages)

    def run_attempt(self, attempt: Attempt) -> SocketOperation[None]:
        """Send the queued messages while receiving the reply of `attempt`. It can raise `ConnectionClosed`."""
        frames, may_have_input = self._frames, False
        buffer: memoryview | None = None  # The part of the current chunk that has not arrived.
        while True:
            send_event = self._send_next_frame()
            yield 0 if may_have_input else READABLE | send_event
            if buffer is not None:
                received_bytes = frames.receive_into(buffer)
                may_have_input = received_bytes > 0
            elif start := frames.receive_frame():
                buffer, received_bytes = attempt.begin_message(start.fields, start.chunk_size), len(start.chunk_prefix)
                buffer[:received_bytes], may_have_input = start.chunk_prefix, True
            else:
                may_have_input = False
                continue
            if not (buffer := buffer[received_bytes:]):
                if attempt.end_message():
                    return
                buffer = None

    def _send_next_frame(self) -> int:
        """Send up to one frame. Return WRITABLE if more remains to be sent, and 0 otherwise."""
        if not self._frames.flush():
            return WRITABLE
        if self._next_message is None:
            return 0
        self._frames.queue_frame(self._next_message)
        is_flushed, self._next_message = self._frames.flush(), next(self._messages, None)
        return 0 if is_flushed and self._next_message is None else WRITABLE

    def shut_down(self) -> None:
        """Make `run_attempt` raise, and send nothing more. Any thread may call this."""
        with contextlib.suppress(OSError):
            self.raw_socket.shutdown(socket.SHUT_RDWR)


class DirectConnector:
    """Opens the direct connection of one stream to `endpoint`, on a thread, so that no call depends on it.

    Attributes:
        metadata: The stream's request metadata, which asks for a ticket if the endpoint's policy allows that.
        connection: The connection, once the handshake has succeeded.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._policy = endpoint, endpoint.direct_policy
        self._is_postponed = not self._policy.should_connect
        self.metadata = endpoint.metadata if self._is_postponed else (*endpoint.metadata, _build_request(endpoint))
        self.connection: DirectConnection | None = None
        self._is_shut_down = False

    @property
    def should_reopen_stream(self) -> bool:
        """Whether this stream has no connection because of a failure, and a new stream may try again."""
        return self._is_postponed and self._policy.should_connect

    def start(self, headers: Iterable[tuple[str, Any]], on_done: Callable[[], object]) -> bool:
        """If the stream's `headers` hold a ticket, return True, and call `on_done` when the handshake ends."""
        if (encoded_ticket := dict(headers).get(handshake.TICKET_HEADER)) is None:
            return False
        ticket = pb.DirectConnectionTicket.FromString(encoded_ticket)
        ticket.tls |= self._endpoint.credentials is not None  # Whatever the ticket says, TLS is never downgraded.
        Job(lambda: self._connect(ticket, on_done))
        return True

    def _connect(self, ticket: pb.DirectConnectionTicket, on_done: Callable[[], object]) -> None:
        start_time = self._policy.clock()
        self.connection = _open_connection(self._endpoint.address, ticket)
        if self.connection:
            self._policy.record_connection(self._policy.clock() - start_time)
        elif not self._is_shut_down:  # The server withdraws the ticket of a stream that has ended.
            self._policy.record_unreachable()
            self._is_postponed = True
        if self._is_shut_down:
            self.shut_down()
        on_done()

    def build_connection_error(self, stream_error: Error | None, cause: ConnectionClosed) -> Error:
        """Return the error of a call whose connection closed. `stream_error` is the stream's status, if any."""
        if stream_error is None or stream_error.reason == DIRECT_CONNECTION_FAILED:
            self._policy.record_call(broke=True)
        elif stream_error.reason != "STOPPING":  # That status can follow a reply which was then lost.
            return stream_error
        return Unavailable(f"the direct connection closed: {cause}", "CONNECTION_FAILED", may_have_applied=True)

    def handle_stream_end(self, stream_error: Error) -> None:
        """Interrupt a call in progress, unless the server itself ended the stream: then a reply may be in transit."""
        if stream_error.reason != "STOPPING":
            self.shut_down()

    def shut_down(self) -> None:
        """Shut down the connection, now or as soon as it is open. Any thread may call this."""
        self._is_shut_down = True
        if connection := self.connection:
            connection.shut_down()


def _build_request(endpoint: Endpoint) -> tuple[str, bytes]:
    port = 0 if endpoint.address.startswith("unix:") else split_host_port(endpoint.address)[1]
    request = pb.DirectConnectionRequest(grpc_port=port, tls=endpoint.credentials is not None)
    return handshake.REQUEST_HEADER, request.SerializeToString()


def _resolve_data_addresses(address: str, port: int) -> list[tuple[socket.AddressFamily, Any]]:
    """Return the data port on the host that gRPC connected to. The server cannot name another host."""
    if address.startswith("unix:"):
        return [(socket.AF_UNIX, handshake.get_data_socket_path(address))]
    host, _ = split_host_port(address)
    return [(info[0], info[4]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]


def _open_connection(address: str, ticket: pb.DirectConnectionTicket) -> DirectConnection | None:
    """Return a connection to the first of the host's addresses at which the handshake succeeds, or None."""
    with contextlib.suppress(OSError, OverflowError, UnicodeError):
        for family, socket_address in _resolve_data_addresses(address, ticket.port):
            with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                raw_socket = cleanup.enter_context(socket.socket(family))
                if family != socket.AF_UNIX:
                    _set_tcp_options(raw_socket)
                raw_socket.settimeout(handshake.HANDSHAKE_TIMEOUT)
                raw_socket.connect(socket_address)
                raw_socket.setblocking(False)
                operation = handshake.authenticate_to_server(raw_socket, ticket)
                connection = run_until_complete(raw_socket, operation, handshake.HANDSHAKE_TIMEOUT)
                cleanup.pop_all()
                return DirectConnection(raw_socket, connection)
    return None


def _set_tcp_options(raw_socket: socket.socket) -> None:
    raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if option := getattr(socket, name, None):
            raw_socket.setsockopt(socket.IPPROTO_TCP, option, value)
