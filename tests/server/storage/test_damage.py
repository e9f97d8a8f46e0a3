"""Recovery drops a torn journal tail, and reports any other corruption as data loss."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optstep
from optstep.files import archive
from optstep_server.sessions import snapshot as snapshot_module
from tests.support.oracle import serialize_session
from tests.support.sample_sessions import create_sample_session, step_sample_session
from tests.support.server_thread import ServerThread

SNAPSHOT, JOURNAL, MANIFEST, MARK = "snapshot-2.safetensors", "journal-1", "manifest.json", "high-water-mark"
END_MARKER_BYTES = 8


class StoredSessions:
    """A session "a" with a snapshot at version 2 and three steps in its journal, beside a session "b"."""

    def __init__(self, server):
        self.server, self.states, self.journal_sizes, self.marks = server, {}, {2: 0}, {}
        server.client.create_session("b", 1.0, optstep.SGD())
        self.handle = create_sample_session(server.client, "a")
        self.initial_files = server.files("a")
        for version in range(1, 6):
            step_sample_session(self.handle, version)
            if version == 2:
                server.restart(killed=False)
            self.states[version], self.marks[version] = serialize_session(self.handle), server.files("a")[MARK]
            if version > 2:
                self.journal_sizes[version] = len(server.files("a")[JOURNAL]) - END_MARKER_BYTES
        self.files = server.files("a")

    def restart_with(self, changes):
        """Return the session's version, whose tensors must be as recorded, or None if it is damaged."""
        server, files = self.server, {name: data for name, data in (self.files | changes).items() if data is not None}
        with server.stopped():
            shutil.rmtree(server.get_session_directory("a"), ignore_errors=True)
            server.get_session_directory("a").mkdir()
            for name, data in files.items():
                (server.get_session_directory("a") / name).write_bytes(data)
        assert server.client.session("b").pull() == 1
        try:
            session = server.client.session("a")
        except optstep.DataLoss:
            assert server.files("a") == files
            return None
        assert serialize_session(session) == self.states[session.version]
        return session.version


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with ServerThread(tmp_path_factory.mktemp("damage")) as server:
        yield StoredSessions(server)


def flip_bits(data, offset, mask=1):
    return data[:offset] + bytes([data[offset] ^ mask]) + data[offset + 1 :]


@pytest.mark.parametrize("kept_bytes", [1, 63, 64, 200, -END_MARKER_BYTES - 1])
def test_recovery_with_torn_tail_logs_and_drops_it(stored, kept_bytes, caplog):
    journal, end_offset = stored.files[JOURNAL], stored.journal_sizes[4]
    torn_journal = journal[:end_offset] + journal[end_offset:][:kept_bytes]
    assert stored.restart_with({JOURNAL: torn_journal, MARK: stored.marks[4]}) == 4
    step_sample_session(session := stored.server.client.session("a"), 5)
    stored.server.restart()
    assert serialize_session(session) == stored.states[5]
    assert [(record.session, record.version) for record in caplog.records if "torn tail" in record.msg] == [("a", 4)]


def test_pull_after_seen_record_was_dropped_below_a_lagging_mark_raises_data_loss(stored):
    assert stored.restart_with({JOURNAL: stored.files[JOURNAL][: stored.journal_sizes[4]], MARK: stored.marks[4]}) == 4
    with pytest.raises(optstep.DataLoss, match="at version 4, below the client's seen_version=5"):
        stored.handle.pull()


