"""Calls wait for fsync, and a failing disk loses no acknowledged change."""

import errno
import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

import optstep
from optstep.protocol import status
from optstep.v1 import optimizer_pb2 as pb
from tests.support import raw_calls
from tests.support.oracle import serialize_session
from tests.support.polling import wait_until


def build_step_request(step_id):
    return pb.StepRequest(session_id="a", gradients=[{"values": [-1]}], guard={"step_id": step_id})


def get_call_error(call, request):
    with pytest.raises(grpc.RpcError) as failure:
        call(request, timeout=60)
    return status.from_status(failure.value, sent=False)


def connect_after_power_loss(disk, serve, tmp_path):
    return serve(disk.write_after_power_loss(disk.take_snapshot(), tmp_path / "recovered")).client


def test_step_before_fsync_is_neither_acknowledged_nor_visible(disk, fault_injected_server):
    session = fault_injected_server.client.create_session("a", 0.0, optstep.SGD(1))
    other = fault_injected_server.client.create_session("b", 0.0, optstep.SGD(1), durable=False)
    syncs_allowed, stub = disk.block_journal_syncs(), fault_injected_server.stub
    pending = [stub.Step.future(build_step_request("x"))]
    wait_until(lambda: fault_injected_server.registry.sessions["a"].state.version == 1)
    stale = pb.StepRequest(session_id="a", guard={"expected_version": 0})
    pending += [stub.Step.future(build_step_request("x")), stub.Pull.future(pb.PullRequest(session_id="a"))]
    pending += [stub.Step.future(stale)]
    wait_until(lambda: fault_injected_server.registry.sessions["a"].active_call_count == 4)
    assert other.step(-1.0) == 1
    assert session.info().version == fault_injected_server.client.list_sessions()[0].version == 0
    assert not any(call.done() for call in pending)
    syncs_allowed.set()
    assert [call.result().outcome.version for call in pending[:3]] == [1, 1, 1]
    assert pending[3].code() == grpc.StatusCode.ABORTED


def test_steps_concurrent_on_one_session_share_fsyncs(disk, fault_injected_server):
    session = fault_injected_server.client.create_session("a", 0.0, optstep.SGD(1))
    initial_sync_count, syncs_allowed = len(disk.syncs), disk.block_journal_syncs()
    steps = [fault_injected_server.stub.Step.future(build_step_request(str(number))) for number in range(20)]
    wait_until(lambda: fault_injected_server.registry.sessions["a"].state.version == 20)
    syncs_allowed.set()
    assert sorted(step.result().outcome.step_version for step in steps) == list(range(1, 21))
    assert [sync.kind for sync in disk.syncs[initial_sync_count:]].count("journal") <= 2
    assert session.pull() == 20


def test_steps_on_different_sessions_fsync_concurrently(disk, fault_injected_server):
    sessions = [fault_injected_server.client.create_session(name, 0.0, optstep.SGD(1)) for name in "abcd"]
    syncing = []
    disk.before_sync = lambda kind: (syncing.append(kind), wait_until(lambda: syncing.count("journal") == 4))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda session: session.step(-1.0), sessions)) == [1] * 4


def test_step_after_failed_fsync_has_unknown_outcome_until_recovery(disk, fault_injected_server, serve, tmp_path):
    fault_injected_server.client.create_session("a", 0.0, optstep.SGD(1))
    disk.fail_syncs("journal")
    errors = [get_call_error(fault_injected_server.stub.Step, build_step_request("x"))]
    disk.fail_syncs("snapshot", times=3)
    errors += [get_call_error(fault_injected_server.stub.Step, build_step_request(step_id)) for step_id in "xy"]
    errors += [get_call_error(fault_injected_server.stub.Pull, pb.PullRequest(session_id="a"))]
    assert {(type(e), e.reason, e.may_have_applied) for e in errors} == {(optstep.Unavailable, "SYNC_FAILED", True)}
    assert fault_injected_server.client.session("a").version == 0
    outcome = fault_injected_server.stub.Step(build_step_request("x")).outcome
    assert (outcome.version, outcome.repeated) == (1, True)
    assert connect_after_power_loss(disk, serve, tmp_path).session("a").pull() == 1


CALLS = {
    "step": ("journal", lambda client: client.session("a").push(-1.0)),
    "regroup": ("journal", lambda client: client.session("a").assign(5.0, groups=optstep.Adam())),
    "create": ("sessions", lambda client: client.create_session("b", 2.0, optstep.SGD())),
    "first momentum step": ("sessions", lambda client: client.momentum_step(1.0, 1.0, session_id="b")),
    "delete": ("sessions", lambda client: client.delete_session("a")),
}


