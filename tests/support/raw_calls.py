"""Calls through the generated stubs, as a client in another language would make them."""

import queue

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc

from optstep.v1 import optimizer_pb2 as pb
from optstep.v1 import tensor_pb2
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub

SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING


def connect(address, credentials=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if credentials:
        return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


def check_health(channel, service=""):
    return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=60).status


def get_final_status(call):
    """Run `call`, which must read its RPC to the end, and return the status code."""
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


class Stream:
    """An Exchange stream that the server has accepted."""

    def __init__(self, channel):
        self._requests = queue.SimpleQueue()
        self.call = OptimizerServiceStub(channel).Exchange(iter(self._requests.get, None), timeout=120)
        self.call.add_done_callback(lambda _: self._requests.put(None))
        self.call.initial_metadata()

    def send(self, **fields):
        self._requests.put(pb.ExchangeRequest(**fields))

    def begin_step(self, session_id, size):
        """Send the first half of a gradient of ones for tensor "w", and wait until the server is processing it."""
        gradient = tensor_pb2.Tensor(name="w", dtype=tensor_pb2.DTYPE_FLOAT64, shape=[size])
        self._half_gradient = np.ones(size // 2).tobytes()
        self.send(
            step=pb.StepRequest(session_id=session_id, gradients=[gradient], early_reply=True),
            chunk=self._half_gradient,
        )
        assert not next(self.call).HasField("step")

    def finish_step(self):
        self.send(chunk=self._half_gradient)
        return next(message.step.outcome for message in self.call if message.HasField("step"))
