"""Snapshots are written while steps continue, hold exactly one version, and bound the work of a recovery."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

import optstep
from optstep.files import archive
from optstep_server.sessions import registry as registry_module
from optstep_server.sessions.recovery import recover_state
from optstep_server.sessions.snapshot_policy import SnapshotPolicy
from optstep_server.storage.session_files import SessionFiles
from tests.support import raw_calls
from tests.support.oracle import serialize_session
from tests.support.polling import wait_until

# A snapshot starts after every third small record.
FREQUENT_SNAPSHOTS = SnapshotPolicy(max_replay_seconds=5e-4, min_incremental_bytes=0)
ROW_COUNT = 3000


@pytest.fixture
def server(serve, tmp_path):
    return serve(tmp_path / "data", context_overrides={"snapshot_policy": FREQUENT_SNAPSHOTS})


@pytest.fixture
def write_permits(monkeypatch):
    """A snapshot that is written in the background takes one permit before it reads each tensor."""
    permits, iterate_bytes = threading.Semaphore(0), archive._iterate_bytes

    def iterate_when_permitted(tensor):
        if isinstance(tensor, archive.ChunkedTensor):
            assert permits.acquire(timeout=60)
        return iterate_bytes(tensor)

    monkeypatch.setattr(archive, "_iterate_bytes", iterate_when_permitted)
    yield permits
    permits.release(10_000)


def create_tables(client, session_id="a", **options):
    random = np.random.default_rng(0)
    params = {
        "table": random.normal(size=(ROW_COUNT, 4)).astype(np.float32),
        "half": random.normal(size=(ROW_COUNT, 2, 2)).astype(ml_dtypes.bfloat16),
        "dense": random.normal(size=7),
        "scalar": 1.0,
        "empty": np.zeros((0, 3)),
    }
    return client.create_session(session_id, params, optstep.Adagrad(0.1, initial_accumulator_value=0.5), **options)


def step_rows(session, random, row_limit=ROW_COUNT):
    indices, rows = random.integers(0, row_limit, 5), random.normal(size=(5, 4)).astype(np.float32)
    gradients = {"table": optstep.Rows(indices, rows), "half": optstep.Rows(indices, rows.reshape(5, 2, 2))}
    session.push(gradients | {"dense": random.normal(size=7), "scalar": 1.0})


def change_randomly(session, random):
    match random.choice(["rows", "rows", "rows", "whole table", "state"]):
        case "rows":
            step_rows(session, random, row_limit=20)
        case "whole table":
            session.push({"table": random.normal(size=(ROW_COUNT, 4)).astype(np.float32)})
        case "state":
            session.assign(None, {"sum": {"half": random.uniform(size=(ROW_COUNT, 2, 2)).astype(np.float32)}})


def list_snapshots(server, session_id="a"):
    return sorted(name for name in server.files(session_id) if name.endswith(".safetensors"))


def get_snapshot_writer(server):
    return server.registry.sessions["a"].log.snapshots


def read_without_journal(server, serve, target):
    """Return a handle to what the snapshots alone hold."""
    shutil.copytree(
        server.get_session_directory("a"), directory := target / "sessions" / server.get_session_directory("a").name
    )
    for path in directory.glob("journal-*"):
        path.unlink()
    (client := serve(target).client).recover_session("a", accept=True)
    return client.session("a")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_incremental", [False, True], ids=["full", "incremental"])
def test_snapshot_written_during_changes_holds_exactly_its_version(
    server, write_permits, serve, tmp_path, is_incremental, seed
):
    random, session = np.random.default_rng(seed), create_tables(server.client)
    if not is_incremental:
        server.registry.context.snapshot_policy = FREQUENT_SNAPSHOTS._replace(max_incremental_count=0)
    for _ in range(3):
        step_rows(session, random, row_limit=20)
    wait_until(lambda: get_snapshot_writer(server).replay_seconds == 0)
    expected = serialize_session(session)
    for _ in range(8):  # None of these waits for the snapshot, which cannot finish yet.
        change_randomly(session, random)
        write_permits.release()
    assert list_snapshots(server) == ["snapshot-1.safetensors"]
    latest = serialize_session(session)
    write_permits.release(10_000)
    server.run(server.wait_for_snapshots())
    assert ("delta-2.safetensors" in list_snapshots(server)) == is_incremental
    stored = read_without_journal(server, serve, tmp_path / "copy")
    assert (stored.version, serialize_session(stored)) == (3, expected)
    server.restart()
    assert serialize_session(session) == latest


@pytest.mark.parametrize("aggregation", [None, optstep.Buffered(4)], ids=repr)
def test_session_through_incremental_snapshots_and_restarts_matches_one_in_memory(server, serve, aggregation):
    session, reference = (create_tables(each.client, aggregation=aggregation) for each in (server, serve(None)))
    seen_kinds = set()
    for index in range(52):
        for handle in (session, reference):
            (change_randomly if index % 9 == 8 else step_rows)(handle, np.random.default_rng(index))
        if index % 13 == 12:
            server.run(server.wait_for_snapshots())
            seen_kinds.update(name.partition("-")[0] for name in list_snapshots(server))
            server.restart(killed=index % 2)
            assert serialize_session(session) == serialize_session(reference)
    assert seen_kinds == {"snapshot", "delta"}


def test_incremental_snapshot_holds_only_the_changed_rows(server):
    session = create_tables(server.client)
    for indices in ([7, 3], [3], [2999]):
        session.push({"table": optstep.Rows(indices, np.ones((len(indices), 4), np.float32))})
    server.run(server.wait_for_snapshots())
    with safe_open(server.get_session_directory("a") / "delta-2.safetensors", "np") as file:
        assert file.get_tensor("optstep/delta.rows/table").tolist() == [3, 7, 2999]
        assert (file.get_tensor("table") == session.pull()["table"][[3, 7, 2999]]).all()
        assert not [name for name in file.keys() if "half" in name or "dense" in name]  # noqa: SIM118


def test_snapshot_with_a_tensor_that_several_threads_read_is_restored_exactly(dedicated_server):
    session = dedicated_server.client.create_session("a", optstep.Normal((2**22 + 5,)), optstep.SGD())
    expected = session.pull()
    dedicated_server.restart()
    assert (session.pull() == expected).all()


@pytest.mark.slow
def test_deletion_of_a_replaced_large_snapshot_leaves_its_hard_link_intact(server, tmp_path):
    session = server.client.create_session("a", optstep.Normal((2**23 + 5,)), optstep.SGD())
    (backup := tmp_path / "backup").hardlink_to(server.get_session_directory("a") / "snapshot-1.safetensors")
    expected_bytes = backup.stat().st_size
    for number in (2, 3):  # A regrouping starts a full snapshot.
        session.assign(None, groups=optstep.SGD(number))
        server.run(server.wait_for_snapshots())
        assert list_snapshots(server) == [f"snapshot-{number}.safetensors"]
    assert backup.stat().st_size == expected_bytes


def test_import_of_an_incremental_snapshot_is_refused(server):
    session, random = create_tables(server.client), np.random.default_rng(0)
    for _ in range(3):
        step_rows(session, random)
    server.run(server.wait_for_snapshots())
    with pytest.raises(optstep.InvalidArgument, match="incremental snapshot"):
        server.client.import_session("b", server.get_session_directory("a") / "delta-2.safetensors")


def test_incremental_snapshots_above_their_limit_are_replaced_by_a_full_one(server):
    server.registry.context.snapshot_policy = FREQUENT_SNAPSHOTS._replace(max_incremental_count=2)
    session, random, counts = create_tables(server.client), np.random.default_rng(0), []
    for _ in range(4):
        for _ in range(3):
            step_rows(session, random)
        server.run(server.wait_for_snapshots())
        counts.append(len(list_snapshots(server)))
    assert counts == [2, 3, 1, 2]


def test_snapshot_after_a_failed_one_includes_the_rows_of_both(disk, serve):
    server = serve(disk.root / "data", context_overrides={"snapshot_policy": FREQUENT_SNAPSHOTS})
    session, random = create_tables(server.client), np.random.default_rng(0)
    disk.fail_syncs("manifest", error=errno.ENOSPC)
    for _ in range(6):
        step_rows(session, random)
        server.run(server.wait_for_snapshots())
    expected = serialize_session(session)
    server.restart()
    assert (list_snapshots(server), serialize_session(session)) == (["snapshot-2.safetensors"], expected)


def test_replay_after_many_small_steps_on_a_large_table_is_bounded(serve, tmp_path):
    policy = SnapshotPolicy(max_replay_seconds=0.01)
    server = serve(tmp_path / "data", context_overrides={"snapshot_policy": policy})
    session = server.client.create_session("a", optstep.Normal((150_000, 16)), optstep.Adagrad())
    for index in range(300):
        session.push(optstep.Rows([index], np.ones((1, 16), np.float32)))
        server.run(server.wait_for_snapshots())
    server.kill()
    recover_state(files := SessionFiles(server.get_session_directory("a")))
    assert files.journal.sequence == 300 and 300 - files.manifest.sequence <= 50
    assert (
        sum(path.stat().st_size for path in files.path.glob("delta-*"))
        < 2**20
        < files.path.joinpath("snapshot-1.safetensors").stat().st_size
    )


def test_steps_faster_than_a_snapshot_wait_at_the_journal_limit(dedicated_server, write_permits):
    session, gradient = dedicated_server.client.create_session("a", np.zeros(50_000), optstep.SGD(1)), -np.ones(50_000)
    with ThreadPoolExecutor(1) as pool:
        pushes = pool.submit(lambda: [session.push(gradient) for _ in range(12)])
        wait_until(lambda: session.version == 5 and dedicated_server.registry.sessions["a"].lock.locked())
        assert dedicated_server.get_journal_bytes("a") < 5.1 * gradient.nbytes
        write_permits.release(10_000)
        pushes.result()
    assert (session.pull() == 12).all()


def test_dense_snapshot_with_no_memory_for_a_copy_delays_steps_and_is_correct(server, write_permits):
    session = server.client.create_session("a", np.zeros(1000), optstep.SGD(1))
    server.registry.context.memory.limit = server.registry.context.memory.used
    for _ in range(3):
        session.push(-np.ones(1000))
    wait_until(lambda: get_snapshot_writer(server).replay_seconds == 0)
    assert server.registry.sessions["a"].lock.locked() and not server.registry.context.snapshot_copy_bytes
    write_permits.release(10_000)
    session.push(-np.ones(1000))
    server.restart()
    assert (session.pull() == 4).all()


def test_delete_during_a_snapshot_cancels_it_and_leaves_no_files(server, write_permits, caplog):
    session, random = create_tables(server.client), np.random.default_rng(0)
    for _ in range(3):
        step_rows(session, random)
    writer = get_snapshot_writer(server)
    wait_until(lambda: writer.replay_seconds == 0)
    with ThreadPoolExecutor(1) as pool:
        deletion = pool.submit(session.delete)
        wait_until(lambda: server.registry.sessions["a"].lock.locked())
        write_permits.release()
        deletion.result()
    assert not list((server.data_dir / "sessions").iterdir()) and not caplog.records


def test_regrouping_and_ttl_change_are_journal_records_that_replay(disk, fault_injected_server):
    client = fault_injected_server.client
    session = client.create_session("a", {"w": np.ones(3)}, optstep.SGD(1))
    client.momentum_step(1.0, 1.0, session_id="velocity", ttl=1000)
    disk.fail_syncs("snapshot", times=1000)
    session.assign({"w": np.zeros(3), "added": 5.0}, groups=optstep.Adam(0.5))
    session.push({"added": 1.0})
    client.momentum_step(1.0, 1.0, session_id="velocity", ttl=2000)
    expected = serialize_session(session), session.info()
    fault_injected_server.restart()
    assert list_snapshots(fault_injected_server) == ["snapshot-1.safetensors"]
    assert (serialize_session(session), session.info()) == expected
    assert client.session("velocity").description.settings.ttl == 2000
    disk.fail_syncs("snapshot", times=0)
    fault_injected_server.restart(killed=False)
    assert (serialize_session(session), session.info()) == expected


def test_server_while_one_session_loads_serves_the_others(dedicated_server, monkeypatch):
    sessions = {name: dedicated_server.client.create_session(name, 0.0, optstep.SGD(1)) for name in "abcdefgh"}
    load_session, load_allowed = registry_module.load_session, threading.Event()

    def load_when_allowed(files):
        assert files.read_session_id() == "h" or load_allowed.wait(60)
        return load_session(files)

    with dedicated_server.stopped(wait_until_loaded=False):
        monkeypatch.setattr(registry_module, "load_session", load_when_allowed)
    with ThreadPoolExecutor(3) as pool:
        step, listing = pool.submit(sessions["a"].step, -1.0), pool.submit(dedicated_server.client.list_sessions)
        creation = pool.submit(dedicated_server.client.create_session, "b", 1.0, optstep.SGD(1))
        assert sessions["h"].step(-1.0) == 1
        assert not (step.done() or listing.done() or creation.done())
        load_allowed.set()
        assert (step.result(), len(listing.result())) == (1, 8)
        assert isinstance(creation.exception(), optstep.AlreadyExists)


LARGE_SIZE = 700_000  # In float64, enough for its record to be written while it arrives.


def test_large_step_is_journaled_while_it_arrives_and_ignored_if_it_breaks_off(dedicated_server):
    session = dedicated_server.client.create_session("a", {"w": np.zeros(LARGE_SIZE)}, optstep.SGD(1))
    stream = raw_calls.Stream(dedicated_server.channel)
    stream.begin_step("a", LARGE_SIZE)
    wait_until(lambda: dedicated_server.get_journal_bytes("a") >= 2**21)
    session.push({"w": np.arange(LARGE_SIZE, dtype=float)})  # It cannot use the segment of the incomplete step.
    stream.call.cancel()
    for _ in range(6):
        session.push({"w": np.arange(LARGE_SIZE, dtype=float)})
    dedicated_server.restart()
    assert (session.pull()["w"] == -7 * np.arange(LARGE_SIZE)).all() and session.version == 7


@pytest.mark.parametrize("failure_count", [1, 1000])
def test_large_step_whose_early_write_fails_is_journaled_whole_or_refused(dedicated_server, monkeypatch, failure_count):
    session = dedicated_server.client.create_session("a", np.zeros(LARGE_SIZE), optstep.SGD(1))
    write, failures = os.pwritev, iter(range(failure_count))

    def write_or_fail(descriptor, parts, offset):
        is_early = threading.current_thread().name.startswith("optstep-sync")
        if (is_early or failure_count > 1) and next(failures, None) is not None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, parts, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", write_or_fail)
        if failure_count > 1:
            with pytest.raises(optstep.ResourceExhausted, match="No space"):
                session.push(np.arange(LARGE_SIZE, dtype=float))
        else:
            session.push(np.arange(LARGE_SIZE, dtype=float))
    session.push(np.arange(LARGE_SIZE, dtype=float))
    dedicated_server.restart()
    assert (session.pull() == -(1 + (failure_count == 1)) * np.arange(LARGE_SIZE)).all()
