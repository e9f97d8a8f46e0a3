"""Training features: each rule's kernel, sparse rows and the torch adapter."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness.oracle import RULES
from benchmarks.harness.process_group import BenchmarkTarget
from benchmarks.harness.report import Metric, Table, compute_speedup
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import Job
from benchmarks.suites import common_targets

_FUSED_RULES = ("Momentum", "SGD", "Adam", "AdamW", "Adagrad")
_TORCH_RULES = (*_FUSED_RULES, "RMSprop")


def run_kernels_suite(run: BenchmarkRun) -> Iterator[Table]:
    """Each rule's kernel, compared with torch's fused and default optimizers."""
    kernel_target = BenchmarkTarget("optstep", "kernel", server_count=0)
    with run.start_targets(
        kernel_target, BenchmarkTarget("torch", "torch_local", server_count=0, is_peer=True)
    ) as groups:
        for workload in run.select_workloads("mlp" if run.quick else "resnet18"):
            table = Table(
                f"Kernels on {workload}",
                "Median time with no transport. optstep writes to a back buffer and checks it, so that a step can be "
                "rejected; torch steps in place.",
                "rule",
            )
            for rule in RULES:
                cases = {"optstep": groups["optstep"].load_case("Step", Job(workload, rule))}
                for name, fused, rules in (("torch fused", True, _FUSED_RULES), ("torch default", False, _TORCH_RULES)):
                    if run.peers and rule in rules:
                        cases[name] = groups["torch"].load_case("Step", Job(workload, rule, options={"fused": fused}))
                times = run.measure_interleaved(cases, time_factor=0.4)
                fused_time = times.get("torch fused")
                ratios = {
                    "time over fused": Metric(times["optstep"] / fused_time, maximum=1.7) if fused_time else None,
                    "speed over default": compute_speedup(
                        times, "optstep", ["torch default"], 3 if rule == "Adam" else None
                    ),
                }
                table.add(rule, times, ratios)
            yield table


def run_sparse_suite(run: BenchmarkRun) -> Iterator[Table]:
    """4,096 rows of a 10M × 32 table, compared with torch RPC and a small table."""
    table = Table(
        "Sparse rows over loopback TCP",
        "Median time to step 4,096 random rows with Adagrad and return them.",
        "table",
    )
    row_count, small_row_count = (200_000, 10_000) if run.quick else (10_000_000, 100_000)
    small_name = f"optstep on {small_row_count:,} rows"
    with run.start_targets(
        common_targets.OPTSTEP, common_targets.TORCH_TCP, common_targets.tune_allocator(common_targets.TORCH_TCP)
    ) as groups:
        job = Job("table", "Adagrad", options={"rows": row_count})
        cases = {
            name: group.load_case("RowStep" if group.target.is_peer else "embedding:RowStep", job)
            for name, group in groups.items()
        }
        cases[small_name] = groups["optstep"].load_case(
            "embedding:RowStep", replace(job, options={"rows": small_row_count})
        )
        times = run.measure_interleaved(cases)
    ratios = {
        "vs torch RPC": compute_speedup(times, "optstep", ["torch RPC"], 2),
        "vs tuned": compute_speedup(times, "optstep", [common_targets.TUNED_NAME]),
        "time over small table": Metric(times["optstep"] / times[small_name], maximum=2),
    }
    table.add(f"{row_count:,} × 32", times, ratios)
    yield table


def run_adapter_suite(run: BenchmarkRun) -> Iterator[Table]:
    """A step through RemoteOptimizer, compared with the NumPy client."""
    table = Table(
        "The torch adapter",
        "Median time. The adapter also detects modified weights and loads the result into the model. The NumPy client "
        "passes ordinary arrays; with `out=`, it also writes the result into the caller's arrays.",
    )
    transports = {"TCP": common_targets.OPTSTEP, "Unix socket": common_targets.OPTSTEP_UNIX}
    runners = {"adapter": "adapter:Step", "NumPy": "Step", "NumPy out=": "StepWithOut"}
    for transport, target in transports.items():
        with run.start_targets(*(replace(target, name=name) for name in runners)) as groups:
            for workload in run.select_workloads("tiny", "mlp", "many", "resnet18"):
                cases = {name: groups[name].load_case(runner, Job(workload)) for name, runner in runners.items()}
                times = run.measure_interleaved(cases, time_factor=3, batch_count=20)
                ratios = {
                    "time over NumPy": Metric(times["adapter"] / times["NumPy"], maximum=1.25),
                    "time over out=": Metric(times["adapter"] / times["NumPy out="]),
                }
                table.add(f"{workload}, {transport}", times, ratios)
    yield table
