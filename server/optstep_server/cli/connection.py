"""The options that select the server to which a command connects."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from optstep.client import Client
from optstep.errors import InvalidArgument, Unavailable
from optstep.protocol.address import is_local_address
from optstep.protocol.connection_failure import ConnectionFailure, classify_connection_failure
from optstep.protocol.credentials import TLS
from optstep.rpc.endpoint import Endpoint
from optstep_server.cli.flags import ADDRESSES, SECONDS, credential_file_option, environment_option, read_token
from optstep_server.config import DEFAULT_ADDRESS

_FAILURE_DESCRIPTIONS = {
    ConnectionFailure.NOT_LISTENING: "nothing is listening there",
    ConnectionFailure.HOST_NAME_MISMATCH: "its certificate names another host (see --tls-server-name)",
    ConnectionFailure.UNTRUSTED_CERTIFICATE: (
        "its certificate has expired, or no trusted authority has signed it (see --tls-ca)"
    ),
    ConnectionFailure.INVALID_CREDENTIAL_FILES: (
        "--tls-ca holds no certificate, or --tls-client-key is not the key of --tls-client-cert"
    ),
    ConnectionFailure.PLAINTEXT_SERVER: "it does not use TLS",
    ConnectionFailure.UNKNOWN_HOST: "the host name is unknown",
}


def to_connect_address(address: str) -> str:
    """Return the address at which to reach a server that listens on `address`. A wildcard host becomes loopback."""
    host, _, port = address.rpartition(":")
    return f"127.0.0.1:{port}" if host in ("0.0.0.0", "[::]") else address


@dataclass(frozen=True)
class Connection:
    addresses: tuple[str, ...]
    connect_timeout: float
    token_file: Path | None = None
    tls: TLS | None = None
    insecure: bool = False

    @property
    def address(self) -> str:
        return ",".join(self.addresses)

    def check_health(self) -> None:
        """Raise unless the standard health check reports that every server is serving. The check needs no token."""
        for address in self.addresses:
            endpoint = Endpoint(address, None, self.tls, None, insecure=False)
            # The call's deadline expires before the connection attempt does, so that the error names the flag.
            with endpoint.create_channel(grpc, self.connect_timeout + 1) as channel:
                stub: Any = health_pb2_grpc.HealthStub(channel)
                try:
                    reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=self.connect_timeout)
                except grpc.RpcError as error:
                    raise Unavailable(f"cannot reach {address}: {self._describe_failure(error)}") from None
            if reply.status != health_pb2.HealthCheckResponse.SERVING:
                raise Unavailable(f"{address} is not serving: it is stopping")

    def _describe_failure(self, error: grpc.RpcError) -> str:
        details = error.details() or ""
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return f"no answer within {self.connect_timeout:g} s (--connect-timeout)"
        if (cause := classify_connection_failure(details)) in _FAILURE_DESCRIPTIONS:
            return _FAILURE_DESCRIPTIONS[cause]
        requirement = "a client certificate that it trusts (--tls-client-cert)" if self.tls else "TLS (--tls-ca)"
        return f"{details.rpartition(': ')[2]}; does it need {requirement}?"

    def create_client(self, timeout: float | None = None) -> Client:
        """Return a client, or raise if a server is down. The client alone would wait a minute for it to start."""
        token = read_token(self.token_file)
        if token and not (self.tls or self.insecure or all(map(is_local_address, self.addresses))):
            raise InvalidArgument(
                f"the token would be sent to {self.address} unencrypted; use --tls or --tls-ca, or else --insecure"
            )
        self.check_health()
        return Client(*[Endpoint(address, token, self.tls, timeout, self.insecure) for address in self.addresses])


_CONNECTION_OPTIONS = (
    environment_option(
        "--address",
        "The server: HOST:PORT or unix:PATH. For shards, a comma-separated list of all servers.",
        fallback_variables=["OPTSTEP_LISTEN"],
        type=ADDRESSES,
        default=DEFAULT_ADDRESS,
    ),
    credential_file_option("--token-file", "A file that contains the bearer token. Or set OPTSTEP_TOKEN."),
    environment_option("--tls", "Use TLS, and trust the public certificate authorities.", is_flag=True),
    credential_file_option("--tls-ca", "Use TLS, and trust the certificate authority in this PEM file."),
    credential_file_option("--tls-client-cert", "The client certificate, for mutual TLS."),
    credential_file_option("--tls-client-key", "The client certificate's private key."),
    environment_option("--tls-server-name", "The host name to expect in the server's certificate.", metavar="NAME"),
    environment_option("--insecure", "Allow sending the token to another host without TLS.", is_flag=True),
    environment_option("--connect-timeout", "The timeout for connecting to the server.", type=SECONDS, default=3.0),
)


def with_connection(command: Callable[..., None]) -> Callable[..., None]:
    """Add the connection options to `command`. It receives them as its first argument, a `Connection`."""

    @functools.wraps(command)
    def run_command(**flags: Any) -> None:
        tls_settings = TLS(*(flags.pop(f"tls_{name}") for name in ("ca", "client_cert", "client_key", "server_name")))
        tls = tls_settings if flags.pop("tls") or tls_settings != TLS() else None
        addresses, timeout = tuple(map(to_connect_address, flags.pop("address"))), flags.pop("connect_timeout")
        command(Connection(addresses, timeout, flags.pop("token_file"), tls, flags.pop("insecure")), **flags)

    for add_option in reversed(_CONNECTION_OPTIONS):
        add_option(run_command)
    return run_command
