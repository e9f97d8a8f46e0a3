"""Waiting for non-blocking sockets, on a thread or on an event loop.

A `SocketOperation` is a generator that does non-blocking I/O on one socket, and yields the events that it waits for. So
blocking and asyncio code share it.
"""

import asyncio
import select
import socket
import time
from collections.abc import Generator

READABLE, WRITABLE = 1, 4  # POLLIN and POLLOUT. An operation yields 0 to let other tasks run, without waiting.
# The host program may have restored the default action of SIGPIPE, which ends the process.
SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)

type SocketOperation[T] = Generator[int, None, T]


def run_until_complete[T](connection: socket.socket, operation: SocketOperation[T], timeout: float | None = None) -> T:
    """Run `operation` to its end, and return its result. Raise TimeoutError after `timeout` seconds."""
    poller, deadline = select.poll(), None if timeout is None else time.monotonic() + timeout
    try:
        while True:
            if events := next(operation):
                poller.register(connection, events)
                if not poller.poll(deadline and 1000 * max(deadline - time.monotonic(), 0)):
                    raise TimeoutError
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


class SocketWaiter:
    """Waits for `connection` on the running event loop. One task may wait to read while another waits to write.

    The socket stays registered for reading between waits, which saves two system calls for each.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._descriptor = connection.fileno()
        self._loop = asyncio.get_running_loop()
        self._futures: dict[int, asyncio.Future[None]] = {}  # By event, for those that are registered.

    async def wait(self, events: int) -> None:
        """Wait until one of `events` may have occurred."""
        if not events:
            await asyncio.sleep(0)
            return
        future = self._loop.create_future()
        if events & READABLE:
            if READABLE not in self._futures:
                self._loop.add_reader(self._descriptor, self._handle_readable)
            self._futures[READABLE] = future
        if events & WRITABLE:
            if WRITABLE not in self._futures:
                self._loop.add_writer(self._descriptor, self._handle_writable)
            self._futures[WRITABLE] = future
        await future

    async def run[T](self, operation: SocketOperation[T]) -> T:
        """Run `operation` to its end, and return its result."""
        try:
            while True:
                await self.wait(next(operation))
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def _handle_readable(self) -> None:
        if (future := self._futures[READABLE]).done():
            del self._futures[READABLE]
            self._loop.remove_reader(self._descriptor)
        else:
            future.set_result(None)

    def _handle_writable(self) -> None:
        self._loop.remove_writer(self._descriptor)
        if not (future := self._futures.pop(WRITABLE)).done():
            future.set_result(None)

    def unregister(self) -> None:
        """Stop watching the socket. Call this before closing it, when no task is waiting."""
        if self._futures.pop(READABLE, None):
            self._loop.remove_reader(self._descriptor)
        if self._futures.pop(WRITABLE, None):
            self._loop.remove_writer(self._descriptor)
