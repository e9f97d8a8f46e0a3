"""The Prometheus metrics that the server records as calls end."""

import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram

from optstep.errors import Error
from optstep.protocol import status
from optstep_server.rpc.transport.call import Call, Reply
from optstep_server.storage.session_files import CHECKPOINT, FULL

# In seconds. They range from a tiny step to a long wait for a round.
_BUCKETS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60, 600)
# The methods that modify a session's tensors. Their replies have `outcome.repeated`.
_STEP_METHODS = ("Step", "MomentumStep", "Assign")


class Metrics:
    """One server's counters and histograms, in a registry of their own."""

    def __init__(self, method_names: Iterable[str]) -> None:
        # A `name[]` query selects collectors by the metric names that they reported at registration.
        self.registry = registry = CollectorRegistry(auto_describe=True)

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"optstep_{name}", description, ["method", *labels], registry=registry)

        def create_histogram(name: str, description: str, *labels: str) -> Histogram:
            return Histogram(f"optstep_{name}", description, labels, registry=registry, buckets=_BUCKETS)

        self.calls = create_counter("calls", "Completed calls, unary or on the stream.", "status")
        self.call_duration = create_histogram(
            "call_duration_seconds", "Time from a call's first message to its end.", "method"
        )
        self.received_bytes = create_counter("received_bytes", "Tensor bytes in the requests of successful calls.")
        self.sent_bytes = create_counter("sent_bytes", "Tensor bytes in the replies of successful calls.")
        self.rejected_steps = create_counter("refused_steps", "Steps and assignments that returned an error.", "reason")
        self.duplicate_steps = create_counter("repeated_steps", "Retries that were deduplicated.")
        self._sync_duration = create_histogram("sync_duration_seconds", "Time to sync a journal to disk.")
        self._snapshot_duration = create_histogram(
            "snapshot_duration_seconds", "Time to write a full snapshot, a delta or a checkpoint.", "kind"
        )
        self._snapshot_failures = Counter(
            "optstep_snapshot_failures", "Snapshots and checkpoints that failed.", ["kind"], registry=registry
        )
        for kind in (FULL, CHECKPOINT):  # An alert on an increase needs the series to start at zero.
            self._snapshot_failures.labels(kind)
        self.methods = {name: MethodMetrics(self, name) for name in method_names}

    def record_sync(self, seconds: float) -> None:
        self._sync_duration.observe(seconds)

    def record_snapshot(self, kind: str, seconds: float) -> None:
        self._snapshot_duration.labels(kind).observe(seconds)

    def record_snapshot_failure(self, kind: str) -> None:
        self._snapshot_failures.labels(kind).inc()


class MethodMetrics:
    """The series of one method. Labels are bound once, so that a successful call needs no label lookup."""

    def __init__(self, metrics: Metrics, method_name: str) -> None:
        self._calls, self._rejected_steps, self._method_name = metrics.calls, metrics.rejected_steps, method_name
        self.duration = metrics.call_duration.labels(method_name)
        self._successful_calls = metrics.calls.labels(method_name, "OK")
        self._received_bytes = metrics.received_bytes.labels(method_name)
        self._sent_bytes = metrics.sent_bytes.labels(method_name)
        self._duplicate_steps = metrics.duplicate_steps.labels(method_name) if method_name in _STEP_METHODS else None

    def record_success(self, call: Call, reply: Reply) -> None:
        self._successful_calls.inc()
        self._received_bytes.inc(call.layout.nbytes)
        self._sent_bytes.inc(reply.tensors.layout.nbytes)
        if self._duplicate_steps and reply.message.outcome.repeated:  # type: ignore[attr-defined]
            self._duplicate_steps.inc()

    def record_failure(self, error: Error) -> None:
        status_name = status.get_status_code(error).name
        self._calls.labels(self._method_name, status_name).inc()
        if self._method_name in _STEP_METHODS and status_name != "CANCELLED":
            self._rejected_steps.labels(self._method_name, error.reason).inc()

    def record_cancellation(self) -> None:
        self._calls.labels(self._method_name, "CANCELLED").inc()


class CallRecorder:
    """Times and counts the calls of one RPC: a unary call, or each successive call on a stream.

    A failure between calls is counted under `default_metrics`, with no duration.
    """

    def __init__(self, default_metrics: MethodMetrics) -> None:
        self._default_metrics = default_metrics
        self._current_metrics: MethodMetrics | None = None
        self._start_time = 0.0

    def start_call(self, metrics: MethodMetrics) -> None:
        self._current_metrics, self._start_time = metrics, time.perf_counter()

    def _end_call(self) -> MethodMetrics:
        metrics, self._current_metrics = self._current_metrics, None
        if metrics is None:
            return self._default_metrics
        metrics.duration.observe(time.perf_counter() - self._start_time)
        return metrics

    def record_success(self, call: Call, reply: Reply) -> None:
        self._end_call().record_success(call, reply)

    def record_failure(self, error: Error) -> None:
        self._end_call().record_failure(error)

    def close(self) -> None:
        """Count a call that is still in progress as cancelled by its client."""
        if self._current_metrics:
            self._end_call().record_cancellation()
