import os

import psutil
import pytest

from optstep_server.limits import Limits, compute_default_budgets
from optstep_server.system import resources

GIB = 2**30
CGROUPS = {
    "version 2": ("0::/\n", {"memory.max": GIB, "cpu.max": "50000 100000"}),
    "version 2, limited above": (
        "0::/pod/box\n",
        {"pod/memory.max": GIB, "pod/cpu.max": "100000 100000", "pod/box/memory.max": "max"},
    ),
    "version 1, mounted at its own group": (
        "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n",
        {"memory/memory.limit_in_bytes": GIB, "cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000},
    ),
}


@pytest.fixture
def write_cgroup_files(tmp_path):
    def write_files(membership, files):
        paths = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
        for name, content in {"proc/self/cgroup": membership, **paths}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))

    return write_files


@pytest.mark.parametrize("hierarchy", CGROUPS)
def test_resources_limited_cgroup_returns_its_limits(tmp_path, write_cgroup_files, hierarchy):
    write_cgroup_files(*CGROUPS[hierarchy])
    assert (resources.get_memory_limit(tmp_path), resources.get_core_count(tmp_path)) == (GIB, 1)


def test_limits_default_budgets_leave_memory_for_process_overhead():
    assert GIB / 2 < sum(compute_default_budgets(GIB)) < GIB - 400e6
    assert (Limits().max_memory, Limits().transfer_budget) == compute_default_budgets(resources.get_memory_limit())


def test_resources_unlimited_cgroup_returns_machine_limits(tmp_path, write_cgroup_files):
    unlimited_files = {"memory.max": "max", "cpu.max": "max 100000", "memory/memory.limit_in_bytes": 2**63 - 4096}
    write_cgroup_files("0::/\n", unlimited_files | {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert (resources.get_memory_limit(tmp_path), resources.get_core_count(tmp_path)) == (
        psutil.virtual_memory().total,
        len(os.sched_getaffinity(0)),
    )
