"""Atomicity, idempotency and durability in every aggregation mode, when connections break and servers crash."""

import contextlib
import signal
import threading

import numpy as np
import pytest

import optstep
from optstep import Async, Buffered, Rows, Sync
from optstep.protocol import codec, framing
from optstep.tensors.layout import FLOAT64, GRADIENT, Layout, TensorSpec
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.session_pb2 import Worker
from tests.support.polling import wait_until
from tests.support.proxy import REPLY, REQUEST, Proxy
from tests.support.servers import ServerProcess
from tests.support.worker_group import WorkerGroup, get_results, run_in_thread

# Each mode, and the factor by which it multiplies the sum of three workers' gradients.
MODES = {"Sync": (Sync(3), 1 / 3), "Async": (Async(), 1), "Buffered": (Buffered(3, staleness_exponent=0), 1 / 3)}
EVERY_MODE = pytest.mark.parametrize(("aggregation", "factor"), MODES.values(), ids=MODES)


@pytest.fixture(scope="module")
def restartable_server(tmp_path_factory):
    """A server that tests may restart."""
    with ServerProcess(data_dir=tmp_path_factory.mktemp("data")) as server:
        yield server
        assert "Traceback" not in server.log()


@EVERY_MODE
def test_upload_cancelled_midway_affects_only_its_sender(create_worker_group, stub, session_id, aggregation, factor):
    size = 400_000
    group = create_worker_group(aggregation, {"w": np.zeros(size)}, names="abc")
    step = pb.StepRequest.FromString(
        codec.encode_layout(Layout.from_specs([TensorSpec(GRADIENT, "w", FLOAT64, (size,))]))
    )
    step.MergeFrom(pb.StepRequest(session_id=session_id, worker=Worker(name="cancelled")))
    partly_sent, cancelled = threading.Event(), threading.Event()

    def generate_partial_upload():
        yield pb.ExchangeRequest(step=step)
        for _ in range(3):
            yield pb.ExchangeRequest(chunk=np.full(framing.CHUNK_BYTES // 8, 100.0).tobytes())
        partly_sent.set()
        cancelled.wait()

    call = stub.Exchange(generate_partial_upload())
    assert partly_sent.wait(60)
    group.run_round([{"w": np.ones(size)}] * 3)
    assert call.cancel()
    cancelled.set()
    group.run_round([{"w": np.ones(size)}] * 3)
    np.testing.assert_allclose(group.observer.pull()["w"], -6 * factor)
    assert group.get_push_count() == 0


@EVERY_MODE
def test_push_with_a_lost_request_or_reply_counts_once(server, session_id, aggregation, factor):
    with Proxy(server.address) as proxy, optstep.connect(proxy.address) as client:
        group = WorkerGroup(client, session_id, aggregation, np.zeros(3), names="abc")
        for direction in (REPLY, REQUEST) * 3:
            proxy.drop(direction)
            group.run_round(list(np.eye(3)))
            assert all(worker.counted for worker in group)
        assert proxy.dropped == {REQUEST: 3, REPLY: 3}
        np.testing.assert_allclose(group.observer.pull(), -6 * factor)


def test_sync_retry_in_an_open_round_replaces_its_first_attempt(create_worker_group, server, session_id):
    group = create_worker_group(Sync(2), names="b")
    with Proxy(server.address) as proxy, optstep.connect(proxy.address) as client:
        a = client.session(session_id, worker="a")
        waiting = group.start_push(a.step, 1.0)
        proxy.refusing = True
        proxy.close_connections()
        wait_until(lambda: not group.observer.info().active_workers)
        proxy.refusing = False
        wait_until(lambda: group.observer.info().active_workers == ("a",))
        assert (group.get_push_count(), group.get_version()) == (1, 0)
        assert group.workers[0].step(3.0) == waiting.result() == -2
        assert a.counted


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop_signal: stop_signal.name)
@pytest.mark.slow
def test_restart_in_an_open_round_keeps_pushes_membership_and_staleness(restartable_server, stop_signal):
    with restartable_server.connect() as client:
        sync = WorkerGroup(client, f"sync{stop_signal}", Sync(3), names="abc")
        a, b, departing = sync
        sync.run_round([1.0] * 3)
        departing.leave()
        replaced, b = b, client.session(f"sync{stop_signal}", worker="b")
        waiting = sync.start_push(a.step, 1.0)

        params = {"w": 0.0, "table": np.zeros((2, 1))}
        buffered = WorkerGroup(client, f"buffered{stop_signal}", Buffered(3, staleness_exponent=1), params)
        stale, fresh = buffered
        for _ in range(3):
            fresh.step({"w": 0.0})
        stale.push({"w": 6.0, "table": Rows([1], [[6.0]])})
        fresh.push({"w": 3.0, "table": Rows([1], [[3.0]])})

        early, late = WorkerGroup(client, f"async{stop_signal}", Async(staleness_exponent=1))
        early.step(1.0)

        restartable_server.stop(stop_signal)
        restartable_server.start()

        with pytest.raises(optstep.Conflict, match="another handle"):
            replaced.step(100.0)
        assert b.step(3.0) == waiting.result() == -3
        assert (a.counted, a.version) == (True, 2)

        assert buffered.get_push_count() == 2
        params = stale.step({"w": 6.0, "table": np.full((2, 1), 6.0)})
        assert [params["w"], *params["table"].flat] == [-3, -1, -3]

        assert late.step(1.0) == -1.5


@pytest.mark.slow
def test_crashes_under_load_apply_each_acknowledged_push_once(restartable_server):
    step_count, progress, restarts = 12, threading.Semaphore(0), [threading.Event(), threading.Event()]

    def run_worker(index, worker):
        for restarted in restarts:
            for _ in range(step_count):
                worker.step(np.eye(3)[index])
                assert worker.counted
                progress.release()
            restarted.wait()

    with Proxy(restartable_server.address) as proxy, optstep.connect(proxy.address) as client:
        groups = {name: WorkerGroup(client, name, mode, np.zeros(3), names="abc") for name, (mode, _) in MODES.items()}
        proxy.rate = 0.01
        workers = [run_in_thread(run_worker, *each) for group in groups.values() for each in enumerate(group)]
        for count, restarted in zip((4 * step_count, 9 * step_count), restarts, strict=True):
            for _ in range(count):
                assert progress.acquire(timeout=120)
            restartable_server.kill()
            restartable_server.start()
            restarted.set()
        get_results(workers)
        for name, (_, factor) in MODES.items():
            np.testing.assert_allclose(groups[name].observer.pull(), -2 * step_count * factor, err_msg=name)
            assert (groups[name].get_version(), groups[name].get_push_count()) == (round(6 * step_count * factor), 0)


@pytest.mark.slow
def test_retry_after_a_crash_that_lost_the_reply_is_deduplicated(restartable_server):
    with contextlib.ExitStack() as stack:
        direct, modes = stack.enter_context(restartable_server.connect()), [Sync(1), Async(), Buffered(1), Buffered(2)]
        groups = [WorkerGroup(direct, f"lost reply {mode}", mode, names="") for mode in modes]
        proxies, steps = [stack.enter_context(Proxy(restartable_server.address)) for _ in modes], []
        for group, proxy in zip(groups, proxies, strict=True):
            worker = stack.enter_context(optstep.connect(proxy.address)).session(group.observer.id, worker="a")
            proxy.drop(REPLY, then_refuse=True)
            steps.append(run_in_thread(worker.step, 1.0))
        wait_until(lambda: all(proxy.refusing for proxy in proxies))
        restartable_server.kill()
        restartable_server.start()
        for proxy in proxies:
            proxy.refusing = False
        assert get_results(steps) == [-1, -1, -1, 0]
        assert [(group.get_version(), group.get_push_count()) for group in groups] == [(1, 0)] * 3 + [(0, 1)]
