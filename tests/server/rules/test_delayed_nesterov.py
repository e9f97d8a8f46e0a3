"""`DelayedNesterov` against its paper, and under asynchronous workers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import optstep
from optstep import SGD, DelayedNesterov


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize("period", [1, 3, 4])
def test_delayed_nesterov_with_random_gradients_matches_paper(client, session_id, period, dtype, tolerance):
    """Algorithm 3 of Liu et al., "Asynchronous Local-SGD Training for Language Modeling", in its own terms."""
    random, epsilon, beta, c = np.random.default_rng(0), 0.7, 0.9, 0
    theta, m, delta = random.normal(size=50).astype(dtype).astype(float), 0, 0
    session = client.create_session(session_id, theta.astype(dtype), DelayedNesterov(period=period))
    for t, g in enumerate(random.normal(size=(13, 50)).astype(dtype).astype(float)):
        delta = delta + g
        if (t + 1) % period == 0:
            m = beta * m + delta / period
            theta = theta - epsilon * ((1 - c * period + c) * beta * m + g / period)
            delta = 0
        else:
            theta = theta - epsilon * (c * beta * m + g / period)
        assert_allclose(session.step(g.astype(dtype)), theta, rtol=0, atol=tolerance)


def test_delayed_nesterov_over_whole_periods_matches_nesterov_known_values(client, session_id):
    session = client.create_session(session_id, 1.0, DelayedNesterov(0.1, period=2))
    assert [session.step(1.0) for _ in range(4)] == pytest.approx([0.95, 0.81, 0.76, 0.539])


@pytest.mark.parametrize("period", [0, -1, 1.5, True, None])
def test_delayed_nesterov_with_invalid_period_is_refused(period):
    with pytest.raises(optstep.InvalidArgument, match="period must be a whole number from 1"):
        DelayedNesterov(period=period)


def test_delayed_nesterov_with_async_workers_converges_where_nesterov_diverges(client, session_id):
    curvatures, worker_count = np.array([0.03, 0.1, 0.3]), 4

    def train(name, rule):
        """Return the distance from the minimum after the workers have pushed in turn, each with staleness 3."""
        client.create_session(name, np.ones(3), rule, aggregation=optstep.Async(), durable=False)
        workers = [client.session(name) for _ in range(worker_count)]
        weights = [worker.pull() for worker in workers]
        for _ in range(60):
            weights = [worker.step(curvatures * w) for worker, w in zip(workers, weights, strict=True)]
        return np.abs(weights[-1]).max()

    assert train(f"{session_id}-delayed", DelayedNesterov(period=worker_count)) < 0.05
    assert train(f"{session_id}-plain", SGD(0.7, momentum=0.9, nesterov=True)) > 1e3
    # The same step size for each gradient does not make ordinary momentum stable.
    assert train(f"{session_id}-scaled", SGD(0.7 / worker_count, momentum=0.9, nesterov=True)) > 1
