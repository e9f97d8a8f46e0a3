import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from safetensors.numpy import save_file

import optstep
from optstep import SGD, Adam, Async, Buffered, Momentum, Sync
from optstep.model_spec import ModelSpec
from tests.support.model_files import VALUES, set_model_spec, write_sharded_model
from tests.support.oracle import serialize_session
from tests.support.sample_sessions import create_sample_session, step_sample_session


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture
def export_other_session(client, session_id, path):
    def create_and_export(params, rule):
        session = client.create_session(session_id, params, rule)
        session.push({"w": np.ones_like(params["w"])})
        session.export(path)
        session.delete()

    return create_and_export


@pytest.mark.parametrize("aggregation", [None, Sync(1), Async(), Buffered(2)], ids=repr)
def test_restore_export_repeats_the_run_bit_for_bit(client, session_id, path, aggregation):
    session = create_sample_session(client, session_id, aggregation=aggregation)
    step_sample_session(session, 0, 1)
    session.export(path)
    exported = serialize_session(session), session.info().steps
    session.pull()
    step_sample_session(session, 4, 5, 6)  # Leaves a push in the buffer.
    later = session.info()
    session.restore(path)
    info = session.info()
    assert (serialize_session(session), session.steps) == exported
    assert (info.version, info.round_pushes, info.settings) == (later.version + 1, 0, later.settings)
    step_sample_session(session, 4, 5)
    continued = serialize_session(session)
    session.delete()
    undisturbed = create_sample_session(client, session_id, aggregation=aggregation)
    step_sample_session(undisturbed, 0, 1)
    undisturbed.pull()
    step_sample_session(undisturbed, 4, 5)
    assert continued == serialize_session(undisturbed)


def test_restore_with_a_running_worker_skips_its_stale_push(client, session_id, path):
    session = client.create_session(session_id, 1.0, Momentum(0.1))
    worker = client.session(session_id)
    worker.step(1.0)
    session.export(path)
    worker.step(50.0)
    session.restore(path)
    assert (worker.step(50.0), worker.steps) == (pytest.approx(0.9), 1)
    assert (worker.step(1.0), worker.steps) == (pytest.approx(0.71), 2)


def test_restore_model_resets_state_masters_and_step_counts(client, session_id, path):
    session = create_sample_session(client, session_id)
    session.export(path, weights_only=True)
    initial = serialize_session(session)
    # So small a step changes the float32 master weights, and not the half-precision ones.
    session.push({"bfloat16": np.ones((5, 2))}, lr=1e-6)
    session.restore(path)
    assert serialize_session(session) == initial
    step_sample_session(session, 0, 1)
    session.restore(path)
    assert (serialize_session(session), session.steps) == (initial, 0)


def test_restore_directory_reads_every_shard(client, session_id, tmp_path):
    write_sharded_model(tmp_path)
    session = client.create_session(session_id, dict.fromkeys("cba", np.zeros(1, np.float32)), Adam())
    session.restore(tmp_path)
    assert {name: array.tolist() for name, array in session.pull().items()} == VALUES


def test_restore_nested_session_keeps_its_structure(client, session_id, path):
    session = client.create_session(session_id, {"layer": [np.ones(1), {"bias": 2.0}]}, SGD(1))
    session.export(path)
    session.push({"layer": [np.ones(1), {"bias": 1.0}]})
    session.restore(path)
    assert session.pull() == {"layer": [[1], {"bias": 2.0}]}


def test_restore_resets_state_that_the_export_lacks_and_keeps_the_settings(client, session_id, path):
    session = client.create_session(session_id, {"w": np.ones(1, bfloat16)}, SGD(2**-12))
    session.push({"w": [1.0]})
    session.export(path)
    other = client.session(session_id)  # The restoring handle does not know of this change.
    other.assign(None, groups=SGD(0.5, momentum=0.9))
    other.push({"w": [1.0]})
    session.restore(path)
    state = {kind: np.ravel(tensors["w"]).tolist() for kind, tensors in session.state().items()}
    assert state == {"master": [1 - 2**-12], "momentum_buffer": [0], "step": [1]}
    assert session.info().settings.groups[0].rule == SGD(0.5, momentum=0.9)


def test_restore_weights_only_export_without_unused_tensors_resets_their_state(stub, client, session_id, path):
    session = client.create_session(session_id, {"w": 1.0, "obsolete": 1.0}, Momentum(0.5))
    set_model_spec(stub, session, ModelSpec(unused=("obsolete",)))
    session.export(path, weights_only=True)
    session.push({"w": 1.0, "obsolete": 1.0})
    session.restore(path)
    zeros = {"w": 0, "obsolete": 0}
    assert session.checkpoint() == ({"w": 1, "obsolete": 0.5}, {"step": zeros, "velocity": zeros})


def assert_restore_is_rejected(session, path, error_type, message):
    before = serialize_session(session), session.info()
    with pytest.raises(error_type, match=message):
        session.restore(path)
    assert (serialize_session(session), session.info()) == before


@pytest.mark.parametrize(
    ("changes", "rule", "expected"),
    [
        ({"extra": np.ones(1)}, Adam(), 'has "extra", which the session lacks'),
        ({"v": None}, Adam(), 'lacks "v"'),
        ({"v": np.ones(2)}, Adam(), r'"v" has shape \(2,\) in the file, but shape \(1,\)'),
        ({"v": np.ones(1, np.float32)}, Adam(), '"v" has dtype float32 in the file, but dtype float64'),
        ({}, optstep.AdamW(), '"w" has the rule AdamW in the file, but the rule Adam'),
        ({}, [(["w"], Adam()), (["v"], None)], '"v" has no rule in the file'),
        ({}, Adam(amsgrad=True), 'no state called "max_exp_avg_sq"'),
    ],
)
def test_restore_other_session_is_rejected_by_name(
    client, session_id, export_other_session, path, changes, rule, expected
):
    params = {"w": np.ones(1), "v": np.ones(1)}
    export_other_session({name: value for name, value in (params | changes).items() if value is not None}, rule)
    assert_restore_is_rejected(
        client.create_session(session_id, params, Adam()), path, optstep.InvalidArgument, expected
    )


def test_restore_model_with_another_float8_dtype_is_rejected_by_name(client, session_id, path):
    save_file({"w": np.ones(1, float8_e4m3fn)}, path)
    session = client.import_session(session_id, path, Adam())
    save_file({"w": np.ones(1, float8_e5m2)}, path)
    assert_restore_is_rejected(session, path, optstep.InvalidArgument, '"w" has dtype float8_e5m2 in the file')


def test_restore_bad_file_changes_nothing(client, session_id, path):
    session = client.create_session(session_id, {"w": np.ones(2)}, Adam())
    assert_restore_is_rejected(session, path, optstep.InvalidArgument, "cannot read")
    session.export(path)
    session.push({"w": [1.0, 1.0]})
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert_restore_is_rejected(session, path, optstep.DataLoss, "checksum")
    save_file({"w": np.array([0, np.nan])}, path)
    assert_restore_is_rejected(session, path, optstep.InvalidArgument, '"w" holds NaN')


def test_restore_export_with_buffered_pushes_is_rejected(client, session_id, path):
    session = client.create_session(session_id, 1.0, SGD(), aggregation=Buffered(3))
    session.push(1.0)
    session.push(1.0)
    session.export(path)
    assert_restore_is_rejected(session, path, optstep.InvalidArgument, "holds 2 buffered pushes")
