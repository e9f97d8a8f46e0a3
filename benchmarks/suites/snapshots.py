"""Background snapshots and recovery of a large table."""

import statistics
from collections.abc import Iterator

import numpy as np

from benchmarks.harness.process_group import BenchmarkTarget
from benchmarks.harness.report import Metric, Table
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import Job
from benchmarks.targets.embedding import ROWS_PER_STEP, WIDTH

_METRICS_ADDRESS = "127.0.0.1:9464"


def _count_snapshots(metrics_text: str, kind: str) -> Metric:
    line_start = f'optstep_snapshot_duration_seconds_count{{kind="{kind}"}} '
    return Metric(float(metrics_text.partition(line_start)[2].partition("\n")[0] or 0), "")


def run_snapshots_suite(run: BenchmarkRun) -> Iterator[Table]:
    """The slowest step, recovery after kill -9, and disk use, on a 10M × 32 Adagrad table. Needs 10 GB of disk."""
    row_count = 100_000 if run.quick else 10_000_000
    session_bytes = 2 * 4 * WIDTH * row_count
    steps = Table(
        f"Durable steps on a {row_count:,} × {WIDTH} Adagrad table",
        f"One client steps {ROWS_PER_STEP:,} random rows at a time, while snapshots are written in the background. "
        "Disk use is the peak, over the session's size.",
        "duration",
    )
    recovery = Table(
        "Recovery of that table after kill -9",
        "From the start of the process until the session is served. The budget is twice the time to read the full "
        "snapshot's file, plus 5 s. Sampled rows are then checked.",
        "files",
    )
    target = BenchmarkTarget("optstep", "durable_table", {"flags": [f"--metrics-listen={_METRICS_ADDRESS}"]})
    job = Job("tiny", options={"rows": row_count, "rows_per_step": ROWS_PER_STEP})
    with run.start_targets(target) as groups, (group := groups["optstep"]).running():
        case = group.load_case("TableStep", job)
        case.call("run_for", run.seconds / 10)  # The first steps open the connection.
        durations = case.call("run_for", 30 * run.seconds)
        metrics_text = group.call_server("scrape_metrics", _METRICS_ADDRESS)
        for is_cached in (True, False):
            read_seconds, seconds = group.call_server("measure_recovery", is_cached)
            case.call("verify")
            recovery.add(
                "in the page cache" if is_cached else "on disk only",
                {"recovery": seconds, "read the snapshot": read_seconds},
                {"time over budget": Metric(seconds / (2 * read_seconds + 5), maximum=1)},
            )
            if is_cached:
                case.call("run_for", 5 * run.seconds)
        median = statistics.median(durations)
        steps.add(
            f"{30 * run.seconds:g} s",
            {"median": median, "99.9%": float(np.quantile(durations, 0.999)), "slowest": max(durations)},
            {
                "slowest over median": Metric(max(durations) / median, maximum=10),
                "full snapshots": _count_snapshots(metrics_text, "snapshot"),
                "deltas": _count_snapshots(metrics_text, "delta"),
                "disk use": Metric(group.call_server("get_peak_disk_bytes") / session_bytes, maximum=6),
            },
        )
    yield steps
    yield recovery
