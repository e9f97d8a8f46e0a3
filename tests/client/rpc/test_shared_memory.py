"""Shared memory over a Unix socket."""

import asyncio
import gc
import mmap
import os
import queue
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import ml_dtypes
import numpy as np
import psutil
import pytest

import optstep
from optstep.protocol.shared_memory import get_shared_memory_socket_path
from optstep.rpc import shared_memory
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1 import tensor_pb2
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from tests.support.polling import wait_until
from tests.support.servers import ServerProcess

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

RULE = optstep.Momentum(lr=0.1)
# Element counts whose replies are copied, and whose replies are page-swapped.
SIZES = [50_000, 1_500_000]


@pytest.fixture(scope="module")
def socket_directory():
    with tempfile.TemporaryDirectory() as directory:  # A socket's path is limited to about 100 bytes.
        yield Path(directory)


@pytest.fixture(scope="module")
def unix_server(socket_directory):
    with ServerProcess(listen=f"unix:{socket_directory}/socket", data_dir=socket_directory / "data") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def unix_client(unix_server):
    with unix_server.connect() as client:
        yield client
        for info in client.list_sessions():
            client.delete_session(info.session_id)


def count_regions(server):
    return sum("memfd:optstep" in item.path for item in psutil.Process(server.process.pid).memory_maps(grouped=False))