def test_buffered_pushes_lost_from_the_journal_raise_data_loss(dedicated_server, caplog):
    session = dedicated_server.client.create_session("a", 0.0, optstep.SGD(1), aggregation=optstep.Buffered(10))
    for _ in range(5):
        session.push(-1.0)
    with dedicated_server.stopped():
        journal = dedicated_server.get_session_directory("a") / JOURNAL
        os.truncate(journal, journal.stat().st_size // 2)
    for call in (lambda: session.push(-1.0), lambda: dedicated_server.client.session("a")):
        with pytest.raises(optstep.DataLoss, match="lacks acknowledged changes"):
            call()
    assert [record.session for record in caplog.records if record.msg == "a session is damaged"] == ["a"]


def test_recovery_with_garbage_after_last_record_truncates_it(stored):
    assert stored.restart_with({JOURNAL: stored.files[JOURNAL] + bytes(range(256)) * 20}) == 5
    assert stored.server.files("a") == stored.files


CORRUPTIONS = {
    "a record's header": lambda stored: {JOURNAL: flip_bits(stored.files[JOURNAL], 3)},
    "a record's payload": lambda stored: {JOURNAL: flip_bits(stored.files[JOURNAL], stored.journal_sizes[4] - 1)},
    "a record cut out": lambda stored: {
        JOURNAL: stored.files[JOURNAL][: stored.journal_sizes[3]] + stored.files[JOURNAL][stored.journal_sizes[4] :]
    },
    "a record twice": lambda stored: {
        JOURNAL: stored.files[JOURNAL][: stored.journal_sizes[3]] + stored.files[JOURNAL]
    },
    "the last record's final byte": lambda stored: {
        JOURNAL: flip_bits(stored.files[JOURNAL], stored.journal_sizes[5] - 1)
    },
    "the last record cut off": lambda stored: {JOURNAL: stored.files[JOURNAL][: stored.journal_sizes[4]]},
    "an emptied journal": lambda stored: {JOURNAL: b""},
    "a zeroed journal": lambda stored: {JOURNAL: bytes(len(stored.files[JOURNAL]))},
    "a record's payload, with a mark that lags": lambda stored: {
        JOURNAL: flip_bits(stored.files[JOURNAL], stored.journal_sizes[4] - 1),
        MARK: stored.marks[2],
    },
    "an emptied journal and mark": lambda stored: {JOURNAL: b"", MARK: b""},
    "no mark": lambda stored: {MARK: None},
    "another session's mark": lambda stored: {MARK: stored.server.files("b")[MARK]},
    "no manifest": lambda stored: {MANIFEST: None},
    "a manifest's sequence": lambda stored: {MANIFEST: stored.files[MANIFEST].replace(b": 2,", b": 6,")},
    "an older manifest and snapshot": lambda stored: {
        name: stored.initial_files[name] for name in (MANIFEST, "snapshot-1.safetensors")
    },
    "no journal": lambda stored: {JOURNAL: None},
    "a snapshot's tensor": lambda stored: {
        SNAPSHOT: flip_bits(stored.files[SNAPSHOT], len(stored.files[SNAPSHOT]) - 9)
    },
    "a short snapshot": lambda stored: {SNAPSHOT: stored.files[SNAPSHOT][:-1]},
    "an empty snapshot": lambda stored: {SNAPSHOT: b""},
    "no snapshot": lambda stored: {SNAPSHOT: None},
    "an older snapshot": lambda stored: {SNAPSHOT: stored.initial_files["snapshot-1.safetensors"]},
    "another session's snapshot": lambda stored: {SNAPSHOT: stored.server.files("b")["snapshot-1.safetensors"]},
}


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_recovery_with_corruption_reports_data_loss_and_keeps_files(stored, kind):
    assert stored.restart_with(CORRUPTIONS[kind](stored)) is None


def test_session_when_damaged_is_listed_keeps_its_id_and_can_be_deleted(stored):
    assert stored.restart_with(CORRUPTIONS["a record's payload"](stored)) is None
    client = stored.server.client
    assert [(info.session_id, "journal lacks" in info.damage) for info in client.list_sessions()] == [
        ("a", True),
        ("b", False),
    ]
    for call in (lambda: create_sample_session(client, "a"), lambda: client.momentum_step(1.0, 1.0, session_id="a")):
        with pytest.raises(optstep.DataLoss, match="left as they are"):
            call()
    client.delete_session("a")
    assert create_sample_session(client, "a").created


def test_damaged_session_without_id_file_is_addressed_by_directory_name(stored):
    assert stored.restart_with({SNAPSHOT: b"", "id": None}) is None
    stored.server.client.delete_session(stored.server.get_session_directory("a").name)
    assert [info.session_id for info in stored.server.client.list_sessions()] == ["b"]


def test_import_of_damaged_sessions_snapshot_succeeds(stored, client, session_id):
    assert stored.restart_with(CORRUPTIONS["a record's payload"](stored)) is None
    assert (
        serialize_session(client.import_session(session_id, stored.server.get_session_directory("a") / SNAPSHOT))
        == stored.states[2]
    )


def test_recovery_with_corrupt_header_allocates_no_tensor_store(stored, monkeypatch):
    snapshot, sizes, create_store = stored.files[SNAPSHOT], [], snapshot_module.TensorStore
    end = 8 + int.from_bytes(snapshot[:8], "little")
    header = json.loads(snapshot[8:end])
    header["__metadata__"]["optstep"] = header["__metadata__"]["optstep"].replace("[5, 2]", "[5000000, 2]")
    text = json.dumps(header).encode()
    monkeypatch.setattr(
        snapshot_module,
        "TensorStore",
        lambda schema, **options: sizes.append(schema.nbytes) or create_store(schema, **options),
    )
    assert stored.restart_with({SNAPSHOT: len(text).to_bytes(8, "little") + text + snapshot[end:]}) is None
    assert sizes == [8]  # Session "b" alone.


def test_recovery_of_newer_format_fails_with_that_reason(stored, monkeypatch):
    stored.restart_with({})
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT", archive.FORMAT + 1)
        stored.server.stop()
    assert stored.restart_with(dict.fromkeys(stored.files) | stored.server.files("a")) is None
    with pytest.raises(optstep.DataLoss, match="written by a newer optstep"):
        stored.server.client.session("a")


@settings(max_examples=60)
@given(
    name=st.sampled_from([SNAPSHOT, JOURNAL, SNAPSHOT, JOURNAL, MANIFEST, MARK, "id"]),
    mutation=st.sampled_from(["flip", "zero", "noise", "remove", "insert", "cut"]),
    seed=st.integers(0, 2**32),
)
@pytest.mark.slow
def test_recovery_after_any_file_mutation_never_changes_state_silently(stored, name, mutation, seed):
    random, data = np.random.default_rng(seed), stored.files[name]
    offset, count = int(random.integers(len(data))), int(random.choice([1, 8, 512]))
    head, tail = data[:offset], data[offset + count :]
    mutated = {
        "flip": flip_bits(data, offset, 1 << random.integers(8)),
        "zero": (head + bytes(count) + tail)[: len(data)],
        "noise": (head + random.bytes(count) + tail)[: len(data)],
        "remove": head + tail,
        "insert": head + random.bytes(count) + data[offset:],
        "cut": head,
    }[mutation]
    assert stored.restart_with({name: mutated}) in (None, 5)
