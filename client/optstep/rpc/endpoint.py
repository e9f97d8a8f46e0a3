"""The address, credentials and channel options of one server."""

import os
import sys
from typing import Any

import grpc

from optstep.errors import InvalidArgument, Unauthenticated, quote
from optstep.options import optional, validate_positive
from optstep.protocol.address import StrPath, get_socket_path, is_local_address, normalize_address
from optstep.protocol.channel_options import CHANNEL_OPTIONS, SlowLinkDetector, get_keepalive_options
from optstep.protocol.credentials import TLS, normalize_token, read_pem
from optstep.rpc.direct_policy import DirectPolicy


def _check_socket_permission(address: str) -> None:
    """gRPC reports EACCES as a transient connection failure, which a client would retry until its deadline."""
    if (path := get_socket_path(address)) and path.is_socket() and not os.access(path, os.W_OK, effective_ids=True):
        raise Unauthenticated(
            f"uid {os.geteuid()} has no write permission on the socket {quote(path, 500)}. To serve other users, start "
            "the server with a token (--token-file or OPTSTEP_TOKEN) or --insecure, and with a umask that grants them "
            "write permission",
            "OTHER_USER",
        )


class Endpoint:
    """One server, from validated arguments.

    Args:
        address: "HOST:PORT" or "unix:PATH".
        token: The bearer token.
        tls: True to trust the public certificate authorities, the path of a CA file, or a `TLS` record.
        timeout: Seconds for each call, or None for the default.
        insecure: Allows sending `token` without TLS to an address that is not local.
        data_plane: Allows direct connections and shared memory.
    """

    def __init__(
        self,
        address: str,
        token: str | None,
        tls: TLS | StrPath | bool | None,
        timeout: float | None,
        insecure: bool,
        data_plane: bool = True,
    ) -> None:
        self.address = normalize_address(address)
        _check_socket_permission(self.address)
        self.timeout: float | None = optional(validate_positive)("timeout", timeout)
        self.metadata = () if token is None else (("authorization", f"Bearer {normalize_token(token)}"),)
        self.options = [
            *CHANNEL_OPTIONS,
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_retries", 0),
            ("grpc.enable_http_proxy", int(not is_local_address(self.address))),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ]
        if not isinstance(data_plane, bool):
            raise InvalidArgument(f"data_plane must be True or False, not {quote(data_plane)}")
        # Windows has neither `sendmsg` nor `poll`.
        self.direct_policy = DirectPolicy(data_plane and sys.platform != "win32")
        self.slow_link_detector = SlowLinkDetector()
        self.credentials: grpc.ChannelCredentials | None = None
        if tls is None or tls is False:
            if token is not None and not is_local_address(self.address) and not insecure:
                raise InvalidArgument(
                    f"the token would be sent to {self.address} in the clear; pass tls=..., or insecure=True"
                )
            return
        tls = tls if isinstance(tls, TLS) else TLS() if tls is True else TLS(ca=tls)
        if (tls.certificate is None) != (tls.key is None):
            raise InvalidArgument("mutual TLS needs both a certificate and its key")
        ca, key, certificate = (None if path is None else read_pem(path) for path in (tls.ca, tls.key, tls.certificate))
        self.credentials = grpc.ssl_channel_credentials(ca, key, certificate)
        if tls.server_name:
            self.options.append(("grpc.ssl_target_name_override", tls.server_name))

    def load(self) -> Endpoint:
        """Return this endpoint with its credentials read, which can block."""
        return self

    def create_channel(self, api: Any, connect_timeout: float = 10.0, *, slow_link: bool = False) -> Any:
        """Return a new channel from `api`, which is `grpc` or `grpc.aio`.

        `connect_timeout` bounds each connection attempt, in seconds. The kernel accepts connections for a hung server,
        and gRPC resolves the host name again only after the attempt has failed.
        `slow_link` selects the long ping timeout.
        """
        options = [*self.options, *get_keepalive_options(slow_link)]
        options.append(("grpc.min_reconnect_backoff_ms", min(int(connect_timeout * 1000), 2**31 - 1)))
        if self.credentials is None:
            return api.insecure_channel(self.address, options)
        return api.secure_channel(self.address, self.credentials, options)
