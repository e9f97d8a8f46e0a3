"""The examples and the manual's snippets, and training in several processes."""

import subprocess
import sys

import pytest
import torch

from examples import torch_digits
from tests.support.documents import find_snippet
from tests.support.servers import build_environment

PAGE = "docs/pytorch.md"
TIMEOUT = 120


def test_cnn_example_matches_local_loss_curve(client):
    try:
        served = torch_digits.train(client)
    finally:
        client.delete_session("cnn", missing_ok=True)
    assert served == pytest.approx(torch_digits.train(None), abs=1e-5)
    assert served[-1] < served[0] / 5


def test_first_snippet_trains(capsys):
    torch.manual_seed(0)
    exec(find_snippet(PAGE, "optstep.local()"), {})
    assert capsys.readouterr().out.startswith("100 steps, loss 0.000")


def test_diloco_snippet_trains(server, client):
    torch.manual_seed(0)
    try:
        exec(find_snippet(PAGE, "LocalSGD(model").replace("127.0.0.1:50051", server.address), names := {})
    finally:
        client.delete_session("outer", missing_ok=True)
    assert names["outer"].steps == 10
    assert names["model"].weight[0].tolist() == pytest.approx([1] * 4, abs=0.5)


def test_streaming_snippet_trains(server, client):
    torch.manual_seed(0)
    try:
        exec(find_snippet(PAGE, "sync_interval").replace("127.0.0.1:50051", server.address), names := {})
    finally:
        client.delete_session("streaming", missing_ok=True)
    assert names["outer"].steps == 41  # 40 fragments and the final sync.
    assert names["model"].weight[0].tolist() == pytest.approx([1] * 4, abs=0.3)


def test_torchrun_snippet_gives_all_ranks_same_weights(server, client, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(find_snippet(PAGE, "WORLD_SIZE").replace("127.0.0.1:50051", server.address))
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    try:
        done = subprocess.run(
            [*launch, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", script],
            env=build_environment(),
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT,
        )
        assert done.returncode == 0, done.stderr
        weights = client.session("shared").pull()["weight"]
    finally:
        client.delete_session("shared", missing_ok=True)
    assert done.stdout.count(f"weights {weights.tolist()}") == 2
    assert weights[0] == pytest.approx([1] * 4, abs=0.01)
