"""Changes that a shard refuses, and shards that are down or have lost data."""

import shutil
import time

import grpc
import numpy as np
import pytest

import optstep
from optstep.v1 import optimizer_pb2 as pb
from tests.support.cli import get_output, invoke
from tests.support.polling import wait_until
from tests.support.worker_group import run_in_thread

ONES = np.ones((3000, 30))


@pytest.fixture
def session(cluster):
    return cluster.client.create_session("s", ONES, optstep.SGD(1))


def copy_data_directory(server, destination):
    with server.stopped(killed=False):
        shutil.copytree(server.data_dir, destination)


def replace_data_directory(server, source):
    with server.stopped():
        shutil.rmtree(server.data_dir)
        shutil.copytree(source, server.data_dir)


def test_step_invalid_on_one_shard_is_applied_on_none(session):
    nan_gradients = ONES.copy()
    nan_gradients[-1, -1] = np.nan
    for grads, options, message in [
        (nan_gradients, {}, r"NaN at index \(2999, 29\)"),
        (nan_gradients, {"clip_norm": 1}, r"NaN at index \(2999, 29\)"),
        (ONES[:-1], {}, r"has shape \(2999, 30\)"),
        (np.ones((3001, 30)), {}, r"has shape \(3001, 30\)"),
        ({"other": ONES}, {}, "no parameter named"),
        (optstep.Rows([0, 3000], ONES[:2]), {}, "row 3000 is out of range"),
        (optstep.Rows([-1], ONES[:1]), {}, "row -1 is out of range"),
        (optstep.Rows([0, 1], ONES[:1]), {}, "has shape"),
        (optstep.Rows([0], ONES[:1]), {"rule": optstep.SGD(weight_decay=0.1)}, "weight_decay"),
        (ONES, {"rule": optstep.Adam()}, "not SGD into Adam"),
    ]:
        with pytest.raises(optstep.InvalidArgument, match=message) as rejection:
            session.step(grads, **options)
        assert not rejection.value.may_have_applied
    with pytest.raises(optstep.Conflict, match="at version 0, not 1"):
        session.step(ONES, expected_version=1)
    assert (session.step(ONES) == 0).all() and session.version == 1


@pytest.mark.parametrize("size", [200_000, 4_000_000], ids=["one message", "early reply"])
def test_step_overflowing_on_one_shard_is_applied_on_none(cluster, size):
    weights = np.zeros(size, np.float16)
    weights[-1] = 60_000
    session = cluster.client.create_session("s", weights, optstep.SGD(1), durable=False)
    with pytest.raises(optstep.InvalidArgument, match="range of float16") as rejection:
        session.step(np.full(size, -10_000, np.float16))
    assert not rejection.value.may_have_applied
    assert np.array_equal(session.pull(), weights) and session.version == 0
    for server in cluster.servers:
        assert server.registry.context.memory.used == server.registry.sessions["s"].reserved_bytes


def test_push_refused_by_one_shard_does_not_block_its_round(cluster):
    first = cluster.client.create_session("s", ONES, optstep.SGD(1), aggregation=optstep.Sync(2, timeout=20))
    second, waiting, bad_gradients = cluster.client.session("s"), first.submit(ONES), ONES.copy()
    bad_gradients[-1] = np.inf
    with pytest.raises(optstep.InvalidArgument, match="infinity"):
        second.step(bad_gradients)
    assert (second.step(3 * ONES) == -1).all() and (waiting.result() == -1).all()


def test_round_overflowing_on_one_shard_fails_for_every_worker(cluster):
    weights = np.zeros(100_000, np.float32)
    weights[-1] = 3.4e38
    first = cluster.client.create_session("s", weights, optstep.SGD(1e12), aggregation=optstep.Sync(2))
    first.assign(None, groups=optstep.SGD(1e12, weight_decay=1))
    futures = [handle.submit(np.ones_like(weights)) for handle in (first, cluster.client.session("s"))]
    assert [(future.exception().reason, future.exception().may_have_applied) for future in futures] == [
        ("NOT_FINITE", False)
    ] * 2
    assert np.array_equal(first.pull(), weights) and first.info().round_pushes == 0


def test_step_without_transaction_on_a_shard_is_refused(session, cluster):
    with pytest.raises(grpc.RpcError, match="changes only together with the others"):
        cluster.servers[0].stub.Step(pb.StepRequest(session_id="s"))
    with pytest.raises(grpc.RpcError, match="changes only together with the others"):
        cluster.servers[0].stub.Assign(pb.AssignRequest(session_id="s"))


def test_step_with_no_memory_for_staging_still_commits(start_cluster):
    cluster = start_cluster(2)
    session = cluster.client.create_session("s", ONES, optstep.SGD(1))
    for server in cluster.servers:
        server.registry.context.memory.limit = server.registry.context.memory.used
    assert (session.step(ONES) == 0).all()
    np.testing.assert_allclose(session.step(ONES, clip_norm=150), -0.5)


