"""`Elastic` rounds, on one server and on shards."""

import asyncio
import gc
import threading
import time

import pytest

import optstep
from optstep import Elastic
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.rpc.transport.transfer_budget import MemoryReservation
from optstep_server.sessions.deduplication import Guard
from tests.support.deployments import fill, get_value
from tests.support.polling import wait_until
from tests.support.worker_group import UNIT_SGD, WorkerGroup, get_results, run_in_thread

HEARTBEAT_TIMEOUT = 0.5
FAST_EXPIRY = Elastic(heartbeat_timeout=HEARTBEAT_TIMEOUT)


def get_members(session):
    return "".join(worker.name for worker in session.info().workers)


def run_round(group, *values):
    return {get_value(result) for result in group.run_round(list(map(fill, values)))}


def count_heartbeat_threads():
    return sum(thread.name == "optstep-heartbeat" for thread in threading.enumerate())


def test_round_after_a_join_and_a_leave_waits_for_exactly_the_members(deployment, create_group):
    a, b = group = create_group(Elastic())
    assert run_round(group, 1, 3) == {-2}
    c = deployment.client.session(a.id, worker="c")
    assert get_value(c.pull()) == -2
    waiting = [group.start_push(a.step, fill(1)), group.start_push(b.step, fill(2))]
    assert group.observer.info().waiting_for == ("c",)
    assert set(map(get_value, [c.step(fill(6)), *get_results(waiting)])) == {-5}
    waiting = [group.start_push(a.step, fill(1)), group.start_push(c.step, fill(1))]
    b.leave()
    assert set(map(get_value, get_results(waiting))) == {-6}
    assert (get_members(a), a.last_step.contributors) == ("ac", ("a", "c"))


def test_round_with_fewer_than_min_workers_waits_for_a_new_worker(deployment, create_group):
    (a,) = group = create_group(Elastic(min_workers=2), names="a")
    waiting = group.start_push(a.step, fill(1))
    assert get_value(deployment.client.session(a.id).step(fill(3))) == get_value(waiting.result()) == -2


def test_timeout_fails_a_round_below_min_workers_and_closes_any_other(create_group):
    a, _ = create_group(Elastic(min_workers=2, timeout=0.1))
    with pytest.raises(optstep.DeadlineExceeded, match="1 of 2 workers"):
        a.step(fill(1))
    a.configure(aggregation=Elastic(timeout=0.1))
    assert get_value(a.step(fill(2))) == -2


def test_silent_worker_expires_durably_and_rejoins_with_its_next_push(deployment, create_group):
    (a,) = group = create_group(FAST_EXPIRY, names="a")
    b = deployment.client.session(a.id, worker="b")
    waiting = group.start_push(a.step, fill(1))
    b._operations._heartbeat_sender.stop()
    assert get_value(waiting.result()) == -1
    deployment.restart()
    assert get_members(a) == "a"
    assert (get_value(b.step(fill(100))), b.counted, get_members(a)) == (-1, False, "ab")
    waiting = group.start_push(a.step, fill(1))
    assert get_value(b.step(fill(3))) == get_value(waiting.result()) == -3


def test_restart_after_more_than_the_heartbeat_timeout_expires_only_dead_workers(deployment, create_group):
    a, _ = group = create_group(FAST_EXPIRY)
    with deployment.connect() as other_client:
        other_client.session(a.id, worker="c")
        for server in deployment.servers:
            server.kill()
    time.sleep(1.5 * HEARTBEAT_TIMEOUT)
    for server in deployment.servers:
        server.start()
    assert get_members(a) == "abc"
    assert run_round(group, 1, 3) == {-2}
    assert (get_members(a), a.last_step.contributors) == ("ab", ("a", "b"))


def test_late_push_within_max_staleness_counts_in_the_next_round_discounted(create_group):
    a, b = group = create_group(Elastic(grace=0, max_staleness=3))
    assert [get_value(a.step(fill(1))) for _ in range(3)] == [-1, -2, -3]
    assert [worker.lag for worker in a.info().workers] == [0, 3]
    waiting = group.start_push(b.step, fill(8), weight=3)  # A late push does not start the grace period.
    assert get_value(a.step(fill(4))) == get_value(waiting.result()) == -3 - (4 + 3 * 8 / 2) / 4
    assert (b.counted, b.last_step.contributors) == (True, ("a", "b"))


def test_late_push_above_max_staleness_or_from_replaced_weights_is_not_counted(create_group):
    a, b = create_group(Elastic(grace=0, max_staleness=1))
    a.step(fill(1))
    a.step(fill(1))
    assert (get_value(b.step(fill(100))), b.counted) == (-2, False)
    a.assign(fill(7))
    assert (get_value(b.step(fill(100))), b.counted, b.version) == (7, False, 3)


def test_abstention_completes_the_round_and_is_no_contributor(create_group):
    a, b = group = create_group(Elastic())
    waiting = group.start_push(a.abstain)
    assert get_value(b.step(fill(2))) == get_value(waiting.result()) == -2
    assert (a.last_step.contributors, a.last_step.push_count) == (("b",), 1)


