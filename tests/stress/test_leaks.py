"""A rejected call frees its buffers by reference counting alone: the garbage collector is disabled on both sides."""

import asyncio
import contextlib
import gc
import inspect
import signal
import sys
import time
import tracemalloc
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

import optstep
from optstep import SGD, Rows
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from tests.support import wire
from tests.support.servers import ServerProcess

# On SIGUSR1 the server prints the bytes that it has allocated, and not freed, since the first SIGUSR1.
TRACED_SERVER = """
import gc, signal, tracemalloc
from optstep_server.cli import main

def print_traced_bytes(*_):
    gc.disable()
    tracemalloc.start()
    print("traced", tracemalloc.get_traced_memory()[0], flush=True)

signal.signal(signal.SIGUSR1, print_traced_bytes)
main()
"""
SMALL, LARGE = 400_000, 1_200_000  # Elements that the server steps on its event loop, and in a thread.
TOLERANCE_BYTES = 500_000  # Less than any buffer of these tests.


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Two scratch servers on TCP, and a durable one on a Unix socket."""
    directory, command = tmp_path_factory.mktemp("leaks"), [sys.executable, "-c", TRACED_SERVER]
    options = [{}, {}, {"listen": f"unix:{directory}/socket", "data_dir": directory / "data"}]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(ServerProcess(command=command, **item)) for item in options]


class BlockingProxy:
    """Calls an asyncio client or session. Errors are copied, since `Runner.run` keeps them in a reference cycle."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        member = getattr(self._target, name)

        async def capture(args, kwargs):
            try:
                return await member(*args, **kwargs), None
            except optstep.Error as error:
                return None, (str(error), error.reason)

        def call(*args, **kwargs):
            result, failure = self._runner.run(capture(args, kwargs))
            if failure:
                raise optstep.Error(*failure)
            return BlockingProxy(result, self._runner) if isinstance(result, optstep.aio.Session) else result

        return call if inspect.iscoroutinefunction(member) else member


@pytest.fixture(params=["sync", "asyncio"])
def connect(request):
    with contextlib.ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())

        def open_client(servers):
            addresses = [server.address for server in servers]
            if request.param == "sync":
                return stack.enter_context(optstep.connect(addresses))
            client = BlockingProxy(optstep.aio.connect(addresses), runner)
            stack.callback(client.close)
            return client

        open_client.run_pending = lambda: runner.run(asyncio.sleep(0.01))
        yield open_client


@pytest.fixture(params=["stream", "shared_memory", "shards"])
def targets(request, servers):
    yield {"stream": servers[:1], "shards": servers[:2], "shared_memory": servers[2:]}[request.param]
    for server in servers[:2]:  # The next test may use one of them alone.
        with server.connect() as client:
            client.update_servers(allow_removal=True)


def get_server_bytes(server):
    server.process.send_signal(signal.SIGUSR1)
    while not (line := server.process.stdout.readline()).startswith("traced"):
        assert line, server.log()
    return int(line.split()[1]) + get_shared_bytes(server.process.pid)


