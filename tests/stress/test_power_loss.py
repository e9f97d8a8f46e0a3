"""Power loss at every fsync and every acknowledgement of one scenario, on a disk that may drop unsynced data."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import optstep
from optstep.system.fsync import sync_path
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.sessions.recovery import load_session, recover_state
from optstep_server.sessions.snapshot_policy import SnapshotPolicy
from optstep_server.storage.session_files import SessionFiles, get_directory_name
from tests.server.storage.make_fixture import FIXTURES
from tests.support.disk import SimulatedDisk
from tests.support.polling import wait_until
from tests.support.server_thread import ServerThread

# For unsynced (directory entries, sectors): none survive, only entries, only sectors, and twice a random half of both.
SURVIVAL_PROBABILITIES = [(0, 0), (1, 0), (0, 1), (0.5, 0.5), (0.5, 0.5)]
REQUIRED_SYNCS = [
    ("start", "parent"),
    ("start", "data"),
    ("create", "snapshot"),
    ("create", "mark"),
    ("create", "manifest"),
    ("create", "new session"),
    ("create", "sessions"),
    ("step", "journal"),
    ("step", "snapshot"),
    ("step", "manifest"),
    ("step", "session"),
    ("sparse", "snapshot"),
    ("sparse", "manifest"),
    ("sparse", "session"),
    ("regroup", "journal"),
    ("recover", "journal"),
    ("recover", "session"),
    ("recover", "sessions"),
    ("delete", "sessions"),
    ("stop", "snapshot"),
    ("stop", "manifest"),
    ("stop", "session"),
]


def recover_sessions(data_directory):
    """Return each session's version and parameters as a server would recover them, or the error."""
    recovered = {}
    for path in data_directory.glob("sessions/[!.]*"):
        try:
            state = recover_state(SessionFiles(path)).state
        except (optstep.DataLoss, OSError) as error:
            return error
        weights = b"".join(array.tobytes() for (role, _), array in state.store.arrays() if role == "parameter")
        recovered[state.session_id] = state.version, weights
    return recovered


class Scenario:
    """Records crash points, each with its valid recovered states: the last that a client saw, or also the next."""

    def __init__(self, disk):
        self.disk, self.crash_points, self.states = disk, [], [{}]
        self.lock, self.snapshots_allowed = threading.Lock(), threading.Event()
        self.snapshots_allowed.set()
        self.record_syncs()

    def record_syncs(self):
        def record_crash_point(kind):
            with self.lock:
                self.crash_points.append((self.disk.take_snapshot(), len(self.states) - 1, 2))
            if kind == "snapshot":
                self.snapshots_allowed.wait(120)

        self.disk.before_sync = record_crash_point

    def record_state(self, server):
        sessions = [server.client.session(info.session_id) for info in server.client.list_sessions()]
        state = {session.id: (session.version, session.pull()["w"].tobytes()) for session in sessions}
        if self.snapshots_allowed.is_set():
            server.run(server.wait_for_snapshots())
        with self.lock:
            self.states.append(state)
            self.crash_points.append((self.disk.take_snapshot(), len(self.states) - 1, 1))

    def kill_before_sync(self, server, kind, call):
        """Leave a change written but never synced, as a kill can. The next server recovers and serves it."""
        phase, before = self.disk.phase, len(self.disk.syncs)

        def stop_after_manifest(_):
            if kind == "session" and self.disk.syncs[-1].kind == "manifest":
                raise OSError("the snapshot stops here, and so deletes no older file")

        self.disk.before_sync = stop_after_manifest
        mark = (mark_path := server.get_session_directory("a") / "high-water-mark").read_bytes()
        call()
        if kind == "journal":  # The mark is written only after the sync.
            mark_path.write_bytes(mark)
        server.run(server.wait_for_snapshots())
        if kind != "session":
            self.disk.syncs[before:] = [sync for sync in self.disk.syncs[before:] if sync.kind != kind]
        self.disk.phase = "recover"
        self.record_syncs()
        server.restart()
        self.record_state(server)
        self.disk.phase = phase

    def run(self):
        disk, random = self.disk, np.random.default_rng(0)
        disk.phase = "start"
        policy = SnapshotPolicy(max_replay_seconds=7e-4, min_incremental_bytes=0)  # A snapshot after each four records.
        with ServerThread(disk.root / "data", context_overrides={"snapshot_policy": policy}) as server:
            disk.phase, client = "create", server.client
            session = client.create_session("a", {"w": np.zeros(100)}, optstep.Momentum(0.1))
            self.record_state(server)

            def step():
                session.push({"w": random.normal(size=100)})

            disk.phase = "step"
            for index in range(12):
                # The first snapshot stays in progress during two more steps.
                (self.snapshots_allowed.clear if 3 <= index < 6 else self.snapshots_allowed.set)()
                step()
                self.record_state(server)
            self.kill_before_sync(server, "journal", step)
            disk.phase = "regroup"
            session.assign({"w": np.ones(100)}, groups=optstep.Adam())
            self.record_state(server)
            self.kill_before_sync(server, "session", lambda: session.assign({}, groups=optstep.Lion()))
            self.kill_before_sync(
                server, "sessions", lambda: client.create_session("b", {"w": np.ones(1)}, optstep.SGD())
            )
            disk.phase = "create"
            table = client.create_session("table", {"w": np.zeros((2000, 2))}, optstep.Adagrad())
            self.record_state(server)
            disk.phase = "sparse"
            for _ in range(9):
                table.push({"w": optstep.Rows(random.integers(0, 2000, 3), random.normal(size=(3, 2)))})
                self.record_state(server)
            assert len(list(server.get_session_directory("table").glob("delta-*"))) == 2
            disk.phase = "delete"
            client.delete_session("b")
            self.record_state(server)
            disk.phase = "step"
            step()
            self.record_state(server)
            disk.phase = "stop"
            server.stop()
            self.crash_points.append((disk.take_snapshot(), len(self.states) - 1, 1))

    def iterate_losses(self, target, omitted_sync=None):
        for index, (disk_snapshot, first_state_index, count) in enumerate(self.crash_points):
            if omitted_sync and omitted_sync not in [sync[:2] for sync in self.disk.syncs[: disk_snapshot.sync_count]]:
                continue
            for seed, probabilities in enumerate(SURVIVAL_PROBABILITIES):
                recovered = recover_sessions(
                    self.disk.write_after_power_loss(
                        disk_snapshot,
                        target,
                        survival_probabilities=probabilities,
                        seed=[index, seed],
                        omitted_sync=omitted_sync,
                    )
                )
                shutil.rmtree(target)
                if recovered not in self.states[first_state_index : first_state_index + count]:
                    yield index, probabilities, recovered


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.closing(SimulatedDisk(tmp_path_factory.mktemp("disk"), patch)) as disk,
    ):
        scenario = Scenario(disk)
        scenario.run()
        patch.undo()
        yield scenario


