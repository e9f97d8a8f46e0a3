"""Sessions that keep their parameters."""

import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import optstep
from optstep import SGD, Adam, Group, Momentum
from tests.support.polling import wait_until

ONES = {"a": 1.0, "b": 1.0}


@pytest.fixture
def session(client, session_id):
    return client.create_session(session_id, ONES, Momentum(0.1))


def test_session_after_step_and_push_has_expected_parameters_and_state(session):
    assert (session.version, session.pull(), session.created) == (0, ONES, True)
    assert session.step({"a": 1.0, "b": -1.0}) == {"a": 0.9, "b": 1.1}
    assert session.push({"a": 1.0}) is None
    assert (session.version, session.pull()) == (2, pytest.approx({"a": 0.71, "b": 1.1}))
    assert session.state() == {"step": {"a": 2, "b": 1}, "velocity": pytest.approx({"a": 0.19, "b": -0.1})}


def test_step_with_some_gradients_returns_only_those_tensors(session):
    assert session.step({"b": 1.0}) == {"b": 0.9}
    assert session.step({"b": None, "a": 1.0}) == {"a": 0.9, "b": 0.9}


def test_pull_with_names_returns_only_those_tensors(session):
    assert session.pull("b") == session.pull(["b"]) == {"b": 1.0}
    assert session.pull([]) == {}
    with pytest.raises(optstep.InvalidArgument, match='no parameter named "c"'):
        session.pull(["a", "c"])


def test_step_lr_and_rule_apply_to_that_step_only(session):
    assert session.step({"a": 1.0}, lr=0.5) == {"a": 0.5}
    assert session.step({"a": 1.0}, rule=Momentum(0.25, momentum=0.5)) == {"a": 0.0}
    assert session.step({"a": 1.0}) == {"a": pytest.approx(-0.55)}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Adam(), "not SGD into Adam"),
        (SGD(momentum=0.9), "momentum needs state"),
        ([SGD(), SGD()], "2 rules, but the session has 1"),
        ("sgd", "must be one of optstep's"),
    ],
)
def test_step_with_incompatible_rule_is_rejected(client, session_id, rule, message):
    session = client.create_session(session_id, 1.0, SGD())
    with pytest.raises(optstep.InvalidArgument, match=message):
        session.step(1.0, rule=rule)


def test_change_with_stale_expected_version_raises_conflict(session):
    session.push(ONES, expected_version=0)
    for change in (session.step, session.push, session.assign):
        with pytest.raises(optstep.Conflict, match="at version 1, not 0") as caught:
            change(ONES, expected_version=0)
        assert (caught.value.reason, caught.value.metadata) == ("VERSION_MISMATCH", {"version": "1"})
    assert session.info().version == 1


def test_step_with_out_fills_and_returns_it(client, session_id):
    params = {"w": np.ones((2, 3), np.float32), "b": np.ones(6)[::2]}
    session = client.create_session(session_id, params, SGD(0.5))
    assert session.step({"b": np.ones(3), "w": np.ones((2, 3))}, out=params) is params
    assert_equal(params, {"w": np.full((2, 3), 0.5), "b": np.full(3, 0.5)})


@pytest.mark.parametrize("out", [np.ones(3), np.ones(2, np.float32), [1.0, 1.0], np.broadcast_to(1.0, 2)], ids=repr)
def test_step_with_invalid_out_is_rejected_before_sending(client, session_id, out):
    session = client.create_session(session_id, np.ones(2), SGD())
    with pytest.raises(optstep.InvalidArgument, match="out "):
        session.step(np.ones(2), out=out)
    assert session.info().version == 0


def test_large_step_with_trailing_nan_leaves_out_and_session_unchanged(client, session_id):
    out, grads = np.ones(500_000), np.ones(500_000)
    session = client.create_session(session_id, out, Momentum(0.5), durable=False)
    grads[-1] = np.nan
    with pytest.raises(optstep.InvalidArgument, match=r"NaN at index \(499999,\)"):
        session.step(grads, out=out)
    assert (out == 1).all()
    assert (session.step(out) == 0.5).all()


def test_assign_with_some_tensors_keeps_the_others(session):
    session.push(ONES)
    session.assign({"a": 5.0}, {"velocity": {"b": 1.0}})
    assert session.version == 2
    assert session.step(ONES) == pytest.approx({"a": 4.81, "b": -0.1})


def test_checkpoint_passed_to_assign_or_create_reproduces_the_step(client, session_id):
    grads = [np.array([1.0, -2.0]), np.array(3.0)]
    session = client.create_session(session_id, [np.ones(2), np.array(1.0)], Adam(0.1))
    session.push(grads)
    params, state = session.checkpoint()
    expected = session.step(params)
    session.assign(params, state)
    assert_equal(session.step(params), expected)
    session.assign(params, state, groups=Adam(0.1))
    assert_equal(session.step(params), expected)
    assert session.version == 6
    session.delete()
    assert_equal(client.create_session(session_id, params, Adam(0.1), state=state).step(params), expected)


