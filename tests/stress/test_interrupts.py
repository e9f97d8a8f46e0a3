"""Ctrl-C during a step: at each point where Python can raise it, in turn."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import optstep
from tests.support.interrupts import interrupt_at
from tests.support.servers import ServerProcess

# Python drops an interrupt that occurs in a finalizer, with a warning.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def call_in_thread(call):
    """Return `call()` from a new thread, which a reentrant lock that the interrupted thread holds would block."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(30)
    assert results, "the call hung or failed"
    return results[0]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    socket = f"unix:{tmp_path_factory.mktemp('unix') / 'socket'}"
    with (
        ServerProcess() as tcp_server,
        ServerProcess(listen=socket) as unix_server,
        ServerProcess() as tcp_shard,
        ServerProcess(listen=socket + "-shard") as unix_shard,
    ):
        yield {
            "tcp": tcp_server.address,
            "grpc": tcp_server.address,
            "unix": unix_server.address,
            "shards": [tcp_shard.address, unix_shard.address],
        }


@pytest.mark.parametrize(
    ("transport", "size", "shared"),
    [
        ("tcp", 10, False),
        ("tcp", 150_000, False),
        ("unix", 10_000, False),
        ("unix", 10_000, True),
        ("grpc", 150_000, False),
    ],
    ids=["one message", "chunks", "staging", "shared arrays", "gRPC chunks"],
)
def test_step_interrupted_at_any_point_leaves_client_usable(servers, session_id, monkeypatch, transport, size, shared):
    monkeypatch.setattr("optstep.tensors.parallel_copy._CHUNK_BYTES", 2**14)  # So that threads do the copying.
    monkeypatch.setattr("optstep.rpc.shared_memory.MIN_PAGE_SWAP_BYTES", 2**14)
    client = optstep.connect(servers[transport], data_plane=transport != "grpc")
    session = client.create_session(session_id, np.ones(size), optstep.SGD(1))
    ones, out = session.shared_arrays() if shared else (np.empty(size), None)
    ones[:] = 1
    for point in itertools.count():
        reached = interrupt_at(lambda: session.step(ones, out=out), point)
        for _ in range(2):  # A stream requests shared memory on its second call.
            assert np.all(call_in_thread(lambda: session.step(ones, out=out)) == 1 - session.version)
        if not reached:
            break
    assert point > 100
    client.close()


@pytest.mark.parametrize("expects_version", [False, True], ids=["plain", "with an expected version"])
def test_sharded_step_interrupted_at_any_point_is_recoverable(servers, session_id, expects_version):
    client = optstep.connect(servers["shards"])
    zeros = np.zeros(150_000)
    session = client.create_session(session_id, zeros, optstep.SGD(1))

    def recover():
        client.session(session_id, accept_partial=True)
        session.assign(zeros)
        return session.step(zeros + 1)

    def recover_with_retry():
        with contextlib.suppress(optstep.Conflict):  # On the first try, the step may still be in flight to a shard.
            return recover()
        return recover()

    for point in itertools.count():
        version = session.version if expects_version else None
        reached = interrupt_at(functools.partial(session.step, zeros, expected_version=version), point)
        assert np.all(call_in_thread(recover_with_retry) == -1)
        if not reached:
            break
    assert point > 100
    client.close()


def test_interrupted_step_is_not_sent_later_from_modified_arrays(start_server, tmp_path):
    shards = [start_server(data_dir=tmp_path / name) for name in "ab"]
    with optstep.connect([shard.address for shard in shards]) as client:
        for stopped_shard in shards:  # One of them is served by the calling thread.
            gradients = np.ones(150_000)
            session = client.create_session("a", gradients * 0, optstep.SGD(1))
            stopped_shard.kill()
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
                session.step(gradients)
            gradients[:] = 100
            stopped_shard.start()
            assert not client.session(session.id).pull().any()
            assert (session.step(gradients) == -100).all()
            session.delete()


def test_sigint_during_sharded_round_exits_program(servers, session_id):
    code = """
        import sys, numpy as np, optstep
        zeros, pair = np.zeros(150_000), optstep.Sync(2)
        optstep.connect(sys.argv[2:]).create_session(sys.argv[1], zeros, optstep.SGD(1), aggregation=pair).step(zeros)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), session_id, *servers["shards"]]
    with optstep.connect(servers["shards"]) as observer, subprocess.Popen(command, stderr=subprocess.PIPE) as worker:
        try:
            while not any(info.round_pushes for info in observer.list_sessions()):
                assert worker.poll() is None
            worker.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in worker.communicate(timeout=30)[1]
        finally:
            worker.kill()
