"""With no credential set, a server serves only its own user and root."""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import psutil
import pytest

import optstep
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.rpc import peers
from tests.support import raw_calls
from tests.support.documents import ROOT, make_certificates
from tests.support.servers import ServerProcess, build_environment
from tests.support.skips import skip_unless_installed

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a process as another user")

OWNER_UID, OTHER_UID = 61_001, 61_002
SERVICE = pb.DESCRIPTOR.services_by_name["OptimizerService"]
PATHS = [f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods]
# Modules are imported as root, because other users may have no access to the checkout or the kernel cache.
SERVER_PROGRAM = f"""
import os, encodings.idna, optstep_server.cli, optstep_server.server
os.setuid({OWNER_UID})
optstep_server.cli.main()
"""
CLIENT_PROGRAM = """
import json, os, sys, grpc, optstep
from tests.support import raw_calls
uid, address, options, paths = json.loads(sys.argv[1])
os.setuid(uid)
result = {}
try:
    with optstep.connect(address, **options) as client:
        result["step"] = float(client.gradient_step(2.0, 1.0, 0.5))
except optstep.Unauthenticated as error:
    result |= {"reason": error.reason, "message": str(error), "may_have_applied": error.may_have_applied}
if paths:
    with raw_calls.connect(address) as channel:
        calls = [channel.stream_stream(path)(iter([b""]), timeout=60) for path in paths]
        result["codes"] = sorted({raw_calls.get_final_status(lambda: list(call)).name for call in calls})
        result["healthy"] = raw_calls.check_health(channel) == raw_calls.SERVING
print(json.dumps(result))
"""


def run_client(uid, address, paths=(), **options):
    command = [sys.executable, "-c", CLIENT_PROGRAM, json.dumps([uid, address, options, paths])]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=build_environment()))


def assert_rejected(result):
    assert (result["reason"], result["may_have_applied"]) == ("OTHER_USER", False)
    assert all(text in result["message"] for text in (f"uid {OTHER_UID}", "--token-file", "--insecure"))


def get_port(server):
    return int(server.address.rpartition(":")[2])


@pytest.fixture(scope="module")
def owned_server():
    """It listens on both 127.0.0.1 and ::1."""
    with ServerProcess(listen="localhost:0", command=[sys.executable, "-c", SERVER_PROGRAM]) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def public_directory():
    """A directory that every user can enter. The umask lets every user write to new files."""
    previous_umask = os.umask(0)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)
    os.umask(previous_umask)


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"])
@pytest.mark.slow
def test_owner_check_no_credential_serves_only_owner_and_root(owned_server, host):
    address = f"{host}:{get_port(owned_server)}"
    for uid in (OWNER_UID, 0):
        assert run_client(uid, address, PATHS) == {"step": 1.5, "codes": ["INVALID_ARGUMENT", "OK"], "healthy": True}
    result = run_client(OTHER_UID, address, PATHS)
    assert_rejected(result)
    assert (result["codes"], result["healthy"]) == (["UNAUTHENTICATED"], True)


@pytest.mark.slow
def test_owner_check_insecure_serves_other_user(start_server):
    assert run_client(OTHER_UID, start_server("--insecure").address) == {"step": 1.5}


@pytest.mark.slow
def test_owner_check_token_serves_other_user(start_server):
    server = start_server(env={"OPTSTEP_TOKEN": "s3cret"})
    assert run_client(OTHER_UID, server.address, token="s3cret") == {"step": 1.5}


@skip_unless_installed("openssl")
@pytest.mark.slow
def test_owner_check_tls_without_credential_rejects_other_user(start_server, public_directory):
    certificate_path = make_certificates(public_directory) / "server.crt"
    server = start_server("--tls-cert", certificate_path, "--tls-key", public_directory / "server.key")
    assert run_client(0, server.address, tls=str(certificate_path)) == {"step": 1.5}
    assert_rejected(run_client(OTHER_UID, server.address, tls=str(certificate_path)))


@pytest.mark.slow
def test_unix_socket_no_credential_is_private_under_any_umask(start_server, public_directory):
    server = start_server(listen=f"unix:{public_directory}/socket")
    assert {path.name: path.stat().st_mode & 0o777 for path in public_directory.iterdir()} == {
        "socket": 0o600,
        "socket.data": 0o600,
        "socket.shm": 0o600,
    }
    assert "Umask:\t0000" in Path(f"/proc/{server.process.pid}/status").read_text()
    assert run_client(0, server.address) == {"step": 1.5}
    assert_rejected(run_client(OTHER_UID, server.address))


