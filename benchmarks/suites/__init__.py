"""The suites. Each takes a `BenchmarkRun` and yields tables. Its docstring is its `--help` line."""

from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness.report import Table
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.suites import compression, durable, link, rounds, scale, snapshots, step, streaming, training, wide

RESULTS_DIRECTORY = Path(__file__).parents[2] / "build" / "benchmarks"

SUITES: dict[str, Callable[[BenchmarkRun], Iterator[Table]]] = {
    "step": step.run_step_suite,
    "tls": step.run_tls_suite,
    "link": link.run_link_suite,
    "streaming": streaming.run_streaming_suite,
    "shards": link.run_shards_suite,
    "compression": compression.run_compression_suite,
    "commit": link.run_commit_suite,
    "kernels": training.run_kernels_suite,
    "sparse": training.run_sparse_suite,
    "adapter": training.run_adapter_suite,
    "durable": durable.run_durable_suite,
    "snapshots": snapshots.run_snapshots_suite,
    "scale": scale.run_scale_suite,
    "rounds": rounds.run_rounds_suite,
    "metrics": durable.run_metrics_suite,
    "wide": wide.run_wide_suite,
}
