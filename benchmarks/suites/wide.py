"""Every feature through every interface, on workloads not used in tuning, compared with a plain step."""

import signal
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import optstep
from benchmarks.harness.oracle import RULES
from benchmarks.harness.process_group import ProcessGroup
from benchmarks.harness.report import Metric, Table, format_number
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import Job
from benchmarks.suites import common_targets

_BASELINE_NAME = "plain step"
_INTERFACES = ("TCP", "asyncio", "Unix", "TLS")
_NODE_MODULES = Path(__file__).parents[2] / "examples" / "node" / "node_modules"


class _Feature(NamedTuple):
    runner: str = "service:Step"
    rule: str = "Momentum"
    options: dict[str, Any] = {}  # noqa: RUF012
    interfaces: tuple[str, ...] = _INTERFACES


def _with_session_options(**settings: Any) -> _Feature:
    return _Feature(options={"session": settings})


def _with_step_options(**arguments: Any) -> _Feature:
    return _Feature(options={"step": arguments})


_CALLS = {
    "step": _Feature(),
    "step, out=": _Feature("service:StepWithOut"),
    "step, shared arrays": _Feature("service:SharedStep"),
    "step, new lr": _with_step_options(lr=0.01),
    "step, clip_norm": _with_step_options(clip_norm=1e9),
    "step, bfloat16 on the wire": _with_step_options(upload="bfloat16", download="bfloat16"),
    "step, durable": _with_session_options(durable=True),
    "step, every row sparse": _Feature("features:SparseStep"),
    "submit": _Feature("features:Submit"),
    "push": _Feature("features:Push"),
    "Sync round of one": _with_session_options(aggregation=optstep.Sync(1)),
    "Async": _with_session_options(aggregation=optstep.Async()),
    "Buffered of one": _with_session_options(aggregation=optstep.Buffered(1)),
    "gradient_step": _Feature("features:GradientStep", "SGD"),
    "momentum_step": _Feature("features:MomentumStep"),
    "momentum_step, session_id": _Feature("features:ServerVelocityStep"),
    "apply, Adam": _Feature("features:Apply", "Adam"),
    "create_session": _Feature("features:Create"),
    "pull": _Feature("features:Pull"),
    "state": _Feature("features:State"),
    "assign": _Feature("features:Assign"),
    "export": _Feature("features:Export"),
    "import_session": _Feature("features:Import"),
    **{
        f"step, {dtype}": _Feature("features:DtypeStep", options={"dtype": dtype})
        for dtype in ("float64", "float16", "bfloat16")
    },
    # A rule's code is independent of the interface, so it is enough to cover both data planes.
    **{f"step, {rule}": _Feature(rule=rule, interfaces=("TCP", "Unix")) for rule in RULES if rule != "Momentum"},
    "optstep sessions export": _Feature("external_clients:ExportCommand", interfaces=("TCP",)),
    "optstep sessions import": _Feature("external_clients:ImportCommand", interfaces=("TCP",)),
}
_UNARY = {"unary Step, generated stub": _Feature("external_clients:UnaryStep", interfaces=("TCP",))}
_MAX_UNARY_BYTES = 2**26  # The server takes larger requests only on the stream.
_NODE = {"step, Node": _Feature("external_clients:NodeStep", interfaces=("TCP",))}
_TORCH = {
    "RemoteOptimizer.step": _Feature("adapter:Step", interfaces=("TCP", "Unix", "TLS")),
    "LocalSGD.sync": _Feature("adapter:OuterStep", "SGD", interfaces=("TCP", "Unix", "TLS")),
}

_COMMAND = ["-m", "optstep_server"]
_STARTUP_COMMANDS = {
    "import numpy, grpc": (["-c", "import numpy, grpc; print(1)"], "1"),
    "import optstep": (["-c", "import optstep; print(1)"], "1"),
    "optstep --version": ([*_COMMAND, "--version"], optstep.__version__),
    "optstep health": ([*_COMMAND, "health"], "is serving"),
    "optstep sessions list": ([*_COMMAND, "sessions", "list", "--json"], "[]"),
    "optstep.local(), one step": (["-c", "import optstep; print(optstep.local().gradient_step(2, 1, 0.5))"], "1.5"),
}


def _measure_features(run: BenchmarkRun, groups: Mapping[str, ProcessGroup], workload: str) -> Table:
    features = _CALLS | (_TORCH if run.peers else {}) | (_NODE if _NODE_MODULES.exists() else {})
    job = Job(workload)
    features |= _UNARY if job.nbytes < _MAX_UNARY_BYTES else {}
    table = Table(
        f"Every feature on {workload}: {len(job.shapes):,} tensors, {format_number(job.nbytes / 1e6)} MB",
        "Median time. A ratio is that time over a plain float32 momentum step's, in memory and over TCP, "
        "interleaved with it. Each asyncio call starts and stops its loop. Server-side velocity is durable. "
        "Commands include start-up."
        + ("" if _NODE_MODULES.exists() else " Node is skipped: run `npm ci` in examples/node."),
        "feature",
    )
    with groups["TCP"].load_case("Step", job) as baseline:
        for name, (runner, rule, options, interfaces) in features.items():
            feature_job = replace(job, rule=rule, options=options)
            cases = {interface: groups[interface].load_case(runner, feature_job) for interface in interfaces}
            times = run.measure_interleaved(
                cases, persistent_cases={_BASELINE_NAME: baseline}, time_factor=0.04, batch_count=3
            )
            table.add(
                name,
                times,
                {f"{interface} ratio": Metric(times[interface] / times[_BASELINE_NAME]) for interface in interfaces},
            )
    return table


def _measure_startup(run: BenchmarkRun, group: ProcessGroup) -> Table:
    table = Table("Start-up", "Median time of a whole process, with the kernels cached.", "command")
    repeat_count = 1 if run.quick else 3
    for name, (arguments, expected_output) in _STARTUP_COMMANDS.items():
        with group.load_case(
            "external_clients:Launch", Job(name, options={"arguments": arguments, "expected_output": expected_output})
        ) as case:
            times = case.call("run", repeat_count)
            case.call("verify")
        table.add(name, {"time": statistics.median(times)})
    start_times = [group.call_server("restart", signal.SIGTERM)[1] for _ in range(repeat_count)]
    table.add("optstep serve, until it listens", {"time": statistics.median(start_times)})
    return table


def run_wide_suite(run: BenchmarkRun) -> Iterator[Table]:
    """Every feature through every interface, at three sizes, and start-up."""
    targets = [
        replace(common_targets.OPTSTEP, name="TCP"),
        replace(common_targets.OPTSTEP, name="asyncio", module="service_asyncio"),
        replace(common_targets.OPTSTEP_UNIX, name="Unix"),
        replace(
            common_targets.OPTSTEP,
            name="TLS",
            options={"tls": common_targets.create_certificate(run.scratch_directory)},
        ),
    ]
    with run.start_targets(*targets) as groups:
        yield _measure_startup(run, groups["TCP"])
        for workload in run.select_workloads("small", "large", "tenfold"):
            yield _measure_features(run, groups, workload)
