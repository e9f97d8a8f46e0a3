"""Tensors that are stored or averaged but never optimized, and invalid state."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import optstep
from optstep import SGD, Adam, Average, Group

BUFFERS = {
    "count": np.array(2**62 + 1),
    "mask": np.array([True, False, True]),
    "bias": np.array([0, -np.inf, np.nan], np.float16),
    **{
        name: np.array([np.iinfo(name).min, np.iinfo(name).max], name)
        for name in ("i1", "u1", "i2", "u2", "i4", "u4", "u8")
    },
}


@pytest.fixture
def session(client, session_id):
    groups = [Group("bias", None), Group("variance", Average()), Group(None, SGD(0.5, weight_decay=1))]
    return client.create_session(session_id, {**BUFFERS, "variance": 1.0, "w": 1.0}, groups)


def test_step_with_buffers_leaves_them_unchanged(session):
    assert session.step({"w": 0.0}) == {"w": 0.5}
    params = session.pull()
    for name, buffer in BUFFERS.items():
        assert_array_equal(params[name], buffer, strict=True)


@pytest.mark.parametrize("name", ["count", "mask", "bias"])
def test_step_with_gradient_for_buffer_is_rejected(session, name):
    with pytest.raises(optstep.InvalidArgument, match=f'"{name}" is .* never optimized'):
        session.step({"w": 1.0, name: np.ones(BUFFERS[name].shape)})


def test_step_with_stored_values_commits_atomically(session):
    assert session.step({"w": 0.0, "count": None}, stored={"count": np.array(7)}) == {"w": 0.5, "count": 7}
    with pytest.raises(optstep.InvalidArgument, match="NaN"):
        session.step({"w": np.nan}, stored={"count": np.array(8)})
    with pytest.raises(optstep.InvalidArgument, match='cannot overwrite "w"'):
        session.step({}, stored={"w": 3.0})
    assert session.pull(["count", "w"]) == {"count": 7, "w": 0.5}


def test_assign_to_buffer_with_other_dtype_is_rejected(session):
    with pytest.raises(optstep.InvalidArgument, match='"count" is float32, but the parameter is int64'):
        session.assign({"count": np.float32(3)})


def test_average_with_lr_rule_and_clipping_is_unaffected(session):
    result = session.step({"variance": 100.0, "w": 2.0}, rule=SGD(), lr=0.25, clip_norm=1)
    assert result == {"variance": 100.0, "w": pytest.approx(0.75)}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"velocity": {"w": [0.0, 0.0]}}, 'no state called "velocity"; it has "exp_avg", "exp_avg_sq", "step"'),
        ({"exp_avg": {"w": [0.0]}}, r'exp_avg "w" has shape \(1,\)'),
        ({"exp_avg": {"w": [0.0, np.inf]}}, 'exp_avg "w" holds infinity'),
        ({"exp_avg": {"v": [0.0, 0.0]}}, 'no parameter named "v"'),
        ({"step": {"w": -1}}, 'step "w" must be a count'),
        ({"step": {"w": 2**63 - 1}}, 'step "w" must be a count'),
        ({"step": {"w": 1.5}}, 'step "w" must hold integers'),
        ([np.zeros(2)], "state must be a dict"),
    ],
)
def test_invalid_state_in_any_call_is_rejected(client, session_id, state, message):
    params = {"w": np.ones(2)}
    with pytest.raises(optstep.InvalidArgument, match=message):
        client.apply(Adam(), params, params, state)
    with pytest.raises(optstep.InvalidArgument, match=message):
        client.create_session(session_id, params, Adam(), state=state)
    with pytest.raises(optstep.InvalidArgument, match=message):
        client.create_session(session_id, params, Adam()).assign(None, state)


@pytest.mark.parametrize(
    ("params", "message"), [({}, "at least one parameter"), ({"w": None}, '"w" is None'), ([1, np.nan], "holds NaN")]
)
def test_create_session_with_invalid_parameters_is_rejected(client, session_id, params, message):
    with pytest.raises(optstep.InvalidArgument, match=message):
        client.create_session(session_id, params, SGD())
    with pytest.raises(optstep.NotFound):
        client.session(session_id)
