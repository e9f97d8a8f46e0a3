"""`Settings.shard`, and its translation from the shard map that format 1 snapshots have instead."""

import json

import grpc
import numpy as np
import pytest

import optstep
from optstep.settings import Settings, ShardInfo
from optstep.v1 import optimizer_pb2 as pb


def build_shard_map(index, count):
    """Return the `structure` that the first release stores in a shard with one row of the tensor "w"."""
    tensors = [["w", "float64", [count], [[shard, shard, shard + 1] for shard in range(count)]]]
    fields = {"shards": count, "structure": "", "creator": "step-id", "tensors": tensors}
    return json.dumps({"shard": index, "format": 1, **fields})


def build_create_request(value=1.0, **settings):
    groups = [{"names": ["w"], "rule": {"sgd": {"lr": 1}}}]
    parameters = [{"name": "w", "shape": [1], "values": [value]}]
    return pb.CreateSessionRequest(session_id="s", parameters=parameters, settings={"groups": groups, **settings})


def test_create_on_cluster_sets_shard_on_each_server_only(cluster_client, shards):
    session = cluster_client.create_session("s", np.ones(90_000), optstep.SGD(1))
    shard_infos = set()
    for server in shards:
        with server.connect() as client:
            shard_infos.add(client.list_sessions(allow_partial=True)[0].settings.shard)
    assert shard_infos == {ShardInfo(0, 3), ShardInfo(1, 3), ShardInfo(2, 3)}
    assert session.info().settings.shard is cluster_client.list_sessions()[0].settings.shard is None


def test_settings_stored_without_shard_key_read_it_from_shard_map():
    stored = {"groups": [], "aggregation": None, "clip_norm": None, "ttl": None, "durable": True, "structure": ""}
    assert list(Settings.from_json(stored).to_json()) == [*stored, "model_spec"]
    assert Settings.from_json({**stored, "structure": build_shard_map(1, 2)}).shard == ShardInfo(1, 2)


def test_shard_field_without_shard_map_survives_restart(dedicated_server):
    dedicated_server.stub.CreateSession(build_create_request(shard={"index": 1, "count": 4}))
    dedicated_server.restart()
    [info] = dedicated_server.client.list_sessions()
    assert (info.settings.shard, info.other_shards) == (ShardInfo(1, 4), 3)


@pytest.mark.parametrize(("index", "count"), [(0, 0), (0, 1), (-1, 2), (2, 2)])
def test_create_with_invalid_shard_is_rejected(stub, index, count):
    with pytest.raises(grpc.RpcError, match=f"index={index} and count={count}"):
        stub.CreateSession(build_create_request(shard={"index": index, "count": count}))
