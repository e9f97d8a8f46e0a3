"""A naive baseline: a unary gRPC call, tensors as raw bytes, and an in-place NumPy update."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np

from benchmarks.harness.oracle import LR, MOMENTUM
from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from benchmarks.harness.workloads import Array
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1 import optimizer_pb2_grpc as stubs
from optstep.v1.tensor_pb2 import DTYPE_FLOAT32

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def encode_tensors(field: Any, arrays: Sequence[Array]) -> None:
    for index, array in enumerate(arrays):
        field.add(name=str(index), dtype=DTYPE_FLOAT32, shape=array.shape, data=array.tobytes())


def decode_tensors(field: Any) -> list[Array]:
    return [np.frombuffer(tensor.data, np.float32).reshape(tensor.shape) for tensor in field]


class _Service(stubs.OptimizerServiceServicer):
    """Holds one model. It uses optstep's message types, but none of its implementation."""

    def Assign(self, request: pb.AssignRequest, _: Any) -> pb.AssignResponse:
        self._params = [param.copy() for param in decode_tensors(request.parameters)]
        self._velocities = [np.zeros_like(param) for param in self._params]
        return pb.AssignResponse()

    def Step(self, request: pb.StepRequest, _: Any) -> pb.StepResponse:
        for param, velocity, grad in zip(
            self._params, self._velocities, decode_tensors(request.gradients), strict=True
        ):
            velocity *= MOMENTUM
            velocity += LR * grad
            param -= velocity
        response = pb.StepResponse()
        encode_tensors(response.parameters, self._params)
        return response


def serve(config: ProcessConfig) -> grpc.Server:
    server = grpc.server(ThreadPoolExecutor(4), options=OPTIONS)
    stubs.add_OptimizerServiceServicer_to_server(_Service(), server)
    server.add_insecure_port(f"{config.server_ip}:50051")
    server.start()
    return server


def connect(config: ProcessConfig) -> Any:
    return stubs.OptimizerServiceStub(grpc.insecure_channel(f"{config.server_ip}:50051", OPTIONS))


def send_step(stub: Any, session_id: str, grads: Sequence[Array]) -> list[Array]:
    request = pb.StepRequest(session_id=session_id)
    encode_tensors(request.gradients, grads)
    return decode_tensors(stub.Step(request).parameters)


class Step(StepRunner):
    def open(self) -> None:
        self.grads = self.job.create_gradients()
        request = pb.AssignRequest()
        encode_tensors(request.parameters, self.job.create_parameters())
        self.connection.Assign(request)

    def step(self) -> Any:
        return send_step(self.connection, self.job.name, self.grads)

    def close(self) -> None:
        self.connection.Assign(pb.AssignRequest())
