"""The classifier, on the texts that the installed gRPC produces, so that a change of wording fails here."""

import socket

import grpc
import pytest

from optstep.protocol.connection_failure import ConnectionFailure, classify_connection_failure


def classify_call(address, credentials=None):
    options = [("grpc.enable_http_proxy", 0)]
    channel = (
        grpc.secure_channel(address, credentials, options) if credentials else grpc.insecure_channel(address, options)
    )
    with channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/service/method")(b"", timeout=30)
    return classify_connection_failure(caught.value.details())


def test_classify_closed_port_is_not_listening():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert classify_call(f"127.0.0.1:{unused.getsockname()[1]}") is ConnectionFailure.NOT_LISTENING


def test_classify_missing_socket_with_a_tls_word_in_its_path_is_not_listening(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert classify_call("unix:verification") is ConnectionFailure.NOT_LISTENING


def test_classify_tls_client_of_plaintext_server_is_plaintext_server(server):
    assert classify_call(server.address, grpc.ssl_channel_credentials()) is ConnectionFailure.PLAINTEXT_SERVER


def test_classify_invalid_authority_is_invalid_credential_files(server):
    credentials = grpc.ssl_channel_credentials(b"not a certificate")
    assert classify_call(server.address, credentials) is ConnectionFailure.INVALID_CREDENTIAL_FILES


def test_classify_status_from_a_server_is_none(server):
    assert classify_call(server.address) is None
