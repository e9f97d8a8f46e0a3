"""The blocking client."""

import functools
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from types import GenericAlias
from typing import Any, Concatenate, Self

import grpc

from optstep.errors import Error
from optstep.operations.client import ClientOperations
from optstep.operations.session import SessionOperations
from optstep.operations.session_base import SessionBase
from optstep.protocol import framing, status
from optstep.protocol.address import StrPath, split_addresses
from optstep.protocol.credentials import TLS
from optstep.rpc.call import BlockingCall, Call, ConcurrentCalls, ConnectionState, Operation, StreamState
from optstep.rpc.endpoint import Endpoint
from optstep.sharding.cluster import Cluster
from optstep.system.signatures import copy_signature, get_result_type
from optstep.system.threads import Job
from optstep.system.tracebacks import clear_error_frames, detach_frames
from optstep.transport.grpc_stream import BlockingStream, StreamClosed, make_interruptible
from optstep.transport.stream_pool import StreamCheckout
from optstep.transport.watchdog import Watchdog


class _Stream:
    """A stream that is kept from call to call. Replies flow in while requests go out."""

    def __init__(self, channel: grpc.Channel, link: ConnectionState) -> None:
        self._call = call = BlockingStream(channel, framing.EXCHANGE_METHOD, link.endpoint.metadata)
        self.line = StreamState(link.endpoint.address, call.send)
        self.greeted = self.expired = False
        self._free = weakref.finalize(self, lambda: None if link.inherited else call.close())
        self._free.atexit = False

    def exchange(self, exchange: Call) -> None:
        if preparation := exchange.preparation(self.line):
            region, asking = preparation
            self.exchange(asking)
            self.line.sharing.accept(region, asking.response.ticket)
        self.greeted = self.greeted or framing.VERSION_HEADER in dict(self._call.headers())
        if self.greeted:
            exchange.link.reached = True
            exchange.stage(self.line)
            exchange.send(self.line)
        try:
            while not exchange.feed(self.line, self._call.receive()):
                pass
        except StreamClosed as ending:
            if self.expired:
                raise exchange.timed_out(sent=self.greeted) from None
            raise status.from_status(ending, sent=self.greeted) from None
        exchange.deliver_reply()

    def expire(self) -> None:
        self.expired = True
        self._call.cancel()

    def close(self) -> None:
        self._free()


class _Connection:
    """Carries out exchanges with one server, each on a stream that no other thread is using."""

    def __init__(self, link: ConnectionState, watchdog: Watchdog) -> None:
        self._link, self._watchdog = link, watchdog
        self._channels = {
            slow: make_interruptible(link.endpoint.channel(grpc, slow_link=slow)) for slow in (False, True)
        }
        self._idle: list[_Stream] = []

    def exchange(self, exchange: Call) -> None:
        turn = StreamCheckout(exchange, self._idle, self._new_stream)
        with turn as stream:
            self._watchdog.start(exchange, stream.expire)
            try:
                stream.exchange(exchange)
            finally:
                turn.sound = self._watchdog.cancel(exchange)

    def _new_stream(self, slow_link: bool) -> _Stream:
        return _Stream(self._channels[slow_link], self._link)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        for channel in self._channels.values():
            channel.close()


class _Driver:
    """Runs scripts."""

    def __init__(self, servers: Cluster) -> None:
        self._watchdog = watchdog = Watchdog()
        self._connections = {link: _Connection(link, watchdog) for link in servers.links}
        # A client that is dropped without being closed must not leave its threads behind.
        self.close = weakref.finalize(self, _close, servers, list(self._connections.values()), watchdog)

    def run[T](self, script: Operation[T]) -> T:
        outer_error = sys.exception()
        try:
            result = self._run_actions(script)
        except Error as error:
            if rerun := error.resend:
                error.resend = lambda: self.run(rerun())
            clear_error_frames(error, stop_at=outer_error)
            raise
        finally:
            script.close()
        return Session(result, self) if isinstance(result, SessionOperations) else result  # type: ignore[return-value]

    def _run_actions[T](self, script: Operation[T]) -> T:
        try:
            action = next(script)
            while True:
                try:
                    if isinstance(action, Call):
                        self._connections[action.link].exchange(action)
                    elif isinstance(action, ConcurrentCalls):
                        self._run_together(action)
                    elif isinstance(action, BlockingCall):
                        action.execute()
                    else:
                        time.sleep(action)
                except Error as error:
                    action = script.throw(error)
                else:
                    action = next(script)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def _run_together(self, action: ConcurrentCalls) -> None:
        verdict: SimpleQueue[None] = SimpleQueue()
        action.hold(lambda: verdict.put(verdict.get()))
        try:
            others = [Job(functools.partial(self._attempt, each)) for each in action.scripts[1:]]
            action.errors = list(map(self._attempt, action.scripts[:1]))
            if not action.vetoed:
                verdict.put(None)
                action.errors += [each.result() for each in others]
        finally:
            if len(action.errors) < len(action.parts):
                for part in action.parts:
                    part.abandoned = True
                verdict.put(None)
                self._watchdog.wake()

    def _attempt(self, script: Operation[None]) -> Error | None:
        try:
            return self.run(script)
        except Error as error:
            return detach_frames(error)


