"""Async and Buffered sessions, where no push waits and gradients can be stale."""

import numpy as np
import pytest

import optstep
from optstep import Async, Buffered, Rows, Sync
from optstep.files import archive
from tests.support.worker_group import UNIT_SGD, get_results, run_in_thread


@pytest.mark.parametrize(
    ("aggregation", "size", "exponent"),
    [
        (Async(), 1, 0),
        (Async(staleness_exponent=0.7), 1, 0.7),
        (Buffered(1), 1, 0.5),
        (Buffered(3), 3, 0.5),
        (Buffered(2, staleness_exponent=2), 2, 2),
    ],
    ids=str,
)
def test_staleness_factors_with_uneven_workers_match_numpy(create_worker_group, aggregation, size, exponent):
    rng = np.random.default_rng(0)
    w, velocity = rng.normal(size=4), 0
    group = create_worker_group(aggregation, w, optstep.Momentum(lr=0.1), names="abcde")
    version, base_versions, buffer, staleness_values = 0, [0] * 5, [], set()
    for index in rng.choice(5, 60, p=[0.5, 0.2, 0.1, 0.1, 0.1]):
        worker, grad, weight = group.workers[index], rng.normal(size=4), rng.uniform(1, 9)
        staleness_values.add(staleness := version - base_versions[index])
        buffer.append((weight, (1.0 + staleness) ** -exponent * grad))
        if len(buffer) == size:
            weights, grads = zip(*buffer, strict=True)
            velocity = 0.9 * velocity + 0.1 * np.average(grads, axis=0, weights=weights)
            w, version, buffer = w - velocity, version + 1, []
        if rng.random() < 0.3:
            worker.push(grad, weight=weight)  # This returns no parameters, so the base version stays.
        else:
            np.testing.assert_allclose(worker.step(grad, weight=weight), w, rtol=0, atol=1e-12)
            base_versions[index] = version
        assert worker.version == version
    assert len(staleness_values) > 3


@pytest.mark.parametrize("mode", [Async, lambda **options: Buffered(1, **options)], ids=["Async", "Buffered"])
class TestOneStepPerPush:
    def test_push_beyond_max_staleness_is_refused_until_its_worker_pulls(self, create_worker_group, mode):
        fast, at_limit, slow = group = create_worker_group(mode(max_staleness=2, staleness_exponent=0), names="abc")
        fast.step(1.0)
        fast.step(1.0)
        assert at_limit.step(1.0) == -3
        slow.info()  # This updates the handle's version, but not its base version.
        with pytest.raises(optstep.Conflict, match="3 versions old, and max_staleness is 2") as failure:
            slow.step(100.0)
        assert (failure.value.reason, failure.value.may_have_applied, group.get_version()) == ("TOO_STALE", False, 3)
        assert slow.pull() == -3
        assert slow.step(1.0) == -4

    def test_stale_push_scales_rows_but_not_averaged_tensors(self, create_worker_group, mode):
        params, groups = {"table": np.zeros((2, 1)), "mean": 0.0}, [(["mean"], optstep.Average()), (None, UNIT_SGD)]
        a, b = group = create_worker_group(mode(staleness_exponent=1), params, groups)
        a.push({"mean": 1.0})
        b.push({"table": Rows([1, 1], [[1.0], [3.0]]), "mean": 7.0})
        pulled = group.observer.pull()
        assert [*pulled["table"].flat, pulled["mean"]] == [0, -2, 7]

    def test_stale_push_of_a_large_tensor_is_scaled(self, create_worker_group, mode):
        ones = np.ones(1_000_000, np.float32)
        a, b = create_worker_group(mode(staleness_exponent=1), 0 * ones)
        a.push(ones)
        np.testing.assert_array_equal(b.step(ones), -1.5)

    @pytest.mark.parametrize("push", [{"grads": np.nan}, {"grads": 1.0, "weight": 0}], ids=["NaN", "no weight"])
    def test_invalid_push_changes_nothing(self, create_worker_group, mode, push):
        a, b = create_worker_group(mode())
        with pytest.raises(optstep.InvalidArgument):
            a.step(**push)
        assert (b.step(1.0), b.version) == (-1, 1)


def test_async_stale_push_is_clipped_before_it_is_scaled(create_worker_group):
    a, b = create_worker_group(Async(staleness_exponent=1), clip_norm=1)
    a.step(0.0)
    assert b.step(100.0) == pytest.approx(-0.5)


