"""optstep without its Python client: the generated stub, Node and the command line. For the target `service`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import grpc
import numpy as np

import optstep
from benchmarks.harness import oracle
from benchmarks.harness.step_runner import StepRunner
from benchmarks.targets import features, service, unary_grpc
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub


class UnaryStep(service.Step):
    def open(self) -> None:
        super().open()
        self.stub = OptimizerServiceStub(grpc.insecure_channel(self.connection.address, unary_grpc.OPTIONS))

    def step(self) -> Any:
        return unary_grpc.send_step(self.stub, self.job.name, self.grads)


class NodeStep(service.Step):
    """The example Node client, on the stream. It times its own steps."""

    def open(self) -> None:
        super().open()
        script = Path(__file__).with_name("node_step.mjs")
        command = ["node", str(script), self.connection.address, self.job.name, json.dumps(self.job.shapes)]
        self.file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        np.concatenate([grad.reshape(-1) for grad in self.grads]).tofile(self.file.name)
        self.node = subprocess.Popen([*command, self.file.name], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run(self, step_count: int) -> list[float]:
        assert self.node.stdin and self.node.stdout
        self.node.stdin.write(b"%d\n" % step_count)
        self.node.stdin.flush()
        self.step_count += step_count
        return list(json.loads(self.node.stdout.readline()))

    def get_parameters(self) -> Any:
        flat_tensors = np.split(np.fromfile(self.file.name, np.float32), self.job.offsets[1:-1])
        return [tensor.reshape(shape) for tensor, shape in zip(flat_tensors, self.job.shapes, strict=True)]

    def close(self) -> None:
        self.node.communicate()
        self.file.close()
        super().close()


def _run_python(*arguments: Any) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def _run_sessions_command(client: optstep.Client, *arguments: Any) -> None:
    _run_python("-m", "optstep_server", "sessions", *arguments, f"--address={client.address}")


class ExportCommand(features.Export):
    def step(self) -> None:
        _run_sessions_command(self.connection, "export", self.job.name, self.path)


class ImportCommand(features.Import):
    def step(self) -> None:
        _run_sessions_command(self.connection, "import", self.copy_session_id, self.path, "--no-durable")


class Launch(StepRunner):
    """A new Python process. Job options: `arguments` and `expected_output`."""

    def step(self) -> str:
        return _run_python(*self.job.options["arguments"])

    def verify(self) -> None:
        oracle.require(
            self.job.options["expected_output"] in self.last_result, f"unexpected output: {self.last_result!r}"
        )
