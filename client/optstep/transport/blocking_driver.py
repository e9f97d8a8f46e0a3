"""The driver of `optstep.Client`, which waits by blocking the caller's thread."""

import functools
import sys
import time
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from optstep.errors import Error
from optstep.protocol import framing, handshake, status
from optstep.protocol.frame_socket import ConnectionClosed
from optstep.rpc.attempt import Attempt, StreamState
from optstep.rpc.call import BlockingCall, Call, ConcurrentCalls, ConnectionState, Operation
from optstep.rpc.retry import ServerLink, build_timeout_error
from optstep.sharding.cluster import Cluster
from optstep.system.allocator import raise_mmap_threshold
from optstep.system.sockets import run_until_complete
from optstep.system.threads import Job
from optstep.system.tracebacks import detach_frames
from optstep.transport.direct_connection import STATUS_TIMEOUT, DirectConnection, DirectConnector
from optstep.transport.driver import Driver
from optstep.transport.grpc_stream import BlockingStream
from optstep.transport.stream_pool import StreamCheckout
from optstep.transport.watchdog import Watchdog


class _Stream:
    """A full-duplex stream that is reused between calls. It moves to a direct connection as soon as one is open."""

    def __init__(self, channel: grpc.Channel, link: ServerLink) -> None:
        self.connector = connector = DirectConnector(link.endpoint)
        self._grpc_stream = grpc_stream = BlockingStream(
            channel, connector.metadata, lambda end: connector.handle_stream_end(status.from_status(end, sent=True))
        )
        self.state = StreamState(link, grpc_stream.send)
        self._policy = link.endpoint.direct_policy
        self._direct: DirectConnection | None = None
        self._is_expired = False
        self._finalizer = weakref.finalize(self, _cancel_stream, link, grpc_stream, connector)
        self._finalizer.atexit = False

    def run_attempt(self, call: Call) -> str:
        """Send `call`, and receive and deliver its reply. Return the transport that it used."""
        state = self.state
        if not state.is_established:
            self._establish()
        if not self._direct and (connection := self.connector.connection):
            self._grpc_stream.send_last_message(handshake.SWITCH_MESSAGE)
            self._direct = connection
            state.use_direct_connection(connection.send)
        if self._grpc_stream.status or not state.is_established:
            while self._grpc_stream.receive() is not None:
                pass
            raise self._build_error(call, sent=False)
        if setup := state.data_plane_selector.get_setup(call):
            self.run_attempt(setup.call)
            setup.finish()
        attempt = Attempt(call, state)
        attempt.data_plane.stage_request()
        attempt.send_request()
        if self._direct:
            self._receive_directly(call, attempt, self._direct)
        else:
            self._receive_from_grpc(call, attempt)
        attempt.data_plane.deliver_reply()
        return attempt.transport

    def _establish(self) -> None:
        self.state.handle_headers(headers := self._grpc_stream.receive_headers())
        completions: SimpleQueue[None] = SimpleQueue()
        if self.connector.start(headers, lambda: completions.put(None)):
            try:
                completions.get(timeout=self._policy.connect_wait)
            except Empty:
                self._policy.record_expired_wait()

    def _receive_from_grpc(self, call: Call, attempt: Attempt) -> None:
        if call.nbytes > framing.SMALL_CALL_BYTES:
            raise_mmap_threshold()
        while (message := self._grpc_stream.receive()) is not None:
            if attempt.handle_message(message):
                return
        raise self._build_error(call, sent=True)

    def _receive_directly(self, call: Call, attempt: Attempt, connection: DirectConnection) -> None:
        try:
            run_until_complete(connection.raw_socket, connection.run_attempt(attempt))
        except ConnectionClosed as closed:
            if self._is_expired:
                raise build_timeout_error(call, sent=True) from None
            has_ended = self._grpc_stream.wait_for_end(STATUS_TIMEOUT)
            stream_error = self._build_error(call, sent=True) if has_ended else None
            raise self.connector.build_connection_error(stream_error, closed) from None
        self._policy.record_call(broke=False)

    def _build_error(self, call: Call, *, sent: bool) -> Error:
        if self._is_expired:
            return build_timeout_error(call, sent=sent)
        return status.from_status(self._grpc_stream.status, sent=sent)

    def expire(self) -> None:
        self._is_expired = True
        self._finalizer()

    def close(self) -> None:
        self._finalizer()


