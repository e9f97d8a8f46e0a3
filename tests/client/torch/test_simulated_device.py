"""The CUDA tests, on a device that is not the host and needs no GPU."""

import subprocess
import sys

import pytest

from tests.support.documents import ROOT


@pytest.mark.slow
def test_cuda_tests_on_simulated_device_pass():
    options = "-q -p no:cacheprovider -p tests.client.torch.simulated_device tests/client/torch/test_cuda.py"
    command = [sys.executable, "-m", "pytest", *options.split(), "-k", "not sparse"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr
