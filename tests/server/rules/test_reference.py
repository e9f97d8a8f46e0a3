"""The rules against values recorded from reference implementations."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import optstep
from optstep import SGD, Adam, Group, Momentum, SparseAdam, Yogi
from tests.support.documents import ROOT

REFERENCE_RUNS = [json.loads(line) for line in (ROOT / "tests/data/steps.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("run", REFERENCE_RUNS, ids=lambda run: f"{run['rule']}-{'-'.join(run['options'])}")
def test_rule_with_recorded_gradients_matches_reference(client, session_id, run):
    dtype, tolerance = (np.float64, 1e-12) if run["made_by"].endswith("float64") else (np.float32, 1e-5)
    rule_class, params, state = getattr(optstep, run["rule"]), np.array(run["params"], dtype), None
    session = client.create_session(session_id, params, rule_class(**run["options"]))
    for lr, grads, expected in zip(run["lrs"], run["grads"], run["expected"], strict=True):
        assert_allclose(session.step(grads, lr=lr), expected, rtol=0, atol=tolerance)
        params, state = client.apply(rule_class(lr, **run["options"]), params, grads, state)
        assert_allclose(params, expected, rtol=0, atol=tolerance)


# From w = 1 with g = 1: the rule, each step's lr, and w after each.
KNOWN_VALUES = {
    "SGD's lr scales its whole buffer": (SGD(momentum=0.9), [0.1, 0.01], [0.9, 0.881]),
    "Momentum's lr scales only the new gradient": (Momentum(), [0.1, 0.01], [0.9, 0.8]),
    "dampening skips the first step": (SGD(momentum=0.9, dampening=0.5), [0.1, 0.1], [0.9, 0.76]),
    "Nesterov in SGD": (SGD(momentum=0.9, nesterov=True), [0.1, 0.1], [0.81, 0.539]),
    "Nesterov in Momentum": (Momentum(nesterov=True), [0.1, 0.1], [0.81, 0.539]),
    "an lr of zero is not unset": (SGD(0.5), [0.1, 0.01, 0], [0.9, 0.89, 0.89]),
    "a momentum of zero is not unset": (Momentum(momentum=0), [0.1, 0.1], [0.9, 0.8]),
}


@pytest.mark.parametrize(("rule", "lrs", "expected"), KNOWN_VALUES.values(), ids=KNOWN_VALUES)
def test_momentum_rules_with_lr_schedule_match_known_values(client, session_id, rule, lrs, expected):
    session = client.create_session(session_id, 1.0, rule)
    assert [session.step(1.0, lr=lr) for lr in lrs] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("rule_class", "expected"), [(Adam, -0.05), (SparseAdam, -0.003065)])
def test_adam_variants_with_tiny_gradient_differ_in_eps_placement(client, rule_class, expected):
    assert client.apply(rule_class(0.1, eps=1e-8), 0.0, 1e-8)[0] == pytest.approx(expected, abs=5e-7)


def test_step_with_missing_gradient_differs_from_zero_gradient(client, session_id):
    session = client.create_session(session_id, {"none": 1.0, "zero": 1.0}, SGD(0.1, momentum=0.9))
    session.push({"none": 1.0, "zero": 1.0})
    assert session.step({"none": None, "zero": 0}) == pytest.approx({"none": 0.9, "zero": 0.81})


def test_groups_with_different_lr_use_their_own(client, session_id):
    session = client.create_session(session_id, {"a": 1.0, "b": 1.0}, [Group("a", SGD(0.1)), Group("b", SGD(0.01))])
    assert session.step({"a": 1.0, "b": 1.0}) == {"a": 0.9, "b": 0.99}


def test_sgd_state_without_step_count_uses_momentum_buffer(client):
    """torch's SGD keeps no step count, so its state comes without one."""
    assert client.apply(SGD(0.1, momentum=0.9), 0.9, 1.0, {"momentum_buffer": 1.0})[0] == pytest.approx(0.71)


@pytest.mark.parametrize("rule", [Yogi(0.1), Adam(0.1, betas=(0.9, 0.99), eps=1e-3, bias_correction=False)], ids=repr)
def test_federated_rules_with_random_deltas_match_paper(client, session_id, rule):
    """Algorithm 2 of Reddi et al., "Adaptive Federated Optimization", in its own terms: delta is minus the gradient."""
    random = np.random.default_rng(0)
    x, m, v = random.normal(size=50), 0, 0
    session = client.create_session(session_id, x, rule)
    for delta in random.normal(size=(8, 50)):
        m = 0.9 * m + 0.1 * delta
        v = v - 0.01 * delta**2 * np.sign(v - delta**2) if isinstance(rule, Yogi) else 0.99 * v + 0.01 * delta**2
        x = x + 0.1 * m / (np.sqrt(v) + 1e-3)
        assert_allclose(session.step(-delta), x, rtol=0, atol=1e-12)