def test_assign_groups_keeps_state_unless_rule_type_changes(session):
    session.push(ONES)
    session.assign({"c": 1.0}, groups=[Group("b", SGD(0.5, momentum=0.5)), Group(None, Momentum(0.2))])
    assert session.state()["step"] == {"a": 1, "b": 0, "c": 0}
    assert session.step({**ONES, "c": 1.0}) == pytest.approx({"a": 0.61, "b": 0.4, "c": 0.8})


def test_assign_only_groups_keeps_the_structure(client, session_id):
    session = client.create_session(session_id, {"layer": {"w": 1.0}}, SGD())
    session.assign(None, groups=Adam())
    assert session.pull() == client.session(session_id).pull() == {"layer": {"w": 1.0}}


def test_assign_python_numbers_converts_to_tensor_dtype(client, session_id):
    params = {"w": 1.0, "count": np.int64(0), "scale": np.ones(2, np.float32)}
    session = client.create_session(session_id, params, [Group("w", SGD(0.5)), Group(None, None)])
    session.assign({"scale": [2, 0.1]})
    session.push({"w": 1.0}, stored={"count": 2**60 + 1})
    assert_equal(session.pull(), {"w": 0.5, "count": 2**60 + 1, "scale": np.float32([2, 0.1])})
    for invalid in ({"count": 0.5}, {"scale": [1e300, 0]}):
        with pytest.raises(optstep.InvalidArgument, match="cannot hold"):
            session.assign(invalid)


def test_assign_with_nan_changes_nothing(session):
    for groups in (None, SGD()):
        with pytest.raises(optstep.InvalidArgument, match='parameter "b" holds NaN'):
            session.assign({"a": 5.0, "b": np.nan}, groups=groups)
    assert (session.info().version, session.pull()) == (0, ONES)


def test_create_session_with_existing_id_requires_exist_ok(client, session):
    session.push(ONES)
    with pytest.raises(optstep.AlreadyExists):
        client.create_session(session.id, ONES, Momentum(0.1))
    existing = client.create_session(session.id, {"b": 7.0, "a": 7.0}, Momentum(0.1), exist_ok=True)
    assert (existing.created, existing.version, existing.pull()) == (False, 1, {"a": 0.9, "b": 0.9})


@pytest.mark.parametrize(
    ("params", "lr", "options", "difference"),
    [
        ({"a": 1.0}, 0.1, {}, 'parameter "b"'),
        ({"a": 1.0, "b": [1.0]}, 0.1, {}, r"float64 \(1,\) here"),
        (ONES, 0.2, {}, "lr=0.2"),
        (ONES, 0.1, {"durable": False}, "durable"),
    ],
)
def test_create_session_exist_ok_with_other_settings_names_the_difference(
    client, session, params, lr, options, difference
):
    with pytest.raises(optstep.AlreadyExists, match=difference):
        client.create_session(session.id, params, Momentum(lr), exist_ok=True, **options)


def test_handle_of_deleted_session_raises_not_found_after_id_reuse(client, session):
    session.delete()
    for call in (session.pull, session.delete, lambda: client.session(session.id)):
        with pytest.raises(optstep.NotFound):
            call()
    successor = client.create_session(session.id, ONES, SGD())
    for call in (lambda: session.step(ONES), session.delete):
        with pytest.raises(optstep.NotFound):
            call()
    assert successor.pull() == ONES


def test_list_sessions_returns_version_size_and_rules(client, session):
    session.push(ONES)
    [info] = [each for each in client.list_sessions() if each.session_id == session.id]
    assert (info.version, info.tensor_count, info.size_bytes) == (1, 2, 32)
    assert [group.rule for group in info.settings.groups] == [Momentum(0.1)]


def test_session_idle_for_ttl_expires(client, session):
    start = time.monotonic()
    expiring_id = session.id + "-expiring"
    client.create_session(expiring_id, 1.0, SGD(), ttl=0.2, durable=False)
    wait_until(lambda: expiring_id not in [info.session_id for info in client.list_sessions()])
    assert time.monotonic() - start >= 0.2
    assert session.id in [info.session_id for info in client.list_sessions()]


def test_sessions_with_same_layout_are_isolated(client, session_id):
    first = client.create_session(session_id, np.ones(3), Momentum(0.1))
    second = client.create_session(session_id + "-other", np.ones(3), Momentum(0.1))
    first.push(np.ones(3))
    assert_array_equal(second.step(np.zeros(3)), np.ones(3))
    second.delete()
    assert_allclose(first.step(np.ones(3)), 0.71)
