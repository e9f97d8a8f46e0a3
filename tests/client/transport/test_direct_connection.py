"""Both clients' direct connections: selection, fallback to gRPC, retries and encryption."""

import asyncio
import contextlib
import gc
import socket
import uuid

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import optstep
from optstep.rpc.endpoint import Endpoint
from tests.support.blocking_wrapper import BlockingWrapper
from tests.support.documents import make_certificates
from tests.support.polling import wait_for_transport, wait_until
from tests.support.ports import find_free_ports
from tests.support.proxy import REPLY, REQUEST, DataPortProxy, Proxy
from tests.support.server_thread import ServerThread
from tests.support.servers import ServerProcess

TOKEN = "a-secret-token"
ELEMENT_COUNT = 1_500_000  # Several chunks.


@pytest.fixture(params=["sync", "asyncio"])
def wrap_client(request):
    """Returns `factory(module)` as a blocking client, where `module` is `optstep` or `optstep.aio`."""
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:

        def wrap(factory):
            client = factory(optstep) if request.param == "sync" else BlockingWrapper(factory(optstep.aio), runner)
            stack.callback(client.close)
            return client

        yield wrap


@pytest.fixture
def connect(wrap_client):
    return lambda address, **options: wrap_client(lambda module: module.connect(address, **options))


@pytest.fixture(scope="module")
def data_port():
    return find_free_ports(1)[0]


@pytest.fixture(scope="module")
def fixed_port_server(data_port):
    with ServerProcess("--data-port", data_port) as shared:
        yield shared
        assert "Traceback" not in shared.log()


@pytest.fixture
def grpc_proxy(fixed_port_server):
    """Its clients look for the data port on `DataPortProxy.HOST`."""
    with Proxy(fixed_port_server.address, listen=(DataPortProxy.HOST, 0)) as proxy:
        yield proxy


@pytest.fixture
def session_id():
    return uuid.uuid4().hex


@pytest.fixture
def data_proxy(data_port):
    with DataPortProxy(data_port) as proxy:
        yield proxy


def create_session(client, session_id):
    return client.create_session(session_id, np.zeros(ELEMENT_COUNT, np.float32), optstep.SGD(1.0))


def create_gradient():
    return np.arange(ELEMENT_COUNT, dtype=np.float32)


def test_step_default_settings_sends_tensors_only_on_direct_connection(connect, grpc_proxy, data_proxy, session_id):
    client = connect(grpc_proxy.address)
    assert client.transport is None
    wait_for_transport(client, "socket")
    assert_array_equal(create_session(client, session_id).step(create_gradient()), -create_gradient())
    assert data_proxy.forwarded_bytes[REPLY] >= 4 * ELEMENT_COUNT
    assert sum(grpc_proxy.forwarded_bytes.values()) < 10_000


@pytest.mark.parametrize(
    ("options", "data_port", "expected_transports"),
    [
        ({}, 0, ["socket", "shared_memory"]),
        ({}, None, ["grpc", "shared_memory"]),
        ({"data_plane": False}, 0, ["grpc", "grpc"]),
    ],
)
def test_transport_on_unix_socket_follows_both_settings(
    connect, tmp_path_factory, options, data_port, expected_transports
):
    address = f"unix:{tmp_path_factory.mktemp('unix')}/s"
    with ServerThread(None, address=address, config_options={"data_port": data_port}):
        wait_for_transport(client := connect(address, **options), expected_transports[0])
        session = create_session(client, "s")
        for step_count in (1, 2):
            assert_array_equal(session.step(create_gradient()), -step_count * create_gradient())
        assert client.transport == expected_transports[1]


def test_connect_data_plane_not_boolean_raises():
    with pytest.raises(optstep.InvalidArgument, match='data_plane must be True or False, not "off"'):
        optstep.connect(data_plane="off")


def test_client_behind_proxy_does_not_bypass_it_for_a_random_data_port(connect):
    with ServerThread(None) as server, Proxy(server.address) as proxy:
        create_session(client := connect(proxy.address), "s")
        assert client.transport == "grpc"
        assert proxy.forwarded_bytes[REQUEST] >= 4 * ELEMENT_COUNT


def test_call_data_port_never_answers_uses_grpc_while_handshake_is_pending(connect, grpc_proxy, data_port):
    with socket.create_server((DataPortProxy.HOST, data_port)) as listener:
        client = connect(grpc_proxy.address)
        assert client.gradient_step(1.0, 1.0, 0.25) == 0.75
        assert client.transport == "grpc"
        with listener.accept()[0] as connection:
            assert len(connection.recv(100)) == 16
            with pytest.raises(BlockingIOError):  # The client has neither given up nor sent more.
                connection.recv(100, socket.MSG_DONTWAIT)


