"""Training with `LocalSGD` across a slow link."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.harness.network import Link
from benchmarks.harness.report import Metric, Table
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import Job
from benchmarks.suites import common_targets

_BLOCKING = {"sync_interval": 30}
_STREAMING = _BLOCKING | {"fragments": 6, "overlap_steps": 5}
_INT4 = {"upload": "int4", "download": "int4"}
# The options of `LocalSGD` for each row, and the goal for its busy percentage.
_CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "blocking, float32": (_BLOCKING, {"maximum": 50}),
    "streaming, float32": (_STREAMING, {}),
    "blocking, int4": (_BLOCKING | _INT4, {}),
    "streaming, int4": (_STREAMING | _INT4, {"minimum": 90}),
}


def run_streaming_suite(run: BenchmarkRun) -> Iterator[Table]:
    """Streaming DiLoCo over 100 Mbit/s with 50 ms of delay, compared with blocking syncs."""
    table = Table(
        "Local training over 100 Mbit/s with 50 ms of delay",
        "One worker trains six 768 × 768 layers (14 MB) with AdamW on one core, and syncs each tensor every 30 steps. "
        "Streaming uses 6 fragments and 5 steps of overlap. Times are medians of an interval of 30 steps, after the "
        "first full download. Busy is the time outside `LocalSGD.step`. The link passes the first 512 kB after a pause "
        "at full speed, which favors fragments.",
        "sync",
    )
    target = replace(common_targets.OPTSTEP, link=Link(rate=10**8, round_trip=0.05))
    with run.start_targets(target) as groups:
        for name, (options, goal) in _CASES.items():
            with groups[target.name].load_case("local_sgd:Worker", Job("deep", options=options)) as case:
                seconds, busy_fraction = case.call("measure_intervals", *((0, 1) if run.quick else (2, 3)))
            table.add(name, {"interval": seconds}, {"busy": Metric(100 * busy_fraction, "%", **goal)})
    yield table
