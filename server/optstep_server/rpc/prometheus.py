"""The HTTP endpoint for Prometheus, and the gauges that are computed at each scrape."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import prometheus_client
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from optstep.version import __version__
from optstep_server.rpc.service import Service
from optstep_server.sessions.registry import Registry


class GaugeCollector(Collector):
    """Runs in the HTTP server's threads, so it must not iterate over collections that the event loop modifies."""

    def __init__(self, registry: Registry, service: Service) -> None:
        self._registry, self._service = registry, service

    def collect(self) -> Iterator[Metric]:
        memory, budget = self._registry.context.memory, self._service.budget
        transfer_limit = self._registry.context.limits.transfer_budget
        # Shared memory regions are subtracted from `budget.limit` while they exist.
        transfer_bytes = budget.used + transfer_limit - budget.limit
        logs = self._registry.list_disk_logs()
        snapshot_times = [log.snapshots.last_snapshot_time for log in logs if log.snapshots.has_records()]
        now = self._registry.context.clock()
        reference_bytes = self._registry.context.reference_cache.nbytes
        for name, description, value in (
            ("sessions", "Sessions that are being served.", len(self._registry.sessions)),
            ("damaged_sessions", "Sessions whose files are corrupt.", len(self._registry.damaged)),
            ("loading_sessions", "Stored sessions that have not been loaded yet.", len(self._registry.pending)),
            (
                "disk_used_bytes",
                "The size of the served sessions' files.",
                sum(log.files.get_disk_bytes() for log in logs),
            ),
            (
                "snapshot_age_seconds",
                "The age of the oldest snapshot of any session that has changed since its snapshot.",
                now - min(snapshot_times, default=now),
            ),
            ("open_calls", "Open calls and streams, out of --max-streams.", self._service.open_call_count),
            ("memory_claimed_bytes", "Memory reserved by sessions.", memory.used),
            ("memory_limit_bytes", "The value of --max-memory.", memory.limit),
            ("reference_bytes", "Memory of quantized replies' references.", reference_bytes),
            ("transfer_claimed_bytes", "Memory reserved by calls in flight and shared regions.", transfer_bytes),
            ("transfer_limit_bytes", "The value of --transfer-budget.", transfer_limit),
        ):
            yield GaugeMetricFamily(f"optstep_{name}", description, value)
        if directory := self._registry.data_directory:
            free_bytes = shutil.disk_usage(directory.path).free
            yield GaugeMetricFamily("optstep_disk_free_bytes", "Free space for the data directory.", free_bytes)
        build_info = GaugeMetricFamily("optstep_build_info", "The server's version.", labels=["version"])
        build_info.add_metric([__version__], 1)
        yield build_info


@contextmanager
def serve_metrics(registry: CollectorRegistry, host: str, port: int) -> Iterator[int]:
    """Serve `registry` and the standard process metrics over HTTP, and yield the bound port."""
    prometheus_client.ProcessCollector(registry=registry)
    server, _ = prometheus_client.start_http_server(port, host, registry)
    with server:
        try:
            yield server.server_port
        finally:
            server.shutdown()
