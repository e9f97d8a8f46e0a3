"""A server refuses to start with a certificate that would fail every handshake."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

from optstep_server.rpc.authentication import Access
from tests.support import raw_calls
from tests.support.cli import get_error_line, invoke

PEM = serialization.Encoding.PEM
KEY_GENERATORS = {
    "RSA": lambda: rsa.generate_private_key(65537, 2048),
    "P-224": lambda: ec.generate_private_key(ec.SECP224R1()),
    "P-256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "P-384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "P-521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "secp256k1": lambda: ec.generate_private_key(ec.SECP256K1()),
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
    "Ed448": ed448.Ed448PrivateKey.generate,
}
VALID, EXPIRED, FUTURE = (-1, 1), (-2, -1), (1, 2)  # Validity periods, in days from now.


def create_certificate(name, validity=VALID, *, issuer=None, key_type="P-256"):
    """The PEM of a certificate and of its key. Whatever its issuer name, it is signed with its own key."""
    key = KEY_GENERATORS[key_type]()
    names = (x509.Name.from_rfc4514_string(f"CN={common_name}") for common_name in (issuer or name, name))
    start, end = (datetime.now(UTC) + timedelta(days) for days in validity)
    certificate = (
        x509.CertificateBuilder(*names, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(end)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, None if key_type.startswith("Ed") else hashes.SHA256())
    )
    key_pem = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(PEM), key_pem


def write_files(directory, *contents):
    """The paths of the certificate, the key and, if given, the client authority."""
    paths = [directory / name for name in ("tls.crt", "tls.key", "clients.crt")[: len(contents)]]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return paths


@pytest.fixture(autouse=True)
def forbid_server_start(monkeypatch):
    """`optstep serve` runs in this process, so fail the test if it accepts the certificate."""
    module = importlib.import_module("optstep_server.cli.serve")
    monkeypatch.setattr(module, "run_server", lambda *_, **__: pytest.fail("the certificate was accepted"))


def get_start_error(paths):
    flags = (f"--tls-{name}={path}" for name, path in zip(("cert", "key", "client-ca"), paths, strict=False))
    return get_error_line(invoke("serve", "--scratch", "--listen=:0", *flags))


def can_complete_handshake(server_credentials, certificate):
    server = grpc.server(ThreadPoolExecutor(1))
    try:
        port = server.add_secure_port("localhost:0", server_credentials)
    except RuntimeError:
        return False
    server.start()
    with raw_calls.connect(f"localhost:{port}", grpc.ssl_channel_credentials(certificate)) as channel:
        code = raw_calls.get_final_status(lambda: raw_calls.check_health(channel))
    server.stop(None).wait()
    return code == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("key_type", ["RSA", "P-256", "P-384"])
def test_certificate_supported_key_type_completes_handshake(tmp_path, key_type):
    certificate, key = create_certificate("server", key_type=key_type)
    assert can_complete_handshake(
        Access(None, *write_files(tmp_path, certificate, key)).load_credentials(), certificate
    )


@pytest.mark.parametrize("key_type", ["Ed25519", "Ed448", "P-224", "P-521", "secp256k1"])
def test_certificate_key_type_unusable_by_grpc_is_rejected_by_name(tmp_path, key_type):
    certificate, key = create_certificate("server", key_type=key_type)
    assert not can_complete_handshake(grpc.ssl_server_credentials([(key, certificate)]), certificate)
    error = get_start_error(write_files(tmp_path, certificate, key))
    assert "tls.crt" in error
    assert f"{key_type}, which gRPC cannot use" in error


@pytest.mark.parametrize(("validity", "cause"), [(EXPIRED, "expired at 2"), (FUTURE, "is not valid before 2")])
def test_certificate_outside_validity_period_is_rejected_by_name(tmp_path, validity, cause):
    error = get_start_error(write_files(tmp_path, *create_certificate("server", validity)))
    assert all(text in error for text in ("CN=server", "tls.crt", cause))


def test_certificate_expired_issuer_is_rejected_by_name(tmp_path):
    certificate, key = create_certificate("server", issuer="intermediate")
    error = get_start_error(write_files(tmp_path, certificate + create_certificate("intermediate", EXPIRED)[0], key))
    assert all(text in error for text in ("CN=intermediate", "expired at"))


def test_client_ca_all_expired_is_rejected_by_name(tmp_path):
    authority = create_certificate("old", EXPIRED)[0]
    error = get_start_error(write_files(tmp_path, *create_certificate("server"), authority))
    assert all(text in error for text in ("CN=old", "--tls-client-ca", "expired at"))


def test_certificate_bundles_with_unused_expired_entry_are_accepted(tmp_path):
    (certificate, key), expired = create_certificate("server"), create_certificate("old", EXPIRED)[0]
    paths = write_files(tmp_path, certificate + expired, key, expired + create_certificate("new")[0])
    assert isinstance(Access(None, *paths).load_credentials(), grpc.ServerCredentials)
