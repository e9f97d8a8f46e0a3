"""gradient_step, momentum_step and apply."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optstep

BFLOAT16 = ml_dtypes.bfloat16
FLOATS = [np.float64, np.float32, np.float16, BFLOAT16]


def test_gradient_step_with_lists_returns_float_array(client):
    result = client.gradient_step([2, -1], [4, -2], 0.1)
    assert_array_equal(result, np.array([1.6, -0.8]), strict=True)


@pytest.mark.parametrize(("grads", "lr"), [([0.0, 0.0], 0.1), ([4.0, -2.0], 0)])
def test_gradient_step_with_zero_gradient_or_lr_changes_nothing(client, grads, lr):
    assert client.gradient_step([2.0, -1.0], grads, lr).tolist() == [2.0, -1.0]


def test_stateless_step_with_integer_arrays_promotes_to_float64(client):
    params, grads = np.array([2, -1], np.int32), np.array([4, -2])
    assert_array_equal(client.gradient_step(params, grads, 0.1), np.array([1.6, -0.8]), strict=True)
    assert_array_equal(client.momentum_step(params, grads, lr=0.1)[0], np.array([1.6, -0.8]), strict=True)


@pytest.mark.parametrize(
    ("arguments", "expected"), [((1.0, 0.1, 0.1), (0.909, 0.091)), ((2.0, 0.5, 0), (1.995, 0.005))]
)
def test_momentum_step_with_scalars_returns_scalars(client, arguments, expected):
    result = client.momentum_step(*arguments, decimals=3)
    assert result == expected
    assert [type(each) for each in result] == [float, float]


@pytest.mark.parametrize("zero_velocity", [None, 0, [0, 0, 0], np.zeros(3)], ids=repr)
def test_momentum_step_with_zero_velocity_returns_scaled_gradient(client, zero_velocity):
    params, velocity = client.momentum_step([1, 2, 3], [0.1, 0.2, 0.3], zero_velocity, decimals=3)
    assert (params.tolist(), velocity.tolist()) == ([0.999, 1.998, 2.997], [0.001, 0.002, 0.003])


def test_momentum_step_without_decimals_is_not_rounded(client):
    velocity = 0.9 * 0.1 + 0.01 * (1 / 3)
    assert client.momentum_step(1.0, 1 / 3, 0.1) == (1.0 - velocity, velocity)


def test_momentum_step_with_nesterov_matches_formula(client):
    first, velocity = client.momentum_step(1.0, 1.0, lr=0.1, nesterov=True)
    second, _ = client.momentum_step(first, 1.0, velocity, lr=0.1, nesterov=True)
    assert (first, second) == pytest.approx((0.81, 0.539))


@pytest.mark.parametrize("dtype", FLOATS)
def test_stateless_step_with_each_dtype_computes_in_state_dtype(client, dtype):
    state_dtype = np.float64 if dtype is np.float64 else np.float32
    w, g = np.random.default_rng(0).normal(size=(2, 7, 701)).astype(dtype)
    v = np.random.default_rng(1).normal(size=w.shape).astype(state_dtype)
    expected = w.astype(state_dtype) - state_dtype(0.1) * g.astype(state_dtype)
    assert_array_equal(client.gradient_step(w, g, 0.1), expected.astype(dtype), strict=True)

    params, velocity = client.momentum_step(w, g, v)
    assert_array_equal(velocity, state_dtype(0.9) * v + state_dtype(0.01) * g.astype(state_dtype), strict=True)
    assert_array_equal(params, (w.astype(state_dtype) - velocity).astype(dtype), strict=True)


def test_gradient_step_with_mixed_dtypes_returns_aligned_arrays(client):
    shapes = [(3,), (), (0, 3), (2, 1, 2), (5,), (0,), (1,), (3, 3)]
    params = [np.full(shape, 2, dtype) for shape, dtype in zip(shapes, FLOATS[::-1] * 2, strict=True)]
    grads = [np.ones(shape, dtype) for shape, dtype in zip(shapes, FLOATS * 2, strict=True)]
    for result, param in zip(client.gradient_step(params, grads, 0.5), params, strict=True):
        assert_array_equal(result, np.full(param.shape, 1.5, param.dtype), strict=True)
        assert result.flags.aligned


def test_momentum_step_with_none_gradient_keeps_parameter_and_velocity(client):
    ones = {"a": 1.0, "b": 1.0}
    assert client.momentum_step(ones, {"a": None, "b": 0}, ones, momentum=0.5) == ({"a": 1, "b": 0.5},) * 2


def test_apply_with_returned_state_continues_the_run(client):
    rule = optstep.SGD(0.1, momentum=0.9)
    params, state = client.apply(rule, {"w": 1.0}, {"w": 1.0})
    assert (params, state) == ({"w": 0.9}, {"momentum_buffer": {"w": 1.0}, "step": {"w": 1}})
    params, state = client.apply(rule, params, {"w": 1.0}, state)
    assert (params["w"], state["step"]) == (pytest.approx(0.71), {"w": 2})


def test_apply_with_groups_uses_each_rule(client):
    groups = [optstep.Group("a", optstep.SGD(0.1)), optstep.Group(None, optstep.Momentum(0.5))]
    params, state = client.apply(groups, {"a": 1.0, "b": 1.0}, {"a": 1.0, "b": 1.0})
    assert (params, state["velocity"]) == ({"a": 0.9, "b": 0.5}, {"a": None, "b": 0.5})


def test_momentum_step_with_two_session_ids_keeps_separate_velocities(client, session_id):
    first_weight = second_weight = 1.0
    for _ in range(3):
        first_weight, velocity = client.momentum_step(first_weight, 1.0, lr=0.1, session_id=session_id)
        second_weight, _ = client.momentum_step(second_weight, -1.0, lr=0.1, session_id=session_id + "-other")
    client.delete_session(session_id + "-other")
    assert (first_weight, velocity, second_weight) == pytest.approx((0.439, 0.271, 1.561))


def test_momentum_step_with_session_id_uses_passed_parameters(client, session_id):
    client.momentum_step([1.0, 1.0], [1.0, 1.0], lr=0.1, session_id=session_id)
    params, _ = client.momentum_step([5.0, 7.0], [1.0, 1.0], lr=0.1, session_id=session_id)
    assert_allclose(params, [4.81, 6.81])


def test_momentum_step_with_decimals_keeps_stored_velocity_unrounded(client, session_id):
    assert client.momentum_step(1.0, 0.04, decimals=3, session_id=session_id) == (1.0, 0.0)
    assert client.momentum_step(1.0, 0.0, session_id=session_id)[1] == 0.9 * (0.01 * 0.04)


def test_momentum_step_after_session_deletion_raises_not_found(client, server, session_id):
    client.momentum_step(1.0, 1.0, session_id=session_id)
    with server.connect() as other:
        other.delete_session(session_id)
        with pytest.raises(optstep.NotFound):
            client.momentum_step(1.0, 1.0, session_id=session_id)
        other.momentum_step(1.0, 1.0, session_id=session_id)
    with pytest.raises(optstep.NotFound, match="another has been created"):
        client.momentum_step(1.0, 1.0, session_id=session_id)
    client.delete_session(session_id)
    assert client.momentum_step(1.0, 1.0, session_id=session_id) == (0.99, 0.01)


def test_momentum_step_rejected_on_first_call_creates_no_session(client, session_id):
    with pytest.raises(optstep.InvalidArgument):
        client.momentum_step([1.0, 2.0], [1.0, np.nan], session_id=session_id)
    assert client.momentum_step(1.0, 1.0, session_id=session_id) == (0.99, 0.01)


@pytest.mark.parametrize(
    ("params", "velocity", "message"),
    [
        (np.ones(2), np.ones(2), "not both"),
        (np.ones(3), None, r"shape \(3,\), but the session's has shape \(2,\)"),
        (np.ones(2, np.float32), None, "float32, but was float64"),
        (np.array([1, np.inf]), None, "holds infinity"),
    ],
)
def test_momentum_step_with_mismatched_tensors_is_rejected(client, session_id, params, velocity, message):
    client.momentum_step(np.ones(2), np.ones(2), session_id=session_id)
    with pytest.raises(optstep.InvalidArgument, match=message):
        client.momentum_step(params, np.ones_like(params), velocity, session_id=session_id)
    assert_allclose(client.momentum_step(np.ones(2), np.ones(2), session_id=session_id)[1], [0.019, 0.019])


def test_momentum_step_on_parameter_session_raises_conflict(client, session_id):
    session = client.create_session(session_id, 1.0, optstep.Momentum())
    with pytest.raises(optstep.Conflict, match="keeps its own parameters"):
        client.momentum_step(5.0, 1.0, session_id=session_id)
    assert session.pull() == 1.0


def test_step_on_velocity_session_raises_conflict(client, session_id):
    client.momentum_step(1.0, 1.0, session_id=session_id)
    with pytest.raises(optstep.Conflict, match="only keeps velocity"):
        client.session(session_id).step(1.0)


def test_gradient_step_above_grpc_message_limit_succeeds(client):
    w = np.arange(1_100_000, dtype=np.float32)
    assert_array_equal(client.gradient_step(w, w[::-1], 0.5), w - np.float32(0.5) * w[::-1], strict=True)
