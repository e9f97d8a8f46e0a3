"""Tokens, TLS and mutual TLS, with certificates from the command in the manual."""

import contextlib
import select
import time
from pathlib import Path

import grpc
import pytest

import optstep
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.cli.connection import Connection
from optstep_server.config import Config
from optstep_server.rpc.authentication import Access
from tests.support import raw_calls
from tests.support.cli import get_error_line, get_output, invoke, open_silent_listener, spawn
from tests.support.documents import find_snippet, make_certificates
from tests.support.servers import ServerProcess
from tests.support.skips import skip_unless_installed

pytestmark = skip_unless_installed("openssl")

TOKEN = "s3cret-of-this-test"
PATHS = [
    *(f"/optstep.v1.OptimizerService/{m.name}" for m in pb.DESCRIPTOR.services_by_name["OptimizerService"].methods),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    directory = make_certificates(tmp_path_factory.mktemp("pki"))
    (directory / "token").write_text(TOKEN + "\n")
    return directory


@pytest.fixture(scope="module")
def token_server(pki):
    flags = "--tls-cert", pki / "server.crt", "--tls-key", pki / "server.key", "--token-file", pki / "token"
    with ServerProcess(*flags, "--log-level=debug") as server:
        yield server
        assert server.stop() == 0
        assert TOKEN not in server.log()
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def variables(pki, tmp_path_factory):
    """The environment of a server with mutual TLS. Its PEM files have a BOM and CRLF line endings."""
    directory = tmp_path_factory.mktemp("mutual")
    files = {"OPTSTEP_TLS_CERT": "server.crt", "OPTSTEP_TLS_KEY": "server.key", "OPTSTEP_TLS_CLIENT_CA": "client.crt"}
    for name in files.values():
        (directory / name).write_text((pki / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    return {
        "OPTSTEP_HEALTH_LISTEN": f"unix:{directory}/h",
        **{key: str(directory / name) for key, name in files.items()},
    }


@pytest.fixture(scope="module")
def mutual_tls_server(variables):
    with ServerProcess(env=variables) as server:
        yield server


def load_channel_credentials(pki, identity=None):
    pair = [(pki / f"{identity}.{suffix}").read_bytes() for suffix in ("key", "crt")] if identity else []
    return grpc.ssl_channel_credentials((pki / "server.crt").read_bytes(), *pair)


def get_status_codes(channel, header=None):
    """Return the status codes of an empty request to every method except the health check."""
    metadata = [("authorization", header)] if header else []
    calls = (channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=60) for path in PATHS)
    return {raw_calls.get_final_status(lambda call=call: list(call)) for call in calls}


@pytest.mark.parametrize(
    "header", [None, "Bearer", "Bearer wrong", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN]
)
def test_token_missing_or_invalid_rejects_all_methods_except_health(token_server, pki, header):
    with raw_calls.connect(token_server.address, load_channel_credentials(pki)) as channel:
        assert get_status_codes(channel, header) == {grpc.StatusCode.UNAUTHENTICATED}
        assert raw_calls.check_health(channel) == raw_calls.SERVING


@pytest.mark.parametrize("scheme", ["Bearer", "bearer"])
def test_token_valid_authorizes_all_methods(token_server, pki, scheme):
    with raw_calls.connect(token_server.address, load_channel_credentials(pki)) as channel:
        assert get_status_codes(channel, f"{scheme} {TOKEN}") == {grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT}


def test_token_invalid_raises_unauthenticated_and_changes_nothing(token_server, pki):
    with token_server.connect(tls=pki / "server.crt", token="wrong") as client:
        with pytest.raises(optstep.Unauthenticated, match="token is invalid") as caught:
            client.create_session("unauthorized", 1.0, optstep.SGD())
        assert not caught.value.may_have_applied
    with token_server.connect(tls=pki / "server.crt", token=TOKEN) as client:
        assert client.list_sessions() == []


def test_tls_server_plaintext_call_is_unavailable(token_server):
    with raw_calls.connect(token_server.address) as channel:
        assert get_status_codes(channel, f"Bearer {TOKEN}") == {grpc.StatusCode.UNAVAILABLE}


@pytest.mark.parametrize("identity", [None, "server"])
def test_mutual_tls_missing_or_untrusted_certificate_rejects_all_methods(mutual_tls_server, pki, identity):
    with raw_calls.connect(mutual_tls_server.address, load_channel_credentials(pki, identity)) as channel:
        assert get_status_codes(channel) == {grpc.StatusCode.UNAVAILABLE}


def test_mutual_tls_trusted_certificate_authorizes_all_methods(mutual_tls_server, pki):
    with raw_calls.connect(mutual_tls_server.address, load_channel_credentials(pki, "client")) as channel:
        assert get_status_codes(channel) == {grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT}


@pytest.mark.parametrize("separator", ["\n\ufeff", ""])
def test_tls_ca_concatenated_certificates_are_all_trusted(token_server, pki, tmp_path, separator):
    concatenated = separator.join((pki / f"{name}.crt").read_text().strip() for name in ("client", "server"))
    (tmp_path / "ca").write_text(concatenated, encoding="utf-8")
    with optstep.connect(token_server.address, tls=tmp_path / "ca", token=TOKEN) as client:
        assert client.gradient_step(2, 1, 0.5) == 1.5


def test_health_address_other_methods_are_unimplemented(mutual_tls_server, variables):
    with raw_calls.connect(variables["OPTSTEP_HEALTH_LISTEN"]) as channel:
        assert raw_calls.check_health(channel) == raw_calls.SERVING
        assert get_status_codes(channel) == {grpc.StatusCode.UNIMPLEMENTED}


def test_health_command_with_server_variables_succeeds(mutual_tls_server, variables):
    assert get_output(invoke("health", **variables)).endswith("is serving\n")


def test_health_command_reads_client_certificate_from_variables(mutual_tls_server, pki):
    variables = {
        "OPTSTEP_LISTEN": mutual_tls_server.address.replace("127.0.0.1", "0.0.0.0"),
        "OPTSTEP_TLS_CA": pki / "server.crt",
        "OPTSTEP_TLS_SERVER_NAME": "localhost",
    }
    assert "--tls-client-cert" in get_error_line(invoke("health", **variables))
    variables |= {"OPTSTEP_TLS_CLIENT_CERT": pki / "client.crt", "OPTSTEP_TLS_CLIENT_KEY": pki / "client.key"}
    assert get_output(invoke("health", **variables)).endswith("is serving\n")


def test_commands_connection_failure_prints_cause(token_server, server, pki):
    def list_sessions(*flags, **variables):
        return invoke("sessions", "list", *flags, OPTSTEP_ADDRESS=token_server.address, **variables)

    ca_flags = "--tls-ca", pki / "server.crt"
    assert get_output(list_sessions(*ca_flags, "--token-file", pki / "token")).startswith("ID")
    assert get_output(list_sessions(*ca_flags, OPTSTEP_TOKEN=TOKEN)).startswith("ID")
    assert "needs a token" in get_error_line(list_sessions(*ca_flags))
    assert "does it need TLS" in get_error_line(list_sessions())
    assert "names another host" in get_error_line(list_sessions(*ca_flags, "--tls-server-name=elsewhere"))
    assert "holds no certificate" in get_error_line(list_sessions("--tls-ca", pki / "server.key"))
    assert "does not use TLS" in get_error_line(list_sessions(*ca_flags, "--address", server.address))
    untrusted = spawn("health", "--address", token_server.address, "--tls-ca", pki / "client.crt")
    assert "no trusted authority has signed it" in get_error_line(untrusted)


@pytest.mark.parametrize(
    ("snippet_text", "fixture"), [("token=Path", "token_server"), ("optstep.TLS(", "mutual_tls_server")]
)
def test_documented_clients_connect(request, pki, capsys, snippet_text, fixture):
    port = request.getfixturevalue(fixture).address.rpartition(":")[2]
    with contextlib.chdir(pki):
        exec(find_snippet("docs/operating.md", snippet_text).replace("50051", port), names := {})
    names["client"].close()
    assert capsys.readouterr().out == "[]\n"


@pytest.mark.parametrize("listen", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "example.invalid:1"])
def test_config_non_loopback_address_requires_tls_and_credential_or_insecure(listen):
    tls = {"certificate": Path("crt"), "key": Path("key")}
    for options in ({}, tls, {"token": TOKEN}):
        with pytest.raises(optstep.InvalidArgument, match="--insecure"):
            Config(listen, access=Access(**options))
    for options in ({**tls, "token": TOKEN}, {**tls, "client_ca": Path("ca")}, {"insecure": True}):
        assert Config(listen, access=Access(**options)).listen == listen


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (("server.crt", "client.key", None), "not a certificate and its unencrypted key"),
        (("server.key", "server.crt", None), "not a certificate and its unencrypted key"),
        (("server.crt", "token", None), "not a PEM file"),
        (("server.crt", "server.key", "client.key"), "holds no certificate"),
    ],
)
def test_access_invalid_pem_file_raises_with_cause(pki, files, cause):
    with pytest.raises(optstep.InvalidArgument, match=cause):
        Access(None, *(name and pki / name for name in files)).load_credentials()


