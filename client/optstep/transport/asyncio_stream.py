"""An Exchange stream of the asyncio client."""

import asyncio
import contextlib
from typing import Any

import grpc

from optstep.errors import Error, Unavailable
from optstep.protocol import framing, handshake, status
from optstep.protocol.frame_socket import ConnectionClosed
from optstep.rpc.attempt import Attempt, StreamState
from optstep.rpc.call import Call, Messages
from optstep.rpc.retry import ServerLink
from optstep.system.allocator import raise_mmap_threshold
from optstep.system.sockets import SocketWaiter
from optstep.transport.asyncio_threads import call_in_thread, copy_tensors
from optstep.transport.direct_connection import STATUS_TIMEOUT, DirectConnection, DirectConnector
from optstep.transport.grpc_stream import Status


class _Sender:
    """Writes gRPC messages in a separate task, so that the reply is received while the request is sent.

    Attributes:
        is_truncated: Whether a write failed before the request's last message, so that the request cannot apply.
    """

    def __init__(self, grpc_call: Any) -> None:
        self._grpc_call = grpc_call
        self._task: asyncio.Task[None] | None = None
        self.is_truncated = False

    def send(self, messages: Messages) -> None:
        self._task = asyncio.create_task(self._write_messages(self._task, messages))

    async def _write_messages(self, previous_task: asyncio.Task[None] | None, messages: Messages) -> None:
        if previous_task:
            await previous_task
        try:
            for message in messages:
                await self._grpc_call.write(message.serialize())
        except grpc.aio.BaseError, asyncio.InvalidStateError:
            # The reader reports the status. grpcio may have replaced the server's with INTERNAL, and then the retry
            # gets the server's: on a new stream, an upload waits for the server to accept its request.
            self.is_truncated = next(messages, None) is not None

    async def flush(self) -> None:
        task, self._task = self._task, None
        if task:
            await task

    def cancel(self) -> None:
        # Drop the task, since a cancelled task's traceback refers to this object and to the request's arrays.
        task, self._task = self._task, None
        if task:
            task.cancel()


async def _wait_for_end(grpc_call: Any, *, sent: bool) -> Error:
    end = Status(await grpc_call.code(), await grpc_call.details(), tuple(await grpc_call.trailing_metadata() or ()))
    return status.from_status(end, sent=sent)


async def _watch_stream(grpc_call: Any, connector: DirectConnector) -> None:
    connector.handle_stream_end(await _wait_for_end(grpc_call, sent=True))


def _close_stream(grpc_call: Any, connector: DirectConnector, waiter: SocketWaiter | None) -> None:
    connector.shut_down()
    if waiter:
        waiter.unregister()
    grpc_call.cancel()


class AsyncioStream:
    """A full-duplex stream that is reused between calls. It moves to a direct connection as soon as one is open."""

    def __init__(self, channel: Any, link: ServerLink) -> None:
        self.connector, self._policy = DirectConnector(link.endpoint), link.endpoint.direct_policy
        self._loop = asyncio.get_running_loop()
        self._direct: DirectConnection | None = None
        self._waiter: SocketWaiter | None = None
        self._watcher: asyncio.Task[None]
        self._grpc_call = channel.stream_stream(framing.EXCHANGE_METHOD)(metadata=self.connector.metadata)
        self._sender = _Sender(self._grpc_call)
        self.state = StreamState(link, self._sender.send)

    def close(self) -> None:
        self._sender.cancel()
        _close_stream(self._grpc_call, self.connector, self._waiter)

    def __del__(self) -> None:
        # gRPC's own tasks would keep the call, and any shared memory, alive.
        with contextlib.suppress(RuntimeError, AttributeError):  # The loop or the channel is closed.
            self._loop.call_soon_threadsafe(_close_stream, self._grpc_call, self.connector, self._waiter)

    async def run_attempt(self, call: Call) -> Attempt:
        """Send `call` and receive its reply, which the caller must then deliver."""
        try:
            return await self._run_attempt(call)
        except asyncio.CancelledError:
            # gRPC also raises this when the channel closes, although the task was not cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        raise Unavailable("the stream ended", "CONNECTION_FAILED", may_have_applied=self.state.is_established)

    async def _run_attempt(self, call: Call) -> Attempt:
        state = self.state
        if not state.is_established:
            await self._establish()
        if not self._direct and (connection := self.connector.connection):
            await self._switch_connection(connection)
        if self._grpc_call.done() or not state.is_established:
            raise await _wait_for_end(self._grpc_call, sent=False)
        if setup := state.data_plane_selector.get_setup(call):
            await self._run_attempt(setup.call)
            await call_in_thread(setup.finish)
        attempt = Attempt(call, state)
        await copy_tensors(call, attempt.data_plane.stage_request)
        attempt.send_request()
        await (self._receive_directly(attempt) if self._direct else self._receive_from_grpc(call, attempt))
        return attempt

    async def _establish(self) -> None:
        self.state.handle_headers(headers := await self._grpc_call.initial_metadata() or ())
        loop, is_done = self._loop, asyncio.Event()

        def notify_loop() -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(is_done.set)

        if self.connector.start(headers, notify_loop):
            try:
                await asyncio.wait_for(is_done.wait(), self._policy.connect_wait)
            except TimeoutError:
                self._policy.record_expired_wait()

    async def _switch_connection(self, connection: DirectConnection) -> None:
        self._direct, self._waiter = connection, SocketWaiter(connection.raw_socket)
        self.state.use_direct_connection(connection.send)
        self._watcher = asyncio.create_task(_watch_stream(self._grpc_call, self.connector))
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The stream has ended.
            await self._grpc_call.write(handshake.SWITCH_MESSAGE)

    async def _receive_from_grpc(self, call: Call, attempt: Attempt) -> None:
        if call.nbytes > framing.SMALL_CALL_BYTES:
            raise_mmap_threshold()
        with contextlib.suppress(grpc.aio.AioRpcError):
            while (message := await self._grpc_call.read()) is not grpc.aio.EOF:
                if attempt.handle_message(message):
                    await self._sender.flush()
                    return
        raise await _wait_for_end(self._grpc_call, sent=not self._sender.is_truncated)

    async def _receive_directly(self, attempt: Attempt) -> None:
        assert self._direct
        assert self._waiter
        try:
            await self._waiter.run(self._direct.run_attempt(attempt))
        except ConnectionClosed as closed:
            has_ended, _ = await asyncio.wait([self._watcher], timeout=STATUS_TIMEOUT)
            stream_error = await _wait_for_end(self._grpc_call, sent=True) if has_ended else None
            raise self.connector.build_connection_error(stream_error, closed) from None
        self._policy.record_call(broke=False)
