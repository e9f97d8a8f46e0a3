"""Streaming DiLoCo on a cluster, where a fragment may have no tensor on some shards."""

from functools import partial

import pytest
import torch
from torch import nn

from optstep import Elastic, Sync
from optstep.torch import LocalSGD
from tests.support.streaming_diloco import create_inner_optimizer, run_inner_steps, simulate_streaming_diloco
from tests.support.torch_models import assert_same, run_concurrently

FRAGMENTS = [["2.weight"], ["0.weight"], ["0.bias", "2.bias"]]


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 301), nn.Tanh(), nn.Linear(301, 301)).double()


@pytest.mark.parametrize(
    ("aggregation", "weights"), [(None, [1]), (Sync(2), [1, 3]), (Elastic(), [1, 3])], ids=["alone", "Sync", "Elastic"]
)
def test_step_on_shards_matches_published_method(cluster_client, shards, aggregation, weights):
    models, schedule = [create_model() for _ in weights], {"sync_interval": 3, "fragments": 3, "overlap_steps": 1}
    outers = [LocalSGD(model, cluster_client, "s", aggregation=aggregation, **schedule) for model in models]
    run_concurrently(
        *(
            partial(run_inner_steps, model, create_inner_optimizer(model), outers[i], i, range(1, 8), weights[i])
            for i, model in enumerate(models)
        )
    )
    expected_models, _ = simulate_streaming_diloco(create_model(), weights, FRAGMENTS, 7, 3, 1, 0.5)
    for model, outer, expected in zip(models, outers, expected_models, strict=True):
        assert_same(model, expected, 1e-8)
        outer.pull()
    with shards[1].connect() as shard_client:
        assert [info.other_shards for info in shard_client.list_sessions(allow_partial=True)] == [2]
