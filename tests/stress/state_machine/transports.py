"""The ways to send a push. Each class is one worker of one session, and `send` returns a `Reply`."""

import asyncio
import contextlib
import functools
import time
import uuid
from typing import NamedTuple

import grpc
import numpy as np
from ml_dtypes import bfloat16

import optstep
import optstep.aio
from optstep.protocol import status
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from tests.stress.state_machine.quantization import ErrorFeedback
from tests.support import wire
from tests.support.proxy import REPLY, Proxy
from tests.support.quantization import decode_blocks, encode_blocks
from tests.support.worker_group import TIMEOUT, run_in_thread


class Reply(NamedTuple):
    counted: bool
    version: int
    parameters: dict | None


class Connections(contextlib.ExitStack):
    """The clients of one server, each opened on first use. The asyncio client runs on a thread of its own."""

    def __init__(self, address):
        super().__init__()
        self.address, self._loop = address, asyncio.new_event_loop()
        self.callback(self._loop.close)
        self.callback(run_in_thread(self._loop.run_forever).result)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(TIMEOUT)

    @functools.cached_property
    def client(self):
        return self.enter_context(optstep.connect(self.address))

    @functools.cached_property
    def grpc_client(self):
        return self.enter_context(optstep.connect(self.address, data_plane=False))

    @functools.cached_property
    def stub(self):
        options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
        return OptimizerServiceStub(self.enter_context(grpc.insecure_channel(self.address, options)))

    @functools.cached_property
    def proxy(self):
        return self.enter_context(Proxy(self.address))

    @functools.cached_property
    def proxied_client(self):
        return self.enter_context(optstep.connect(self.proxy.address))

    @functools.cached_property
    def asyncio_client(self):
        async def connect():
            return optstep.aio.connect(self.address)

        client = self.run_coroutine(connect())
        self.callback(lambda: self.run_coroutine(client.close()))
        return client


class Worker:
    # The (dimension, value) pairs that this transport is never combined with.
    UNSUPPORTED_FEATURES = ()


class BlockingWorker(Worker):
    """`Session.step`."""

    def __init__(self, connections, session_id, name):
        self.connections, self.error_feedback = connections, ErrorFeedback()
        self.name, self.handle = name, self.open_handle(session_id, name)

    def open_handle(self, session_id, name):
        return self.connections.client.session(session_id, worker=name)

    def refresh_description(self):
        self.handle.info()

    def leave(self):
        self.handle.leave()

    def send(self, push, **overrides):
        names = "base_version", "weight", "lr", "clip_norm", "upload", "download", "follow_round", "expected_version"
        options = (
            {name: getattr(push, name) for name in names}
            | {"stored": push.stored or None, "metrics": push.metrics}
            | overrides
        )
        if push.download == "bfloat16" and not push.gradients.keys() <= {
            each.name for each in self.handle.description.parameters
        }:
            self.refresh_description()  # Decoding a bfloat16 reply takes the dtypes of tensors added by other handles.
        results = self.step(push, options)
        if results is not None:
            results = {name: getattr(results[name], "values", results[name]) for name in push.gradients}
        return Reply(self.handle.counted, self.handle.version, results)

    def step(self, push, options):
        return self.handle.step(push.gradients, **options)


class GrpcWorker(BlockingWorker):
    """`Session.step`, with neither a direct connection nor shared memory."""

    def open_handle(self, session_id, name):
        return self.connections.grpc_client.session(session_id, worker=name)


class NoReplyWorker(BlockingWorker):
    UNSUPPORTED_FEATURES = (("download", "bfloat16"), ("download", "int8"))

    def step(self, push, options):
        del options["download"]
        return self.handle.push(push.gradients, **options)


class BackgroundWorker(BlockingWorker):
    def step(self, push, options):
        return self.handle.submit(push.gradients, **options).result()


class OutputArraysWorker(BlockingWorker):
    def step(self, push, options):
        out = {name: np.ones(*spec) for name, spec in push.reply_specs.items()}
        return self.step_into(out, push.gradients, options)

    def step_into(self, out, gradients, options):
        before = {name: array.tobytes() for name, array in out.items()}
        try:
            self.handle.step(gradients, out=out, **options)
        except optstep.Error:
            assert {name: array.tobytes() for name, array in out.items()} == before, "a refused step wrote to out"
            raise
        return out


class SharedArraysWorker(OutputArraysWorker):
    """Copies nothing if the push has every gradient in its parameter's dtype, and otherwise shares those that fit."""

    def step(self, push, options):
        shared, out = self.handle.shared_arrays()
        gradients = dict(push.gradients)
        for name, gradient in gradients.items():
            array = shared.get(name)
            is_dense = array is not None and isinstance(gradient, np.ndarray)
            if is_dense and (gradient.shape, gradient.dtype) == (array.shape, array.dtype):
                array[...], gradients[name] = gradient, array
        if all(gradients.get(name) is shared.get(name) for name in shared | gradients):
            return self.step_into(out, shared, options)
        return self.handle.step(gradients, **options)


class AsyncioWorker(BlockingWorker):
    def open_handle(self, session_id, name):
        return self.connections.run_coroutine(self.connections.asyncio_client.session(session_id, worker=name))

    def leave(self):
        self.connections.run_coroutine(self.handle.leave())

    def refresh_description(self):
        self.connections.run_coroutine(self.handle.info())

    def step(self, push, options):
        return self.connections.run_coroutine(self.handle.step(push.gradients, **options))


