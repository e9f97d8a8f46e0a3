"""The server's per-call metrics recording, which runs whether or not metrics are exported."""

from types import SimpleNamespace
from typing import Any

from benchmarks.harness.oracle import require
from benchmarks.harness.step_runner import StepRunner
from optstep.tensors.layout import EMPTY_TENSORS
from optstep.v1.optimizer_pb2 import StepResponse
from optstep_server.rpc.metrics import CallRecorder, Metrics


class RecordCall(StepRunner):
    def open(self) -> None:
        self.metrics = Metrics(["Step", "Exchange"])
        self.method_metrics = self.metrics.methods["Step"]
        self.recorder = CallRecorder(self.metrics.methods["Exchange"])
        self.call: Any = SimpleNamespace(layout=EMPTY_TENSORS.layout)
        self.reply: Any = SimpleNamespace(tensors=EMPTY_TENSORS, message=StepResponse(outcome={"version": 1}))

    def step(self) -> None:
        self.recorder.start_call(self.method_metrics)
        self.recorder.record_success(self.call, self.reply)

    def verify(self) -> None:
        call_count = self.metrics.registry.get_sample_value("optstep_calls_total", {"method": "Step", "status": "OK"})
        require(call_count == self.step_count, f"expected {self.step_count} recorded calls, got {call_count}")
