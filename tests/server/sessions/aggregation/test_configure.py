"""`Session.configure`, on one server and on shards."""

import itertools

import grpc
import pytest

import optstep
from optstep import Async, Buffered, Elastic, Sync
from optstep.v1 import optimizer_pb2 as pb
from tests.support.deployments import SHARDED_SIZE, fill, get_value
from tests.support.polling import wait_until
from tests.support.worker_group import UNIT_SGD, get_results

UNIT_NORM = SHARDED_SIZE**0.5  # The norm of `fill(1)`.


def test_configure_from_three_workers_to_four_makes_rounds_wait_for_four(deployment, create_group):
    group = create_group(Sync(3), names="abc")
    group.run_round([fill(1)] * 3)
    group.observer.configure(aggregation=Sync(4))
    waiting = [group.start_push(worker.step, fill(1)) for worker in group]
    results = [deployment.client.session(group.observer.id, worker="d").step(fill(5)), *get_results(waiting)]
    assert set(map(get_value, results)) == {-3}
    assert {(worker.version, worker.description.settings.aggregation) for worker in group} == {(2, Sync(4))}


@pytest.mark.parametrize(
    "aggregation", [Sync(2), Elastic(2, grace=0), Buffered(2, staleness_exponent=0), Async(), None]
)
def test_configure_of_a_stalled_round_counts_each_waiting_push_once(create_group, aggregation):
    a, b, _ = group = create_group(Sync(3), names="abc")
    waiting = [group.start_push(a.step, fill(1)), group.start_push(b.step, fill(3))]
    group.observer.configure(aggregation=aggregation)
    get_results(waiting)
    assert a.counted and b.counted
    assert get_value(group.observer.pull()) == (-2 if isinstance(aggregation, Sync | Elastic | Buffered) else -4)


def test_configure_between_every_two_aggregations_keeps_an_older_handle_stepping(create_group):
    (a,) = group = create_group(None, names="a")
    aggregations = [None, Sync(1), Elastic(), Buffered(1), Async()]
    for step_count, aggregation in enumerate(itertools.chain(*itertools.permutations(aggregations, 2)), 1):
        group.observer.configure(aggregation=aggregation)
        assert (get_value(a.step(fill(1))), a.version) == (-step_count, step_count)
        assert a.description.settings.aggregation == aggregation


@pytest.mark.parametrize("killed", [True, False])
def test_configure_survives_a_restart_and_an_export_and_keeps_omitted_settings(
    deployment, create_group, tmp_path, killed
):
    session = create_group(Async(), ttl=1000, clip_norm=5).observer
    aggregation = Elastic(min_workers=1, heartbeat_timeout=7, grace=2, max_staleness=1)
    session.configure(aggregation=aggregation, clip_push_norm=3)
    session.configure(clip_norm=None)
    deployment.restart(killed=killed)
    session.export(tmp_path / "export.safetensors")
    for handle in session, deployment.client.import_session("imported", tmp_path / "export.safetensors"):
        settings = handle.info().settings
        assert (settings.aggregation, settings.ttl) == (aggregation, 1000)
        assert (settings.clip_norm, settings.clip_push_norm) == (None, 3)
    assert session.info().settings_revision == 2


def test_configure_of_a_partly_filled_buffer_keeps_its_pushes_or_is_refused(deployment, create_group):
    (a,) = create_group(Buffered(3), names="a")
    a.push(fill(6))
    with pytest.raises(optstep.Conflict, match="holds 1 acknowledged"):
        a.configure(aggregation=Elastic())
    a.configure(aggregation=Buffered(2), clip_norm=2 * UNIT_NORM)
    deployment.restart()
    assert get_value(a.step(fill(2))) == pytest.approx(-2)
    assert a.last_step.gradient_norm == pytest.approx(4 * UNIT_NORM)


def test_configure_of_the_ttl_leaves_the_round_open_and_reschedules_the_expiry(deployment, create_group):
    a, b = group = create_group(Sync(2, timeout=30))
    waiting = group.start_push(a.step, fill(1))
    b.configure(ttl=1000)
    assert group.get_push_count() == 1
    assert get_value(b.step(fill(3))) == get_value(waiting.result()) == -2
    a.configure(ttl=0.05)
    wait_until(lambda: not deployment.client.list_sessions())


def test_configure_sent_twice_is_applied_once(client, stub, session_id):
    session = client.create_session(session_id, 0.0, UNIT_SGD)
    request = pb.AssignRequest(
        session_id=session_id, guard={"step_id": "1"}, setting_names=["clip_norm"], settings={"clip_norm": 1}
    )
    stub.Assign(request)
    session.configure(clip_norm=2)
    assert stub.Assign(request).outcome.repeated
    assert session.info().settings.clip_norm == 2


@pytest.mark.parametrize("fields", [{"setting_names": ["durable"]}, {"setting_names": ["ttl"], "restore": True}])
def test_configure_with_other_fields_is_refused(client, stub, session_id, fields):
    session = client.create_session(session_id, 0.0, UNIT_SGD)
    with pytest.raises(grpc.RpcError, match="setting_names"):
        stub.Assign(pb.AssignRequest(session_id=session_id, **fields))
    assert session.info().settings_revision == 0


def test_configure_of_a_velocity_session_changes_only_the_ttl(client, session_id):
    client.momentum_step(1.0, 1.0, session_id=session_id)
    session = client.session(session_id)
    with pytest.raises(optstep.InvalidArgument, match="only ttl"):
        session.configure(aggregation=Sync(2))
    session.configure(ttl=100)
    assert session.info().settings.ttl == 100


def test_configure_of_rounds_reserves_memory_for_the_sums_or_is_refused(serve):
    server = serve(None, max_memory=2**25)
    session = server.client.create_session("s", fill(0), UNIT_SGD)
    memory, initial_bytes = server.registry.context.memory, server.registry.context.memory.used
    session.configure(aggregation=Sync(1))
    assert memory.used >= initial_bytes + 3 * fill(0).nbytes
    session.configure(aggregation=None)
    assert memory.used == initial_bytes
    memory.used = memory.limit - 2**10
    with pytest.raises(optstep.ResourceExhausted, match="configuring session"):
        session.configure(aggregation=Sync(1))