@pytest.mark.slow
@pytest.mark.parametrize("shard_index", [0, 2])
def test_step_with_shard_down_at_the_deadline_is_not_applied_until_retry(session, cluster, shard_index):
    handle = cluster.connect(timeout=0.5).session("s")
    with (server := cluster.get_shard_server("s", shard_index)).stopped():
        with pytest.raises(optstep.Unavailable, match=server.address) as failure:
            handle.push(ONES)
        assert not failure.value.may_have_applied
    assert (session.pull() == 1).all()
    for _ in range(2):
        wait_until(lambda: not run_in_thread(failure.value.retry).exception())
    assert (session.step(ONES) == -1).all() and session.version == 2


@pytest.mark.parametrize("shard_index", range(3))
def test_calls_with_a_lost_shard_raise_data_loss_until_deleted(session, cluster, shard_index):
    cluster.get_shard_server("s", shard_index).client.delete_session("s", force=True)
    for call in (session.pull, lambda: session.step(ONES), lambda: cluster.client.session("s")):
        with pytest.raises(optstep.DataLoss, match="only 2 were found"):
            call()
    cluster.client.delete_session("s")
    assert cluster.client.list_sessions() == []


def test_calls_on_deleted_session_raise_not_found(session, cluster):
    cluster.connect().delete_session("s")
    for call in (session.pull, session.info, lambda: session.step(ONES), session.delete):
        with pytest.raises(optstep.NotFound):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("shard_index", [0, 1])
def test_shard_restored_from_backup_is_reported_and_realigned(cluster, tmp_path, shard_index):
    session = cluster.client.create_session("s", {"w": ONES, "b": 0.0}, optstep.SGD(1))
    copy_data_directory(server := cluster.get_shard_server("s", shard_index), tmp_path / "backup")
    for _ in range(5):
        session.push({"w": ONES, "b": 1.0})
    checkpoint = session.checkpoint()
    replace_data_directory(server, tmp_path / "backup")
    for call in (session.pull, lambda: session.step({"b": 1.0}), lambda: cluster.connect().session("s")):
        with pytest.raises(optstep.DataLoss):
            call()
    realigned = cluster.connect().session("s", accept_partial=True)
    assert realigned.version > 5 and set(realigned.pull()["w"].flat) == {1, -4}
    realigned.assign(*checkpoint)
    for server in cluster.servers:
        server.restart()
    realigned.push({"w": ONES})
    realigned.export(tmp_path / "export")
    assert (cluster.client.import_session("copy", tmp_path / "export").pull()["w"] == -5).all()
    if not shard_index:  # The version tokens are the coordinator's, whose history lacks what this handle has seen.
        with pytest.raises(optstep.DataLoss, match="not in the history"):
            session.pull()
        session = cluster.client.session("s")
    assert (session.pull()["w"] == -5).all() and session.steps == 6


def test_accept_partial_with_no_lost_data_changes_nothing(session, cluster):
    session.push(ONES)
    assert cluster.client.session("s", accept_partial=True).version == 1


def test_accept_partial_after_a_lost_regrouping_is_refused(session, cluster, tmp_path):
    copy_data_directory(server := cluster.get_shard_server("s", 1), tmp_path / "backup")
    session.assign(None, groups=optstep.SGD(0.01))
    replace_data_directory(server, tmp_path / "backup")
    with pytest.raises(optstep.DataLoss, match="lost a change of groups"):
        cluster.client.session("s", accept_partial=True)
    cluster.client.delete_session("s")


@pytest.mark.slow
def test_session_with_ttl_expires_on_every_shard(cluster):
    session = cluster.client.create_session("s", ONES, optstep.SGD(1), ttl=0.2)
    time.sleep(0.5)
    assert cluster.client.list_sessions() == []
    with pytest.raises(optstep.NotFound):
        session.pull()
    wait_until(lambda: not any(server.registry.sessions for server in cluster.servers))


def test_unrelated_sessions_with_one_id_list_as_damaged_and_force_delete(start_cluster):
    cluster = start_cluster(2)
    for server in cluster.servers:
        server.client.create_session("s", 2.0, optstep.SGD(1))
    with pytest.raises(optstep.InvalidArgument, match="stray"):
        cluster.client.session("s")
    assert "not the shards of one session" in cluster.client.list_sessions()[0].damage
    address_flags = "--address", ",".join(cluster.addresses)
    assert "damaged" in get_output(invoke("sessions", "list", *address_flags, COLUMNS=300))
    assert invoke("sessions", "delete", "s", "--force", *address_flags).exit_code == 0
    assert cluster.client.list_sessions() == []