class LostReplyWorker(BlockingWorker):
    """A proxy drops the first reply, so that the client retries the push."""

    UNSUPPORTED_FEATURES = (("listener", "unix"),)  # The proxy forwards only TCP.

    def open_handle(self, session_id, name):
        return self.connections.proxied_client.session(session_id, worker=name)

    def step(self, push, options):
        self.connections.proxy.drop(REPLY)
        return super().step(push, options)


class UnaryWorker(Worker):
    """The unary Step call, through the generated stub. `history` has each counted (push, request, step_version)."""

    def __init__(self, connections, session_id, name):
        self.stub, self.session_id, self.name = connections.stub, session_id, name
        self.history, self.has_retried = [], False
        self._references, self._latest_ids = {}, {}  # By ID, and by tensor name.

    def build_request(self, push):
        request = pb.StepRequest(
            session_id=self.session_id,
            parameters=[wire.encode_tensor(name, values) for name, values in push.stored.items()],
            guard={"step_id": uuid.uuid4().hex, "expected_version": push.expected_version},
            worker={"name": self.name, "token": self.name},
            bfloat16_reply=push.download == "bfloat16",
            early_reply=True,
            metrics=push.metrics,
            **{name: getattr(push, name) for name in ("base_version", "weight", "lr", "clip_norm", "follow_round")},
        )
        if push.quantized_uploads:
            request.gradient_quantization = f"QUANTIZATION_{push.upload.upper()}"
        for name in push.quantized_downloads:
            request.quantized_reply.quantization = f"QUANTIZATION_{push.download.upper()}"
            request.quantized_reply.reference_ids[name] = self._latest_ids.get(name, 0)
        for name, gradient in push.gradients.items():
            if name in push.quantized_uploads:
                with np.errstate(invalid="ignore"):  # An invalid push has a NaN.
                    gradient = encode_blocks(gradient, push.upload)
            if isinstance(gradient, optstep.Rows):
                request.rows.append(wire.encode_tensor(name, gradient.indices))
                gradient = gradient.values
            is_compressed = push.upload == "bfloat16" and gradient.dtype == np.float32
            request.gradients.append(wire.encode_tensor(name, gradient.astype(bfloat16) if is_compressed else gradient))
        return request

    def leave(self):
        request = pb.LeaveSessionRequest(session_id=self.session_id, worker={"name": self.name, "token": self.name})
        self.stub.LeaveSession(request, wait_for_ready=True)

    def call(self, request):
        return wire.call_unary(self.stub, request)

    def call_with_retries(self, request):
        deadline, self.has_retried = time.monotonic() + 60, False
        while True:
            try:
                with convert_rpc_errors():
                    return self.call(request)
            except optstep.Unavailable:
                if time.monotonic() > deadline:
                    raise
                self.has_retried = True
                time.sleep(0.01)

    def send(self, push):
        request = self.build_request(push)
        return self.record_response(push, request, self.call_with_retries(request))

    def record_response(self, push, request, response):
        if not response.outcome.missed:
            assert self.has_retried or not response.outcome.repeated
            self.history.append((push, request, response.outcome.step_version))
        return self.decode_reply(push, request, response)

    def decode_reply(self, push, request, response):
        parameters = {tensor.name: wire.decode_array(tensor) for tensor in response.parameters}
        for name, (shape, dtype) in push.reply_specs.items():
            if reference_id := response.reference_ids.get(name):
                if (values := parameters[name]).dtype == np.uint8:
                    values = self._references[request.quantized_reply.reference_ids[name]] + decode_blocks(
                        values, shape
                    )
                self._references[reference_id], self._latest_ids[name] = values, reference_id
                parameters[name] = values.astype(dtype)
            elif push.download == "bfloat16" and dtype == np.float32:
                assert parameters[name].dtype == bfloat16
                parameters[name] = parameters[name].astype(np.float32)
        return Reply(not response.outcome.missed, response.outcome.version, parameters)


class ChunkedWorker(UnaryWorker):
    """The Exchange stream, through the generated stub, with chunks that end within elements."""

    def begin_upload(self, stream, request):
        """Send the first two thirds of the tensor bytes, and return the remaining chunks."""
        size = sum(len(tensor.data) for tensor in wire.get_tensors(request))
        return stream.begin(request, {2 * size // 3 | 1, size - 1})

    def call(self, request):
        with wire.Stream(self.stub) as stream:
            return stream.finish(self.begin_upload(stream, request))


@contextlib.contextmanager
def convert_rpc_errors():
    try:
        yield
    except grpc.RpcError as error:
        raise status.from_status(error, sent=True) from None


TRANSPORTS = {
    "blocking": BlockingWorker,
    "grpc": GrpcWorker,
    "no_reply": NoReplyWorker,
    "background": BackgroundWorker,
    "output_arrays": OutputArraysWorker,
    "shared_arrays": SharedArraysWorker,
    "asyncio": AsyncioWorker,
    "lost_reply": LostReplyWorker,
    "unary": UnaryWorker,
    "chunked": ChunkedWorker,
}
