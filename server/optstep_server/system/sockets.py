"""Listening sockets, and checking that an address is available for one."""

import errno
import socket
from pathlib import Path

from optstep.errors import Unavailable
from optstep.protocol.address import get_socket_path, split_host_port

_BACKLOG = 1024


def build_listen_error(address: str, error: OSError) -> Unavailable:
    cause = (error.strerror or str(error)).partition(" (while")[0]
    return Unavailable(f"cannot listen on {address}: {cause}", "START_FAILED")


def create_unix_listener(path: str) -> socket.socket | None:
    """Return a non-blocking listener that replaces any socket at `path`, or None if that cannot be bound."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        if Path(path).is_socket():
            Path(path).unlink()
        listener.bind(path)
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        return None
    listener.setblocking(False)
    return listener


def create_tcp_listeners(host: str, port: int) -> list[socket.socket]:
    """Return a non-blocking listener for each address of `host` that can be bound, all at one port. 0 is any port."""
    listeners, errors = [], []
    if host in ("0.0.0.0", "::"):  # gRPC takes either to mean every address of both families.
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    for family, *_, (ip_address, *_) in dict.fromkeys(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)):
        try:
            listener = socket.create_server(
                (ip_address, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
            )
        except OSError as error:
            errors.append(error)
            continue
        listener.setblocking(False)
        listeners.append(listener)
        port = listener.getsockname()[1]
    if not listeners:
        raise errors[0]
    return listeners


def check_address_available(address: str) -> None:
    """Raise Unavailable, with the cause, if `address` cannot be bound.

    gRPC does not report why a bind fails. It also replaces a Unix socket on which another server is listening, and
    succeeds if it binds only some of a host name's addresses.
    """
    try:
        if socket_path := get_socket_path(address):
            _check_socket_file(socket_path)
        else:
            _check_port(*split_host_port(address))
    except OSError as error:
        raise build_listen_error(address, error) from None


def _check_socket_file(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        if not path.is_socket():
            probe.bind(str(path))
            path.unlink()
        elif probe.connect_ex(str(path)) == 0:
            raise OSError(errno.EADDRINUSE, "Address already in use")


def _check_port(host: str, port: int) -> None:
    candidates, errors = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), []
    for family, *_, socket_address in candidates:
        try:
            socket.create_server(socket_address, family=family).close()
        except OSError as error:
            errors.append(error)
            # A name such as localhost may also resolve to an IPv6 address that this machine does not have.
            if error.errno == errno.EADDRINUSE or len(errors) == len(candidates):
                raise
