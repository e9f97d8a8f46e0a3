"""`clip_norm`, `quorum`, `max_staleness` and `Buffered` give the results of one server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optstep
from optstep import Rows
from tests.support.polling import wait_until

ONES = np.ones((3000, 30))


def generate_gradients(seed):
    random = np.random.default_rng(seed)
    rows = Rows(random.integers(3000, size=50), random.normal(size=(50, 30)))
    return [{"w": random.normal(size=ONES.shape), "b": random.normal()}, {"w": rows}, {"b": 9.0}][seed % 3]


@pytest.mark.parametrize(
    "aggregation",
    [None, optstep.Async(max_staleness=1, staleness_exponent=1), optstep.Sync(1), optstep.Buffered(3, max_staleness=1)],
    ids=repr,
)
def test_clipped_and_stale_pushes_on_shards_match_one_server(cluster_client, client, session_id, aggregation, tmp_path):
    def train(target):
        parameters, options = {"w": ONES, "b": 0.0}, {"aggregation": aggregation, "clip_norm": 5}
        session, outcomes = target.create_session(session_id, parameters, optstep.Momentum(1), **options), []
        for seed in range(20):
            base_version = max(session.version - [0, 0, 1, 0, 2][seed % 5], 0)
            try:
                session.push(generate_gradients(seed), base_version=base_version, weight=1 + seed)
            except optstep.Conflict as error:
                outcomes.append(error.reason)
            if seed in (9, 10):  # A buffer keeps its sums of the other tensor.
                session.assign({"b": 1.0})
            if seed % 4 == 1:  # A buffer holds dense sums, sparse sums, or both.
                session.export(tmp_path / "export")
                session.delete()
                session = target.import_session(session_id, tmp_path / "export")
            info = session.info()
            outcomes.append((session.counted, info.version, info.steps, info.round_pushes))
        return outcomes, session.pull()

    (outcomes, weights), (expected_outcomes, expected_weights) = train(cluster_client), train(client)
    assert outcomes == expected_outcomes
    assert ("TOO_STALE" in outcomes) == isinstance(aggregation, optstep.Async)
    for name, expected in expected_weights.items():
        np.testing.assert_allclose(weights[name], expected, rtol=1e-9, atol=1e-12)


def test_round_with_a_quorum_closes_on_every_shard_without_the_late_worker(cluster_client):
    aggregation = optstep.Sync(3, quorum=2, grace=0.05)
    late = cluster_client.create_session("s", 0 * ONES, optstep.SGD(1), aggregation=aggregation)
    futures = [cluster_client.session("s").submit(value * ONES) for value in (1, 3)]
    assert all((future.result() == -2).all() for future in futures)
    assert (late.step(100 * ONES) == -2).all() and not late.counted


def test_round_with_an_extra_worker_has_the_same_pushes_on_every_shard(cluster_client):
    aggregation = optstep.Sync(2, quorum=1, grace=0.2)  # The quorum ends the last worker's rounds.
    session = cluster_client.create_session("s", 0 * ONES, optstep.SGD(1), aggregation=aggregation, durable=False)

    def run_worker(index):
        handle, pushes = cluster_client.session("s"), []
        while handle.version < 20:
            version = handle.version + 1
            assert len(np.unique(handle.step(-(10.0**index) * ONES))) == 1
            pushes += [(version, 10.0**index)] * handle.counted
        return pushes

    with ThreadPoolExecutor(3) as pool:
        pushes = [push for worker_pushes in pool.map(run_worker, range(3)) for push in worker_pushes]
    rounds = [[value for version, value in pushes if version == each] for each in {version for version, _ in pushes}]
    assert max(map(len, rounds)) == 2 and (session.pull() == sum(map(np.mean, rounds))).all()


def test_round_that_times_out_leaves_no_sum_on_any_shard(cluster_client):
    first = cluster_client.create_session("s", 0 * ONES, optstep.SGD(1), aggregation=optstep.Sync(2, timeout=0.3))
    with pytest.raises(optstep.DeadlineExceeded, match="1 of 2 workers") as failure:
        first.step(100 * ONES)
    assert not failure.value.may_have_applied
    cluster_client.session("s").leave()
    assert (first.step(ONES) == -1).all()


def test_round_closes_when_its_missing_worker_leaves(cluster_client):
    first = cluster_client.create_session("s", 0 * ONES, optstep.SGD(1), aggregation=optstep.Sync(2))
    future, second = first.submit(ONES), cluster_client.session("s")
    wait_until(lambda: second.info().round_pushes == 1)
    second.leave()
    assert (future.result() == -1).all()


def test_round_with_zero_total_weight_is_refused_and_abstaining_is_no_step(cluster_client):
    session = cluster_client.create_session("s", ONES, optstep.SGD(1), aggregation=optstep.Sync(1))
    with pytest.raises(optstep.InvalidArgument, match="total weight is 0"):
        session.step(ONES, weight=0)
    assert (session.abstain() == 1).all() and (session.version, session.steps) == (1, 0)


@pytest.mark.parametrize("aggregation", [optstep.Async(), optstep.Buffered(2, staleness_exponent=0)], ids=repr)
def test_reads_during_concurrent_pushes_see_one_version(cluster_client, aggregation):
    reader = cluster_client.create_session("s", 0 * ONES, optstep.SGD(1), aggregation=aggregation, durable=False)

    def run_worker(_):
        handle = cluster_client.session("s")
        for _ in range(20):
            assert (handle.step(ONES) == -handle.version).all()

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(run_worker, index) for index in range(3)]
        while not all(future.done() for future in futures):
            assert (reader.pull() == -reader.version).all()
        assert [future.result() for future in futures] == [None] * 3
    assert reader.info().version == 60 // getattr(aggregation, "size", 1)


def test_server_checkpoints_on_shards_are_refused_by_name(cluster_client):
    session = cluster_client.create_session("s", ONES, optstep.SGD(1))
    with pytest.raises(optstep.InvalidArgument, match="is sharded") as rejection:
        session.list_checkpoints()
    assert rejection.value.reason == "NOT_SHARDABLE"
    assert cluster_client.recover_session("s").damage == ""
