"""The server's periodic checkpoints can be listed and restored."""

import asyncio
import json

import numpy as np
import pytest

import optstep
from tests.support.cli import get_error_line, get_output, invoke
from tests.support.oracle import serialize_session
from tests.support.polling import wait_until
from tests.support.sample_sessions import create_sample_session, step_sample_session


@pytest.fixture
def server(serve, tmp_path):
    return serve(tmp_path / "data", config_options={"checkpoint_interval": 0.01, "checkpoint_count": 2})


def wait_for_checkpoint(server, session):
    """Return the checkpoint of the session's current version."""
    wait_until(lambda: [info for info in session.list_checkpoints() if info.version == session.version])
    server.run(server.wait_for_snapshots())
    return session.list_checkpoints()[-1]


def test_restore_checkpoint_rolls_weights_state_and_steps_back_durably(server):
    session = create_sample_session(server.client, "a")
    step_sample_session(session, 1, 2)
    checkpoint, expected = wait_for_checkpoint(server, session), serialize_session(session)
    step_sample_session(session, 3)
    session.restore_checkpoint(checkpoint.number)
    assert (serialize_session(session), session.steps, session.version) == (expected, 2, 4)
    server.restart()
    assert (serialize_session(session), session.info().restored_version) == (expected, 4)


def test_checkpoints_are_limited_in_number_and_not_repeated_for_an_idle_session(server):
    session = server.client.create_session("a", 0.0, optstep.SGD(1))
    for _ in range(4):
        session.push(-1.0)
        wait_for_checkpoint(server, session)
    infos = session.list_checkpoints()
    assert [(info.version, info.steps) for info in infos] == [(3, 3), (4, 4)]
    server.restart()
    other = server.client.create_session("b", 0.0, optstep.SGD(1))
    for _ in range(2):
        other.push(-1.0)
        wait_for_checkpoint(server, other)
    assert session.list_checkpoints() == infos
    with pytest.raises(optstep.NotFound, match="no checkpoint 1"):
        session.restore_checkpoint(1)


def test_restore_checkpoint_that_is_damaged_or_of_other_groups_changes_nothing(server):
    session = server.client.create_session("a", np.zeros(3), optstep.SGD(1))
    number = wait_for_checkpoint(server, session).number
    with server.stopped():
        server.config_options = {}
        path = server.get_session_directory("a") / f"checkpoint-{number}.safetensors"
        path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(optstep.DataLoss, match="checksum"):
        session.restore_checkpoint(number)
    session.assign(None, groups=optstep.Adam())
    with pytest.raises(optstep.InvalidArgument, match="kinds of rule"):
        session.restore_checkpoint(number)
    path.write_bytes(b"")
    (info,) = session.list_checkpoints()
    assert (
        session.info().version == 1 and info.damage and (info.number, info.version, info.steps) == (number, None, None)
    )


def test_checkpoints_of_a_session_in_memory_are_refused_by_name(server):
    with pytest.raises(optstep.InvalidArgument, match="not durable"):
        server.client.create_session("a", 0.0, optstep.SGD(1), durable=False).list_checkpoints()
    assert "needs a data directory" in get_error_line(invoke("serve", "--scratch", "--checkpoint-interval=1"))


def test_asyncio_client_lists_and_restores_checkpoints(server):
    wait_for_checkpoint(server, server.client.create_session("a", 0.0, optstep.SGD(1)))

    async def roll_back():
        async with optstep.aio.connect(server.address) as client:
            session = await client.session("a")
            await session.push(1.0)
            await session.restore_checkpoint((await session.list_checkpoints())[0].number)
            return await session.pull(), (await client.recover_session("a")).version

    assert asyncio.run(roll_back()) == (0, 2)


def test_commands_list_and_restore_checkpoints(server):
    def run_sessions(*args):
        return invoke("sessions", *args, OPTSTEP_ADDRESS=server.address)

    session = server.client.create_session("a", 0.0, optstep.SGD(1))
    wait_for_checkpoint(server, session)
    assert get_output(run_sessions("checkpoints", "a")).split()[:8] == [
        "NUMBER",
        "VERSION",
        "STEPS",
        "SIZE",
        "WRITTEN",
        "1",
        "0",
        "0",
    ]
    assert [info["number"] for info in json.loads(get_output(run_sessions("checkpoints", "a", "--json")))] == [1]
    session.push(1.0)
    assert get_output(run_sessions("restore", "a", "--checkpoint=1")) == "Restored a from checkpoint 1 (step 0)\n"
    assert session.pull() == 0
    assert "either PATH or --checkpoint" in run_sessions("restore", "a").stderr


def test_metrics_report_disk_use_snapshot_age_and_failures(disk, serve):
    def get_metric(name, **labels):
        return server.server.metrics.registry.get_sample_value(f"optstep_{name}", labels)

    now = 0
    options = {"config_options": {"metrics_listen": "127.0.0.1:0"}, "context_overrides": {"clock": lambda: now}}
    server = serve(disk.root / "data", **options)
    session = server.client.create_session("a", np.zeros(1000), optstep.SGD(1))
    now = 30
    assert get_metric("snapshot_age_seconds") == 0
    disk.fail_syncs("snapshot")
    for expected_age in (30, 0):  # A regrouping starts a snapshot.
        session.assign(None, groups=optstep.Adam())
        server.run(server.wait_for_snapshots())
        assert (get_metric("snapshot_age_seconds"), get_metric("snapshot_failures_total", kind="snapshot")) == (
            expected_age,
            1,
        )
    assert get_metric("snapshot_duration_seconds_count", kind="snapshot") == 1
    assert get_metric("disk_used_bytes") == pytest.approx(sum(map(len, server.files("a").values())), abs=300)
