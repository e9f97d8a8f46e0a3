"""A step across a network."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.network import Link
from benchmarks.harness.process_group import BenchmarkTarget
from benchmarks.harness.report import Metric, Table, compute_speedup
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import Job
from benchmarks.suites import common_targets

TITLE = "A step over 1 Gbit/s"
BFLOAT16_NAME = "optstep bfloat16"
_BARE_TCP = BenchmarkTarget("bare TCP", "baselines")
_BFLOAT16 = {"step": {"upload": "bfloat16", "download": "bfloat16"}}


def _measure_gigabit_link(run: BenchmarkRun) -> Table:
    table = Table(
        TITLE,
        "Median time between two network namespaces, shaped by `tc tbf` each way. Bare TCP echoes the float32 bytes, "
        "both ways at once. A ratio is the fastest peer's time over optstep's.",
    )
    peers = [
        common_targets.TORCH_TCP,
        common_targets.tune_allocator(common_targets.TORCH_TCP),
        common_targets.TENSORFLOW,
    ]
    names = [peer.name for peer in peers]
    with run.start_targets(
        *(replace(target, link=Link()) for target in (common_targets.OPTSTEP, *peers, _BARE_TCP))
    ) as groups:
        for workload in run.select_workloads("mlp" if run.quick else "resnet18"):
            job = Job(workload)
            cases = {
                name: group.load_case("Echo" if name == _BARE_TCP.name else "Step", job)
                for name, group in groups.items()
            }
            for name, options in ((BFLOAT16_NAME, _BFLOAT16), ("optstep durable", common_targets.DURABLE)):
                cases[name] = groups["optstep"].load_case("Step", replace(job, options=options))
            times = run.measure_interleaved(cases, batch_count=3)
            ratios = {
                "float32": compute_speedup(times, "optstep", names, 1.9),
                "bfloat16": compute_speedup(times, BFLOAT16_NAME, names, 3.5),
            }
            table.add(workload, times, ratios)
    return table


def _measure_high_latency_link(run: BenchmarkRun) -> Table:
    link = Link(round_trip=0.05)
    table = Table(
        "A step over 1 Gbit/s with 50 ms of delay",
        "Median time through a delay line that delays each IP packet by 25 ms each way. The MTU is 65 kB, "
        "TCP's buffers may grow to 32 MiB, and its window is kept between steps. Utilization is the transmission time "
        "plus one round trip, over the measured time. Bare TCP shows the delay line's own capacity.",
    )
    with run.start_targets(replace(common_targets.OPTSTEP, link=link), replace(_BARE_TCP, link=link)) as groups:
        for workload in run.select_workloads("mlp" if run.quick else "resnet18"):
            job = Job(workload)
            cases = {
                "optstep": groups["optstep"].load_case("Step", job),
                _BARE_TCP.name: groups[_BARE_TCP.name].load_case("Echo", job),
            }
            times = run.measure_interleaved(cases, time_factor=2)
            ideal_seconds = 8 * job.nbytes / link.rate + link.round_trip
            utilizations = {
                "optstep's utilization": Metric(100 * ideal_seconds / times["optstep"], "%", minimum=90),
                "bare TCP's utilization": Metric(100 * ideal_seconds / times[_BARE_TCP.name], "%"),
            }
            table.add(workload, times, utilizations)
    return table


def run_shards_suite(run: BenchmarkRun) -> Iterator[Table]:
    """One model over 1, 2 and 4 servers, each behind its own 1 Gbit/s link."""
    table = Table(
        "Shards, each behind its own 1 Gbit/s link",
        "Median time of a step. The client has all the links, and shares the machine's cores with every server.",
    )
    speedup_goals = {2: 1.8} if run.quick else {2: 1.8, 4: 3.3}
    names = {shard_count: f"{shard_count} shard{'s' * (shard_count > 1)}" for shard_count in (1, *speedup_goals)}
    rows = {"optstep": (common_targets.OPTSTEP, "Step")}
    if run.peers:
        rows["torch adapter"] = common_targets.OPTSTEP, "adapter:Step"
    targets = {
        (row, shard_count): replace(target, name=f"{row} {shard_count}", server_count=shard_count, link=Link())
        for row, (target, _) in rows.items()
        for shard_count in names
    }
    with run.start_targets(*targets.values()) as groups:
        for workload in run.select_workloads("mlp" if run.quick else "resnet18"):
            cases = {
                target.name: groups[target.name].load_case(rows[row][1], Job(workload))
                for (row, _), target in targets.items()
            }
            medians = run.measure_interleaved(cases, time_factor=2)
            for row in rows:
                times = {names[shard_count]: medians[targets[row, shard_count].name] for shard_count in names}
                speedups = {
                    f"speedup on {shard_count}": compute_speedup(
                        times, names[shard_count], [names[1]], minimum if row == "optstep" else None
                    )
                    for shard_count, minimum in speedup_goals.items()
                }
                table.add(f"{workload}, {row}", times, speedups)
    yield table


def run_commit_suite(run: BenchmarkRun) -> Iterator[Table]:
    """The cost of atomic commit across shards, each behind its own 1 Gbit/s link."""
    shard_count = 2 if run.quick else 4
    table = Table(
        f"Atomic commit on {shard_count} shards, each behind its own 1 Gbit/s link",
        "Median time of a step. The baseline steps the same rows concurrently, in an independent session on each "
        "server. A sparse step has 4,096 rows of 32 values.",
    )
    atomic = replace(common_targets.OPTSTEP, name="atomic", server_count=shard_count, link=Link())
    independent = replace(atomic, name="independent", module="independent_servers")
    with run.start_targets(atomic, independent) as groups:
        rows = {"sparse": ("embedding:RowStep", "RowStep", Job("tiny", options={"rows": 100_000}))}
        for workload in run.select_workloads("mlp" if run.quick else "resnet18"):
            rows[workload] = "Step", "Step", Job(workload)
            rows[f"{workload}, durable"] = "Step", "Step", Job(workload, options=common_targets.DURABLE)
        for row, (atomic_runner, independent_runner, job) in rows.items():
            cases = {
                "independent": groups["independent"].load_case(independent_runner, job),
                "atomic": groups["atomic"].load_case(atomic_runner, job),
            }
            times = run.measure_interleaved(cases, time_factor=2)
            cost = 100 * (times["atomic"] / times["independent"] - 1)
            table.add(row, times, {"cost": Metric(cost, "%", maximum=10 if job.workload == "resnet18" else None)})
    yield table


def run_link_suite(run: BenchmarkRun) -> Iterator[Table]:
    """A step over 1 Gbit/s, in float32 and bfloat16, and with 50 ms of delay."""
    yield _measure_gigabit_link(run)
    yield _measure_high_latency_link(run)
