"""Memory that the server shares with clients on its own host.

gRPC cannot carry a file descriptor, so the stream returns a single-use ticket. The client sends the ticket to a second
Unix socket, and receives the region's file descriptor there.
"""

import asyncio
import contextlib
import mmap
import secrets
import socket
from pathlib import Path

import numpy as np

from optstep.protocol.shared_memory import TICKET_BYTES, get_shared_memory_socket_path
from optstep.system.memory_map import create_memory_file
from optstep_server.rpc.transport.transfer_budget import TransferBudget
from optstep_server.system.sockets import create_unix_listener

_TICKET_TIMEOUT_SECONDS = 10.0


class Region:
    def __init__(self, nbytes: int) -> None:
        self.ticket = secrets.token_hex(TICKET_BYTES // 2)
        self.file = create_memory_file(nbytes)
        self.memory = np.frombuffer(mmap.mmap(self.file.fileno(), nbytes), np.uint8)


class RegionAllocator:
    """Allocates shared memory regions. They are subtracted from the transfer budget, up to half of it in total."""

    def __init__(self, budget: TransferBudget) -> None:
        self._budget, self._available_bytes = budget, budget.limit // 2
        self._regions_by_ticket: dict[bytes, Region] = {}
        self._listener: socket.socket | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def listen(self, address: str) -> None:
        """Enable shared memory if `address` is a Unix socket and the system supports it. Otherwise calls use chunks."""
        path = get_shared_memory_socket_path(address)
        if path is None or (listener := create_unix_listener(path)) is None:
            return
        asyncio.get_running_loop().add_reader(listener, self._accept_connection, listener)
        self._listener = listener

    def close(self) -> None:
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            Path(self._listener.getsockname()).unlink(missing_ok=True)
            self._listener.close()

    def allocate(self, nbytes: int) -> Region | None:
        """Return None if shared memory is disabled, or if `nbytes` is zero or unavailable."""
        if not self._listener or not 0 < nbytes <= self._available_bytes:
            return None
        try:
            region = Region(nbytes)
        except OSError:
            return None
        self._regions_by_ticket[region.ticket.encode()] = region
        self._charge_budget(nbytes)
        return region

    def free(self, region: Region) -> None:
        self._regions_by_ticket.pop(region.ticket.encode(), None)
        region.file.close()
        self._charge_budget(-len(region.memory))

    def _charge_budget(self, nbytes: int) -> None:
        self._available_bytes -= nbytes
        self._budget.limit -= nbytes

    def _accept_connection(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            self._tasks.add(task := asyncio.create_task(self._send_file_descriptor(listener.accept()[0])))
            task.add_done_callback(self._tasks.discard)

    async def _send_file_descriptor(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.setblocking(False)
            ticket = await asyncio.wait_for(
                asyncio.get_running_loop().sock_recv(connection, TICKET_BYTES), _TICKET_TIMEOUT_SECONDS
            )
            if region := self._regions_by_ticket.pop(ticket, None):
                with region.file:
                    socket.send_fds(connection, [b"\1"], [region.file.fileno()])