@pytest.mark.slow
def test_unix_socket_insecure_serves_other_user(start_server, public_directory):
    server = start_server("--insecure", listen=f"unix:{public_directory}/socket")
    assert run_client(OTHER_UID, server.address) == {"step": 1.5}


def encode_delete_call(session_id):
    """The HTTP/2 bytes of a new connection with one complete DeleteSession call."""

    def encode_frame(frame_type, flags, stream_id, payload):
        return len(payload).to_bytes(3) + struct.pack(">BBI", frame_type, flags, stream_id) + payload

    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/optstep.v1.OptimizerService/DeleteSession",
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    block = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in headers.items()).encode()
    message = pb.DeleteSessionRequest(session_id=session_id).SerializeToString()
    frames = (4, 0, 0, b""), (1, 4, 1, block), (0, 1, 1, struct.pack(">BI", 0, len(message)) + message)
    return b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"".join(encode_frame(*frame) for frame in frames)


def connect_socket(uid, port, source_port=0):
    connection = socket.socket()
    os.fchown(connection.fileno(), uid, -1)
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    connection.bind(("127.0.0.1", source_port))
    connection.connect(("127.0.0.1", port))
    return connection


def reset_connection(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def receive_status(connection):
    received = b""
    while b"grpc-status" not in received:
        data = connection.recv(4096)
        assert data
        received += data
    return received


@pytest.mark.parametrize("accepted", [False, True])
@pytest.mark.parametrize("reuse_port", [False, True])
@pytest.mark.slow
def test_owner_check_peer_closed_before_call_is_read_changes_nothing(owned_server, reuse_port, accepted):
    port, process = get_port(owned_server), psutil.Process(owned_server.process.pid)
    with owned_server.connect() as client, contextlib.ExitStack() as stack:
        client.create_session("kept", 1.0, optstep.SGD())
        stack.callback(client.delete_session, "kept", missing_ok=True)
        for _ in range(10):
            connections = [connect_socket(OTHER_UID, port) for _ in range(10 * accepted)]
            for connection in connections:
                assert connection.recv(4096)  # The server's SETTINGS frame.
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            try:
                for connection in connections or [connect_socket(OTHER_UID, port) for _ in range(10)]:
                    with connection:
                        connection.sendall(encode_delete_call("kept"))
                        if reuse_port:
                            source_port = connection.getsockname()[1]
                            reset_connection(connection)
                            stack.enter_context(connect_socket(OWNER_UID, port, source_port))
            finally:
                process.resume()
            with connect_socket(OTHER_UID, port) as connection:
                connection.sendall(encode_delete_call("kept"))
                assert b"--token-file" in receive_status(connection)
            assert [info.session_id for info in client.list_sessions()] == ["kept"]

        with connect_socket(OWNER_UID, port) as connection:
            connection.sendall(encode_delete_call("kept"))
            receive_status(connection)
        assert client.list_sessions() == []


def test_owner_check_port_last_used_by_owner_rejects_other_user(owned_server):
    port = get_port(owned_server)
    with connect_socket(OWNER_UID, port) as connection:
        connection.sendall(encode_delete_call("absent"))
        assert b"--token-file" not in receive_status(connection)
        source_port = connection.getsockname()[1]
        reset_connection(connection)
    with connect_socket(OTHER_UID, port, source_port) as connection:
        connection.sendall(encode_delete_call("absent"))
        assert b"--token-file" in receive_status(connection)


def test_owner_check_unary_call_without_message_is_invalid_argument(owned_server):
    with raw_calls.connect(owned_server.address) as channel:
        call = channel.stream_unary("/optstep.v1.OptimizerService/ListSessions")
        assert raw_calls.get_final_status(lambda: call(iter([]), timeout=60)) == grpc.StatusCode.INVALID_ARGUMENT


def test_peer_lookup_closed_or_unrelated_socket_has_no_uid():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_server(("127.0.0.1", 0)) as unrelated:
        port = listener.getsockname()[1]
        with contextlib.closing(peers.PeerLookup(port)) as lookup:
            with connect_socket(OTHER_UID, port) as connection:
                source_port = connection.getsockname()[1]
                peer = f"ipv4:127.0.0.1:{source_port}"
                assert lookup.find_uid(peer) == OTHER_UID
            assert lookup.find_uid(peer) is None
            with connect_socket(0, unrelated.getsockname()[1], source_port):
                assert lookup.find_uid(peer) is None
            assert lookup.find_uid(f"ipv4:127.0.0.1:{unrelated.getsockname()[1]}") is None


def test_peer_lookup_listener_not_found_fails_start():
    with pytest.raises(optstep.Unavailable, match=r"sock_diag.*--token-file.*--insecure"):
        peers.PeerLookup(0)