@pytest.mark.parametrize("name", CALLS)
def test_client_retry_after_failed_fsync_applies_the_change_once(disk, fault_injected_server, serve, tmp_path, name):
    def read_sessions(client):
        return {
            info.session_id: (info.version, serialize_session(client.session(info.session_id)))
            for info in client.list_sessions()
        }

    kind, call = CALLS[name]
    reference_server = serve(None)
    for server in (reference_server, fault_injected_server):
        server.client.create_session("a", 0.0, optstep.SGD(1))
    call(reference_server.client)
    disk.fail_syncs(kind)
    call(fault_injected_server.client)
    assert read_sessions(connect_after_power_loss(disk, serve, tmp_path)) == read_sessions(reference_server.client)


@pytest.mark.parametrize("kind", ["snapshot", "mark", "manifest", "new session"])
def test_create_session_on_full_disk_leaves_no_files(disk, fault_injected_server, kind):
    disk.fail_syncs(kind, error=errno.ENOSPC)
    with pytest.raises(optstep.ResourceExhausted, match=r"--data-dir.*No space") as failure:
        fault_injected_server.client.create_session("a", 0.0, optstep.SGD(1))
    assert not failure.value.may_have_applied
    assert (
        list((fault_injected_server.data_dir / "sessions").iterdir()),
        fault_injected_server.registry.context.memory.used,
    ) == ([], 0)


@pytest.mark.parametrize("kind", ["snapshot", "manifest"])
def test_journal_while_snapshots_fail_keeps_every_step(disk, fault_injected_server, kind):
    session = fault_injected_server.client.create_session("a", np.zeros(20_000), optstep.SGD(1))
    disk.fail_syncs(kind, times=1000, error=errno.ENOSPC)
    for _ in range(16):
        session.push(-np.ones(20_000))
    session.assign(None, groups=optstep.Adam())
    assert fault_injected_server.get_journal_bytes("a") > 16 * 160_000
    fault_injected_server.restart(killed=False)
    assert (session.pull() == 16).all()