def test_power_loss_at_any_point_keeps_every_acknowledged_change(scenario, tmp_path):
    assert len(scenario.crash_points) > 50
    assert list(scenario.iterate_losses(tmp_path / "recovered")) == []


@pytest.mark.parametrize("sync", REQUIRED_SYNCS, ids=" ".join)
def test_power_loss_without_a_required_fsync_loses_data(scenario, tmp_path, sync):
    assert next(scenario.iterate_losses(tmp_path / "recovered", omitted_sync=sync), None)


@pytest.mark.parametrize("session_id", ["rounds", pytest.param("buffered", marks=pytest.mark.slow)])
def test_power_loss_or_kill_at_any_point_of_a_migration_keeps_the_session(disk, serve, tmp_path, session_id):
    data_directory, name, crash_points = disk.root / "data", get_directory_name(session_id), []
    shutil.copytree(FIXTURES / "format-1" / "sessions" / name, data_directory / "sessions" / name)
    for path in (disk.root, *disk.root.rglob("*")):
        sync_path(path)
    expected = recover_sessions(data_directory)
    disk.before_sync = lambda kind: crash_points.append(disk.take_snapshot())
    server = serve(data_directory)
    disk.before_sync = lambda kind: None
    crash_points.append(disk.take_snapshot())
    migrated_names = ["high-water-mark", "id", "manifest.json", "snapshot-1.safetensors"]
    assert sorted(server.files(session_id)) == migrated_names and len(crash_points) > 6
    for index, disk_snapshot in enumerate(crash_points):
        for seed, probabilities in enumerate([(1, 1), *SURVIVAL_PROBABILITIES]):  # The first is a kill.
            target = tmp_path / f"{index}-{seed}"
            recovered = disk.write_after_power_loss(
                disk_snapshot, target, survival_probabilities=probabilities, seed=[index, seed]
            )
            assert recover_sessions(recovered) == expected
            assert load_session(files := SessionFiles(recovered / "sessions" / name)).sync_error is None
            assert recover_sessions(recovered) == expected and not files.is_format_1
            assert len(list(files.path.iterdir())) == len(migrated_names)


def test_recovery_with_torn_or_reordered_unsynced_records_keeps_earlier_steps(disk, fault_injected_server, tmp_path):
    session = fault_injected_server.client.create_session("a", {"w": np.zeros(100)}, optstep.SGD(1))
    session.push({"w": -np.ones(100)})
    syncs_allowed = disk.block_journal_syncs()
    with ThreadPoolExecutor(3) as pool:
        pushes = [pool.submit(session.push, {"w": -np.ones(100)}) for _ in range(3)]
        wait_until(lambda: fault_injected_server.registry.sessions["a"].state.version == 4)
        disk_snapshot = disk.take_snapshot()
        syncs_allowed.set()
    for push in pushes:
        push.result()
    versions = set()
    for seed in range(60):
        version, weights = recover_sessions(
            disk.write_after_power_loss(disk_snapshot, tmp_path / str(seed), survival_probabilities=(1, 0.8), seed=seed)
        )["a"]
        assert weights == np.full(100, float(version)).tobytes()
        versions.add(version)
    assert versions == {1, 2, 3, 4}


def test_recovery_after_failed_fsync_rewrites_the_record_before_serving_it(disk, fault_injected_server, tmp_path):
    session = fault_injected_server.client.create_session("a", {"w": 0.0}, optstep.SGD(1))
    disk.fail_syncs("journal")
    with pytest.raises(grpc.RpcError, match="could not be synced"):
        fault_injected_server.stub.Step(pb.StepRequest(session_id="a", gradients=[{"name": "w", "values": [-1]}]))
    fault_injected_server.restart()
    assert session.pull() == {"w": 1.0}
    assert recover_sessions(disk.write_after_power_loss(disk.take_snapshot(), tmp_path / "recovered"))["a"][0] == 1
