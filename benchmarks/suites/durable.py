"""The overhead of durability and of metrics."""

import math
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.oracle import require
from benchmarks.harness.process_group import BenchmarkTarget
from benchmarks.harness.report import Metric, Table
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import Job
from benchmarks.suites import common_targets

_BATCH_COUNT = 6


def run_durable_suite(run: BenchmarkRun) -> Iterator[Table]:
    """A durable step, compared with an in-memory step and a raw append and fsync."""
    table = Table(
        "Durable steps over loopback TCP",
        "Mean time, to include snapshots. The time budget is a memory step plus 1.5 times the append and sync of the "
        "gradients' bytes. A large step overlaps the two, so it is also compared with the slower of them. Disk usage "
        "is far below the bytes sent because snapshots replace the journal.",
    )
    targets = [replace(common_targets.OPTSTEP, name=name) for name in ("durable", "memory")]
    with run.start_targets(*targets, BenchmarkTarget("append and sync", "baselines", server_count=0)) as groups:
        for workload in run.select_workloads("tiny", "mlp", "many", "resnet18"):
            job = Job(workload)
            # A snapshot is written after about seven steps, or after a few MB plus 64 KiB per tensor if that is more.
            steps_for_snapshots = (2**24 + 2**18 * len(job.shapes)) / job.nbytes
            min_batch_steps = 1 if run.quick else math.ceil(max(48, steps_for_snapshots) / _BATCH_COUNT)
            with (
                groups["durable"].load_case("Step", replace(job, options=common_targets.DURABLE)) as durable_case,
                groups["memory"].load_case("Step", job) as memory_case,
                groups["append and sync"].load_case("Append", job) as append_case,
            ):
                cases = {"durable": durable_case, "memory": memory_case, "append and sync": append_case}
                timings = run.collect_timings(
                    cases, time_factor=0.5, batch_count=_BATCH_COUNT, min_batch_steps=min_batch_steps
                )
                disk_bytes = groups["durable"].call_server("get_disk_bytes")
            times = {name: timing.mean for name, timing in timings.items()}
            times["budget"] = times["memory"] + 1.5 * times["append and sync"]
            slower_seconds = max(times["memory"], times["append and sync"])
            metrics = {
                "time over budget": Metric(times["durable"] / times["budget"], maximum=1),
                "time over the slower": Metric(
                    times["durable"] / slower_seconds, maximum=1.2 if workload == "resnet18" else None
                ),
                "sent": Metric(timings["durable"].step_count * job.nbytes / 1e6, " MB"),
                "on disk": Metric(disk_bytes / 1e6, " MB"),
            }
            table.add(workload, times, metrics)
    yield table


def run_metrics_suite(run: BenchmarkRun) -> Iterator[Table]:
    """A tiny step with metrics enabled and disabled."""
    table = Table(
        "Metrics",
        "Median time over loopback TCP. Server processes differ by a few percent, so each variant has three. "
        "The server counts calls in both variants, so that is also timed alone, as a percentage of the step.",
    )
    metrics_address = "127.0.0.1:9464"
    variants = {"on": {"flags": [f"--metrics-listen={metrics_address}"]}, "off": {}}
    replicas = range(1 if run.quick else 3)
    targets = [
        replace(common_targets.OPTSTEP, name=f"{variant} {index}", options=variants[variant])
        for index in replicas
        for variant in variants
    ]
    with run.start_targets(*targets) as groups:
        for workload in run.select_workloads("tiny"):
            cases = {name: group.load_case("Step", Job(workload)) for name, group in groups.items()}
            medians = run.measure_interleaved(
                cases | {"counting": groups["off 0"].load_case("call_metrics:RecordCall", Job(workload))},
                batch_count=20,
            )
            require(
                "optstep_" in groups["on 0"].call_server("scrape_metrics", metrics_address), "the server has no metrics"
            )
            times = {
                variant: sum(medians[f"{variant} {index}"] for index in replicas) / len(replicas)
                for variant in variants
            }
            metrics = {
                "time over off": Metric(times["on"] / times["off"], maximum=1.05),
                "counting overhead": Metric(100 * medians["counting"] / times["on"], "%", maximum=5),
            }
            table.add(workload, times | {"counting": medians["counting"]}, metrics)
    yield table
