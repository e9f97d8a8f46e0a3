"""Every kind of change on shards, with its client or a server killed at each message of the protocol.

A run with no fault lists the protocol's points. Each point is then tried with each fault. The weights start at 0 and
the rule is SGD, so every expected value is a constant.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import optstep
from tests.support.polling import wait_until
from tests.support.shards import CLIENT_KILLED, FaultInjector, ThreadCluster
from tests.support.worker_group import TIMEOUT, run_in_thread

ONES = np.ones(40_000)
RULE = optstep.SGD(1)
ABSENT = None
# The lease, and the time for which a creation waits for a dead creator, with a margin for a loaded machine.
MAX_DELAY_SECONDS = 10


class Case(NamedTuple):
    """A change, and the session's summary (see `read_summary`) before and after it."""

    change: Callable
    before: tuple | None
    after: tuple | None
    options: dict = {}  # noqa: RUF012
    prepare: Callable = lambda cluster, session_id: None


def push_first_half_of_round(cluster, session_id):
    future = cluster.client.session(session_id).submit({"w": 3 * ONES})
    wait_until(lambda: cluster.client.session(session_id).description.round_pushes == 1)
    return future


def leave_prepared_change(cluster, session_id):
    """Kill a client after its prepare phase, so that the next change needs the lock."""
    with optstep.connect(cluster.addresses) as client:
        session, injector = client.session(session_id), FaultInjector(client)
        injector.arm(lambda point: point.request_type == "Coordinate" and injector.kill_client())
        with pytest.raises(optstep.Error, match="killed"):
            session.push({"w": 100 * ONES})


def step(client, session):
    return session.step({"w": ONES})


INITIAL = 0, {"w": 0}, 1
CASES = {
    "step": Case(step, INITIAL, (1, {"w": -1}, 1)),
    "clipped step": Case(step, INITIAL, (1, {"w": -0.5}, 1), {"clip_norm": 100}),
    "step under the lock": Case(step, INITIAL, (1, {"w": -1}, 1), prepare=leave_prepared_change),
    "sync round": Case(step, INITIAL, (1, {"w": -2}, 1), {"aggregation": optstep.Sync(2)}, push_first_half_of_round),
    "buffered round": Case(
        step, INITIAL, (1, {"w": -2}, 1), {"aggregation": optstep.Buffered(2)}, push_first_half_of_round
    ),
    "assign": Case(lambda _, session: session.assign({"w": 5 * ONES}), INITIAL, (1, {"w": 5}, 1)),
    "regroup": Case(
        lambda _, session: session.assign({"v": ONES}, groups=optstep.SGD(0.01)), INITIAL, (1, {"w": 0, "v": 1}, 0.01)
    ),
    "create": Case(
        lambda client, session_id: client.create_session(session_id, {"w": 0 * ONES}, RULE), ABSENT, INITIAL
    ),
    "delete": Case(lambda _, session: session.delete(), INITIAL, ABSENT),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ThreadCluster(tmp_path_factory.mktemp("cluster"), 2) as started:
        started.client.update_servers()
        yield started


def read_summary(cluster, session_id):
    """Return the version, the one value of each tensor's elements, and the learning rate that every shard has."""
    try:
        session = cluster.client.session(session_id)
    except optstep.NotFound:
        return ABSENT
    values = {name: np.unique(array.round(6)).item() for name, array in session.pull().items()}
    (lr,) = {server.registry.sessions[session_id].state.settings.groups[0].rule.lr for server in cluster.servers}
    return session.version, values, lr


def run_change(cluster, case, session_id, on_point):
    """Return the change's future once it is done, the points that it passed, and the result of `case.prepare`."""
    client = cluster.connect()
    target = session_id
    if case.before is not ABSENT:
        target = client.create_session(session_id, {"w": 0 * ONES}, RULE, **case.options)
    prepared, injector = case.prepare(cluster, session_id), FaultInjector(client)
    injector.arm(lambda point: on_point(point, injector))
    (future := run_in_thread(case.change, client, target)).exception(TIMEOUT)
    points = injector.points
    injector.arm(None)
    return client, future, points, prepared


def select_points(points, fault):
    """Omit equivalent points: a lookup changes nothing, and a server's state after a reply is that before a request."""
    moments = {"client": ("before", "after"), "server": ("before",), "client and servers": ("after",)}[fault]
    return [point for point in points if point.moment in moments and not point.request_type.startswith("Get")]


@pytest.mark.parametrize("fault", ["client", "server", "client and servers"])
@pytest.mark.parametrize("case_name", CASES)
def test_change_with_a_kill_at_each_protocol_point_applies_on_all_shards_or_none(cluster, case_name, fault):
    case, session_id = CASES[case_name], f"{case_name}, {fault}"
    client, future, points, _ = run_change(cluster, case, session_id, lambda *_: None)
    future.result()
    client.close()
    assert read_summary(cluster, session_id) == case.after
    summaries = []
    for fault_point in select_points(points, fault):
        print(fault_point)
        cluster.client.delete_session(session_id, missing_ok=True)

        def inject_fault(point, injector, fault_point=fault_point):
            if point == fault_point and fault == "server":
                cluster.servers[point.server_index].restart()
            elif point == fault_point:
                injector.kill_client()

        client, future, _, other_push = run_change(cluster, case, session_id, inject_fault)
        if fault == "client and servers":
            for index, server in enumerate(cluster.servers):  # One recovers from its journal, and one from a snapshot.
                server.restart(killed=index == fault_point.server_index)
        if error := future.exception():
            assert error.reason == CLIENT_KILLED
            start_time = time.monotonic()
            summaries.append(read_summary(cluster, session_id))
            assert summaries[-1] in (case.before, case.after)
            assert time.monotonic() - start_time < MAX_DELAY_SECONDS
            retry_error = run_in_thread(error.retry).exception(TIMEOUT)
            assert retry_error is None or (case.after is ABSENT and isinstance(retry_error, optstep.NotFound))
        elif case.change is step:
            np.testing.assert_allclose(future.result()["w"], case.after[1]["w"], rtol=1e-6)
        client.close()
        assert read_summary(cluster, session_id) == case.after
        if other_push:
            other_push.result(TIMEOUT)
    cluster.client.delete_session(session_id, missing_ok=True)
    assert not any(server.registry.sessions or server.registry.context.memory.used for server in cluster.servers)
    if fault == "client":
        assert case.before in summaries and case.after in summaries


@pytest.mark.parametrize(("case_name", "commit_number"), [("step under the lock", 2), ("sync round", 3), ("create", 1)])
def test_other_client_after_a_kill_with_the_full_lease_proceeds_within_seconds(cluster, case_name, commit_number):
    """The client dies before its last Coordinate call, with the lock or an uncommitted creation, and never retries."""
    case = CASES[case_name]

    def kill_before_commit(point, injector):
        injector.lease_scale = 1
        if point[1:] == ("Coordinate", commit_number, "before"):
            injector.kill_client()

    _, future, _, other_push = run_change(cluster, case, "s", kill_before_commit)
    assert future.exception().reason == CLIENT_KILLED
    start_time = time.monotonic()
    if other_push:
        other_push.result(TIMEOUT)
    else:
        cluster.client.create_session("s", {"w": 0 * ONES}, RULE, exist_ok=True).step({"w": 2 * ONES})
    assert time.monotonic() - start_time < MAX_DELAY_SECONDS
    assert read_summary(cluster, "s") == (1, {"w": -2}, 1)
    cluster.client.delete_session("s")
