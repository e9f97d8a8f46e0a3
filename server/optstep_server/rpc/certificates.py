"""Loads the server's TLS files, and rejects those with which every handshake would fail.

gRPC reports an unusable file only as a failure to bind, or accepts it and then fails each connection.
"""

import ssl
from datetime import UTC, datetime
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import PublicKeyAlgorithmOID

from optstep.errors import InvalidArgument, quote
from optstep.protocol.credentials import read_pem

_SUPPORTED_KEY_TYPES = ("RSA", "ECDSA P-256", "ECDSA P-384")
_CURVE_NAMES = {f"secp{bits}r1": f"P-{bits}" for bits in (192, 224, 256, 384, 521)}
_ALGORITHM_NAMES = {
    PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5: "RSA",
    PublicKeyAlgorithmOID.RSASSA_PSS: "RSA-PSS",
    PublicKeyAlgorithmOID.ED25519: "Ed25519",
    PublicKeyAlgorithmOID.ED448: "Ed448",
    PublicKeyAlgorithmOID.DSA: "DSA",
}


def load_credentials(certificate_path: Path, key_path: Path, client_ca_path: Path | None) -> grpc.ServerCredentials:
    key_pem, chain_pem = read_pem(key_path), read_pem(certificate_path)
    source = f"{quote(certificate_path, 500)} (--tls-cert)"
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate_path, key_path, password="")
    except OSError:
        raise InvalidArgument(
            f"{source} and {quote(key_path, 500)} (--tls-key) are not a certificate and its unencrypted key"
        ) from None
    leaf, *intermediates = _parse_certificates(chain_pem, source)
    if (key_type := _get_key_type(leaf)) not in _SUPPORTED_KEY_TYPES:
        raise InvalidArgument(
            f"{source} has a key of type {key_type}, which gRPC cannot use; expected {', '.join(_SUPPORTED_KEY_TYPES)}"
        )
    _check_validity([leaf], source)
    # Clients ignore an expired cross-signature further up the chain if they trust that authority directly.
    if issuers := [certificate for certificate in intermediates if certificate.subject == leaf.issuer]:
        _check_validity(issuers, source)
    client_ca_pem = None
    if client_ca_path:
        client_ca_pem, source = read_pem(client_ca_path), f"{quote(client_ca_path, 500)} (--tls-client-ca)"
        _check_validity(_parse_certificates(client_ca_pem, source), source)
    return grpc.ssl_server_credentials([(key_pem, chain_pem)], client_ca_pem, require_client_auth=bool(client_ca_pem))


def _parse_certificates(pem: bytes, source: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(pem)
    except ValueError, x509.InvalidVersion:
        raise InvalidArgument(f"{source} holds no certificate, or a malformed one") from None


def _get_key_type(certificate: x509.Certificate) -> str:
    algorithm = certificate.public_key_algorithm_oid
    if algorithm == PublicKeyAlgorithmOID.EC_PUBLIC_KEY:
        key = certificate.public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        return f"ECDSA {_CURVE_NAMES.get(key.curve.name, key.curve.name)}"
    return _ALGORITHM_NAMES.get(algorithm, algorithm.dotted_string)


def _check_validity(alternatives: list[x509.Certificate], source: str) -> None:
    """Raise unless at least one of `alternatives` is within its validity period."""
    now = datetime.now(UTC)
    if any(certificate.not_valid_before_utc <= now <= certificate.not_valid_after_utc for certificate in alternatives):
        return
    latest = max(alternatives, key=lambda certificate: certificate.not_valid_after_utc)
    if latest.not_valid_after_utc < now:
        cause = f"expired at {latest.not_valid_after_utc:%F %T %Z}"
    else:
        cause = f"is not valid before {latest.not_valid_before_utc:%F %T %Z}"
    subject = quote(latest.subject.rfc4514_string(), 200)
    raise InvalidArgument(f"the certificate {subject} in {source} {cause}; the current time is {now:%F %T %Z}")
