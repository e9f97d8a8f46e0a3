"""`Session.last_step` and `clip_push_norm`, on one server and on shards."""

import math

import ml_dtypes
import numpy as np
import pytest

import optstep
from optstep import Async, Buffered, Elastic, Group, Sync
from tests.support.deployments import SHARDED_SIZE, fill, get_value
from tests.support.polling import wait_until
from tests.support.worker_group import UNIT_SGD, get_results, run_in_thread

ROUND_MODES = pytest.mark.parametrize("aggregation", [Sync(2), Elastic(), Buffered(2)], ids=repr)
UNIT_NORM = SHARDED_SIZE**0.5  # The norm of `fill(1)`.


def compute_norm(*arrays):
    return math.sqrt(sum(np.square(np.asarray(array, np.float64)).sum() for array in arrays))


@ROUND_MODES
@pytest.mark.parametrize("killed", [True, False])
def test_last_step_of_a_round_has_weighted_means_and_survives_a_restart(deployment, create_group, aggregation, killed):
    a, b = group = create_group(aggregation, clip_norm=1)
    assert a.last_step is None
    first, second = np.random.default_rng(0).standard_normal((2, SHARDED_SIZE), np.float32)
    waiting = run_in_thread(a.step, first, weight=3, metrics={"loss": 1.0, "accuracy": np.float32(0.5)})
    wait_until(group.get_push_count)
    b.step(second, metrics={"loss": 5})
    get_results([waiting])
    norm = pytest.approx(compute_norm((3 * first + second) / 4), rel=1e-6)
    assert b.last_step == (1, norm, ("a", "b"), 2, {"accuracy": 0.5, "loss": 2.0})
    b.assign(fill(0))
    deployment.restart(killed=killed)
    assert deployment.client.session(a.id).last_step == deployment.client.list_sessions()[0].last_step == b.last_step


@pytest.mark.parametrize(("aggregation", "contributors"), [(None, ()), (Async(), ("a",))])
def test_last_step_of_one_push_has_its_own_norm_and_metrics(create_group, aggregation, contributors):
    (a,) = create_group(aggregation, names="a")
    a.step(fill(2), metrics={"loss": math.inf})
    assert a.last_step == (1, pytest.approx(2 * UNIT_NORM), contributors, 1, {"loss": math.inf})
    a.push(fill(3))
    assert a.last_step == (2, pytest.approx(3 * UNIT_NORM), contributors, 1, {})


def test_metrics_of_a_partly_filled_buffer_survive_a_restart_and_an_export(deployment, create_group, tmp_path):
    a, _ = create_group(Buffered(2))
    a.push(fill(1), weight=3, metrics={"loss": 1})
    deployment.restart()
    a.export(tmp_path / "export.safetensors")
    imported = deployment.client.import_session("imported", tmp_path / "export.safetensors")
    for handle in a, imported:
        handle.push(fill(1), metrics={"loss": 5})
        assert (handle.last_step.metrics, set(handle.last_step.contributors)) == ({"loss": 2}, {"a", handle.worker})


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_gradient_norm_covers_dense_and_sparse_gradients_but_no_average(client, session_id, dtype):
    random = np.random.default_rng(0)
    grads = {str(size): random.standard_normal(size).astype(dtype) for size in (0, 1, 31, 33, 512, 513, 5000)}
    params = {name: np.zeros_like(grad) for name, grad in grads.items()}
    params |= {"table": np.zeros((9, 40), dtype), "mean": np.zeros(3, dtype)}
    session = client.create_session(session_id, params, [Group(["mean"], optstep.Average()), Group(None, UNIT_SGD)])
    rows = np.ones((3, 40), dtype)
    session.step(grads | {"table": optstep.Rows([4, 7, 4], rows), "mean": np.ones(3, dtype)})
    assert session.last_step.gradient_norm == pytest.approx(compute_norm(*grads.values(), 2 * rows[0], rows[1]), 1e-6)


def test_gradient_norm_whose_square_overflows_float32_is_finite(client, session_id):
    session = client.create_session(session_id, np.zeros(100, np.float32), UNIT_SGD)
    session.step(np.full(100, 1e30, np.float32))
    assert session.last_step.gradient_norm == pytest.approx(1e31)


@pytest.mark.parametrize(
    "metrics",
    [[1], {1: 1}, {"": 1}, {"x" * 129: 1}, {"x": "1"}, {"x": np.ones(2)}, dict.fromkeys(map(str, range(65)), 1)],
)
def test_step_with_invalid_metrics_is_refused(client, session_id, metrics):
    session = client.create_session(session_id, 0.0, UNIT_SGD)
    with pytest.raises(optstep.InvalidArgument, match="metric"):
        session.step(1.0, metrics=metrics)
    assert session.info().version == 0


def test_push_that_gives_its_round_too_many_metrics_is_refused_alone(create_worker_group):
    a, b = group = create_worker_group(Sync(2))
    waiting = group.start_push(a.step, 1.0, metrics=dict.fromkeys(map(str, range(64)), 1))
    with pytest.raises(optstep.InvalidArgument, match=r"65 names.* 64 for all workers of a round together"):
        b.step(100.0, metrics={"other": 1})
    assert b.step(3.0) == waiting.result() == -2


@ROUND_MODES
def test_clip_push_norm_bounds_each_push_before_the_mean(deployment, create_group, aggregation):
    a, _ = group = create_group(aggregation, clip_push_norm=2 * UNIT_NORM)
    with pytest.raises(optstep.InvalidArgument, match="holds"):
        a.step(fill(np.inf))
    group.run_round([fill(1), fill(1000)], weights=[3, 1])
    deployment.restart()
    assert get_value(a.pull()) == pytest.approx(-(3 * 1 + 2) / 4)


@pytest.mark.parametrize("aggregation", [None, Async()])
def test_clip_push_norm_without_rounds_applies_before_clip_norm(create_group, aggregation):
    (a,) = create_group(aggregation, names="a", clip_push_norm=2 * UNIT_NORM)
    assert get_value(a.step(fill(1))) == -1
    assert get_value(a.step(fill(1000))) == pytest.approx(-3)
    assert get_value(a.step(fill(1000), clip_norm=UNIT_NORM)) == pytest.approx(-4)
    assert a.last_step.gradient_norm == pytest.approx(2 * UNIT_NORM)


def test_last_step_after_restore_is_the_step_before_the_restore(client, session_id, tmp_path):
    session = client.create_session(session_id, 0.0, UNIT_SGD)
    session.step(1.0)
    session.export(path := tmp_path / "checkpoint.safetensors")
    session.step(2.0)
    session.restore(path)
    for step in session.last_step, session.info().last_step:
        assert (step.version, step.gradient_norm) == (2, 2)
