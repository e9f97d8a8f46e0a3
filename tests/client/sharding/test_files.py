"""Import, export and restore of a session that is sharded."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

import optstep
from optstep.sharding import creation
from tests.support.oracle import serialize_session

SHAPE = (300, 512)


@pytest.fixture
def model_path(tmp_path):
    tensors = {"table": np.ones(SHAPE, bfloat16), "scale": np.ones((), np.float32), "mask": np.float32([0, -np.inf])}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def push_ones(session):
    session.push({"table": np.ones(SHAPE, np.float32), "scale": 1.0})


@pytest.mark.parametrize("aggregation", [None, optstep.Sync(1), optstep.Async()], ids=repr)
def test_restore_on_shards_rolls_every_shard_back(cluster_client, shards, model_path, tmp_path, aggregation):
    session = cluster_client.import_session(
        "run", model_path, optstep.Adagrad(0.1, initial_accumulator_value=3), aggregation=aggregation
    )
    with shards[0].connect() as client:
        assert client.list_sessions(allow_partial=True)[0].other_shards == 2
    initial = serialize_session(session)
    push_ones(session)
    session.export(tmp_path / "export")
    exported = serialize_session(session)
    push_ones(session)
    session.restore(tmp_path / "export")
    assert (serialize_session(session), session.info().steps) == (exported, 1)
    session.restore(model_path)
    assert (serialize_session(session), session.info().steps) == (initial, 0)
    assert cluster_client.import_session("copy", tmp_path / "export").steps == 1


def test_restore_on_shards_with_nan_in_one_shard_changes_none(cluster_client, model_path):
    session = cluster_client.import_session("run", model_path, optstep.SGD(0.5))
    push_ones(session)
    before, tensors = serialize_session(session), load_file(model_path)
    tensors["table"][-1, -1] = np.nan
    save_file(tensors, model_path)
    with pytest.raises(optstep.InvalidArgument, match='"table" holds NaN'):
        session.restore(model_path)
    assert (serialize_session(session), session.info().version) == (before, 1)


def test_weights_only_export_on_shards_joins_the_tensors(cluster_client, model_path):
    session = cluster_client.import_session("run", model_path, optstep.SGD(0.5, momentum=0.9))
    push_ones(session)
    session.export(model_path, weights_only=True)
    expected = {"table": np.full(SHAPE, 0.5, bfloat16), "scale": np.float32(0.5), "mask": np.float32([0, -np.inf])}
    assert {name: (x.dtype, x.tolist()) for name, x in load_file(model_path).items()} == {
        name: (x.dtype, x.tolist()) for name, x in expected.items()
    }


@pytest.mark.parametrize("durable", [None, True, False])
@pytest.mark.parametrize("imported", [False, True])
def test_durable_is_set_on_the_wire_only_if_given(cluster_client, model_path, monkeypatch, durable, imported):
    sent_values, create_subcall = [], creation.create_subcall

    def record_request(call, link, request, *args):
        sent_values.append(request.settings.durable if request.settings.HasField("durable") else None)
        return create_subcall(call, link, request, *args)

    monkeypatch.setattr(creation, "create_subcall", record_request)
    options = {} if durable is None else {"durable": durable}
    create, source = (
        (cluster_client.import_session, model_path) if imported else (cluster_client.create_session, np.ones(SHAPE))
    )
    assert create("run", source, optstep.SGD(), **options).durable == (durable is not False)
    assert sent_values == [durable] * 3
