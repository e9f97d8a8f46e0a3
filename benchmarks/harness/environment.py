"""The hardware and software versions of a benchmark run."""

import contextlib
import importlib.metadata
import platform
import re
import subprocess
from pathlib import Path

import psutil

import optstep
from benchmarks.harness.timing import BenchmarkRun

_PACKAGES = ("grpcio", "protobuf", "numpy", "numba", "torch", "ray", "tensorflow")


def describe_environment(run: BenchmarkRun) -> dict[str, str]:
    cpu_model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {"optstep": optstep.__version__, "Python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    command = [run.flower_python, "-c", "import importlib.metadata as m; print(m.version('flwr'))"]
    if flower_version := subprocess.run(command, capture_output=True, text=True).stdout.strip():
        versions["flwr"] = flower_version
    core_count = len(psutil.Process().cpu_affinity())
    return {
        "processor": f"{cpu_model[1] if cpu_model else platform.machine()}, {core_count} cores",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"Linux {platform.release()}",
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "method": "quick run, results not reliable" if run.quick else f"{run.seconds:g} s per measurement",
    }
