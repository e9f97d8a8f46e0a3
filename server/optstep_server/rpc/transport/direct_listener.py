"""The data port: issues tickets to authenticated streams, and accepts the direct connections that redeem them."""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from optstep.protocol import handshake
from optstep.protocol.address import split_host_port
from optstep.system.sockets import SocketWaiter
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.rpc.transport.connection import DirectConnection
from optstep_server.system.sockets import (
    build_listen_error,
    create_tcp_listeners,
    create_unix_listener,
)

TICKET_TIMEOUT = 10.0
# Beyond this many, the oldest handshake is aborted, so that idle peers can neither use up descriptors nor block others.
MAX_PENDING_HANDSHAKES = 1024
_ACCEPT_RETRY_SECONDS = 0.1


class Ticket:
    """One stream's permission to open a direct connection.

    Attributes:
        connection: The connection, once its handshake has succeeded.
        is_revoked: Whether the stream has ended.
    """

    def __init__(self, message: pb.DirectConnectionTicket, expiry_time: float) -> None:
        self.message, self.expiry_time = message, expiry_time
        self.connection: DirectConnection | None = None
        self.is_revoked = False


class DirectListener:
    """Issues no tickets until `listen` is called.

    Attributes:
        port: The bound TCP port, or None.
        clock: Times the expiry of tickets.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.port: int | None = None
        self._tickets: dict[bytes, Ticket] = {}  # Those that have not been presented, by ID.
        self._accept_tasks: list[asyncio.Task[None]] = []
        self._handshake_tasks: dict[asyncio.Task[None], None] = {}  # An ordered set.
        self._cleanup = contextlib.ExitStack()
        self._requires_tls = False
        self._required_grpc_port: int | None = None

    def listen(self, grpc_address: str, port: int, *, requires_tls: bool) -> None:
        """Listen on the host of the bound `grpc_address` at `port`, or at a free port for 0, or beside its socket."""
        self._requires_tls = requires_tls
        if grpc_address.startswith("unix:"):
            path = handshake.get_data_socket_path(grpc_address)
            listeners = [listener] if (listener := create_unix_listener(path)) else []
            if listeners:
                self._cleanup.callback(Path(path).unlink, missing_ok=True)
        else:
            host, grpc_port = split_host_port(grpc_address)
            try:
                listeners = create_tcp_listeners(host, port)
            except OSError as error:
                raise build_listen_error(f"the data port {port} (--data-port)", error) from None
            self.port = listeners[0].getsockname()[1]
            # Nothing forwards a port that was chosen at random, and a client should not bypass its proxy or tunnel.
            self._required_grpc_port = None if port else grpc_port
        for listener in listeners:
            self._cleanup.enter_context(listener)
            self._accept_tasks.append(asyncio.create_task(self._accept_connections(listener)))

    async def close(self) -> None:
        """Stop accepting connections. Those that streams own stay open."""
        tasks, self._accept_tasks = [*self._accept_tasks, *self._handshake_tasks], []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._cleanup.close()

    def issue_ticket(self, metadata: Iterable[tuple[str, Any]]) -> Ticket | None:
        """Return a ticket for the authenticated stream with request `metadata`, if it asks for one and can use it."""
        encoded_request = dict(metadata).get(handshake.REQUEST_HEADER)
        if encoded_request is None or not self._accept_tasks:
            return None
        request = pb.DirectConnectionRequest.FromString(encoded_request)
        if self._required_grpc_port not in (None, request.grpc_port):
            return None
        message = pb.DirectConnectionTicket(
            port=self.port or 0,
            id=secrets.token_bytes(handshake.TICKET_ID_BYTES),
            key=secrets.token_bytes(handshake.TICKET_KEY_BYTES),
            tls=request.tls or self._requires_tls,
        )
        ticket = self._tickets[message.id] = Ticket(message, self.clock() + TICKET_TIMEOUT)
        return ticket

    def revoke_ticket(self, ticket: Ticket) -> None:
        """Invalidate `ticket`, and close its connection."""
        self._tickets.pop(ticket.message.id, None)
        ticket.is_revoked = True
        if ticket.connection:
            ticket.connection.close()

    async def _accept_connections(self, listener: socket.socket) -> None:
        while True:
            try:
                raw_socket, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Such as the limit on open files.
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            if len(self._handshake_tasks) >= MAX_PENDING_HANDSHAKES:
                oldest_task = next(iter(self._handshake_tasks))
                del self._handshake_tasks[oldest_task]
                oldest_task.cancel()
            # An eager task owns the socket before it can be cancelled.
            task = asyncio.create_task(self._authenticate(raw_socket), eager_start=True)
            self._handshake_tasks[task] = None
            task.add_done_callback(lambda done_task: self._handshake_tasks.pop(done_task, None))
            await asyncio.sleep(0)

    async def _authenticate(self, raw_socket: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            cleanup.enter_context(raw_socket)
            waiter = SocketWaiter(raw_socket)
            cleanup.callback(waiter.unregister)
            if raw_socket.family != socket.AF_UNIX:
                raw_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(handshake.HANDSHAKE_TIMEOUT):
                ticket = self._tickets.pop(await waiter.run(handshake.receive_ticket_id(raw_socket)), None)
                if ticket is None or self.clock() > ticket.expiry_time:
                    return
                connection = await waiter.run(handshake.authenticate_client(raw_socket, ticket.message))
            if not ticket.is_revoked:
                cleanup.pop_all()
                waiter.unregister()
                ticket.connection = DirectConnection(raw_socket, connection)
