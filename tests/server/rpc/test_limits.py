"""Each limit's error names its flag and precedes any allocation, and no client can block the others."""

import asyncio
import contextlib
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import grpc
import numpy as np
import pytest

import optstep
from optstep.protocol import framing, status
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.rpc.transport import throttle
from tests.support.polling import wait_until
from tests.support.server_thread import ServerThread

MB = 10**6
SGD = {"sgd": {"lr": 1}}


class ManualStream:
    """A client that sends and reads only when the test calls it."""

    def __init__(self, address, **request):
        # With a small fixed window, gRPC cannot read a reply on the client's behalf.
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
        self._channel, self._requests = grpc.insecure_channel(address, options), queue.SimpleQueue()
        self.call = self._channel.stream_stream(framing.EXCHANGE_METHOD)(iter(self._requests.get, None), timeout=120)
        if request:
            self.send(**request)

    def send(self, **fields):
        self._requests.put(pb.ExchangeRequest(**fields).SerializeToString())

    def read_error(self):
        with pytest.raises(grpc.RpcError) as failure:
            list(self.call)
        return status.from_status(failure.value, sent=False)

    def close(self):
        self._requests.put(None)
        self._channel.close()


@pytest.fixture
def open_stream():
    with contextlib.ExitStack() as stack:
        yield lambda server, **request: stack.enter_context(contextlib.closing(ManualStream(server.address, **request)))


def declare_tensor(*shape, name="w"):
    return [{"name": name, "shape": shape}]


def build_create_request(parameters, **fields):
    return {"create_session": {"session_id": "new", "parameters": parameters, "rule": SGD, **fields}}


def build_stateless_request(parameters):
    return {"gradient_step": {"parameters": parameters, "gradients": parameters, "lr": 1}}


def build_momentum_request(parameters):
    return {"momentum_step": {"parameters": parameters, "session_id": "new", "create_if_missing": True}}


FIVE_TENSORS = [tensor for name in "abcde" for tensor in declare_tensor(1, name=name)]
OVER_LIMIT_CALLS = [
    ("--max-memory", build_create_request(declare_tensor(2**40))),
    ("--max-memory", build_create_request([], initializers=[{"tensor": declare_tensor(2**40)[0], "normal": {}}])),
    ("--max-memory", build_momentum_request(declare_tensor(2**40))),
    ("--transfer-budget", build_stateless_request(declare_tensor(2**40))),
    ("--transfer-budget", {"pull": {"session_id": "a", "rows": declare_tensor(2**40)}}),
    (
        "--transfer-budget",
        {"step": {"session_id": "a", "rows": declare_tensor(2**40), "gradients": declare_tensor(2**40, 1000)}},
    ),
    ("--max-tensors", build_create_request(FIVE_TENSORS)),
    (
        "--max-tensors",
        build_create_request([], initializers=[{"tensor": tensor, "normal": {}} for tensor in FIVE_TENSORS]),
    ),
    ("--max-tensors", build_stateless_request(FIVE_TENSORS)),
    (
        "--max-tensors",
        {"assign": {"session_id": "a", "parameters": FIVE_TENSORS[:4], "groups": [{"names": [*"abcdw"]}]}},
    ),
    ("--max-rank", build_create_request(declare_tensor(1, 1, 1, 1))),
    ("--max-rank", build_stateless_request(declare_tensor(1, 1, 1, 1))),
    ("--max-name-length", build_create_request(declare_tensor(1, name="n" * 41))),
    ("--max-name-length", build_create_request(declare_tensor(1), session_id="n" * 41)),
    ("--max-name-length", {"join_session": {"session_id": "a", "worker": {"name": "n" * 41}}}),
]


@pytest.fixture(scope="module")
def limited_server():
    limits = {"max_tensors": 4, "max_rank": 3, "max_name_length": 40, "max_sessions": 2}
    with ServerThread(None, max_memory=20 * MB, transfer_budget=2 * MB, **limits) as server:
        server.client.create_session("a", {"w": np.zeros((2, 1000))}, optstep.SGD(1))
        yield server


@pytest.mark.parametrize(
    ("flag", "call"), OVER_LIMIT_CALLS, ids=[f"{flag} {next(iter(call))}" for flag, call in OVER_LIMIT_CALLS]
)
def test_call_exceeding_limit_is_rejected_before_upload(limited_server, open_stream, flag, call):
    error = open_stream(limited_server, **call).read_error()
    assert isinstance(error, optstep.ResourceExhausted) and f"({flag})" in str(error)
    assert not error.may_have_applied


