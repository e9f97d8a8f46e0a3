"""When a Sync round closes, and what each worker receives."""

import asyncio
import time

import numpy as np
import pytest

import optstep
from optstep import Sync
from optstep.v1 import optimizer_pb2 as pb
from tests.support.polling import wait_until
from tests.support.worker_group import UNIT_SGD, get_results, run_in_thread


def test_push_is_acknowledged_only_when_its_round_closes(create_worker_group):
    a, b, c = group = create_worker_group(Sync(3), names="abc")
    waiting = [group.start_push(a.step, 1.0), group.start_push(b.push, 2.0)]
    info = group.observer.info()
    assert (info.version, info.round_pushes, info.waiting_for) == (0, 2, ("c",))
    assert group.observer.pull() == 0
    assert not any(future.done() for future in waiting)

    assert c.step(6.0) == -3
    assert get_results(waiting) == [-3, None]
    assert [(worker.version, worker.counted) for worker in group] == [(1, True)] * 3
    assert group.get_push_count() == 0


def test_round_with_two_pushes_of_one_worker_times_out(create_worker_group):
    a, _ = group = create_worker_group(Sync(2, timeout=0.3))
    for future in [run_in_thread(a.step, 1.0), run_in_thread(a.step, 1.0)]:
        with pytest.raises(optstep.DeadlineExceeded, match="1 of 2"):
            get_results([future])
    assert group.get_version() == 0


@pytest.mark.parametrize("aggregation", [Sync(2), Sync(3, quorum=2, grace=0)], ids=["full", "quorum"])
@pytest.mark.parametrize("second_token", ["first", "second"], ids=["same handle", "new handle"])
def test_second_push_of_a_worker_is_not_counted_and_does_not_close_the_round(
    create_worker_group, stub, session_id, aggregation, second_token
):
    (b,) = group = create_worker_group(aggregation, names="b")

    def build_push(gradient, token):
        worker = {"name": "a", "token": token}
        stub.JoinSession(pb.JoinSessionRequest(session_id=session_id, worker=worker))
        guard = {"step_id": f"gradient {gradient}"}
        return pb.StepRequest(session_id=session_id, gradients=[{"values": [gradient]}], worker=worker, guard=guard)

    # Once the first call is cancelled, `active_workers` shows when the second has arrived.
    first = stub.Step.future(first_request := build_push(2.0, "first"))
    wait_until(group.get_push_count)
    first.cancel()
    wait_until(lambda: not group.observer.info().active_workers)
    second = stub.Step.future(build_push(100.0, second_token))
    wait_until(lambda: second.done() or group.observer.info().active_workers == ("a",))

    assert (second.done(), group.get_push_count(), group.get_version()) == (False, 1, 0)
    assert b.step(4.0) == group.observer.pull() == -3
    for response, missed in ((stub.Step(first_request), False), (second.result(), True)):
        assert (response.parameters[0].values, response.outcome.missed) == ([-3], missed)


def test_round_with_excess_workers_counts_only_the_configured_number(create_worker_group):
    group = create_worker_group(Sync(2), names="abcdef")
    assert group.run_round([1.0] * 6) == [-1] * 6
    assert sum(worker.counted for worker in group) == 2


def test_round_with_a_quorum_closes_after_the_grace_and_the_straggler_catches_up(create_worker_group):
    a, b, late = group = create_worker_group(Sync(3, quorum=2, grace=0.2), names="abc")
    first, started = group.start_push(a.step, 1.0), time.monotonic()
    assert b.step(3.0) == first.result() == -2
    assert time.monotonic() - started >= 0.2

    assert late.step(100.0) == -2
    assert (late.counted, late.version, group.get_version(), group.get_push_count()) == (False, 1, 1, 0)

    next_push = group.start_push(late.step, 5.0)
    assert a.step(1.0) == next_push.result() == -5
    assert late.counted


def test_full_round_closes_before_the_grace_expires(create_worker_group):
    a, b, c = group = create_worker_group(Sync(3, quorum=1, grace=500), names="abc")
    waiting = [group.start_push(a.step, 1.0), group.start_push(b.step, 2.0)]
    assert [c.step(6.0), *get_results(waiting)] == [-3] * 3