def get_shared_bytes(pid):
    ranges = [line.split()[0] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:optstep" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in (item.split("-") for item in ranges))


@contextlib.contextmanager
def assert_no_growth(servers, run_pending=lambda: time.sleep(0.01)):
    """Fail if the block leaves memory allocated, in this process or in a server."""

    def get_usage():
        usage = {server.address: get_server_bytes(server) for server in servers}
        return usage | {"client": tracemalloc.get_traced_memory()[0] + get_shared_bytes("self")}

    gc.disable()
    tracemalloc.start()
    try:
        before = get_usage()
        yield
        deadline = time.monotonic() + 10  # A server sends its status just before it frees the call.
        while True:
            growth = {name: nbytes - before[name] for name, nbytes in get_usage().items()}
            if max(growth.values()) < TOLERANCE_BYTES or time.monotonic() > deadline:
                break
            run_pending()
        assert max(growth.values()) < TOLERANCE_BYTES, growth
    finally:
        tracemalloc.stop()
        gc.enable()


def get_error_reason(call):
    """`pytest.raises` would keep the error, and with it the arguments for `retry`."""
    try:
        call()
    except optstep.Error as error:
        return error.reason
    except grpc.RpcError as error:
        return error.code().name
    return None


def create_ones(size, last=1.0):
    array = np.ones(size, np.float32)
    array[-1] = last
    return array


def create_session(client, size, **options):
    return client.create_session(uuid.uuid4().hex, create_ones(size), SGD(0.1), **options)


REJECTED_CALLS = {
    "nan": ("NOT_FINITE", lambda client, session, size: session.step(create_ones(size, np.nan))),
    "push": ("NOT_FINITE", lambda client, session, size: session.push(create_ones(size, np.nan))),
    "overflow": ("NOT_FINITE", lambda client, session, size: session.step(np.full(size, 3e38, np.float32), lr=1e3)),
    "shape": ("SHAPE_MISMATCH", lambda client, session, size: session.step(create_ones(size + 1))),
    "version": ("VERSION_MISMATCH", lambda client, session, size: session.step(create_ones(size), expected_version=99)),
    "rule": ("RULE_MISMATCH", lambda client, session, size: session.step(create_ones(size), rule=optstep.Adam())),
    "row": ("ROW_OUT_OF_RANGE", lambda client, session, size: session.step(Rows(np.arange(size) + 1, np.ones(size)))),
    "pull": ("ROW_OUT_OF_RANGE", lambda client, session, size: session.pull(rows=np.arange(size) + 1)),
    "assign": ("NOT_FINITE", lambda client, session, size: session.assign(create_ones(size, np.nan))),
    "regroup": ("NOT_FINITE", lambda client, session, size: session.assign(create_ones(size, np.nan), groups=SGD())),
    "exists": ("SESSION_EXISTS", lambda client, session, size: client.create_session(session.id, np.ones(size), SGD())),
    "create": ("NOT_FINITE", lambda client, _, size: client.create_session("new", create_ones(size, np.nan), SGD())),
    "stateless": ("NOT_FINITE", lambda client, _, size: client.gradient_step(np.ones(size), np.full(size, np.nan), 1)),
    "velocity": (
        "NOT_FINITE",
        lambda client, _, size: client.momentum_step(np.ones(size), np.full(size, np.nan), session_id="new"),
    ),
    "dtype": ("BAD_DTYPE", lambda client, session, size: session.step(np.ones(size, np.complex64))),
}


def disable_buffer_pools(client):
    """A client keeps one idle reply buffer by design, which would count as growth."""
    driver = client._driver
    for link in [client._operations.link, *driver._connections]:
        link.buffer_pool.close()
        link.input_pool.close()


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_call_rejected_frees_buffers_on_both_sides(connect, targets, size, subtests):
    client = connect(targets)
    disable_buffer_pools(client)
    session = create_session(client, size)
    for name, (reason, call) in REJECTED_CALLS.items():
        with subtests.test(name), assert_no_growth(targets, connect.run_pending):
            for _ in range(2):  # A stream's later calls use shared memory, and do not wait for capacity.
                session.step(create_ones(size))
            assert get_error_reason(lambda call=call: call(client, session, size)) == reason
            if name == "dtype":  # No request was sent, so the stream is still open with its shared memory.
                assert get_error_reason(lambda: session.step(create_ones(size + 1))) == "SHAPE_MISMATCH"
    session.delete()


def test_shared_arrays_step_rejected_frees_region_and_buffers(connect, servers):
    client = connect(servers[2:])
    disable_buffer_pools(client)
    session = create_session(client, LARGE, durable=False)
    gradients, parameters = session.shared_arrays()
    session.step(gradients, out=parameters)
    gradients[-1] = np.nan
    with assert_no_growth(servers[2:], connect.run_pending):
        for _ in range(3):
            assert get_error_reason(lambda: session.step(gradients, out=parameters)) == "NOT_FINITE"


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("aggregation", [optstep.Sync(1), optstep.Buffered(1), optstep.Async()], ids=repr)
def test_push_rejected_by_aggregation_frees_buffers(connect, servers, aggregation, size):
    client = connect(servers[:1])
    disable_buffer_pools(client)
    session = create_session(client, size, aggregation=aggregation)
    session.step(create_ones(size))
    with assert_no_growth(servers[:1], connect.run_pending):
        assert get_error_reason(lambda: session.step(create_ones(size, np.nan))) == "NOT_FINITE"
        assert get_error_reason(lambda: session.step(np.full(size, 1e10, np.float32), lr=1e30)) == "NOT_FINITE"


def test_round_timed_out_frees_buffers(connect, targets):
    client = connect(targets)
    disable_buffer_pools(client)
    session = create_session(client, LARGE, aggregation=optstep.Sync(2, timeout=0.1))
    assert get_error_reason(lambda: session.step(create_ones(LARGE))) == "ROUND_TIMEOUT"
    with assert_no_growth(targets, connect.run_pending):
        assert get_error_reason(lambda: session.step(create_ones(LARGE))) == "ROUND_TIMEOUT"


def test_round_step_rejected_frees_buffers_of_every_worker(servers):
    with optstep.connect(servers[0].address) as client, ThreadPoolExecutor(2) as pool:
        disable_buffer_pools(client)
        session_id = uuid.uuid4().hex
        first = client.create_session(session_id, create_ones(LARGE), optstep.Adam(), aggregation=optstep.Sync(2))
        workers = [first, client.session(session_id)]

        def run_round(**options):
            def push(worker):
                return get_error_reason(lambda: worker.step(create_ones(LARGE), **options))

            return list(pool.map(push, workers))

        assert run_round() == [None, None]
        with assert_no_growth(servers[:1]):
            assert run_round(weight=0) == ["BAD_WEIGHT"] * 2
            # A push is checked without its options, so this overflows only in the round's own step.
            assert run_round(rule=optstep.Adam(lr=1e12, weight_decay=3e38)) == ["NOT_FINITE"] * 2


def test_error_kept_for_retry_holds_no_reply_buffer(servers):
    with optstep.connect(servers[0].address) as client:
        disable_buffer_pools(client)
        session, gradient = create_session(client, 4 * LARGE), create_ones(4 * LARGE, np.nan)
        with assert_no_growth(servers[:1]), pytest.raises(optstep.InvalidArgument) as raised:
            session.step(gradient)
        gradient[-1] = 0
        assert raised.value.retry()[[0, -1]] == pytest.approx([0.9, 1])


def test_upload_abandoned_frees_server_buffers(servers):
    with optstep.connect(servers[0].address) as client, grpc.insecure_channel(servers[0].address) as channel:
        session = create_session(client, LARGE)
        request = pb.StepRequest(
            session_id=session.id, gradients=[wire.encode_tensor("0", create_ones(LARGE))], early_reply=True
        )
        with assert_no_growth(servers[:1]):
            with wire.Stream(OptimizerServiceStub(channel)) as stream:
                stream.begin(request, cuts=[2 * LARGE])
                stream.read()  # The reply has begun, so the server holds both buffers.
            del stream
            gc.collect()  # The generated stub's own reference cycles are not under test.


def test_submit_rejected_frees_copied_gradients(targets):
    async def submit_asynchronously(session_id):
        async with optstep.aio.connect(addresses) as client:
            disable_buffer_pools(client)
            session = await client.session(session_id)
            with assert_no_growth([]):
                with contextlib.suppress(optstep.InvalidArgument):
                    await session.submit(np.full(LARGE, 3e38, np.float32), lr=1e3)
                    pytest.fail("the step was accepted")
                await asyncio.sleep(0.05)

    addresses = [server.address for server in targets]
    with optstep.connect(addresses) as client:
        disable_buffer_pools(client)
        session = create_session(client, LARGE)
        with assert_no_growth(targets):
            reason = get_error_reason(lambda: session.submit(np.full(LARGE, 3e38, np.float32), lr=1e3).result())
            assert reason == "NOT_FINITE"
    asyncio.run(submit_asynchronously(session.id))


@pytest.mark.parametrize("size", [SMALL, 900_000])
def test_generated_stub_call_rejected_frees_server_buffers(servers, size, subtests):
    def create_step(gradient, session_id=None):
        return pb.StepRequest(session_id=session_id or session.id, gradients=[wire.encode_tensor("0", gradient)])

    def send_on_stream(request, *, surplus=b"", truncated=False):
        with wire.Stream(stub) as stream:
            chunks = stream.begin(request, cuts=[size, 3 * size])
            stream.send(chunks[0])
            stream.end() if truncated else stream.send(chunks[1] + surplus)
            stream.finish()

    def send_in_one_message(request):
        with wire.Stream(stub) as stream:
            stream.call(request)

    calls = {
        "unary_nan": lambda: wire.call_unary(stub, create_step(create_ones(size, np.nan))),
        "unary_shape": lambda: wire.call_unary(stub, create_step(create_ones(size + 1))),
        "unary_malformed": lambda: channel.unary_unary("/optstep.v1.OptimizerService/Step")(b"\xff" * 4 * size),
        "stream_surplus": lambda: send_on_stream(create_step(create_ones(size)), surplus=b"1234"),
        "stream_truncated": lambda: send_on_stream(create_step(create_ones(size)), truncated=True),
        "stream_one_message": lambda: send_in_one_message(create_step(create_ones(size, np.nan))),
        "stream_one_message_shape": lambda: send_in_one_message(create_step(create_ones(size + 1))),
    }
    with optstep.connect(servers[0].address) as client, grpc.insecure_channel(servers[0].address) as channel:
        stub, session = OptimizerServiceStub(channel), create_session(client, size)
        for name, call in calls.items():
            with subtests.test(name), assert_no_growth(servers[:1]):
                assert get_error_reason(call) == "INVALID_ARGUMENT"
                gc.collect()  # The generated stub's own reference cycles are not under test.