def _close(servers: Cluster, connections: list[_Connection], watchdog: Watchdog) -> None:
    if not servers.front.inherited:
        servers.close()
        watchdog.stop()
        for connection in connections:
            connection.close()


def _blocking[**P, T](script: Callable[Concatenate[Any, P], Operation[T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(script)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._driver.run(script(self._operations, *args, **kwargs))  # type: ignore[no-any-return]

    copy_signature(script, call, get_result_type(script))
    return call


def _in_background[**P, T](
    script: Callable[Concatenate[Any, P], Operation[T]],
) -> Callable[Concatenate[Any, P], Future[T]]:
    def submit(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Begin a `step`, with the same arguments, and return a future of its result.

        The gradients are copied first, so their arrays can be used again at once. A handle's steps run in order.
        """
        kwargs["copy"] = True
        running = script(self._operations, *args, **kwargs)
        return self._background.submit(self._driver.run, running)  # type: ignore[no-any-return]

    copy_signature(script, submit, GenericAlias(Future, get_result_type(script)))
    return submit


def _opening[**P](
    script: Callable[Concatenate[Any, P], Operation[SessionOperations]],
) -> Callable[Concatenate[Any, P], Session]:
    copy_signature(script, call := _blocking(script), Session)
    return call  # type: ignore[return-value]  # The driver wraps the result.


class Session(SessionBase):
    """A handle to a session on the server. Threads may share it."""

    def __init__(self, calls: SessionOperations, driver: _Driver) -> None:
        super().__init__(calls)
        self._driver = driver
        self._background = ThreadPoolExecutor(1, "optstep-step")

    step = _blocking(SessionOperations.step)
    submit = _in_background(SessionOperations.step)
    shared_arrays = _blocking(SessionOperations.shared_arrays)
    push = _blocking(SessionOperations.push)
    abstain = _blocking(SessionOperations.abstain)
    pull = _blocking(SessionOperations.pull)
    state = _blocking(SessionOperations.state)
    checkpoint = _blocking(SessionOperations.checkpoint)
    assign = _blocking(SessionOperations.assign)
    info = _blocking(SessionOperations.info)
    export = _blocking(SessionOperations.export)
    restore = _blocking(SessionOperations.restore)
    join = _blocking(SessionOperations.join)
    leave = _blocking(SessionOperations.leave)
    delete = _blocking(SessionOperations.delete)


class Client:
    """A connection to a server, from `connect` or `local`. Threads may share it; a forked process may not."""

    def __init__(self, *endpoints: Endpoint, on_close: Callable[[], None] = lambda: None) -> None:
        servers = Cluster(endpoints)
        self.address = servers.address
        self._operations, self._driver = ClientOperations(servers.front), _Driver(servers)
        self._on_close = on_close

    gradient_step = _blocking(ClientOperations.gradient_step)
    momentum_step = _blocking(ClientOperations.momentum_step)
    apply = _blocking(ClientOperations.apply)
    create_session = _opening(ClientOperations.create_session)
    import_session = _opening(ClientOperations.import_session)
    session = _opening(ClientOperations.session)
    list_sessions = _blocking(ClientOperations.list_sessions)
    delete_session = _blocking(ClientOperations.delete_session)

    def close(self) -> None:
        """End the connection and, for `local()`, stop the server."""
        self._driver.close()
        self._on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(
    address: str | Sequence[str] = "127.0.0.1:50051",
    *,
    token: str | None = None,
    tls: TLS | StrPath | bool | None = None,
    timeout: float | None = None,
    insecure: bool = False,
) -> Client:
    """Return a client of the server at "HOST:PORT" or "unix:PATH". It connects on the first call.

    With a list of addresses, in any order, each large session is divided among those servers.

    Args:
        token: The server's bearer token.
        tls: True to trust the usual public authorities, the path of a CA file, or a `TLS` record.
        timeout: Seconds for each call, retries included. By default 60, and one more for every 5 MB that the call
            moves. A push to a `Sync` session gets the round's timeout on top.
        insecure: Allows the token to travel with no TLS beyond loopback.
    """
    return Client(*[Endpoint(each, token, tls, timeout, insecure) for each in split_addresses(address)])
