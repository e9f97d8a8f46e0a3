"""Both torch adapters work on a cluster as on one server."""

import pytest
import torch
from torch import nn, optim

import optstep
from optstep.torch import LocalSGD, RemoteOptimizer
from tests.support.torch_models import assert_same, pull_tensors, train


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 301), nn.BatchNorm1d(301), nn.Tanh(), nn.Linear(301, 301)).double()


def create_optimizer(model):
    return optim.SGD(model.parameters(), 0.01, momentum=0.9)


@pytest.fixture
def is_sharded(shards):
    """A function that returns whether every server has a shard of the session."""

    def check():
        for server in shards:
            with server.connect() as shard_client:
                yield [info.other_shards for info in shard_client.list_sessions(allow_partial=True)] == [2]

    return lambda: all(check())


def test_remote_optimizer_on_shards_with_edits_and_checkpoint_matches_torch(cluster_client, is_sharded):
    local, model = create_model(), create_model()
    remote = RemoteOptimizer(model, create_optimizer(model), cluster_client, "s")
    for module, optimizer in ((local, create_optimizer(local)), (model, remote)):
        train(module, optimizer, range(2))
        module[3].weight.data[-1] += 0.5
        train(module, optimizer, range(2, 4))
        optimizer.load_state_dict(optimizer.state_dict())
        train(module, optimizer, range(4, 6))
    assert_same(model, local)
    assert is_sharded()


def test_local_sgd_on_shards_at_rate_one_gives_local_weights(cluster_client, is_sharded):
    local, model = create_model(), create_model()
    outer = LocalSGD(model, cluster_client, "s", outer=optstep.SGD(lr=1))
    for _ in range(2):
        for module in (local, model):
            train(module, create_optimizer(module), 3)
        outer.sync()
    assert_same(model, local)
    torch.testing.assert_close(pull_tensors(outer.session), dict(local.state_dict()))
    assert is_sharded()


def test_local_sgd_with_clip_norm_on_shards_matches_one_server(cluster_client, client, session_id):
    models = create_model(), create_model(), create_model()
    for model, target in zip(models, (cluster_client, client), strict=False):
        outer = LocalSGD(model, target, session_id, outer=optstep.SGD(lr=1), clip_norm=0.01)
        train(model, create_optimizer(model), 3)
        outer.sync()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    changes = [(new - old).flatten() for new, old in zip(models[0].parameters(), models[2].parameters(), strict=True)]
    assert torch.cat(changes).norm().item() == pytest.approx(0.01, rel=1e-3)
