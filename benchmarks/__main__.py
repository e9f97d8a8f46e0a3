"""`python -m benchmarks`."""

import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

import click

from benchmarks.harness import environment, report
from benchmarks.harness.network import build_sandbox_prefix
from benchmarks.harness.timing import BenchmarkRun
from benchmarks.harness.workloads import SHAPES
from benchmarks.suites import RESULTS_DIRECTORY, SUITES


@click.command(epilog="\b\n" + "\n".join(f"{name:11} {suite.__doc__}" for name, suite in SUITES.items()))
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)), metavar="[SUITE]...")
@click.option(
    "--workload", "workloads", multiple=True, type=click.Choice(list(SHAPES)), help="Measure only this workload."
)
@click.option("--seconds", type=click.FloatRange(0, min_open=True), help="Duration of a measurement.  [default: 1]")
@click.option("--quick", is_flag=True, help="Check that the suites work, on their smallest cases.")
@click.option("--peers/--no-peers", default=True, help="Whether to run torch, Ray, TensorFlow and Flower.")
@click.option("--flower-python", default=sys.executable, type=click.Path(exists=True), help="A Python that has flwr.")
@click.option(
    "--out",
    "output_directory",
    default=RESULTS_DIRECTORY,
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Directory for results and for durable sessions' data.  [default: build/benchmarks]",
)
@click.option("--sandboxed", is_flag=True, hidden=True)
def main(
    suites: tuple[str, ...],
    workloads: tuple[str, ...],
    seconds: float | None,
    quick: bool,
    peers: bool,
    flower_python: str,
    output_directory: Path,
    sandboxed: bool,
) -> None:
    """Benchmark optstep and its peers in the named suites, or in all. Needs Linux, util-linux and iproute2.

    All processes run in network namespaces with no external route. A missed goal is only reported; an incorrect result
    fails the run.
    """
    if not sandboxed:
        command = [*build_sandbox_prefix(), sys.executable, "-m", "benchmarks", "--sandboxed", *sys.argv[1:]]
        os.execvp(command[0], command)
    output_directory.mkdir(parents=True, exist_ok=True)
    missed_goals, failed_suites = [], []
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=output_directory) as scratch_directory:
        seconds = seconds or (0.02 if quick else 1.0)
        run = BenchmarkRun(
            Path(scratch_directory), seconds, quick, peers, workloads, str(Path(flower_python).absolute())
        )
        environment_info = environment.describe_environment(run)
        for name in suites or SUITES:
            start, tables = time.monotonic(), []
            try:
                for table in SUITES[name](run):
                    click.echo(table.to_markdown())
                    tables.append(table)
                    missed_goals += table.list_missed_goals()
                    report.save_results(output_directory / f"{name}.json", tables, environment_info)
            except Exception:  # Continue with the remaining suites.
                traceback.print_exc()
                failed_suites.append(name)
            click.echo(f"{name} took {time.monotonic() - start:.0f} s\n", err=True)
    if missed_goals:
        click.echo("### Missed goals\n\n" + "\n".join(f"- {line}" for line in missed_goals))
    if failed_suites:
        raise click.ClickException(f"these suites failed: {', '.join(failed_suites)}")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
