"""All shards agree on the step count, and on which pushes an assignment supersedes."""

import numpy as np
import pytest

import optstep

ONES = np.ones(60_000)


def create_handles(client, aggregation):
    params = {"first": 0 * ONES, "last": 0.0}
    worker = client.create_session("run", params, optstep.Momentum(1, momentum=0.5), aggregation=aggregation)
    return worker, client.session("run")


@pytest.mark.parametrize("aggregation", [None, optstep.Async(), optstep.Sync(1)], ids=repr)
def test_push_with_an_assigned_tensor_on_one_shard_is_counted_on_none(cluster_client, aggregation):
    worker, other = create_handles(cluster_client, aggregation)
    other.assign({"last": 10.0})
    for counted, first, last in [(False, 0, 10), (True, -1, 9)]:
        params = worker.step({"first": ONES, "last": 1.0})
        assert (worker.counted, set(params["first"]), params["last"]) == (counted, {first}, last)
    assert worker.steps == cluster_client.session("run").steps == 1


@pytest.mark.parametrize("aggregation", [None, optstep.Async()], ids=repr)
def test_push_after_an_assignment_of_state_is_counted(cluster_client, aggregation):
    worker, other = create_handles(cluster_client, aggregation)
    other.assign(None, {"velocity": {"last": 4.0}})
    assert (worker.step({"last": 1.0}), worker.counted) == ({"last": -3}, True)


def test_steps_with_tensors_on_different_shards_counts_every_step(cluster_client):
    session, _ = create_handles(cluster_client, None)
    for expected, grads in enumerate([{"last": 1.0}, {"first": optstep.Rows([0], [1.0])}, {"last": 1.0}], 1):
        session.step(grads)
        assert session.steps == cluster_client.session("run").steps == expected
    session.assign(None, {"step": {"first": 0, "last": 7}})
    session.step({"first": optstep.Rows([0], [1.0])})
    assert session.steps == cluster_client.session("run").steps == 8


@pytest.mark.parametrize("aggregation", [None, optstep.Async(), optstep.Buffered(1)], ids=repr)
def test_push_after_an_assignment_of_other_tensors_is_counted(cluster_client, aggregation):
    worker, other = create_handles(cluster_client, aggregation)
    other.assign({"last": 10.0})
    worker.push({"first": ONES})
    assert worker.counted and (other.pull()["first"] < 0).all()
