"""`optstep sessions recover` reports what survives of a damaged session, and continues from it when told to."""

import json
import os
import shutil

import numpy as np
import pytest

import optstep
from optstep.files import archive
from optstep_server.sessions.snapshot_policy import SnapshotPolicy
from tests.server.storage.make_fixture import FIXTURES
from tests.support.cli import get_error_line, get_output, invoke
from tests.support.oracle import serialize_session
from tests.support.polling import wait_until


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


class DamagedTable:
    """A table whose deltas end at versions 3 and 6, with versions 7 and 8 in its journal."""

    def __init__(self, server):
        self.server, self.directory = server, server.get_session_directory("a")
        self.handle = server.client.create_session("a", np.zeros((1000, 2)), optstep.Adagrad(1))
        self.states = {0: serialize_session(self.handle)}
        for version in range(1, 9):
            self.handle.push(optstep.Rows([version], np.ones((1, 2))))
            server.run(server.wait_for_snapshots())
            self.states[version] = serialize_session(self.handle)

    def find_last_segment(self):
        return max(self.directory.glob("journal-*"), key=lambda path: path.read_bytes()[8])

    def truncate_journal(self):
        os.truncate(path := self.find_last_segment(), path.stat().st_size // 2)


@pytest.fixture
def table(serve, tmp_path):
    policy = SnapshotPolicy(max_replay_seconds=5e-4, min_incremental_bytes=0)
    return DamagedTable(serve(tmp_path / "data", context_overrides={"snapshot_policy": policy}))


def remove_journal(table):
    for path in table.directory.glob("journal-*"):
        path.unlink()


# The damage, the version that survives it, and the number of records that are known to be lost.
DAMAGES = {
    "a truncated journal": (DamagedTable.truncate_journal, 7, 1),
    "no journal": (remove_journal, 6, 2),
    "no manifest": (lambda table: (table.directory / "manifest.json").unlink(), 8, 0),
    "no mark": (lambda table: (table.directory / "high-water-mark").unlink(), 8, None),
    "the first delta": (
        lambda table: (flip_byte(table.directory / "delta-2.safetensors", -1), remove_journal(table)),
        0,
        8,
    ),
    "the last delta": (lambda table: flip_byte(table.directory / "delta-3.safetensors", -1), 3, 5),
}


@pytest.mark.parametrize("kind", DAMAGES)
def test_recover_reports_the_surviving_state_and_serves_it_only_once_accepted(table, kind):
    damage, version, lost_count = DAMAGES[kind]
    server, client = table.server, table.server.client
    with server.stopped():
        damage(table)
    damaged_files = server.files("a")
    report = client.recover_session("a")
    assert (report.version, report.steps, report.lost_record_count, report.accepted) == (
        version,
        version,
        lost_count,
        False,
    )
    assert report.damage and report.acknowledged_version == (None if lost_count is None else 8)
    assert server.files("a") == damaged_files
    with pytest.raises(optstep.DataLoss, match="optstep sessions recover"):
        client.session("a")
    assert client.recover_session("a", accept=True).accepted
    session = client.session("a")
    assert (session.version, serialize_session(session)) == (version, table.states[version])
    for _ in range(8):
        session.push(optstep.Rows([0], np.ones((1, 2))))
    expected = serialize_session(session)
    server.restart()
    assert serialize_session(session) == expected
    del damaged_files["id"]
    assert {path.name: path.read_bytes() for path in (table.directory / "damaged-1").iterdir()} == damaged_files
    if version < 8:
        with pytest.raises(optstep.DataLoss, match="not in the history"):
            table.handle.pull()
    else:
        table.handle.pull()


def test_recover_with_no_intact_snapshot_says_that_nothing_survives(table):
    with table.server.stopped():
        flip_byte(table.directory / "snapshot-1.safetensors", -1)
    with pytest.raises(optstep.DataLoss, match="nothing of session") as failure:
        table.server.client.recover_session("a", accept=True)
    assert failure.value.reason == "NOTHING_SURVIVES"


def test_recover_with_a_damaged_snapshot_uses_the_newest_checkpoint(serve, tmp_path):
    server = serve(tmp_path / "data", config_options={"checkpoint_interval": 0.01})
    session = server.client.create_session("a", 0.0, optstep.SGD(1))
    session.push(-1.0)
    wait_until(lambda: [info for info in session.list_checkpoints() if info.version == 1])
    with server.stopped(killed=False):
        for path in server.get_session_directory("a").glob("snapshot-*"):
            path.unlink()
    assert server.client.recover_session("a", accept=True).source.startswith("checkpoint-")
    assert session.step(-1.0) == 2


@pytest.mark.parametrize("has_deltas", [False, True], ids=["journal", "deltas"])
def test_recover_from_a_checkpoint_keeps_the_later_changes(serve, tmp_path, has_deltas):
    async def return_true():
        return True

    policy = SnapshotPolicy(max_replay_seconds=5e-4 if has_deltas else 100, min_incremental_bytes=0)
    server = serve(tmp_path / "data", context_overrides={"snapshot_policy": policy})
    handle = server.client.create_session("a", np.zeros((1000, 2)), optstep.Adagrad(1))
    session = server.registry.sessions["a"]
    for version in range(1, 12):
        handle.push(optstep.Rows([version], np.ones((1, 2))))
        server.run(server.wait_for_snapshots())
        if version == 4:
            assert server.run(session.log.snapshots.write_checkpoint(session.lock, 1, return_true))
    expected = serialize_session(handle)
    with server.stopped():
        (server.get_session_directory("a") / "snapshot-1.safetensors").write_bytes(b"")
    report = server.client.recover_session("a", accept=True)
    assert (report.version, report.lost_record_count) == (11, 0)
    assert report.source.startswith("delta-" if has_deltas else "checkpoint-")
    server.restart()
    assert serialize_session(handle) == expected


def test_recover_of_a_newer_format_is_refused(dedicated_server, monkeypatch):
    dedicated_server.client.create_session("a", 0.0, optstep.SGD(1)).push(1.0)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT", archive.FORMAT + 1)
        dedicated_server.stop()
    dedicated_server.start()
    with pytest.raises(optstep.DataLoss, match="newer optstep"):
        dedicated_server.client.recover_session("a", accept=True)


def test_recover_of_a_damaged_format_1_journal_keeps_its_snapshot(serve, tmp_path):
    shutil.copytree(FIXTURES / "format-1" / "sessions", tmp_path / "data" / "sessions")
    for path in tmp_path.glob("data/sessions/*/journal"):
        path.unlink()
    client = serve(tmp_path / "data").client
    assert client.recover_session("small", accept=True).version == 1
    assert client.session("small").step(1.0) == pytest.approx(0.71)


def test_recover_command_prints_the_loss_and_accepts_it(table):
    def run_recover(*args):
        return invoke("sessions", "recover", *args, OPTSTEP_ADDRESS=table.server.address)

    with table.server.stopped():
        table.truncate_journal()
    output = get_output(run_recover("a"))
    assert "Survives: version 7" in output and "Lost: the changes after version 7, up to version 8" in output
    assert "lacks acknowledged changes; the session had reached version 8" in output
    assert json.loads(get_output(run_recover("a", "--json")))["accepted"] is False
    assert "continues from that version" in get_output(run_recover("a", "--accept"))
    assert get_output(run_recover("a", "--accept")) == "a is not damaged. It is at version 7.\n"
    assert 'no session "b"' in get_error_line(run_recover("b"))