def test_token_non_loopback_without_tls_is_not_sent(pki):
    # 0.0.0.0 does not count as loopback, but a connection to it would reach this listener.
    listener, port = open_silent_listener()
    with listener:
        for connect in (optstep.connect, optstep.aio.connect):
            with pytest.raises(optstep.InvalidArgument, match="in the clear"):
                connect(f"0.0.0.0:{port}", token=TOKEN)
        with pytest.raises(optstep.InvalidArgument, match="--insecure"):
            Connection((f"0.0.0.0:{port}",), 1, pki / "token").create_client()
        assert not select.select([listener], [], [], 0)[0]


def test_loopback_call_bypasses_http_proxy(server, monkeypatch):
    proxy, port = open_silent_listener()
    for name in ("grpc_proxy", "https_proxy", "no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
    with proxy:
        for address in (server.address, server.address.replace("127.0.0.1", "localhost")):
            with optstep.connect(address) as client:
                assert client.gradient_step(1.0, 1.0, 0.5) == 0.5
            get_output(invoke("health", "--address", address))
        assert not select.select([proxy], [], [], 0)[0]

        # Control case: a default gRPC channel does use the proxy.
        with grpc.insecure_channel(server.address) as channel:
            call = channel.unary_unary("/grpc.health.v1.Health/Check").future(b"")
            assert select.select([proxy], [], [], 60)[0]
            call.cancel()


@pytest.mark.slow
def test_heartbeats_with_tls_and_token_keep_a_worker_alive(token_server, pki):
    with token_server.connect(token=TOKEN, tls=pki / "server.crt") as client:
        aggregation = optstep.Elastic(heartbeat_timeout=2)
        session = client.create_session("elastic", 0.0, optstep.SGD(), aggregation=aggregation, worker="a")
        time.sleep(5)
        assert [worker.name for worker in session.info().workers] == ["a"]
        session.delete()
