"""Recovery, restored backups and server checkpoints, with a sharded session."""

import shutil

import numpy as np
import pytest

import optstep

SIZE = 150_000  # A smaller session is not divided.
GRADIENTS = {"first": -np.ones(SIZE), "second": -np.ones(SIZE)}


@pytest.fixture
def cluster(start_cluster):
    return start_cluster(2)


@pytest.fixture
def session(cluster):
    session = cluster.client.create_session("a", dict.fromkeys(GRADIENTS, np.zeros(SIZE)), optstep.SGD(1))
    session.push(GRADIENTS)
    assert cluster.get_shard_server("a", 1)
    return session


@pytest.mark.parametrize("shard_index", [0, 1])
def test_shard_with_a_lost_journal_is_recovered_and_restored_without_deletion(cluster, session, tmp_path, shard_index):
    session.push(GRADIENTS)
    session.export(tmp_path / "export")
    with (server := cluster.get_shard_server("a", shard_index)).stopped():
        for path in server.get_session_directory("a").glob("journal-*"):
            path.write_bytes(b"")
    with pytest.raises(optstep.DataLoss, match="acknowledged"):
        cluster.connect().session("a")
    report = cluster.client.recover_session("a", accept=True)
    assert (report.version, report.accepted) == (0, True)
    with pytest.raises(optstep.DataLoss):
        cluster.connect().session("a").pull()
    recovered = cluster.connect().session("a", accept_partial=True)
    recovered.restore(tmp_path / "export")
    assert all((values == 3).all() for values in recovered.step(GRADIENTS).values())


def test_handle_from_before_every_shard_was_restored_raises_data_loss(cluster, session, tmp_path):
    for index, server in enumerate(cluster.servers):
        with server.stopped():
            shutil.copytree(server.data_dir, tmp_path / str(index))
    session.push(GRADIENTS)
    for index, server in enumerate(cluster.servers):
        with server.stopped():
            server.data_dir = tmp_path / str(index)
    cluster.connect().session("a").push(GRADIENTS)
    with pytest.raises(optstep.DataLoss, match="not in the history"):
        session.step(GRADIENTS, expected_version=2)


def test_server_checkpoints_of_a_sharded_session_are_refused_by_name(session):
    for call in (session.list_checkpoints, lambda: session.restore_checkpoint(1)):
        with pytest.raises(optstep.InvalidArgument, match="sharded") as failure:
            call()
        assert failure.value.reason == "NOT_SHARDABLE"