def test_round_with_a_quorum_steps_at_its_timeout_if_the_grace_is_longer(create_worker_group):
    a, _ = create_worker_group(Sync(2, quorum=1, grace=500, timeout=0.05))
    assert a.step(1.0) == -1


@pytest.mark.slow
def test_round_timeout_names_the_workers_and_discards_their_pushes(create_worker_group):
    a, b, _ = group = create_worker_group(Sync(3, timeout=2), names="abc")
    for future in [group.start_push(a.step, 100.0), run_in_thread(b.step, 100.0)]:
        with pytest.raises(optstep.DeadlineExceeded, match='2 of 3 workers: "a", "b" pushed, "c" did not') as failure:
            get_results([future])
        assert (failure.value.reason, failure.value.may_have_applied) == ("ROUND_TIMEOUT", False)
    assert (group.get_version(), group.get_push_count()) == (0, 0)
    assert group.run_round([1.0, 2.0, 3.0]) == [-2] * 3


def test_timers_of_a_closed_round_do_not_close_the_next_round(create_worker_group):
    a, b = group = create_worker_group(Sync(2, quorum=1, grace=0.4))

    def fill_round_within_grace():
        first = run_in_thread(a.step, 1.0)
        wait_until(lambda: first.done() or group.get_push_count())
        time.sleep(0.2)  # The grace timer is then due early in the next round.
        b.step(1.0)
        first.result()
        return b.counted

    wait_until(fill_round_within_grace)
    version, started = group.get_version(), time.monotonic()
    a.step(1.0)
    assert time.monotonic() - started >= 0.4
    assert group.get_version() == version + 1


def test_push_that_waits_longer_than_the_client_timeout_succeeds(create_worker_group, server, session_id):
    group = create_worker_group(Sync(2), names="b")
    with server.connect(timeout=1) as short_timeout_client:
        waiting = group.start_push(short_timeout_client.session(session_id, worker="a").step, 1.0)
        time.sleep(1.2)
        assert group.workers[0].step(3.0) == waiting.result() == -2


@pytest.mark.parametrize("abstain", [lambda w: w.abstain(), lambda w: w.step(100.0, weight=0)], ids=["call", "weight"])
def test_abstention_completes_the_round_without_changing_the_mean(create_worker_group, abstain):
    a, b = group = create_worker_group(Sync(2))
    waiting = group.start_push(abstain, a)
    assert b.step(3.0) == waiting.result() == -3
    assert group.run_round([1.0, 1.0]) == [-4, -4]


def test_round_of_abstentions_changes_neither_weights_nor_momentum(create_worker_group):
    group = create_worker_group(Sync(2), 1.0, optstep.Momentum(lr=0.1))
    group.run_round([1.0, 1.0])
    assert get_results(run_in_thread(worker.abstain) for worker in group) == [0.9, 0.9]
    assert group.run_round([1.0, 1.0]) == pytest.approx([0.71, 0.71])


def test_round_with_total_weight_zero_refuses_the_pushes_with_gradients(create_worker_group):
    a, b, c = group = create_worker_group(Sync(3), 1.0, names="abc")
    zero_weight_push, abstention = group.start_push(a.step, 1.0, weight=0), group.start_push(b.abstain)
    for future in (run_in_thread(c.step, 1.0, weight=0), zero_weight_push):
        with pytest.raises(optstep.InvalidArgument, match="total weight is 0"):
            get_results([future])
    assert (abstention.result(), group.get_version()) == (1, 0)
    assert group.run_round([1.0] * 3) == [0] * 3


@pytest.mark.parametrize("groups", [None, optstep.Momentum(lr=1)], ids=["values", "groups"])
def test_assign_in_an_open_round_supersedes_its_pushes(create_worker_group, groups):
    a, b = group = create_worker_group(Sync(2))
    waiting = group.start_push(a.step, 100.0)
    group.observer.assign(10.0, groups=groups)
    assert (waiting.result(), a.counted) == (10, False)
    assert (b.step(100.0), b.counted) == (10, False)
    assert group.run_round([1.0, 3.0]) == [8, 8]


