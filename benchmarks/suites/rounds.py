"""Synchronous rounds: every worker sends gradients, and gets the parameters after one step on their mean."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import optstep
from benchmarks.harness.process_group import BenchmarkCase, BenchmarkTarget, ProcessGroup
from benchmarks.harness.report import Metric, Table, compute_speedup
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import Job
from benchmarks.suites import common_targets

_WORKER_COUNTS = {"mlp": 8, "resnet18": 4}
_TCP_GOALS = {"mlp": 1.3, "resnet18": 1}


def _load_optstep_case(group: ProcessGroup, job: Job, runner: str = "Step", *, durable: bool = False) -> BenchmarkCase:
    session = {"aggregation": optstep.Sync(job.worker_count), "durable": durable}
    return group.load_case(runner, replace(job, options={"session": session}))


def _create_jobs(run: BenchmarkRun, *defaults: str) -> dict[str, Job]:
    jobs = [
        Job(name, worker_count=2 if run.quick else _WORKER_COUNTS.get(name, 4))
        for name in run.select_workloads(*defaults)
    ]
    return {f"{job.worker_count} on {job.workload}": job for job in jobs}


def _measure_round(run: BenchmarkRun, groups: dict[str, ProcessGroup], job: Job, runner: str) -> dict[str, float]:
    cases = {"optstep": _load_optstep_case(groups["optstep"], job, runner)}
    for name, group in groups.items():
        if group.target.is_peer:
            # Flower and Ray start their own workers, from one process.
            cases[name] = group.load_case("Round", job, None if group.target.server_count else slice(1))
    cases["optstep durable"] = _load_optstep_case(groups["optstep"], job, runner, durable=True)
    return run.measure_interleaved(cases)


def _measure_tcp(run: BenchmarkRun) -> Table:
    table = Table(
        "Rounds over loopback TCP",
        "Median time of a round, with each worker in a process of its own. A ratio is the peer's time over optstep's.",
        "workers",
    )
    jobs = _create_jobs(run, *_WORKER_COUNTS)
    max_worker_count = max(job.worker_count for job in jobs.values())
    no_telemetry = {"FLWR_TELEMETRY_ENABLED": "0"}
    flower = BenchmarkTarget(
        "Flower", "flower", server_count=0, env=no_telemetry, python=run.flower_python, is_peer=True
    )
    targets = [
        replace(target, client_count=max_worker_count) for target in (common_targets.OPTSTEP, common_targets.TORCH_TCP)
    ]
    with run.start_targets(*targets, flower) as groups:
        for label, job in jobs.items():
            times = _measure_round(run, groups, job, "Step")
            metrics = {
                "optstep's rounds": Metric(1 / times["optstep"], "/s"),
                "vs torch RPC": compute_speedup(times, "optstep", ["torch RPC"], _TCP_GOALS.get(job.workload)),
                "vs Flower": compute_speedup(times, "optstep", ["Flower"], 2),
            }
            table.add(label, times, metrics)
    return table


def _measure_same_host(run: BenchmarkRun) -> Table:
    table = Table("Rounds on the same host", "Median time of a round. optstep's workers use shared arrays.", "workers")
    jobs = _create_jobs(run, "mlp" if run.quick else "resnet18")
    max_worker_count = max(job.worker_count for job in jobs.values())
    targets = [
        replace(target, client_count=max_worker_count)
        for target in (common_targets.OPTSTEP_UNIX, common_targets.TORCH_SAME_HOST)
    ]
    with run.start_targets(*targets, common_targets.RAY) as groups:
        for label, job in jobs.items():
            times = _measure_round(run, groups, job, "SharedStep")
            table.add(label, times, {"vs fastest peer": compute_speedup(times, "optstep", ["torch RPC", "Ray"], 2)})
    return table


def _measure_worker_scaling(run: BenchmarkRun) -> Iterator[Table]:
    worker_counts = (2, 3) if run.quick else (2, 4, 8, 16)
    with run.start_targets(replace(common_targets.OPTSTEP, client_count=worker_counts[-1])) as groups:
        for workload in run.select_workloads("mlp"):
            table = Table(
                f"Round time against workers, on {workload}",
                "Median time over loopback TCP. The goal is to grow no faster than the number of workers.",
                "workers",
            )
            times = run.measure_interleaved(
                {
                    str(count): _load_optstep_case(groups["optstep"], Job(workload, worker_count=count))
                    for count in worker_counts
                },
                time_factor=0.7,
            )
            for count in worker_counts:
                growth = Metric(times[str(count)] / times["2"], maximum=count / 2) if count > 2 else None
                table.add(str(count), {"round": times[str(count)]}, {"time over 2 workers'": growth})
            yield table


def _measure_many_workers(run: BenchmarkRun) -> Table:
    worker_count = 8 if run.quick else 256
    table = Table(
        f"{worker_count} waiting workers",
        "A durable session. The workers are asyncio clients in one process, each with its own connection. Another "
        "process checks the server's health every 10 ms, throughout the timed rounds.",
    )
    options = {"clients": worker_count, "session": {"aggregation": optstep.Sync(worker_count)}}
    with (
        run.start_targets(replace(common_targets.OPTSTEP, client_count=2)) as groups,
        (group := groups["optstep"]).running(),
    ):
        for workload in run.select_workloads("tiny", "mlp"):
            job = Job(workload, options=options)
            with (
                group.load_case("concurrent_clients:ConcurrentClients", job) as workers_case,
                group.load_case("concurrent_clients:HealthChecker", job, slice(1, 2)) as health_case,
            ):
                workers_case.call("run", 1)
                health_case.call("start_checks")
                round_times = workers_case.call("run", 2 if run.quick else 8)
                check_times = health_case.call("stop_checks")
                workers_case.call("verify")
            times = {"round": statistics.median(round_times), "median health check": statistics.median(check_times)}
            table.add(workload, times, {"slowest health check": Metric(1e3 * max(check_times), " ms", maximum=100)})
    return table


def run_rounds_suite(run: BenchmarkRun) -> Iterator[Table]:
    """Synchronous rounds compared with torch RPC, Flower and Ray, and with up to 256 workers."""
    yield _measure_tcp(run)
    yield _measure_same_host(run)
    yield from _measure_worker_scaling(run)
    yield _measure_many_workers(run)