def test_buffer_of_stale_pushes_takes_a_smaller_step(create_worker_group):
    a, b, fresh = create_worker_group(Buffered(2, staleness_exponent=1), names="abc")
    fresh.push(0.0)
    fresh.push(0.0)
    a.push(4.0)
    assert b.step(4.0) == -2


@pytest.mark.parametrize("aggregation", [Async(), Buffered(4, staleness_exponent=0)], ids=["Async", "Buffered"])
def test_concurrent_workers_lose_no_push_and_see_no_torn_read(create_worker_group, aggregation):
    size = getattr(aggregation, "size", 1)
    group = create_worker_group(aggregation, [np.zeros(1000), np.zeros(1)], names="abcdefgh")

    def run_worker(worker):
        for _ in range(20):
            params = worker.step([np.ones(1000), np.ones(1)])
            assert set(np.concatenate(params)) == {-worker.version}

    get_results(run_in_thread(run_worker, worker) for worker in group)
    assert (group.get_version(), group.get_push_count()) == (160 // size, 0)


def test_buffer_with_pushes_refuses_new_groups_and_keeps_its_pushes(create_worker_group):
    a, b = group = create_worker_group(Buffered(2, staleness_exponent=0))
    a.push(1.0)
    with pytest.raises(optstep.Conflict, match="buffer holds pushes"):
        group.observer.assign(10.0, groups=optstep.Adam())
    assert b.step(3.0) == -2


def test_buffered_push_that_would_overflow_is_refused_before_acknowledgement(create_worker_group):
    a, b = group = create_worker_group(Buffered(2), np.float16(0))
    with pytest.raises(optstep.InvalidArgument, match="range of float16"):
        a.push(1e6)
    assert group.get_push_count() == 0
    a.push(1.0)
    assert b.step(3.0) == -2


class TestExportWithBufferedPushes:
    @pytest.fixture
    def exported(self, create_worker_group, tmp_path):
        params = {"w": np.zeros(2, np.float16), "table": np.zeros((3, 1)), "mean": 0.0, "count": np.int64(0)}
        a, b = group = create_worker_group(Buffered(3), params, [(["mean"], optstep.Average()), (None, UNIT_SGD)])
        a.push({"w": [4.0, 8.0], "table": Rows([2], [[4.0]]), "mean": 1.0}, stored={"count": np.int64(7)}, lr=0.5)
        b.push({"table": Rows([0, 2], [[2.0], [2.0]]), "mean": 4.0}, weight=2, lr=0.5)
        group.observer.export(tmp_path / "export")
        group.observer.delete()
        return tmp_path / "export"

    def test_import_continues_the_buffer(self, client, session_id, exported):
        session = client.import_session(session_id, exported)
        assert session.info().round_pushes == 2
        with pytest.raises(optstep.InvalidArgument, match=r"lr=0\.5"):
            session.push({"w": [4.0, 8.0]})
        session.push({"w": [4.0, 8.0]}, lr=0.5)
        pulled = {name: np.ravel(value).tolist() for name, value in session.pull().items()}
        assert pulled == {"w": [-1, -2], "table": [-0.5, 0, -1], "mean": [3], "count": [7]}

    def test_import_with_a_smaller_buffer_size_steps_before_the_next_push(self, client, session_id, exported):
        session = client.import_session(session_id, exported, aggregation=Buffered(2))
        with pytest.raises(optstep.Conflict, match="at version 1, not 0"):
            session.push({"mean": 100.0}, expected_version=0)
        assert (session.pull()["mean"], session.info().round_pushes) == (3, 0)

    def test_import_into_another_mode_is_refused(self, client, session_id, exported):
        with pytest.raises(optstep.InvalidArgument, match="must be Buffered"):
            client.import_session(session_id, exported, aggregation=Sync(2))

    @pytest.mark.parametrize(
        ("key", "value"),
        [
            (("round.sum", "w"), np.float32([1, np.nan])),
            (("round.sum", "w"), np.float32([1])),
            (("round.rows", "table"), np.float64([[1], [np.inf]])),
            (("round.indices", "table"), np.int64([0, 3])),
        ],
    )
    def test_import_with_invalid_round_tensors_is_refused(self, client, session_id, exported, key, value):
        with archive.read(exported) as file:
            record, arrays = file.record, dict(file.arrays())
        assert key in arrays
        archive.write(exported.with_name("edited"), record, arrays | {key: value})
        with pytest.raises(optstep.InvalidArgument, match="does not fit"):
            client.import_session(session_id, exported.with_name("edited"))
