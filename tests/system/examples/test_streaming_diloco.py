"""The language model example, with compression and with failures."""

import signal
from contextlib import closing

import pytest
import torch

import optstep
from examples import streaming_diloco as example
from tests.support.forkserver import get_forkserver_context


def create_run(client, session_id, encoding=None):
    return closing(example.TrainingRun(client, session_id, encoding, get_forkserver_context()))


def compute_bigram_loss():
    """Return the held-out loss of predicting each character from the previous one alone."""
    training_rows, held_out_rows = example.load_sequences()
    counts = torch.full((example.VOCABULARY_SIZE,) * 2, 0.01)
    counts.index_put_((training_rows[:, :-1], training_rows[:, 1:]), torch.tensor(1.0), accumulate=True)
    return -(counts / counts.sum(1, keepdim=True))[held_out_rows[:, :-1], held_out_rows[:, 1:]].log().mean().item()


@pytest.fixture(scope="module")
def undisturbed_runs():
    """The held-out loss and the curve for each encoding."""
    losses, curves = {}, {}
    with example.start_server() as (address, metrics_address), optstep.connect(address) as client:
        for label, encoding in example.ENCODINGS.items():
            with create_run(client, label, encoding) as run:
                curves[label] = example.record_curve(run, metrics_address)
                losses[label] = run.compute_held_out_loss()
                assert [worker.exitcode for worker in run.workers] == [0] * 4
    return losses, curves


def test_example_with_int4_both_ways_ends_within_1_percent_of_float32(undisturbed_runs, tmp_path):
    losses, curves = undisturbed_runs
    assert losses["float32"] < compute_bigram_loss()
    assert losses["int4"] == pytest.approx(losses["float32"], rel=0.01)
    # The total includes the creation and two full downloads for each worker, which are not compressed.
    assert curves["float32"][-1].byte_count > 6 * curves["int4"][-1].byte_count
    example.plot_curves(curves, tmp_path / "loss.png")
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_example_with_added_and_killed_worker_and_killed_server_ends_within_2_percent(
    undisturbed_runs, start_server, tmp_path
):
    server = start_server(data_dir=tmp_path / "data")
    with server.connect(timeout=300) as client, create_run(client, "disturbed") as run:
        progress = run.iter_progress()

        def wait_for_round(minimum_steps, ranks):
            """Wait for a round that has exactly these workers' pushes."""
            names = tuple(f"worker-{rank}" for rank in ranks)
            assert any(info.steps >= minimum_steps and info.last_step.contributors == names for info in progress)

        wait_for_round(15, [0, 1, 2, 3])
        run.start_worker()
        wait_for_round(35, [0, 1, 2, 3, 4])
        run.workers[2].kill()
        wait_for_round(60, [0, 1, 3, 4])
        server.kill()
        server.start()
        *_, last_info = progress
        assert (last_info.steps, last_info.last_step.push_count) == (example.ROUND_COUNT, 4)
        assert [worker.exitcode for worker in run.workers] == [0, 0, -signal.SIGKILL, 0, 0]
        loss = run.compute_held_out_loss()
    assert loss == pytest.approx(undisturbed_runs[0]["float32"], rel=0.02)
