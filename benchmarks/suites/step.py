"""One momentum step: gradients in, parameters out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.harness.process_group import BenchmarkTarget, ProcessGroup
from benchmarks.harness.report import Metric, Table, compute_speedup
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import EXTRA, STANDARD, Job
from benchmarks.suites import common_targets

TCP_TITLE, SAME_HOST_TITLE = "A step over loopback TCP", "A step on the same host"
SHARED_NAME, OUT_NAME = "optstep shared arrays", "optstep out="
_UNARY_NAME = "unary gRPC"
_BARE_SOCKET = BenchmarkTarget("bare socket", "socket_step")
_PEER_NAMES = (common_targets.TORCH_TCP.name, common_targets.TENSORFLOW.name, common_targets.RAY.name)
# Above this size, the targets do not all fit in memory together.
_MAX_INTERLEAVED_BYTES = 2**28
_MEMORY_NOTE = " To limit memory on gpt2, the other targets run after optstep and its peers, not interleaved."

_TCP_GOALS = {"tiny": 3, "mlp": 2, "lora": 2, "many": 10, "resnet18": 1.5, "gpt2": 1.5}
_MAX_TIME_OVER_BARE_SOCKET = {"resnet18": 1.2, "gpt2": 1.2}
_SHARED_GOAL = 2
_OUT_GOALS = dict.fromkeys(("tiny", "mlp", "many", "lora", "odd", "resnet18"), 1.5)
_TLS_GOALS = {"resnet18": 1.4}


class _CaseSpec(NamedTuple):
    target: BenchmarkTarget
    runner: str = "Step"
    options: dict[str, Any] = {}  # noqa: RUF012


def _measure_workloads(
    run: BenchmarkRun, primary: Sequence[_CaseSpec], secondary: Sequence[_CaseSpec]
) -> Iterator[tuple[str, dict[str, float]]]:
    """Measure all specs interleaved on each workload. On large workloads, measure `secondary` after `primary`."""

    def measure_specs(groups: dict[str, ProcessGroup], specs: Sequence[_CaseSpec], workload: str) -> dict[str, float]:
        started_specs = [spec for spec in specs if spec.target.name in groups]
        return run.measure_interleaved(
            {
                target.name: groups[target.name].load_case(runner, Job(workload, options=options))
                for target, runner, options in started_specs
            }
        )

    workloads = run.select_workloads(*STANDARD, *EXTRA)
    large_workloads = [workload for workload in workloads if Job(workload).nbytes > _MAX_INTERLEAVED_BYTES]
    with run.start_targets(*(spec.target for spec in secondary)) as secondary_groups:
        with run.start_targets(*(spec.target for spec in primary)) as groups:
            for workload in workloads:
                if workload not in large_workloads:
                    yield workload, measure_specs(groups | secondary_groups, [*primary, *secondary], workload)
            primary_times = {workload: measure_specs(groups, primary, workload) for workload in large_workloads}
        for workload, times in primary_times.items():
            yield workload, times | measure_specs(secondary_groups, secondary, workload)


def _measure_tcp(run: BenchmarkRun) -> Table:
    table = Table(
        TCP_TITLE,
        "Median time. A ratio is the other's time over optstep's. The peers are torch RPC and TensorFlow with "
        'default settings; "tuned" has glibc keep freed memory in both processes. Only "durable" writes to disk. '
        "The bare socket has no protocol, so it is a lower bound." + _MEMORY_NOTE,
    )
    primary = [common_targets.OPTSTEP, common_targets.TORCH_TCP, common_targets.TENSORFLOW, _BARE_SOCKET]
    secondary = [
        _CaseSpec(common_targets.tune_allocator(common_targets.TORCH_TCP)),
        _CaseSpec(common_targets.OPTSTEP_GRPC),
        _CaseSpec(BenchmarkTarget(_UNARY_NAME, "unary_grpc")),
        _CaseSpec(replace(common_targets.OPTSTEP, name="optstep durable"), options=common_targets.DURABLE),
    ]
    for workload, times in _measure_workloads(run, [*map(_CaseSpec, primary)], secondary):
        overhead = times["optstep"] / times[_BARE_SOCKET.name]
        ratios = {
            "vs fastest peer": compute_speedup(times, "optstep", _PEER_NAMES, _TCP_GOALS.get(workload)),
            "vs tuned": compute_speedup(times, "optstep", [common_targets.TUNED_NAME]),
            "time over bare socket's": Metric(overhead, maximum=_MAX_TIME_OVER_BARE_SOCKET.get(workload)),
        }
        table.add(workload, times, ratios)
    return table


def run_tls_suite(run: BenchmarkRun) -> Iterator[Table]:
    """A momentum step over loopback TCP with TLS, on a direct connection and on gRPC."""
    table = Table("A step with TLS", "Median time over loopback TCP.")
    tls = common_targets.create_certificate(run.scratch_directory)
    targets = [
        replace(target, options=target.options | {"tls": tls})
        for target in (common_targets.OPTSTEP, common_targets.OPTSTEP_GRPC)
    ]
    with run.start_targets(*targets) as groups:
        for workload in run.select_workloads("tiny", "mlp", "resnet18"):
            cases = {name: group.load_case("Step", Job(workload)) for name, group in groups.items()}
            times = run.measure_interleaved(cases, time_factor=2)
            speedup = compute_speedup(times, "optstep", [common_targets.OPTSTEP_GRPC.name], _TLS_GOALS.get(workload))
            table.add(workload, times, {"vs gRPC": speedup})
    yield table


def _measure_same_host(run: BenchmarkRun) -> Table:
    table = Table(
        SAME_HOST_TITLE,
        "Median time. optstep is on a Unix socket, and torch RPC has its default transports. A ratio is the other's "
        "time over optstep's. The peers are torch RPC and Ray with default settings. "
        "The durable time is for shared arrays." + _MEMORY_NOTE,
    )
    primary = [
        _CaseSpec(replace(common_targets.OPTSTEP_UNIX, name=SHARED_NAME), "SharedStep"),
        _CaseSpec(replace(common_targets.OPTSTEP_UNIX, name=OUT_NAME), "StepWithOut"),
        _CaseSpec(common_targets.TORCH_SAME_HOST),
        _CaseSpec(common_targets.RAY),
    ]
    durable = _CaseSpec(
        replace(common_targets.OPTSTEP_UNIX, name="optstep durable"), "SharedStep", common_targets.DURABLE
    )
    for workload, times in _measure_workloads(
        run, primary, [_CaseSpec(common_targets.tune_allocator(common_targets.TORCH_SAME_HOST)), durable]
    ):
        ratios = {
            "shared vs fastest peer": compute_speedup(times, SHARED_NAME, _PEER_NAMES, _SHARED_GOAL),
            "out= vs fastest peer": compute_speedup(times, OUT_NAME, _PEER_NAMES, _OUT_GOALS.get(workload)),
            "shared vs tuned": compute_speedup(times, SHARED_NAME, [common_targets.TUNED_NAME]),
        }
        table.add(workload, times, ratios)
    return table


def run_step_suite(run: BenchmarkRun) -> Iterator[Table]:
    """A momentum step, over loopback TCP and on the same host."""
    yield _measure_tcp(run)
    yield _measure_same_host(run)