def test_regrouping_that_invalidates_one_waiting_push_fails_only_that_push(create_worker_group):
    a, b, _ = group = create_worker_group(Sync(3), {"x": 1.0, "y": 2.0}, names="abc")
    frozen, valid = group.start_push(a.step, {"x": 1.0}), group.start_push(b.step, {"y": 1.0})
    group.observer.assign({}, groups=[(["x"], None), (["y"], UNIT_SGD)])
    assert (valid.result(), b.counted) == ({"y": 2}, False)
    assert frozen.exception().reason == "NOT_OPTIMIZED"


def test_delete_in_an_open_round_fails_the_waiting_pushes(create_worker_group):
    a, _ = group = create_worker_group(Sync(2))
    waiting = group.start_push(a.step, 1.0)
    group.observer.delete()
    with pytest.raises(optstep.NotFound, match="was deleted"):
        get_results([waiting])


def test_session_with_a_waiting_worker_does_not_expire(client, session_id):
    a = client.create_session(session_id, 0.0, UNIT_SGD, aggregation=Sync(2, quorum=1, grace=1.3), ttl=1)
    assert a.step(1.0) == -1


def test_push_whose_call_is_cancelled_stays_in_its_round(create_worker_group, server, session_id):
    group = create_worker_group(Sync(2), names="b")

    async def push_and_cancel():
        async with optstep.aio.connect(server.address) as other:
            push = asyncio.create_task((await other.session(session_id, worker="a")).step(1.0))
            await asyncio.to_thread(wait_until, group.get_push_count)
            push.cancel()

    asyncio.run(push_and_cancel())
    assert group.workers[0].step(3.0) == -2


def test_push_without_a_worker_name_is_refused(create_worker_group, stub, session_id):
    create_worker_group(Sync(2))
    with pytest.raises(Exception, match="must name its worker"):
        stub.Step(pb.StepRequest(session_id=session_id))


@pytest.mark.parametrize("size", [1, 600_000], ids=["inline", "threaded"])
@pytest.mark.slow
def test_pushes_concurrent_with_timers_leaves_and_assignments_count_as_reported(create_worker_group, size):
    """Worker i's gradient is 1 at index i, so element i changes only in rounds that counted worker i."""
    group = create_worker_group(
        Sync(4, quorum=2, grace=0.001, timeout=0.02),
        {"w": np.zeros(4), "padding": np.zeros(size, np.float32), "counter": np.int64(0)},
        names="abcd",
        durable=False,
    )

    def run_worker(index, worker):
        counted, seen, grads = [], {}, {"w": np.eye(4)[index], "padding": np.ones(size, np.float32)}
        for iteration in range(40):
            try:
                params = worker.step(grads)
                seen[worker.version] = params["w"].tolist()
                counted += [worker.version] * worker.counted
            except optstep.DeadlineExceeded as error:
                assert error.reason == "ROUND_TIMEOUT"
            if iteration % 7 == index:
                worker.leave()
            elif iteration % 13 == index:
                group.observer.assign({"counter": np.int64(iteration)})
        worker.leave()
        return counted, seen

    reports = get_results(run_in_thread(run_worker, *each) for each in enumerate(group))
    members = np.array([np.bincount(counted, minlength=group.get_version() + 1) for counted, _ in reports]).T
    expected = -np.cumsum(members / np.maximum(members.sum(1, keepdims=True), 1), axis=0)
    assert members.max() == 1
    np.testing.assert_allclose(group.observer.pull()["w"], expected[-1], atol=1e-12)
    for _, seen in reports:
        np.testing.assert_allclose(list(seen.values()), expected[list(seen)], atol=1e-12)


def test_refused_push_does_not_affect_later_rounds(create_worker_group):
    a, b = group = create_worker_group(Sync(2))
    waiting = group.start_push(a.step, 1.0)
    with pytest.raises(optstep.InvalidArgument):
        b.step(np.nan)
    assert b.abstain() == waiting.result() == -1
    assert group.run_round([1.0, 3.0]) == [-3, -3]
