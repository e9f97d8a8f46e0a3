"""Many sessions, many steps and many clients."""

import signal
import time
from collections.abc import Iterator
from dataclasses import replace

import optstep
from benchmarks.harness.process_group import BenchmarkCase
from benchmarks.harness.report import Metric, Table
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import Job
from benchmarks.suites import common_targets

_MB = 10**6


def _to_megabytes(nbytes: float, maximum: float | None = None) -> Metric:
    return Metric(nbytes / _MB, " MB", maximum=maximum and round(maximum / _MB))


def _time_call(case: BenchmarkCase, method: str, *args: int) -> float:
    start = time.perf_counter()
    case.call(method, *args)
    return time.perf_counter() - start


def _measure_many_sessions(run: BenchmarkRun) -> Table:
    count = 20 if run.quick else 10_000
    table = Table(
        f"{count:,} durable sessions",
        "One client, and the tiny workload in each session. After the kill, every session is read back and checked.",
        "task",
    )
    with run.start_targets(common_targets.OPTSTEP) as groups, (group := groups["optstep"]).running():
        case = group.load_case("concurrent_clients:Sessions", Job("tiny", options={"sessions": count}))

        def add_row(task: str, seconds: float) -> None:
            memory = {"server's memory": _to_megabytes(group.call_server("get_resident_bytes"))}
            table.add(task, {"total": seconds, "per session": seconds / count}, memory)

        add_row("create each", _time_call(case, "create_sessions"))
        add_row("step each", _time_call(case, "run", 1))
        add_row("list", _time_call(case, "list_sessions"))
        add_row("start after kill -9", group.call_server("restart", signal.SIGKILL)[1])
        add_row("pull each", _time_call(case, "verify"))
        stop_seconds, start_seconds = group.call_server("restart", signal.SIGTERM)
        add_row("stop cleanly", stop_seconds)
        add_row("start again", start_seconds)
        case.call("list_sessions")
    return table


def _measure_memory_growth(run: BenchmarkRun) -> Table:
    sample_steps = (20, 70, 100) if run.quick else (10_000, 70_000, 100_000)
    table = Table(
        f"Memory over {sample_steps[-1]:,} steps",
        "Resident memory, with durable steps of the tiny workload. The server's deduplication table fills during "
        f"the first 65,536. The goal is at most 5% growth from step {sample_steps[0]:,} on.",
        "process",
    )
    resident_bytes: dict[str, list[int]] = {"server": [], "client": []}
    with run.start_targets(common_targets.OPTSTEP) as groups, (group := groups["optstep"]).running():
        case = group.load_case("concurrent_clients:LongRun", Job("tiny", options=common_targets.DURABLE))
        for previous_step, sample_step in zip((0, *sample_steps), sample_steps, strict=False):
            resident_bytes["client"].append(case.call("run_untimed", sample_step - previous_step))
            resident_bytes["server"].append(group.call_server("get_resident_bytes"))
        case.call("verify")
    for process, sizes in resident_bytes.items():
        metrics = {
            f"at {sample_step:,}": _to_megabytes(size) for sample_step, size in zip(sample_steps, sizes, strict=True)
        }
        table.add(process, {}, metrics | {"growth": Metric(100 * (sizes[-1] / sizes[0] - 1), "%", maximum=5)})
    return table


def _measure_peak_memory(run: BenchmarkRun) -> Table:
    budget = 2**28
    table = Table(
        "Peak memory with many clients",
        "The server's peak resident memory while all the clients step one durable momentum session at once, twice. "
        "The goal is twice its parameters and state, plus a transfer budget of 256 MiB, plus 400 MB.",
        "clients",
    )
    target = replace(common_targets.OPTSTEP, options={"flags": [f"--transfer-budget={budget}"]})
    for workload in run.select_workloads("mlp") if run.quick else run.select_workloads("resnet18", "mlp"):
        # Enough clients that their gradients total several times the transfer budget.
        count = 4 if run.quick else max(4, min(1024, 6 * budget // Job(workload).nbytes))
        for mode, session in (("each stepping", {}), ("in rounds", {"aggregation": optstep.Sync(count)})):
            job = Job(workload, options={"clients": count, "session": session})
            with run.start_targets(target) as groups, (group := groups["optstep"]).running():
                case = group.load_case("concurrent_clients:ConcurrentClients", job)
                seconds = case.call("run", 2)[-1]
                case.call("verify")
                peak = _to_megabytes(
                    group.call_server("get_peak_bytes"), maximum=2 * 2 * job.nbytes + budget + 400 * _MB
                )
            table.add(f"{count:,} on {workload}, {mode}", {"a step by all": seconds}, {"peak": peak})
    return table


def run_scale_suite(run: BenchmarkRun) -> Iterator[Table]:
    """10,000 sessions, memory over 100,000 steps, and peak memory with many clients."""
    yield _measure_many_sessions(run)
    yield _measure_memory_growth(run)
    yield _measure_peak_memory(run)
