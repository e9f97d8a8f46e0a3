"""Workers that join, leave and replace each other."""

import numpy as np
import pytest

import optstep
from optstep import Async, Buffered, Sync
from tests.support.worker_group import UNIT_SGD, get_results, run_in_thread

MODES = pytest.mark.parametrize("aggregation", [Sync(1), Async(), Buffered(1)], ids=lambda mode: type(mode).__name__)


def test_leave_of_the_last_awaited_worker_closes_the_round(create_worker_group):
    a, b = group = create_worker_group(Sync(2))
    waiting = group.start_push(a.step, 1.0)
    b.leave()
    assert get_results([waiting]) == [-1]
    assert a.step(1.0) == -2


def test_leave_called_twice_lowers_the_worker_count_once(create_worker_group):
    a, b, c = group = create_worker_group(Sync(3), names="abc")
    c.leave()
    c.leave()
    waiting = group.start_push(a.step, 1.0)
    assert b.step(3.0) == waiting.result() == -2


def test_push_of_a_worker_that_then_leaves_counts_and_the_round_awaits_the_others(create_worker_group):
    a, b, c = group = create_worker_group(Sync(3), names="abc")
    waiting = [group.start_push(a.step, 1.0)]
    a.leave()
    waiting.append(group.start_push(b.step, 2.0))
    assert [c.step(6.0), *get_results(waiting)] == [-3] * 3


def test_round_after_all_workers_leave_closes(create_worker_group):
    a, b = group = create_worker_group(Sync(2))
    waiting = group.start_push(a.step, 1.0)
    a.leave()
    b.leave()
    assert get_results([waiting]) == [-1]


@pytest.mark.parametrize("cause", ["join", "push", "new handle", "new worker"])
def test_round_after_a_departed_worker_is_replaced_awaits_the_replacement(
    create_worker_group, client, session_id, cause
):
    a, b = group = create_worker_group(Sync(2))
    b.leave()
    assert a.step(1.0) == -1
    if cause == "join":
        b.join()
        b.pull()
    elif cause == "push":
        assert (b.step(100.0), b.counted) == (-1, False)
    else:
        b = client.session(session_id, worker="b" if cause == "new handle" else "z")
    waiting = group.start_push(a.step, 1.0)
    assert group.observer.info().waiting_for == (b.worker,)
    assert b.step(3.0) == waiting.result() == -3


def test_refused_push_does_not_register_its_worker(create_worker_group):
    a, b = group = create_worker_group(Sync(2, timeout=5))
    b.leave()
    for handle in (b, group.observer):
        with pytest.raises(optstep.InvalidArgument):
            handle.step(np.nan)
    assert a.step(1.0) == -1


@pytest.mark.parametrize("cause", ["its successor joined first", "it was never a worker"])
def test_leave_of_a_non_member_does_not_permanently_exclude_an_active_worker(
    create_worker_group, client, session_id, cause
):
    a, b = group = create_worker_group(Sync(2))
    if cause == "it was never a worker":
        group.observer.leave()
    else:
        group.workers[1] = client.session(session_id, worker="c")
        b.leave()
    group.run_round([0.0, 0.0])
    waiting = group.start_push(a.step, 1.0)
    assert group.workers[1].step(3.0) == waiting.result() == -2


def test_workers_restarted_under_new_names_replace_the_crashed_workers(create_worker_group, client, session_id):
    group = create_worker_group(Sync(3), names="abc")
    a = group.workers[0]
    group.run_round([0.0] * 3)
    group.workers[1:] = y, z = client.session(session_id), client.session(session_id)
    group.run_round([0.0] * 3)
    z.leave()
    waiting = group.start_push(a.step, 1.0)
    assert group.observer.info().waiting_for == (y.worker,)
    assert y.step(3.0) == waiting.result() == -2


@MODES
def test_new_handle_with_the_same_worker_name_replaces_the_old_handle(
    create_worker_group, client, session_id, aggregation
):
    (old,) = create_worker_group(aggregation, names="a")
    new = client.session(session_id, worker="a")
    for call in (lambda: old.step(100.0), old.leave):
        with pytest.raises(optstep.Conflict, match='taken the worker name "a"') as failure:
            call()
        assert (failure.value.reason, failure.value.may_have_applied) == ("WORKER_REPLACED", False)
    assert new.step(1.0) == -1
    old.join()
    with pytest.raises(optstep.Conflict, match='another handle has taken the worker name "a"'):
        new.step(100.0)


def test_worker_replaced_within_a_round_counts_once(create_worker_group, client, session_id):
    old, b = group = create_worker_group(Sync(2))
    first = group.start_push(old.step, 1.0)
    new = client.session(session_id, worker="a")
    second = run_in_thread(new.step, 100.0)
    assert [b.step(3.0), *get_results([first, second])] == [-2] * 3
    assert not new.counted


@MODES
def test_create_session_by_concurrent_workers_gives_all_the_same_weights(client, session_id, aggregation):
    def create_and_pull(seed):
        weights = np.random.default_rng(seed).normal(size=100_000)
        session = client.create_session(
            session_id, weights, UNIT_SGD, aggregation=aggregation, exist_ok=True, worker=str(seed)
        )
        return session.created, weights, session.pull()

    results = get_results(run_in_thread(create_and_pull, seed) for seed in range(8))
    (creator_weights,) = [weights for created, weights, _ in results if created]
    for *_, pulled in results:
        np.testing.assert_array_equal(pulled, creator_weights)


@pytest.mark.parametrize(
    ("change", "message_pattern"),
    [
        ({"params": {"w": np.zeros(3)}}, r"\(3,\)"),
        ({"params": {"w": np.zeros(2, np.float32)}}, "float32"),
        ({"params": {"w": np.zeros(2), "extra": 0.0}}, "extra"),
        ({"rule": optstep.SGD(lr=0.5)}, "lr=0.5"),
        ({"aggregation": Sync(3)}, "workers=3"),
        ({"aggregation": Async()}, "Async"),
        ({"clip_norm": 1}, "clip_norm"),
    ],
)
def test_create_session_with_different_shapes_or_options_is_refused(client, session_id, change, message_pattern):
    options = {"params": {"w": np.zeros(2)}, "rule": UNIT_SGD, "aggregation": Sync(2), "exist_ok": True}
    client.create_session(session_id, **options)
    with pytest.raises(optstep.AlreadyExists, match=message_pattern):
        client.create_session(session_id, **options | change)