def create_parameters(size):
    rng = np.random.default_rng(0)
    return {
        "odd": rng.standard_normal(7).astype(ml_dtypes.bfloat16),
        "mask": np.array([True, False, True]),
        "w": rng.standard_normal((size // 10, 10), np.float32),
        "deep": [rng.standard_normal(3), np.array(5)],
    }


def create_gradients(size, seed):
    rng = np.random.default_rng(seed)
    odd, w = rng.standard_normal(7).astype(ml_dtypes.bfloat16), rng.standard_normal((size // 10, 10), np.float32)
    return {"odd": odd, "mask": None, "w": w, "deep": [rng.standard_normal(3), None]}


def write_gradients(arrays, values):
    arrays["odd"][...], arrays["w"][...], arrays["deep"][0][...] = values["odd"], values["w"], values["deep"][0]


def to_bytes(tree):
    return [array.tobytes() for array in (tree["odd"], tree["mask"], tree["w"], *tree["deep"])]


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_step_over_shared_memory_matches_tcp_bitwise(unix_server, unix_client, client, session_id, size, durable):
    tcp_session = client.create_session(session_id, create_parameters(size), RULE, durable=False)
    plain_session, out_session, shared_session = (
        unix_client.create_session(name, create_parameters(size), RULE, durable=durable) for name in "abc"
    )
    out, (grads, params) = create_parameters(size), shared_session.shared_arrays()
    assert to_bytes(params) == to_bytes(create_parameters(size))
    assert params["w"].flags.aligned and params["deep"][0].flags.aligned
    results = []
    for seed in range(4):
        values, stored = create_gradients(size, seed), {"deep": [None, np.array(seed)]}
        expected = to_bytes(tcp_session.step(values, stored=stored))
        results.append((plain_session.step(values, stored=stored), expected))
        assert to_bytes(out_session.step(values, stored=stored, out=out)) == expected
        write_gradients(grads, values)
        assert shared_session.step(grads, stored=stored, out=params) is params
        assert to_bytes(params) == expected
    assert all(to_bytes(result) == expected for result, expected in results)
    assert to_bytes(plain_session.pull()) == to_bytes(shared_session.pull()) == expected
    assert count_regions(unix_server) >= 2


@pytest.mark.parametrize("size", SIZES)
def test_shared_arrays_after_rejected_step_are_unchanged_and_usable(unix_client, size):
    session = unix_client.create_session("s", np.ones(size, np.float32), RULE, durable=False)
    grads, params = session.shared_arrays()
    grads[:] = 1
    session.step(grads, out=params)
    grads[-1] = np.nan
    with pytest.raises(optstep.InvalidArgument, match="NaN"):
        session.step(grads, out=params)
    assert (params == np.float32(0.9)).all()
    grads[-1] = 1
    np.testing.assert_allclose(session.step(grads, out=params), 0.71, rtol=1e-6)


def test_shared_gradients_or_parameters_used_alone_give_same_result(unix_client):
    session = unix_client.create_session("s", [np.ones(SIZES[1], np.float32)], optstep.SGD(0.25), durable=False)
    grads, params = session.shared_arrays()
    grads[0][:] = 1
    first = session.step(grads)
    assert (first[0] == 0.75).all() and (params[0] == 1).all()
    for expected in (0.5, 0.25, 0):
        session.step([np.ones(SIZES[1], np.float32)], out=params)
        assert (params[0] == expected).all()
    session.push(grads)
    grads[0] = np.full(SIZES[1], 2, np.float32)  # No longer the shared array.
    assert (session.step(grads, out=params)[0] == -0.75).all()
    assert (first[0] == 0.75).all()


@pytest.mark.slow
def test_shared_arrays_after_server_killed_keep_values(socket_directory, start_server):
    server = start_server(listen=f"unix:{socket_directory}/killed", data_dir=socket_directory / "killed-data")
    with server.connect() as client:
        session = client.create_session("s", np.ones(SIZES[1], np.float32), RULE)
        grads, params = session.shared_arrays()
        grads[:] = 1
        session.step(grads, out=params)
        server.kill()
        assert (params == np.float32(0.9)).all()
        server.start()
        np.testing.assert_allclose(session.step(grads, out=params), 0.71, rtol=1e-6)
        assert count_regions(server) == 1
    np.testing.assert_allclose(params, 0.71, rtol=1e-6)


def test_region_after_handle_or_client_released_is_freed(unix_server, unix_client):
    wait_until(lambda: count_regions(unix_server) == 0)
    unix_client.create_session("s", np.ones(SIZES[0], np.float32), RULE)
    with unix_server.connect() as client:
        session = client.session("s")
        session.push(session.shared_arrays()[0])
        for _ in range(3):
            session.pull()
        assert count_regions(unix_server) == 2
        del session
        gc.collect()
        wait_until(lambda: count_regions(unix_server) == 1)
    wait_until(lambda: count_regions(unix_server) == 0)


@pytest.mark.slow
def test_shared_arrays_without_region_fall_back_to_chunks(socket_directory, start_server, client, session_id):
    limited_server = start_server("--transfer-budget=8000000", listen=f"unix:{socket_directory}/small")
    with limited_server.connect() as limited_client:
        for item in (limited_client, client):
            session = item.create_session(session_id, np.ones(SIZES[1], np.float32), optstep.SGD(0.25))
            grads, params = session.shared_arrays()
            grads[:] = 1
            for expected in (0.75, 0.5):
                assert (session.step(grads, out=params) == expected).all()
        assert count_regions(limited_server) == 0


def test_asyncio_step_with_shared_arrays_uses_region(unix_server, unix_client):
    async def train():
        async with optstep.aio.connect(unix_server.address) as client:
            session = await client.create_session("s", np.ones(SIZES[1], np.float32), optstep.SGD(0.25))
            grads, params = await session.shared_arrays()
            grads[:] = 1
            for _ in range(3):
                await session.step(grads, out=params)
            assert count_regions(unix_server) >= 1
            return params

    assert (asyncio.run(train()) == 0.25).all()


class RawStream:
    """A client in another language, with shared memory."""

    def __init__(self, server):
        self.channel, self.requests = grpc.insecure_channel(server.address), queue.SimpleQueue()
        self.replies = OptimizerServiceStub(self.channel).Exchange(iter(self.requests.get, None))
        self.path = get_shared_memory_socket_path(server.address)

    def call(self, **fields):
        self.requests.put(pb.ExchangeRequest(**fields))
        return next(self.replies)

    def share(self, size):
        self.ticket = self.call(share=pb.ShareRequest(size=size)).share.ticket
        return shared_memory.receive_file_descriptor(self.path, self.ticket)

    def step(self, count, **placement):
        gradient = tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_FLOAT32, shape=[count])
        step = pb.StepRequest(session_id="s", gradients=[gradient], omit_parameters=True)
        return self.call(step=step, placement=pb.Placement(**placement))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.requests.put(None)
        self.channel.close()


def test_region_shrunk_reclaimed_or_overrun_is_rejected(unix_server, unix_client):
    unix_client.create_session("s", np.ones(1024, np.float32), RULE)
    with RawStream(unix_server) as stream, RawStream(unix_server) as other:
        descriptor = stream.share(4096)
        with pytest.raises(PermissionError):
            os.ftruncate(descriptor, 0)
        os.close(descriptor)
        assert shared_memory.receive_file_descriptor(stream.path, stream.ticket) is None
        assert stream.call(share=pb.ShareRequest(size=2**62)).share.ticket == ""
        os.close(stream.share(4096))
        assert stream.step(1024).step.outcome.version == 1
        for item, placement in ((other, {}), (stream, {"request_offset": 4})):
            with pytest.raises(grpc.RpcError, match="outside this stream's shared memory"):
                item.step(1024, **placement)


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.slow
def test_step_with_concurrent_writer_commits_finite_values_that_match_journal(socket_directory, start_server, durable):
    count = 600_000
    server = start_server(listen=f"unix:{socket_directory}/raced", data_dir=socket_directory / f"raced-{durable}")
    with server.connect() as client:
        session = client.create_session("s", np.zeros(count, np.float32), RULE, durable=durable)
        done = threading.Event()

        def modify_gradient(gradient):
            while not done.is_set():
                gradient[::50_000] += 1
                gradient[count // 2 + 1] = np.nan
                gradient[count // 2 + 1] = 0

        while session.info().version < 6:
            with RawStream(server) as stream:
                descriptor = stream.share(4 * count)
                writer = threading.Thread(
                    target=modify_gradient, args=[np.frombuffer(mmap.mmap(descriptor, 0), np.float32)]
                )
                os.close(descriptor)
                done.clear()
                writer.start()
                try:
                    stream.step(count)
                except grpc.RpcError as error:
                    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
                finally:
                    done.set()
                    writer.join()
        applied, state = session.checkpoint()
        assert np.isfinite(applied).all() and np.isfinite(state["velocity"]).all() and applied.any()
        if durable:
            server.kill()
            server.start()
            assert session.pull().tobytes() == applied.tobytes()


def test_shared_arrays_in_concurrent_step_raise_conflict(client, session_id):
    session = client.create_session(session_id, np.zeros(3), optstep.SGD(1), aggregation=optstep.Sync(2))
    gradients, parameters = session.shared_arrays()
    gradients[:] = 1
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(session.step, gradients, out=parameters)
        wait_until(lambda: first.done() or client.session(session_id).info().round_pushes)
        assert not first.done()
        try:
            with pytest.raises(optstep.Conflict, match="another step is using these shared arrays"):
                session.step(gradients, out=parameters)
        finally:
            client.session(session_id).step(np.full(3, 3.0))
    assert first.result().tolist() == [-2, -2, -2]
