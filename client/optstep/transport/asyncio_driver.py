"""The driver of `optstep.aio.Client`, which waits on the event loop."""

import asyncio
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import grpc

from optstep.errors import Error
from optstep.protocol.address import StrPath
from optstep.protocol.credentials import TLS
from optstep.rpc.call import BlockingCall, Call, ConcurrentCalls, ConnectionState, Operation
from optstep.rpc.endpoint import Endpoint
from optstep.rpc.retry import ServerLink, build_timeout_error
from optstep.sharding.cluster import Cluster
from optstep.system.tracebacks import detach_frames
from optstep.transport.asyncio_stream import AsyncioStream
from optstep.transport.asyncio_threads import call_in_thread, copy_tensors, execute_in_thread, is_large
from optstep.transport.driver import Driver
from optstep.transport.stream_pool import StreamCheckout


class LazyTlsEndpoint(Endpoint):
    """An `Endpoint`, with the same arguments, whose PEM files the driver reads later in a thread, by calling `load`."""

    def __init__(
        self,
        address: str,
        token: str | None,
        tls: TLS | StrPath,
        timeout: float | None,
        insecure: bool,
        data_plane: bool,
    ) -> None:
        super().__init__(address, token, True, timeout, insecure, data_plane)
        self._create_endpoint = functools.partial(Endpoint, address, token, tls, timeout, insecure, data_plane)

    def load(self) -> Endpoint:
        """Read the PEM files, and return an endpoint that uses them."""
        return self._create_endpoint()


class _Connection:
    """The channels and idle streams of one server. Each attempt has exclusive use of a stream."""

    def __init__(self, link: ServerLink) -> None:
        self._link, self._endpoint = link, link.endpoint
        self._channels: dict[bool, Any] = {}  # Keyed by `slow_link`.
        self._idle_streams: list[AsyncioStream] = []

    async def load_credentials(self) -> None:
        if isinstance(self._endpoint, LazyTlsEndpoint):
            self._endpoint = await call_in_thread(self._endpoint.load)

    async def run_attempt(self, call: Call) -> str:
        if not self._channels:
            await self.load_credentials()
        with StreamCheckout(self._link, call, self._idle_streams, self._open_stream) as stream:
            try:
                async with asyncio.timeout(call.deadline - time.monotonic()):
                    attempt = await stream.run_attempt(call)
            except TimeoutError:
                raise build_timeout_error(call, sent=stream.state.is_established) from None
            # This is outside the timeout, which must not fail a step whose `out` arrays have been written.
            await copy_tensors(call, attempt.data_plane.deliver_reply)
            return attempt.transport

    def _open_stream(self, slow_link: bool) -> AsyncioStream:
        # A channel is bound to the event loop that creates it, so it is created on first use.
        endpoint = self._endpoint
        if slow_link not in self._channels:
            self._channels[slow_link] = endpoint.create_channel(grpc.aio, slow_link=slow_link)
        return AsyncioStream(self._channels[slow_link], self._link)

    async def close(self) -> None:
        while self._idle_streams:
            self._idle_streams.pop().close()
        for channel in list(self._channels.values()):
            await channel.close()


class AsyncioDriver(Driver):
    """Runs operations on the servers of `cluster`, on the event loop. `wrap_result` is as for `Driver`."""

    def __init__(self, cluster: Cluster, wrap_result: Callable[[Any, AsyncioDriver], Any]) -> None:
        super().__init__(wrap_result)
        self._cluster = cluster
        self._connections: dict[ConnectionState, _Connection] = {
            link: _Connection(link) for link in cluster.server_links
        }

    async def run[T](self, operation: Operation[T]) -> T:
        """Run `operation` to its end, and return its wrapped result."""
        outer_error = sys.exception()
        try:
            result = await self._run_actions(operation)
        except (Error, asyncio.CancelledError) as error:
            self._prepare_error(error, outer_error)
            raise
        finally:
            operation.close()
        return self._wrap_result(result, self)  # type: ignore[no-any-return]

    async def _run_actions[T](self, operation: Operation[T]) -> T:
        try:
            action, has_large_reply = next(operation), False
            while True:
                try:
                    if isinstance(action, Call):
                        self.transport = await self._connections[action.link].run_attempt(action)
                    elif isinstance(action, ConcurrentCalls):
                        await self._run_concurrently(action)
                    elif isinstance(action, BlockingCall):
                        await execute_in_thread(action)
                    else:
                        await asyncio.sleep(action)
                except Error as error:
                    action = operation.throw(error)
                    continue
                # From now on, the operation may convert the reply, or concatenate those of the shards.
                if has_large_reply := has_large_reply or is_large(action):
                    await execute_in_thread(resume_call := BlockingCall(operation.__next__))
                    action = resume_call.take_result()
                else:
                    action = next(operation)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    async def _run_concurrently(self, action: ConcurrentCalls) -> None:
        tasks = [asyncio.create_task(self._capture_error(operation)) for operation in action.operations]
        try:
            action.errors = [await task for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _capture_error(self, operation: Operation[None]) -> Error | None:
        try:
            await self.run(operation)
        except Error as error:
            return detach_frames(error)
        return None

    async def load_credentials(self) -> None:
        """Read the PEM files of each `LazyTlsEndpoint`, in a thread."""
        for connection in self._connections.values():
            await connection.load_credentials()

    async def close(self) -> None:
        """Close all links, streams and channels."""
        self._cluster.close()
        for connection in self._connections.values():
            await connection.close()
