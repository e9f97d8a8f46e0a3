"""The client and processes: imports, forks and the embedded server."""

import shutil
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import optstep
from tests.support.polling import wait_until


def run_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    completed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout.split()


def test_import_of_client_loads_no_numba_or_torch():
    loaded = run_python("import sys, optstep; print(*sys.modules)")
    assert "optstep.aio" in loaded
    assert not {"numba", "torch", "optstep_server"} & set(loaded)


@pytest.mark.slow
def test_client_in_forked_child_raises_and_parent_continues():
    code = """
        import multiprocessing, optstep

        def child():
            try:
                client.gradient_step(1.0, 1.0, 0.5)
            except optstep.Error as error:
                print(error.reason, flush=True)
            client.close()

        with optstep.local() as client:
            session = client.create_session("run", 1.0, optstep.SGD(0.25))
            for _ in range(2):
                (process := multiprocessing.get_context("fork").Process(target=child)).start()
                process.join()
                print(process.exitcode, session.step(1.0), flush=True)
    """
    assert run_python(code) == ["FORKED", "0", "0.75", "FORKED", "0", "0.5"]


@pytest.mark.slow
def test_client_after_random_interrupts_still_steps():
    code = """
        import random, signal, numpy as np, optstep

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        with optstep.local() as client:
            for size in (10, 1_000_000):
                ones = np.ones(size)
                session = client.create_session(str(size), ones, optstep.SGD(1))
                for _ in range(150):
                    try:
                        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-3))
                        for _ in range(1000):  # Python drops an interrupt that occurs in a finalizer.
                            session.step(ones)
                    except KeyboardInterrupt:
                        pass
                print(np.all(session.step(ones) == 1 - session.version))
    """
    assert run_python(code) == ["True", "True"]


def test_close_with_call_in_other_thread_ends_that_call(server, session_id):
    with server.connect() as client, server.connect() as observer:
        session = client.create_session(session_id, 1.0, optstep.SGD(), aggregation=optstep.Sync(2))
        future = session.submit(1.0)
        wait_until(lambda: future.done() or observer.session(session_id).info().round_pushes)
        assert not future.done()
    assert future.exception(timeout=30).reason == "CLIENT_CLOSED"


@pytest.mark.slow
def test_local_with_data_directory_is_private_and_persists(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTSTEP_TOKEN", "meant-for-another-server")
    before = set(psutil.Process().children())
    with optstep.local(tmp_path / "my data") as client:
        [server] = set(psutil.Process().children()) - before
        socket_directory = Path(client.address.removeprefix("unix:")).parent
        assert stat.S_IMODE(socket_directory.stat().st_mode) == 0o700
        client.create_session("run", 1.0, optstep.Momentum(0.1)).push(1.0)
        with pytest.raises(optstep.Unavailable, match=r"did not start: .*my data"):
            optstep.local(tmp_path / "my data")
    assert not server.is_running()
    assert not socket_directory.exists()
    with optstep.local(tmp_path / "my data") as client:
        assert client.session("run").step(1.0) == pytest.approx(0.71)


@pytest.mark.slow
def test_local_scratch_server_exits_with_killed_parent():
    code = """
        import os, psutil, optstep

        client = optstep.local()
        session = client.create_session("run", 1.0, optstep.SGD())
        print(session.step(100.0), session.durable, psutil.Process().children()[0].pid, client.address, flush=True)
        os._exit(0)
    """
    result, durable, pid, address = run_python(code)
    assert (result, durable) == ("0.0", "False")
    wait_until(lambda: has_exited(int(pid)))
    shutil.rmtree(Path(address.removeprefix("unix:")).parent)


def has_exited(pid):
    try:
        # An orphan remains a zombie if a container's init process does not reap it.
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