def test_heartbeats_continue_while_the_session_lock_is_held_and_no_stream_is_free(serve):
    server = serve(None, max_streams=2)
    a = server.client.create_session("s", 0.0, UNIT_SGD, aggregation=FAST_EXPIRY, worker="a")
    session = server.registry.sessions["s"]
    server.run(session.lock.acquire())
    pulls = [run_in_thread(a.pull) for _ in range(2)]
    time.sleep(2 * HEARTBEAT_TIMEOUT)
    (status,) = session.get_info(Guard()).workers

    async def release_lock():
        session.lock.release()

    server.run(release_lock())
    assert status.silent_seconds < HEARTBEAT_TIMEOUT
    assert get_results(pulls) == [0, 0]
    assert get_members(a) == "a"


def test_stall_of_the_server_for_more_than_the_heartbeat_timeout_expires_nobody(serve):
    server = serve(None)
    group = WorkerGroup(server.client, "s", FAST_EXPIRY)

    async def block_event_loop():
        time.sleep(2 * HEARTBEAT_TIMEOUT)  # noqa: ASYNC251

    server.run(block_event_loop())
    time.sleep(HEARTBEAT_TIMEOUT / 4)
    assert get_members(group.observer) == "ab"


def test_heartbeats_of_the_asyncio_client_continue_while_its_event_loop_is_blocked(server, client, session_id):
    async def compute_and_get_members():
        async with optstep.aio.connect(server.address) as async_client:
            await async_client.create_session(session_id, 0.0, UNIT_SGD, aggregation=FAST_EXPIRY)
            handle = await async_client.session(session_id)
            await handle.step(1.0)
            time.sleep(2 * HEARTBEAT_TIMEOUT)  # noqa: ASYNC251
            return handle.worker, get_members(client.session(session_id))

    name, members = asyncio.run(compute_and_get_members())
    assert members == name
    wait_until(lambda: not get_members(client.session(session_id)))


@pytest.mark.parametrize("event", ["leave", "close", "garbage", "delete", "replace", "configure"])
def test_heartbeat_thread_ends_when_the_worker_needs_no_more(server, client, session_id, stub, event):
    wait_until(lambda: not count_heartbeat_threads())
    with server.connect() as worker_client:
        handles = [worker_client.create_session(session_id, 0.0, UNIT_SGD, aggregation=FAST_EXPIRY, worker="a")]
        assert count_heartbeat_threads() == 1
        request = pb.JoinSessionRequest(session_id=session_id, worker={"name": "a", "token": "newer"})
        {
            "leave": lambda: handles[0].leave(),
            "close": worker_client.close,
            "garbage": lambda: (handles.clear(), gc.collect()),
            "delete": lambda: client.delete_session(session_id),
            "replace": lambda: stub.JoinSession(request),
            "configure": lambda: client.session(session_id).configure(aggregation=optstep.Async()),
        }[event]()
        wait_until(lambda: not count_heartbeat_threads(), timeout=20)


def test_heartbeat_of_an_unknown_worker_does_not_make_it_a_member(client, session_id, stub):
    session = client.create_session(session_id, 0.0, UNIT_SGD, aggregation=Elastic(heartbeat_timeout=5))
    response = stub.Heartbeat(pb.HeartbeatRequest(session_id=session_id, worker={"name": "a"}))
    assert (response.interval, response.is_member, get_members(session)) == (1, False, "")


@pytest.mark.parametrize(
    "options", [{"min_workers": 0}, {"heartbeat_timeout": 0.01}, {"grace": -1}, {"timeout": 0}, {"max_staleness": None}]
)
def test_elastic_with_an_invalid_option_names_it(options):
    with pytest.raises(optstep.InvalidArgument, match=next(iter(options))):
        Elastic(**options)


def test_heartbeats_continue_while_an_upload_waits_for_the_transfer_budget(serve):
    server = serve(None, transfer_budget=2**20)
    a = server.client.create_session("s", fill(0), UNIT_SGD, aggregation=FAST_EXPIRY, worker="a")
    reservation = MemoryReservation(server.server.service.budget)
    server.run(reservation.acquire(2**20))
    pushing = run_in_thread(a.step, fill(1))
    time.sleep(2 * HEARTBEAT_TIMEOUT)
    assert (pushing.done(), get_members(a)) == (False, "a")

    async def release_budget():
        reservation.release()

    server.run(release_budget())
    assert get_value(pushing.result()) == -1


def test_push_superseded_by_an_assignment_to_one_tensor_makes_its_worker_a_member(deployment):
    params = {"first": fill(0), "last": fill(0)}
    session = deployment.client.create_session("s", params, UNIT_SGD, aggregation=Elastic(max_staleness=5))
    worker = deployment.client.session("s")
    session.assign({"last": fill(7)})
    assert get_value(worker.step({"last": fill(1)})["last"]) == 7
    assert (worker.counted, get_members(session)) == (False, worker.worker)