def test_snapshot_with_failed_cleanup_loses_no_later_step(dedicated_server, monkeypatch):
    def raise_io_error(*args, **options):
        raise OSError(errno.EIO, "Input/output error")

    session = dedicated_server.client.create_session("a", np.zeros(20_000), optstep.SGD(1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", raise_io_error)
        for _ in range(10):
            session.push(-np.ones(20_000))
        dedicated_server.run(dedicated_server.wait_for_snapshots())
    assert len(list(dedicated_server.get_session_directory("a").glob("snapshot-*"))) > 1
    dedicated_server.restart()
    assert (session.pull() == 10).all()
    assert len(list(dedicated_server.get_session_directory("a").glob("snapshot-*"))) == 1


def test_recovery_with_fsync_error_is_not_data_loss(disk, fault_injected_server, serve, tmp_path):
    session = fault_injected_server.client.create_session("a", 0.0, optstep.SGD(1))
    session.push(-1.0)
    with fault_injected_server.stopped():
        disk.fail_syncs("journal")
    assert session.step(-1.0) == 2
    assert connect_after_power_loss(disk, serve, tmp_path).session("a").pull() == 2


def fail_after_writing(patch):
    """Make a journal write report an error after all of its bytes have reached the file."""
    write = os.pwritev

    def write_then_fail(descriptor, parts, offset):
        write(descriptor, parts, offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(os, "pwritev", write_then_fail)


def test_record_whose_write_failed_is_not_replayed(dedicated_server, monkeypatch):
    session = dedicated_server.client.create_session("a", np.zeros(100), optstep.SGD(1))
    session.push(-np.ones(100))
    with monkeypatch.context() as patch, pytest.raises(optstep.ResourceExhausted) as failure:
        fail_after_writing(patch)
        session.push(-np.ones(100))
    assert not failure.value.may_have_applied
    dedicated_server.restart()
    assert session.info().version == 1


@pytest.mark.parametrize("restarts", [True, False], ids=["killed", "repaired"])
def test_write_and_truncation_both_failing_report_an_unknown_outcome(dedicated_server, monkeypatch, restarts):
    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    dedicated_server.client.create_session("a", 0.0, optstep.SGD(1))
    with monkeypatch.context() as patch:
        fail_after_writing(patch)
        patch.setattr(os, "ftruncate", raise_io_error)
        error = get_call_error(dedicated_server.stub.Step, build_step_request("x"))
    assert (error.reason, error.may_have_applied) == ("SYNC_FAILED", True)
    if restarts:
        dedicated_server.restart()
    outcome = dedicated_server.stub.Step(build_step_request("x"), wait_for_ready=True).outcome
    assert (outcome.version, outcome.repeated) == (1, restarts)
    dedicated_server.restart()
    session = dedicated_server.client.session("a")
    assert (session.pull(), session.version) == (1, 1)


class SmallDisk:
    """A server on a 2 MiB tmpfs in its own mount namespace or, if that is not permitted, with RLIMIT_FSIZE."""

    def __init__(self, start_server, directory):
        mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"', str(directory)]
        self.mounted = subprocess.run(["env", *mount, "true"], capture_output=True, check=False).returncode == 0
        command = [*(mount if self.mounted else []), sys.executable, "-m", "optstep_server"]
        self.server = start_server(data_dir=directory / "data", command=command)
        self.pid = self.server.process.pid
        self.directory = Path(f"/proc/{self.pid}/root{directory}")

    def set_full(self, full):
        if self.mounted:
            (self.directory / "filler").write_bytes(bytes(1_400_000 * full))
        else:
            resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (500_000 if full else -1, -1))


@pytest.mark.slow
def test_step_on_full_disk_is_rejected_and_loses_nothing(start_server, serve, tmp_path):
    (tmp_path / "small").mkdir()
    small_disk, gradient = SmallDisk(start_server, tmp_path / "small"), -np.ones(10_000)
    with small_disk.server.connect() as client:
        session = client.create_session("a", np.zeros(10_000), optstep.SGD(1))
        small_disk.set_full(True)
        with pytest.raises(optstep.ResourceExhausted, match="--data-dir") as failure:
            for _ in range(12):
                session.push(gradient)
        assert (failure.value.reason, failure.value.may_have_applied) == ("DISK_FULL", False)
        with pytest.raises(optstep.ResourceExhausted, match="--data-dir"):
            client.create_session("b", np.zeros(100_000), optstep.SGD(1))
        committed_count = session.version
        assert committed_count > 0 and (session.pull() == committed_count).all()
        small_disk.set_full(False)
        assert (session.step(gradient) == committed_count + 1).all()
    subprocess.run(["cp", "-r", small_disk.directory / "data", tmp_path / "copy"], check=True)
    recovered_client = serve(tmp_path / "copy").client
    assert [info.session_id for info in recovered_client.list_sessions()] == ["a"]
    assert (recovered_client.session("a").pull() == committed_count + 1).all()


def test_get_session_during_stalled_fsync_is_not_blocked(disk, fault_injected_server):
    session = fault_injected_server.client.create_session("a", 0.0, optstep.SGD(1))
    syncs_allowed = disk.block_journal_syncs()
    pending = session.submit(-1.0)
    wait_until(lambda: fault_injected_server.registry.sessions["a"].state.version == 1)
    assert fault_injected_server.stub.GetSession(pb.GetSessionRequest(session_id="a"), timeout=20).session.version == 0
    assert not pending.done()
    syncs_allowed.set()
    assert pending.result() == 1


@pytest.mark.parametrize("synced", [True, False], ids=["synced", "the sync fails"])
def test_early_reply_sent_during_fsync_is_confirmed_after_it(disk, fault_injected_server, synced):
    size, syncs_allowed = 50_000, threading.Event()
    fault_injected_server.client.create_session("a", {"w": np.ones(size)}, optstep.SGD(0.25))

    def before_sync(kind):
        if kind == "journal" and syncs_allowed.wait(120) and not synced:
            raise OSError(errno.EIO, "I/O error")

    disk.before_sync = before_sync
    stream = raw_calls.Stream(fault_injected_server.channel)
    stream.begin_step("a", size)
    stream.send(chunk=np.ones(size // 2).tobytes())
    last_chunk = next(stream.call)
    assert np.frombuffer(last_chunk.chunk).tolist() == [0.75] * (size // 2) and not last_chunk.HasField("step")
    with ThreadPoolExecutor() as pool:
        final_message = pool.submit(next, stream.call)
        wait_until(lambda: fault_injected_server.registry.sessions["a"].state.version == 1)
        assert fault_injected_server.client.list_sessions()[0].version == 0 and not final_message.done()
        syncs_allowed.set()
    if synced:
        assert final_message.result().step.outcome.version == 1 and not final_message.result().chunk
    else:
        assert status.from_status(final_message.exception(), sent=True).reason == "SYNC_FAILED"
    stream.call.cancel()
