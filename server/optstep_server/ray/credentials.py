"""The token and certificate of one launch. They are passed by value, since nodes may have no shared file system."""

import contextlib
import re
import secrets
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from optstep.errors import InvalidArgument
from optstep.protocol.credentials import TLS, normalize_token, read_pem
from optstep.system.memory_map import create_memory_file

_SERVER_NAME = "optstep"
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?PRIVATE KEY-----", re.DOTALL)


@dataclass(frozen=True, repr=False)
class ClientCredentials:
    """The bearer token, and the CA certificate and name with which a client verifies the servers."""

    token: str
    ca: bytes | None
    server_name: str | None

    @contextlib.contextmanager
    def open_tls(self) -> Iterator[TLS]:
        with contextlib.nullcontext() if self.ca is None else _write_temporary_file(self.ca) as ca:
            yield TLS(ca, server_name=self.server_name)


@dataclass(frozen=True)
class Credentials:
    """The client credentials, and the servers' certificate and private key in PEM format."""

    client: ClientCredentials
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)

    @classmethod
    def create(cls, token: str | None, tls: TLS | None) -> Self:
        """Generate a random token if `token` is None, and a self-signed certificate if `tls` is None."""
        token = secrets.token_hex(32) if token is None else normalize_token(token)
        if tls is None:
            certificate, key = _generate_self_signed_certificate()
            return cls(ClientCredentials(token, certificate, _SERVER_NAME), certificate, key)
        if not isinstance(tls, TLS) or tls.certificate is None or tls.key is None:
            raise InvalidArgument("tls must be an optstep.TLS with the servers' certificate and key")
        # One PEM file may hold the CA, certificate and key. Strip the key, since clients write the CA to disk.
        ca = None if tls.ca is None else _PRIVATE_KEY.sub(b"", read_pem(tls.ca))
        return cls(ClientCredentials(token, ca, tls.server_name), read_pem(tls.certificate), read_pem(tls.key))

    @contextlib.contextmanager
    def open_files(self) -> Iterator[dict[str, int]]:
        """Yield a file descriptor per `optstep serve` flag. The files are in memory, so no key is written to disk."""
        with (
            create_memory_file(len(self.certificate)) as certificate_file,
            create_memory_file(len(self.key)) as key_file,
        ):
            certificate_file.write(self.certificate)
            key_file.write(self.key)
            yield {"--tls-cert": certificate_file.fileno(), "--tls-key": key_file.fileno()}


@contextlib.contextmanager
def _write_temporary_file(pem: bytes) -> Iterator[Path]:
    """Yield the path of a temporary file that contains `pem` and is readable only by this user."""
    with tempfile.NamedTemporaryFile(buffering=0, prefix="optstep-", suffix=".pem") as file:
        file.write(pem)
        yield Path(file.name)


def _generate_self_signed_certificate() -> tuple[bytes, bytes]:
    """Return a certificate and its key. It is valid for 100 years, since the key is discarded when the launch ends."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={_SERVER_NAME}")
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # Allow for clock skew between nodes.
        .not_valid_after(now + timedelta(days=36_500))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(_SERVER_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    unencrypted_key = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), unencrypted_key