def test_handshake_impostor_at_data_port_receives_only_the_ticket_id(connect, grpc_proxy, data_port):
    with socket.create_server((DataPortProxy.HOST, data_port)) as listener:
        client = connect(grpc_proxy.address)
        client.list_sessions()
        with listener.accept()[0] as connection, connection.makefile("rb") as received:
            connection.sendall(bytes(32))
            assert len(received.read()) == 16
        assert client.gradient_step(1.0, 1.0, 0.25) == 0.75
        assert client.transport == "grpc"


def test_call_data_port_refuses_uses_grpc_until_the_retry_delay_has_passed(wrap_client, grpc_proxy, data_port):
    endpoint, now = Endpoint(grpc_proxy.address, None, None, None, insecure=False), 0
    endpoint.direct_policy.clock = lambda: now
    wait_for_transport(client := wrap_client(lambda module: module.Client(endpoint)), "grpc")
    wait_until(lambda: not endpoint.direct_policy.should_connect)
    with DataPortProxy(data_port) as data_proxy:
        wait_for_transport(client, "grpc")
        assert not data_proxy.forwarded_bytes[REQUEST]
        now += 60
        wait_for_transport(client, "socket")


@pytest.mark.parametrize("direction", [REQUEST, REPLY])
def test_step_direct_connection_breaks_is_retried_and_applied_once(
    connect, grpc_proxy, data_proxy, session_id, direction
):
    wait_for_transport(client := connect(grpc_proxy.address), "socket")
    # A small step has committed when its reply is dropped, and a large one is in the middle of its upload.
    for gradient in (np.ones(3, np.float32), create_gradient()):
        session = client.create_session(session_id, np.zeros_like(gradient), optstep.SGD(1.0))
        data_proxy.drop(direction)
        assert_array_equal(session.step(gradient), -gradient)
        assert session.info().version == 1
        session.delete()
        wait_for_transport(client, "socket")
    assert data_proxy.dropped[direction] == 2


def test_step_every_direct_connection_breaks_falls_back_to_grpc(connect, grpc_proxy, data_proxy, session_id):
    wait_for_transport(client := connect(grpc_proxy.address), "socket")
    session, data_proxy.rate = create_session(client, session_id), 1.0
    assert_array_equal(session.step(create_gradient()), -create_gradient())
    assert (client.transport, session.version) == ("grpc", 1)


def test_step_reply_interrupted_leaves_out_unchanged(connect, grpc_proxy, data_proxy, session_id):
    wait_for_transport(client := connect(grpc_proxy.address), "socket")
    session, gradient, out = (
        create_session(client, session_id),
        create_gradient(),
        np.full(ELEMENT_COUNT, 7, np.float32),
    )
    gradient[-1] = np.nan
    with pytest.raises(optstep.InvalidArgument, match="NaN") as raised:
        session.step(gradient, out=out)
    assert data_proxy.forwarded_bytes[REPLY] > ELEMENT_COUNT  # Part of the reply had been sent.
    assert not raised.value.may_have_applied
    assert (out == 7).all()


def test_refused_calls_close_their_connections_without_garbage_collection(connect, fixed_port_server):
    def count_connections():
        client.list_sessions()  # An asyncio client closes connections only while its loop runs.
        return psutil.Process().num_fds()

    wait_for_transport(client := connect(fixed_port_server.address), "socket")
    gc.disable()
    try:
        initial_count = count_connections()
        for _ in range(10):
            with pytest.raises(optstep.NotFound):
                client.session("missing")
        wait_until(lambda: count_connections() <= initial_count, timeout=10)
    finally:
        gc.enable()


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("pki"))


@pytest.fixture(scope="module")
def tls_server(certificate_directory):
    flags = "--tls-cert", certificate_directory / "server.crt", "--tls-key", certificate_directory / "server.key"
    with ServerProcess(*flags, "--data-port", find_free_ports(1)[0], env={"OPTSTEP_TOKEN": TOKEN}) as shared:
        yield shared


def test_step_with_tls_sends_no_plaintext(connect, tls_server, certificate_directory, session_id):
    grpc_port, marker = int(tls_server.address.rpartition(":")[2]), np.frombuffer(b"plaintext-values", np.float32)
    tls = optstep.TLS(certificate_directory / "server.crt", server_name="localhost")
    with DataPortProxy(grpc_port) as grpc_proxy, DataPortProxy(tls_server.get_data_port(), capture=True) as data_proxy:
        wait_for_transport(client := connect(grpc_proxy.address, tls=tls, token=TOKEN), "socket")
        values = np.tile(marker, 100_000)
        assert_array_equal(client.create_session(session_id, values, optstep.SGD(1.0)).step(0 * values), values)
    for captured in data_proxy.captured.values():
        assert len(captured) > values.nbytes
        assert not any(secret in captured for secret in (marker.tobytes(), session_id.encode(), TOKEN.encode()))
