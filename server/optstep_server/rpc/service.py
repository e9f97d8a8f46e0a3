"""OptimizerService: dispatches unary and streamed calls to the same handlers, and converts errors to statuses."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakSet

import grpc
from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from optstep.errors import Error, InvalidArgument, ResourceExhausted, Unavailable
from optstep.protocol import status
from optstep.protocol.frame_socket import ConnectionClosed, FrameStart
from optstep.system.tracebacks import clear_error_frames
from optstep.tensors.layout import Layout, get_wire_list_index
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.rpc.handlers import Handlers
from optstep_server.rpc.metrics import CallRecorder, Metrics
from optstep_server.rpc.transport.call import Call, Reply
from optstep_server.rpc.transport.direct_listener import DirectListener
from optstep_server.rpc.transport.request_parser import RequestHeaderParser
from optstep_server.rpc.transport.shared_memory import RegionAllocator
from optstep_server.rpc.transport.stream import Stream, StreamCall
from optstep_server.rpc.transport.transfer_budget import MemoryReservation, TransferBudget
from optstep_server.rpc.transport.unary import UnaryCall
from optstep_server.sessions.registry import Registry

log = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["OptimizerService"]
# For each request type, its field name in `ExchangeRequest`, which is also the name of its method of `Handlers`.
_REQUEST_NAMES = {
    field.message_type: field.name for field in pb.ExchangeRequest.DESCRIPTOR.oneofs_by_name["request"].fields
}
_EXCHANGE = "exchange"
# Above this many open calls, call starts are throttled and clients must wait for a reservation before they upload:
# an upload that is queued for the transfer budget holds several megabytes in gRPC's buffers.
_MAX_UNTHROTTLED_CALLS = 16
type _RpcHandler = Callable[[Any, Any, CallRecorder], Awaitable[Any]]


class Service:
    def __init__(self, registry: Registry, metrics: Metrics) -> None:
        self._handlers, self._limits = Handlers(registry), registry.context.limits
        self.budget = TransferBudget(self._limits, registry.context.memory)
        self.region_allocator = RegionAllocator(self.budget)
        self.direct_listener = DirectListener()
        self.open_call_count = 0
        self._metrics_by_path = {f"/{SERVICE.full_name}/{name}": series for name, series in metrics.methods.items()}
        # A call on the stream counts under its own method. Only `share`, and errors between calls, count as Exchange.
        self._metrics_by_request = {
            _REQUEST_NAMES.get(method.input_type, _EXCHANGE): metrics.methods[method.name] for method in SERVICE.methods
        }
        self._metrics_by_request["share"] = self._metrics_by_request[_EXCHANGE]
        self._idle_stream_tasks: set[asyncio.Task[Any]] = set()
        self._is_stopping = False
        self._header_parser = RequestHeaderParser()
        self._validated_layouts: defaultdict[str, WeakSet[Layout]] = defaultdict(WeakSet)  # By request name.

    def build_method_handlers(self) -> dict[str, grpc.RpcMethodHandler[bytes, bytes]]:
        """The handlers take and return bytes, so that a malformed message gets our error status and not gRPC's."""
        handlers: dict[str, Any] = {}
        for method in SERVICE.methods:
            if request_name := _REQUEST_NAMES.get(method.input_type):
                handler = self._build_unary_handler(request_name, message_factory.GetMessageClass(method.input_type))
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(self._wrap_handler(request_name, handler))
            else:
                handler = self._serve_stream
                handlers[method.name] = grpc.stream_stream_rpc_method_handler(self._wrap_handler(_EXCHANGE, handler))
        return handlers

    def record_rejected_call(self, path: str, error: Error) -> None:
        """Count a call that authentication rejected before it reached this service."""
        if metrics := self._metrics_by_path.get(path):
            metrics.record_failure(error)

    def drain(self) -> None:
        """Close idle streams now, and every other stream when its current call ends."""
        self._is_stopping = True
        for task in self._idle_stream_tasks:
            task.cancel()

    def _wrap_handler(self, request_name: str, handler: _RpcHandler) -> Callable[[Any, Any], Awaitable[Any]]:
        """Add the --max-streams check, metrics, and the conversion of exceptions to statuses."""
        metrics = self._metrics_by_request[request_name]

        async def serve_rpc(request: Any, context: Any) -> Any:
            recorder = CallRecorder(metrics)
            if request_name != _EXCHANGE:
                recorder.start_call(metrics)
            self.open_call_count += 1
            try:
                if request_name != "heartbeat":  # Other clients' calls must not make a worker expire.
                    self._limits.check("max_streams", self.open_call_count, "the number of open calls and streams")
                return await handler(request, context, recorder)
            except grpc.aio.BaseError:
                return None  # The client has disconnected.
            except ConnectionClosed as closed:
                # The client has usually cancelled the call. If not, this status makes it retry at once.
                message = f"the direct connection closed: {closed}"
                error_status = status.to_status(
                    Unavailable(message, status.DIRECT_CONNECTION_FAILED, may_have_applied=True)
                )
                clear_error_frames(closed)
            except Exception as error:
                error_status = _report_error(error, recorder)
                clear_error_frames(error)
            finally:
                self.open_call_count -= 1
                recorder.close()
            # gRPC keeps the exception that `abort` raises in a reference cycle, with this frame's variables.
            del request
            return await context.abort(*error_status)

        return serve_rpc

    def _dispatch(self, request_name: str, request: Any, call: Call) -> Awaitable[Reply]:
        validated_layouts = self._validated_layouts[request_name]
        if call.layout not in validated_layouts:
            self._validate_layout(request, call.layout)
            validated_layouts.add(call.layout)
        return getattr(self._handlers, request_name)(request, call)  # type: ignore[no-any-return]

    def _validate_layout(self, request: Any, layout: Layout) -> None:
        # The layout was parsed as `Tensors`, which accepts tensor lists that the request's own type does not define.
        for role in layout.roles:
            if get_wire_list_index(role) + 1 not in request.DESCRIPTOR.fields_by_number:
                raise InvalidArgument(f"{request.DESCRIPTOR.name} takes no {role} tensors")
        self._limits.check_tensors(layout.entries)

    def _build_unary_handler(self, request_name: str, request_class: Any) -> _RpcHandler:
        async def serve_unary(data: bytes, _: Any, recorder: CallRecorder) -> bytes:
            request = request_class.FromString(data)
            call = UnaryCall(request, MemoryReservation(self.budget))
            try:
                reply = await self._dispatch(request_name, request, call)
                encoded_reply = await call.encode_reply(reply)
            finally:
                call.close()
            recorder.record_success(call, reply)
            return encoded_reply

        return serve_unary

    async def _serve_stream(self, _: Any, context: Any, recorder: CallRecorder) -> None:
        with Stream(context, self.region_allocator, self.direct_listener) as stream:
            await stream.send_headers()
            while await self._serve_next_call(stream, recorder):
                pass

    async def _serve_next_call(self, stream: Stream, recorder: CallRecorder) -> bool:
        """Return False if the client has closed the stream."""
        if (frame := await self._read_first_message(stream)) is None:
            return False
        header = self._header_parser.parse(frame)
        request_name = header.request_name
        recorder.start_call(self._metrics_by_request[request_name])
        request = getattr(header.message, request_name)
        call = StreamCall(stream, header, MemoryReservation(self.budget))
        del frame, header  # Do not keep the first chunk in memory while a push waits for its round.
        try:
            if self.open_call_count > _MAX_UNTHROTTLED_CALLS:
                await self.budget.throttle.wait_to_start_call()
            reply = await self._dispatch(request_name, request, call)
            stream.last_reserved_bytes = call.reservation.initial_bytes or stream.last_reserved_bytes
            await call.send(reply, has_spare_capacity=self._has_spare_capacity(stream))
        finally:
            call.close()
        recorder.record_success(call, reply)
        return True

    def _has_spare_capacity(self, stream: Stream) -> bool:
        """Return whether the budget suffices for every open stream to make a call like `stream`'s last large one."""
        call_count = self.open_call_count
        return call_count <= _MAX_UNTHROTTLED_CALLS and 0 < call_count * stream.last_reserved_bytes <= self.budget.limit

    async def _read_first_message(self, stream: Stream) -> FrameStart | None:
        """Wait for the stream's next call. `drain` interrupts the wait."""
        task = asyncio.current_task()
        assert task
        self._idle_stream_tasks.add(task)
        try:
            if not self._is_stopping:
                return await stream.read_first_message()
        except asyncio.CancelledError:
            if not self._is_stopping:
                raise
        finally:
            self._idle_stream_tasks.discard(task)
        raise Unavailable("the server is stopping", "STOPPING")


def _report_error(error: Exception, recorder: CallRecorder) -> tuple[Any, ...]:
    """Count a failed call, and return the arguments for `context.abort`."""
    api_error = _to_api_error(error)
    recorder.record_failure(api_error)
    return status.to_status(api_error)


def _to_api_error(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, DecodeError):
        return InvalidArgument("the message is not valid protobuf for this call", "BAD_MESSAGE")
    if isinstance(error, MemoryError):
        # An allocation, such as the reply's, can also fail after the commit.
        message = "the server failed to allocate memory; lower --max-memory"
        return ResourceExhausted(message, "OUT_OF_MEMORY", may_have_applied=True)
    log.error("a call failed unexpectedly", exc_info=error)
    return Error(f"the server failed unexpectedly ({type(error).__name__}); see its log", may_have_applied=True)