def _cancel_stream(link: ServerLink, grpc_stream: BlockingStream, connector: DirectConnector) -> None:
    if not link.is_inherited:
        connector.shut_down()
        grpc_stream.cancel()


class _Connection:
    """The channels and idle streams of one server. Each attempt has exclusive use of a stream."""

    def __init__(self, link: ServerLink, watchdog: Watchdog) -> None:
        self._link, self._watchdog = link, watchdog
        self._channels = {slow: link.endpoint.create_channel(grpc, slow_link=slow) for slow in (False, True)}
        self._idle_streams: list[_Stream] = []

    def run_attempt(self, call: Call) -> str:
        checkout = StreamCheckout(self._link, call, self._idle_streams, self._open_stream)
        with checkout as stream:
            self._watchdog.register(call, stream.expire)
            try:
                return stream.run_attempt(call)
            finally:
                checkout.is_reusable = self._watchdog.unregister(call)

    def _open_stream(self, slow_link: bool) -> _Stream:
        return _Stream(self._channels[slow_link], self._link)

    def close(self) -> None:
        while self._idle_streams:
            self._idle_streams.pop().close()
        for channel in self._channels.values():
            channel.close()


class BlockingDriver(Driver):
    """Runs operations on the servers of `cluster`, on the caller's thread. `wrap_result` is as for `Driver`."""

    def __init__(self, cluster: Cluster, wrap_result: Callable[[Any, BlockingDriver], Any]) -> None:
        super().__init__(wrap_result)
        self._watchdog = watchdog = Watchdog()
        self._connections: dict[ConnectionState, _Connection] = {
            link: _Connection(link, watchdog) for link in cluster.server_links
        }
        # As a finalizer, this also stops the threads of a client that is garbage-collected without being closed.
        self.close = weakref.finalize(self, _close_all, cluster, list(self._connections.values()), watchdog)

    def run[T](self, operation: Operation[T]) -> T:
        """Run `operation` to its end, and return its wrapped result."""
        outer_error = sys.exception()
        try:
            result = self._run_actions(operation)
        except Error as error:
            self._prepare_error(error, outer_error)
            raise
        finally:
            operation.close()
        return self._wrap_result(result, self)  # type: ignore[no-any-return]

    def _run_actions[T](self, operation: Operation[T]) -> T:
        try:
            action = next(operation)
            while True:
                try:
                    if isinstance(action, Call):
                        self.transport = self._connections[action.link].run_attempt(action)
                    elif isinstance(action, ConcurrentCalls):
                        self._run_concurrently(action)
                    elif isinstance(action, BlockingCall):
                        action.execute()
                    else:
                        time.sleep(action)
                except Error as error:
                    action = operation.throw(error)
                else:
                    action = next(operation)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def _run_concurrently(self, action: ConcurrentCalls) -> None:
        try:
            jobs = [Job(functools.partial(self._capture_error, operation)) for operation in action.operations[1:]]
            action.errors = list(map(self._capture_error, action.operations[:1]))
            action.errors += [job.result() for job in jobs]
        finally:
            if len(action.errors) < len(action.calls):
                for call in action.calls:
                    call.is_cancelled = True
                self._watchdog.wake()

    def _capture_error(self, operation: Operation[None]) -> Error | None:
        try:
            return self.run(operation)
        except Error as error:
            return detach_frames(error)


def _close_all(cluster: Cluster, connections: list[_Connection], watchdog: Watchdog) -> None:
    if not cluster.link.is_inherited:
        cluster.close()
        watchdog.stop()
        for connection in connections:
            connection.close()
