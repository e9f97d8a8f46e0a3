"""The CPU and memory limits of this process, from the machine and from its cgroups."""

import math
import os
from pathlib import Path

import psutil

_ROOT_DIRECTORY = Path("/")


def _read_cgroup_files(root_directory: Path, name: str, controller: str = "") -> list[list[str]]:
    """Return the fields of the cgroup file `name`, for this process's group and for each of its ancestors.

    cgroup v1 has a hierarchy for each `controller`. cgroup v2 has one unnamed hierarchy.
    """
    try:
        lines = [line.split(":", 2) for line in (root_directory / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    process_group = Path(
        next((path for _, controllers, path in lines if controller in controllers.split(",")), "").lstrip("/")
    )
    files = [
        root_directory / "sys/fs/cgroup" / controller / group / name
        for group in (process_group, *process_group.parents)
    ]
    return [file.read_text().split() for file in files if file.exists()]


def get_core_count(root_directory: Path = _ROOT_DIRECTORY) -> int:
    """Return the number of usable CPUs, from /proc and /sys under `root_directory`."""
    cpu_count = os.process_cpu_count() or 1
    version_1_quotas = zip(
        _read_cgroup_files(root_directory, "cpu.cfs_quota_us", "cpu"),
        _read_cgroup_files(root_directory, "cpu.cfs_period_us", "cpu"),
        strict=True,
    )
    quotas = _read_cgroup_files(root_directory, "cpu.max") + [quota + period for quota, period in version_1_quotas]
    return min([cpu_count, *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])


def get_memory_limit(root_directory: Path = _ROOT_DIRECTORY) -> int:
    """Return the number of usable bytes, from /proc and /sys under `root_directory`."""
    limits = _read_cgroup_files(root_directory, "memory.max") + _read_cgroup_files(
        root_directory, "memory.limit_in_bytes", "memory"
    )
    return min([psutil.virtual_memory().total, *(int(limit) for (limit,) in limits if limit.isdigit())])