def test_regrouping_exceeding_max_memory_is_rejected_and_reserves_nothing(limited_server):
    used = limited_server.registry.context.memory.used
    with pytest.raises(optstep.ResourceExhausted, match="--max-memory"):
        limited_server.client.session("a").assign({"more": np.zeros(500_000)}, groups=optstep.Adam())
    assert limited_server.registry.context.memory.used == used


def test_session_at_every_limit_is_created_and_deletion_frees_capacity(limited_server):
    parameters = {name * 40: np.zeros((1, 1, 1)) for name in "abcd"}
    for _ in range(2):
        session = limited_server.client.create_session("n" * 40, parameters, optstep.SGD())
        with pytest.raises(optstep.ResourceExhausted, match="--max-sessions"):
            limited_server.client.create_session("third", 1.0, optstep.SGD())
        session.delete()


def test_call_exceeding_transfer_budget_borrows_and_returns_memory(limited_server):
    used = limited_server.registry.context.memory.used
    assert (limited_server.client.gradient_step(np.ones(500_000), np.ones(500_000), 1) == 0).all()
    wait_until(lambda: not limited_server.server.service.budget.used)
    assert limited_server.registry.context.memory.used == used


@pytest.mark.parametrize("limits", [{"max_sessions": 3}, {"max_memory": 5 * MB}], ids=str)
def test_create_session_concurrent_calls_respect_limit(serve, tmp_path, limits):
    server = serve(tmp_path, **limits)
    with ThreadPoolExecutor(8) as pool:
        futures = [
            pool.submit(server.client.create_session, name, np.zeros(10**5), optstep.SGD()) for name in "abcdefgh"
        ]
    assert sum(isinstance(future.exception(), optstep.ResourceExhausted) for future in futures) == 5
    assert len(server.client.list_sessions()) == 3


def test_call_exceeding_max_streams_is_rejected_until_stream_closes(serve, open_stream):
    server = serve(None, max_streams=2)
    first, _ = open_stream(server), open_stream(server)
    wait_until(lambda: server.server.service.open_call_count == 2)
    with pytest.raises(optstep.ResourceExhausted, match="--max-streams"):
        server.client.list_sessions()
    first.close()
    wait_until(lambda: server.server.service.open_call_count == 1)
    assert server.client.list_sessions() == []


ELEMENT_COUNT = 2 * MB
ONES = np.ones(ELEMENT_COUNT)
UPLOAD = {"step": {"session_id": "a", "gradients": declare_tensor(ELEMENT_COUNT)}, "chunk": bytes(MB)}
STALLED_REQUESTS = {"uploader": UPLOAD, "reader": {"pull": {"session_id": "a"}}}


class ManualClock:
    def __init__(self):
        self._now = 0.0

    def __call__(self):
        return self._now

    def advance(self, seconds):
        self._now += seconds


def start_stalled_call(server, open_stream, client_type):
    """The budget's clock then advances only on request, so that a busy machine cannot cause a timeout."""
    budget = server.server.service.budget
    budget.clock = ManualClock()
    session = server.client.create_session("a", {"w": np.zeros(ELEMENT_COUNT)}, optstep.SGD(1))
    wait_until(lambda: not budget.used)
    stalled = open_stream(server, **STALLED_REQUESTS[client_type])
    wait_until(lambda: budget.used and budget.active_transfers)
    return session, stalled, budget


@pytest.mark.parametrize("client_type", STALLED_REQUESTS)
def test_stalled_client_does_not_block_its_session(serve, open_stream, tmp_path, client_type):
    session, stalled, budget = start_stalled_call(serve(tmp_path), open_stream, client_type)
    assert (session.step({"w": ONES})["w"] == -1).all()
    assert not stalled.call.done() and budget.used
    stalled.close()
    wait_until(lambda: not budget.used)
    assert session.info().version == 1


@pytest.mark.parametrize("client_type", STALLED_REQUESTS)
def test_stalled_client_times_out_and_releases_buffers(serve, open_stream, client_type):
    server = serve(None, stall_timeout=5)
    session, stalled, budget = start_stalled_call(server, open_stream, client_type)
    wait_until(lambda: budget.clock.advance(6) or not budget.used)
    wait_until(lambda: not server.registry.sessions["a"].active_call_count)
    assert server.registry.sessions["a"].speculative_update is None
    error = stalled.read_error()
    assert error.reason == "STALLED" and "--stall-timeout" in str(error)
    assert session.info().version == 0


