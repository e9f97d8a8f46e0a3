"""Server addresses: HOST:PORT and unix:PATH."""

import ipaddress
import os
from collections.abc import Sequence
from pathlib import Path

from optstep.errors import InvalidArgument, quote

DEFAULT_PORT = 50051
type StrPath = str | os.PathLike[str]


def normalize_address(address: str) -> str:
    """Return `address` as "HOST:PORT" or "unix:PATH". The port defaults to 50051, and the host to 127.0.0.1."""
    if not isinstance(address, str) or not (address := address.strip()):
        raise InvalidArgument(f'an address must be "HOST:PORT" or "unix:PATH", not {quote(address)}')
    if address.startswith("unix:"):
        return address
    if address.isdigit():
        address = f":{address}"
    host, colon, port = address.rpartition(":")
    if not colon or address.endswith("]"):
        host, port = address, str(DEFAULT_PORT)
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    if "/" in address or is_bare_ipv6 or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise InvalidArgument(f'an address must be "HOST:PORT", "[IPV6]:PORT" or "unix:PATH", not {quote(address)}')
    return f"{host or '127.0.0.1'}:{port}"


def split_host_port(address: str) -> tuple[str, int]:
    """Return the host and port of a normalized address, in the form that `socket` accepts."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_local_address(address: str) -> bool:
    """Return whether a normalized address is a Unix socket or on loopback."""
    host = address.rpartition(":")[0].strip("[]")
    if address.startswith("unix:") or host.lower() == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def get_socket_path(address: str) -> Path | None:
    """Return the file of a normalized "unix:PATH" address, or None for a TCP address."""
    return Path(address.removeprefix("unix:").removeprefix("//")) if address.startswith("unix:") else None


def split_addresses(address: str | Sequence[str]) -> Sequence[str]:
    """Split a comma-separated string. A "unix:" address is not split, because its path may contain commas."""
    if isinstance(address, list | tuple):
        return address
    return address.split(",") if isinstance(address, str) and not address.startswith("unix:") else [address]  # type: ignore[list-item]
