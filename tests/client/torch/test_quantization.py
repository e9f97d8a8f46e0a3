"""Both adapters with int8 and int4."""

import copy

import pytest
import torch
from torch import nn, optim

import optstep
from optstep.torch import LocalSGD, RemoteOptimizer
from tests.support.worker_group import get_results, run_in_thread


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.BatchNorm1d(96), nn.Tanh(), nn.Linear(96, 64))


def train_step(model, optimizer, seed):
    """Return the loss of learning the identity function."""
    inputs = torch.randn(64, 64, generator=torch.Generator().manual_seed(seed))
    optimizer.zero_grad()
    (loss := nn.functional.mse_loss(model(inputs), inputs)).backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("encoding", ["int8", "int4"])
def test_remote_optimizer_quantized_reaches_float32_loss_and_pull_is_exact(client, session_id, encoding):
    model, local_model = build_model(), build_model()
    options = {"durable": False, "upload": encoding, "download": encoding}
    remote = RemoteOptimizer(model, optim.SGD(model.parameters(), 1.0, 0.9), client, session_id, **options)
    local = optim.SGD(local_model.parameters(), 1.0, 0.9)
    losses = [(train_step(model, remote, seed), train_step(local_model, local, seed)) for seed in range(20)]
    assert losses[-1][0] == pytest.approx(losses[-1][1], rel=0.01)
    assert losses[-1][0] < losses[0][0] / 2
    weights = {name: torch.from_numpy(array) for name, array in remote.session.pull().items()}
    inexact_names = [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, weights[name])]
    assert inexact_names == ["0.weight", "3.weight"]
    remote.pull()
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)


def test_local_sgd_int4_reaches_float32_loss_with_identical_replicas(client, session_id):
    def train(model, rank, encoding):
        options = {"aggregation": optstep.Sync(2), "durable": False, "upload": encoding, "download": encoding}
        outer, inner = LocalSGD(model, client, session_id, **options), optim.SGD(model.parameters(), 1.0)
        for seed in range(rank, 60, 2):
            loss = train_step(model, inner, seed)
            if seed // 2 % 5 == 4:
                outer.sync()
        return loss

    losses = {}
    for encoding in (None, "int4"):
        client.delete_session(session_id, missing_ok=True)
        models = [model := build_model(), copy.deepcopy(model)]
        losses[encoding] = get_results([run_in_thread(train, models[rank], rank, encoding) for rank in range(2)])
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert losses["int4"] == pytest.approx(losses[None], rel=0.01)
    assert losses["int4"] != losses[None]