@pytest.mark.parametrize("client_type", [*STALLED_REQUESTS, "slow_uploader"])
def test_slow_client_with_queued_call_loses_reservation(serve, open_stream, client_type):
    server = serve(None, transfer_budget=20 * MB, stall_timeout=1000)
    session, slow, budget = start_stalled_call(server, open_stream, client_type.replace("slow_uploader", "uploader"))
    assert server.client.gradient_step(1.0, 1.0, 1) == 0
    assert not slow.call.done()  # The small call did not wait for the budget.
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(session.step, {"w": ONES})
        while wait([waiting], 0.02).not_done:
            budget.clock.advance(0.1)
            if client_type == "slow_uploader":
                slow.send(chunk=bytes(8))
    assert (waiting.result()["w"] == -1).all()
    assert slow.read_error().reason == "STALLED"


def test_stalled_clients_exceeding_transfer_slots_do_not_block_others(serve, open_stream):
    server = serve(None, transfer_budget=4000 * MB, stall_timeout=1000)
    session, _, budget = start_stalled_call(server, open_stream, "uploader")
    stalled = [open_stream(server, **UPLOAD) for _ in range(2 * throttle.MAX_CONCURRENT_TRANSFERS)]
    wait_until(lambda: len(budget.active_transfers) > len(stalled))
    assert (session.step({"w": ONES})["w"] == -1).all()
    assert not any(stream.call.done() for stream in stalled)


def test_queued_calls_cancelled_leave_no_reservation(serve, open_stream):
    server = serve(None, transfer_budget=20 * MB)
    session, stalled, budget = start_stalled_call(server, open_stream, "uploader")
    waiting = [open_stream(server, **UPLOAD) for _ in range(3)]
    wait_until(lambda: server.registry.sessions["a"].active_call_count == 4)
    for stream in (waiting[1], stalled, waiting[0], waiting[2]):
        stream.close()
    wait_until(lambda: not server.registry.sessions["a"].active_call_count)
    assert (budget.used, server.registry.context.memory.used) == (0, server.registry.sessions["a"].reserved_bytes)
    assert session.info().version == 0


def get_peak_memory(server):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


CALLS = {"pull": lambda session: session.pull(), "push": lambda session: session.push({"w": ONES})}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.slow
def test_transfer_budget_many_clients_bounds_peak_memory(start_server, call):
    server, client_count = start_server("--transfer-budget=48MB"), 48
    barrier = threading.Barrier(client_count)

    def run_client(_):
        with server.connect() as client:
            session = client.session("a")
            barrier.wait(120)
            CALLS[call](session)

    with server.connect() as client, ThreadPoolExecutor(client_count) as pool:
        client.create_session("a", {"w": np.zeros(ELEMENT_COUNT)}, optstep.SGD(1)).step({"w": ONES})
        before = get_peak_memory(server)
        list(pool.map(run_client, range(client_count)))
    assert get_peak_memory(server) - before < 48 * MB + 50 * MB  # With no budget, these calls take 768 MB.


@pytest.mark.parametrize("aggregation", [None, optstep.Sync(256, timeout=120)], ids=["each stepping", "in rounds"])
@pytest.mark.slow
def test_transfer_budget_256_connections_bounds_peak_memory(start_server, aggregation):
    server, gradients = start_server("--transfer-budget=24MB"), np.ones(150_000)

    async def step_concurrently():
        async with contextlib.AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(optstep.aio.connect(server.address)) for _ in range(256)]
            workers = [await client.session("a", worker=str(n)) for n, client in enumerate(clients)]
            before = get_peak_memory(server)
            await asyncio.gather(*(worker.step(gradients) for worker in workers))
            return get_peak_memory(server) - before

    with server.connect() as client:
        session = client.create_session("a", np.zeros(150_000), optstep.SGD(1), aggregation=aggregation)
        assert asyncio.run(step_concurrently()) < 24 * MB + 50 * MB  # Each connection moves 2.4 MB, so 614 MB in all.
        assert (session.pull() == (-1 if aggregation else -256)).all()


def test_transfer_budget_concurrent_steps_stay_within_limit_and_all_apply(serve):
    server, client_count = serve(None, transfer_budget=7 * MB), 16
    session, budget = server.client.create_session("a", np.zeros(200_000), optstep.SGD(1)), server.server.service.budget
    peak_reserved_bytes = 0
    with ThreadPoolExecutor(client_count) as pool:
        steps = [pool.submit(session.step, -np.ones(200_000)) for _ in range(client_count)]
        while wait(steps, 0.001).not_done:
            peak_reserved_bytes = max(peak_reserved_bytes, budget.used)
    assert peak_reserved_bytes <= 7 * MB
    assert session.info().version == client_count and (session.pull() == client_count).all()
