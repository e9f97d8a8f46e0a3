"""Clients detect a hung server, and never mistake a healthy one for it."""

import asyncio
import contextlib
import ctypes
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

import optstep
from benchmarks.harness.network import build_sandbox_prefix
from optstep.rpc.endpoint import Endpoint
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1 import session_pb2
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from tests.support.documents import ROOT
from tests.support.polling import wait_until
from tests.support.servers import build_environment
from tests.support.skips import skip_unless_installed

# Longer than failure detection takes, and than the four pings after which a server closes the connection.
SILENCE_SECONDS = 28
GIL_HOLDING_SERVER = f"""
import ctypes, signal, optstep_server.cli
signal.signal(signal.SIGUSR1, lambda *_: ctypes.PyDLL(None).sleep({SILENCE_SECONDS}))
optstep_server.cli.main()
"""


def get_peer_addresses(server):
    return {connection.raddr for connection in psutil.Process(server.process.pid).net_connections() if connection.raddr}


@skip_unless_installed("unshare", "ip", "mount")
@pytest.mark.slow
def test_call_server_hangs_or_name_moves_reaches_replacement_within_20_seconds():
    environment = {name: value for name, value in build_environment().items() if not name.lower().endswith("_proxy")}
    command = [*build_sandbox_prefix(), sys.executable, "-m", "tests.server.rpc.failover"]
    recovery_seconds = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    assert len(recovery_seconds) == 5
    assert all(isinstance(seconds, float) and seconds < 20 for seconds in recovery_seconds.values()), recovery_seconds


@pytest.mark.slow
def test_client_pings_long_call_stay_within_5_second_limit():
    """Deployed servers have these options, so they are hard-coded here."""
    options = [("grpc.keepalive_permit_without_calls", 1), ("grpc.http2.min_ping_interval_without_data_ms", 5000)]
    handler = grpc.unary_unary_rpc_method_handler(lambda request, _: time.sleep(SILENCE_SECONDS) or request)
    service = grpc.method_handlers_generic_handler("test", {"Wait": handler})
    server = grpc.server(ThreadPoolExecutor(1), [service], options=options)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with Endpoint(f"127.0.0.1:{port}", None, None, None, insecure=False).create_channel(grpc) as channel:
            assert channel.unary_unary("/test/Wait")(b"reply") == b"reply"
    finally:
        server.stop(None).wait()


@pytest.mark.slow
def test_barrier_wait_both_sides_hold_gil_keeps_connections(start_server):
    server = start_server(command=[sys.executable, "-c", GIL_HOLDING_SERVER])
    # A client that pings nearly as often as the protocol allows, and so more often than any optstep client.
    options = [
        ("grpc.keepalive_time_ms", 5200),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.enable_http_proxy", 0),
    ]
    with server.connect() as client, grpc.insecure_channel(server.address, options) as channel:
        session = client.create_session("barrier", 1.0, optstep.SGD(0.5), aggregation=optstep.Sync(3))
        request = pb.StepRequest(session_id="barrier", worker=session_pb2.Worker(name="raw"))
        raw_step = OptimizerServiceStub(channel).Step.future(request)
        python_step = client.session("barrier").submit(1.0)
        wait_until(lambda: session.info().round_pushes >= 2)
        expected_peers = get_peer_addresses(server)
        server.process.send_signal(signal.SIGUSR1)
        ctypes.PyDLL(None).sleep(SILENCE_SECONDS)
        assert session.step(1.0) == python_step.result()
        assert raw_step.result().outcome.version == 1
        assert get_peer_addresses(server) == expected_peers


@contextlib.contextmanager
def open_slow_tunnel(target_address, bytes_per_second):
    """Yields the address of a rate-limited TCP proxy. As in an SSH tunnel, its socket buffers hold megabytes."""

    def forward(source, sink):
        with contextlib.suppress(OSError), source:
            while data := source.recv(16_384):
                sink.sendall(data)
                time.sleep(len(data) / bytes_per_second)
            sink.shutdown(socket.SHUT_RDWR)

    def accept_connections():
        with contextlib.suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(tuple(target_address.split(":")))
                for source, sink in (pair, pair[::-1]):
                    threading.Thread(target=forward, args=(source, sink), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_large_transfer_slow_link_completes_once(server, client, session_id):
    ones = np.ones(1_500_000, np.float32)
    session = client.create_session(session_id, ones, optstep.SGD(0.25))

    def call_blocking(method, *arguments):
        with optstep.connect(address, timeout=150) as remote_client:
            return getattr(remote_client.session(session_id), method)(*arguments)

    async def step_asyncio():
        async with optstep.aio.connect(address, timeout=150) as remote_client:
            return await (await remote_client.session(session_id)).step(ones)

    with open_slow_tunnel(server.address, 150_000) as address, ThreadPoolExecutor(3) as pool:
        push = pool.submit(call_blocking, "push", ones)
        pull, step = pool.submit(call_blocking, "pull"), pool.submit(asyncio.run, step_asyncio())
        push.result()
        assert pull.result().shape == step.result().shape == ones.shape
    np.testing.assert_array_equal(session.pull(), 0.5)


@pytest.mark.slow
def test_large_call_repeated_hangs_are_each_detected_within_20_seconds(start_server):
    server, ones = start_server(), np.ones(100_000)
    with server.connect() as client, ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            client.gradient_step(ones, ones, 0.5)
            previous_peers = get_peer_addresses(server)
            server.process.send_signal(signal.SIGSTOP)
            try:
                call = pool.submit(client.gradient_step, ones, ones, 0.5)
                time.sleep(20)
                open_addresses = {connection.laddr for connection in psutil.Process().net_connections()}
            finally:
                server.process.send_signal(signal.SIGCONT)
            np.testing.assert_array_equal(call.result(), 0.5)
            assert previous_peers
            assert not {port for _, port in previous_peers} <= {address.port for address in open_addresses if address}
