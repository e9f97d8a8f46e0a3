"""Compressed rounds across a slow network."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import optstep
from benchmarks.harness.network import Link
from benchmarks.harness.report import Metric, Table, compute_speedup
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import Job
from benchmarks.suites import common_targets

_LINK = Link(rate=10**8, round_trip=0.05)
_WORKER_COUNT, _ROUND_COUNT = 2, 5
_INT4_NAME = "optstep int4"


def run_compression_suite(run: BenchmarkRun) -> Iterator[Table]:
    """A round over 100 Mbit/s with 50 ms of delay, in int4, compared with torch RPC."""
    table = Table(
        "A round over 100 Mbit/s with 50 ms of delay",
        f"{_WORKER_COUNT} workers share the link. optstep's time includes encoding, and is the median of "
        f"{_ROUND_COUNT} rounds after the first, whose download is a full copy. torch RPC's is the faster of 2 rounds. "
        "Bytes are counted at the interface, and compared with the float32 tensors alone.",
    )
    targets = [
        replace(target, link=_LINK, client_count=_WORKER_COUNT)
        for target in (common_targets.OPTSTEP, common_targets.TORCH_TCP)
    ]
    options = {"session": {"aggregation": optstep.Sync(_WORKER_COUNT)}, "step": {"upload": "int4", "download": "int4"}}
    with run.start_targets(*targets) as groups:
        for workload in run.select_workloads("mlp" if run.quick else "resnet18"):
            job, times = Job(workload, worker_count=_WORKER_COUNT), {}
            with groups["optstep"].load_case("QuantizedStep", replace(job, options=options)) as case:
                case.call("run", 1)
                initial_bytes = case.call("get_link_bytes")
                times[_INT4_NAME] = statistics.median(case.call("run", _ROUND_COUNT))
                round_bytes = (case.call("get_link_bytes") - initial_bytes) / _ROUND_COUNT
                case.call("verify")
            if peer := groups.get(common_targets.TORCH_TCP.name):
                with peer.load_case("Round", job) as case:
                    times[peer.target.name] = min(case.call("run", 2))  # On resnet18, each takes 15 seconds.
                    case.call("verify")
            speedup_goal = 6 if workload == "resnet18" else None
            metrics = {
                "vs torch RPC": compute_speedup(times, _INT4_NAME, [common_targets.TORCH_TCP.name], speedup_goal),
                "fewer bytes": Metric(2 * _WORKER_COUNT * job.nbytes / round_bytes, minimum=7),
            }
            table.add(workload, times, metrics)
    yield table
