"""The benchmarks run and detect incorrect results. No timing is asserted."""

import json
import subprocess
import sys

import pytest

from benchmarks.harness import oracle
from benchmarks.harness.network import build_sandbox_prefix
from benchmarks.harness.workloads import STANDARD, Job
from tests.support.documents import ROOT
from tests.support.skips import skip_unless_installed


def run_module(*arguments):
    process = subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@skip_unless_installed("unshare", "nsenter", "ip")
def test_benchmarks_quick_run_prints_tables_and_saves_plottable_results(tmp_path):
    if subprocess.run([*build_sandbox_prefix(), "true"]).returncode:
        pytest.skip("this user may not create namespaces")
    output = run_module("benchmarks", "step", "kernels", "--quick", "--no-peers", "--out", tmp_path)
    assert output.count("\n| tiny ") == 2
    (table,) = json.loads((tmp_path / "kernels.json").read_text())["tables"]
    assert [row["case"] for row in table["rows"] if row["seconds"]["optstep"] > 0] == list(oracle.RULES)
    assert "grpcio" in run_module("benchmarks.chart", tmp_path / "chart.png", "--out", tmp_path)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("wrong_step_count", [0, 1, 3])
def test_oracle_wrong_step_count_raises(wrong_step_count):
    job = Job("small")
    # Two momentum steps move by lr·g and then by 1.9·lr·g.
    updated = [
        param - 0.029 * grad for param, grad in zip(job.create_parameters(), job.create_gradients(), strict=True)
    ]
    oracle.check_parameters(updated, job, 2)
    with pytest.raises(oracle.WrongResultError):
        oracle.check_parameters(updated, job, wrong_step_count)


def test_workloads_standard_models_have_expected_element_counts():
    assert [Job(name).nbytes // 4 for name in STANDARD] == [1000, 269_322, 512_000, 11_689_512, 124_439_808]
