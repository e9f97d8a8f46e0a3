"""Identifies the user that owns the client end of a loopback TCP connection, through Linux's sock_diag(7)."""

import errno
import functools
import ipaddress
import os
import socket
import struct
from urllib.parse import unquote

import psutil

from optstep.errors import Unavailable

type SocketAddress = tuple[bytes, int]  # A packed IPv4 or IPv6 address, and a port.

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _NLMSG_ERROR = 4, 20, 1, 2
_TCP_ESTABLISHED = 1
_ALL_STATES, _NO_COOKIE, _LOOPBACK_INTERFACE_INDEX = 2**32 - 1, 2**64 - 1, 1
# struct nlmsghdr, then struct inet_diag_req_v2. Ports and addresses are in network byte order.
_REQUEST = struct.Struct("=IHH8x BB2xI HH16s16sIQ")
# The type in struct nlmsghdr, then either a negative errno, or the state, UID and inode in struct inet_diag_msg.
_REPLY_HEADER = struct.Struct("=4xH10x i")
_REPLY = struct.Struct("=16x xB62x II")


class PeerLookup:
    """Looks up the peers of the sockets on which this process listens at `port`.

    A lookup is one hash table access in the kernel. No result is cached, because another user can reuse a peer's port.
    """

    def __init__(self, port: int) -> None:
        self._listeners = [
            (_pack_host(connection.laddr[0]), port)
            for connection in psutil.Process().net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr[1] == port
        ]
        try:
            self._netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
            # A kernel without TCP socket diagnostics reports every socket as absent, the server's own included.
            if not any(self._query_socket(listener, (bytes(len(listener[0])), 0)) for listener in self._listeners):
                raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        except OSError as error:
            raise Unavailable(
                f"cannot identify the users of loopback connections (sock_diag: {error.strerror}): set a token "
                "(--token-file or OPTSTEP_TOKEN), or pass --insecure to serve every user of this host",
                "START_FAILED",
            ) from None

    def close(self) -> None:
        self._netlink.close()

    def find_uid(self, peer: str) -> int | None:
        """The UID that owns the socket at gRPC's `peer` URI, or None unless it is open and connected to this server."""
        if not peer.startswith(("ipv4:", "ipv6:")):  # The connection was reset before gRPC accepted it.
            return None
        host, _, port = peer.partition(":")[2].rpartition(":")
        source = _pack_host(host), int(port)
        uids: set[int | None] = set()
        # gRPC does not report which listener accepted the connection, so all matches must have the same owner.
        for listener in self._listeners:
            if len(listener[0]) == len(source[0]) and (match := self._query_socket(source, listener)):
                state, uid, inode = match
                # A closed socket has inode 0, and can report UID 0 whoever owned it.
                uids.add(uid if state == _TCP_ESTABLISHED and inode else None)
        return uids.pop() if len(uids) == 1 else None

    def _query_socket(self, source: SocketAddress, destination: SocketAddress) -> tuple[int, ...] | None:
        """The state, UID and inode of the TCP socket with these addresses, or else of a listener at `source`."""
        family = socket.AF_INET if len(source[0]) == 4 else socket.AF_INET6
        header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, family, socket.IPPROTO_TCP, _ALL_STATES
        addresses = socket.htons(source[1]), socket.htons(destination[1]), source[0], destination[0]
        self._netlink.send(_REQUEST.pack(*header, *addresses, _LOOPBACK_INTERFACE_INDEX, _NO_COOKIE))
        reply = self._netlink.recv(_REPLY.size)  # The kernel queues the reply before `send` returns.
        message_type, error_code = _REPLY_HEADER.unpack_from(reply)
        if message_type != _NLMSG_ERROR:
            return _REPLY.unpack(reply)
        if -error_code == errno.ENOENT:
            return None
        raise OSError(-error_code, os.strerror(-error_code))


@functools.lru_cache(64)
def _pack_host(host: str) -> bytes:
    """The kernel indexes a socket with an IPv4-mapped IPv6 address under the IPv4 address."""
    address = ipaddress.ip_address(unquote(host).strip("[]"))
    return (getattr(address, "ipv4_mapped", None) or address).packed
