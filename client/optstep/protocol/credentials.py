"""Bearer tokens and TLS files."""

from dataclasses import dataclass
from pathlib import Path

from optstep.errors import InvalidArgument, quote
from optstep.protocol.address import StrPath


def normalize_token(token: str) -> str:
    """Return a bearer token without surrounding whitespace. Error messages never include the token."""
    token = token.strip() if isinstance(token, str) else ""
    if not token or not token.isascii() or not token.isprintable() or " " in token:
        raise InvalidArgument("a token must be one non-empty line of printable ASCII characters, with no spaces")
    return token


def read_pem(path: StrPath) -> bytes:
    try:
        content = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not PEM text"
        raise InvalidArgument(f"cannot read {quote(path)}: {cause}") from None
    if "-----BEGIN " not in content:
        raise InvalidArgument(f"{quote(path)} is not a PEM file: it has no BEGIN line")
    # In concatenated files, a byte-order mark or a missing newline would hide the next certificate.
    return content.replace("-----BEGIN ", "\n-----BEGIN ").encode()


@dataclass(frozen=True)
class TLS:
    """PEM files for a TLS connection.

    Args:
        ca: The certificate authority that signed the server's certificate. None trusts the default public roots.
        certificate: The client's certificate, for mutual TLS.
        key: The private key of `certificate`.
        server_name: The name in the server's certificate, if that is not the host in the address.
    """

    ca: StrPath | None = None
    certificate: StrPath | None = None
    key: StrPath | None = None
    server_name: str | None = None
