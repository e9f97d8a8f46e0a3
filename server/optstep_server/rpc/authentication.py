"""Access control: TLS, client certificates, bearer tokens and, with no credential set, the peer's user."""

import asyncio
import contextlib
import hashlib
import hmac
import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from optstep.errors import Error, InvalidArgument, Unauthenticated
from optstep.protocol import status
from optstep.protocol.address import is_local_address
from optstep_server.rpc.peers import PeerLookup

_HEALTH_PATH_PREFIX = "/grpc.health.v1.Health/"


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    certificate: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    insecure: bool = False

    def check_address(self, address: str) -> None:
        """Raise InvalidArgument if the TLS files are incomplete, or if listening on `address` would be unsafe."""
        if (self.certificate is None) != (self.key is None) or (self.client_ca and not self.certificate):
            raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
        if (
            not is_local_address(address)
            and not self.insecure
            and not (self.certificate and (self.token or self.client_ca))
        ):
            raise InvalidArgument(
                f"{address} is reachable beyond this machine, so the server needs TLS (--tls-cert and --tls-key) and a "
                "credential (--token-file or --tls-client-ca), or else --insecure"
            )

    @property
    def owner_only(self) -> bool:
        """Whether only the server's own user and root are served."""
        return not (self.token or self.client_ca or self.insecure)

    @property
    def summary(self) -> str:
        transport = "mutual TLS" if self.client_ca else "TLS" if self.certificate else "no TLS"
        return f"{transport}, {'token required' if self.token else 'no token'}"

    def load_credentials(self) -> grpc.ServerCredentials | None:
        if not self.certificate or not self.key:
            return None
        # Importing `cryptography` would slow every command, and only a server with TLS needs it.
        from optstep_server.rpc import certificates

        return certificates.load_credentials(self.certificate, self.key, self.client_ca)

    def build_interceptors(self, on_rejection: Callable[[str, Error], None]) -> list[Any]:
        """`on_rejection` is called with the method's path and the error, for each call that is rejected."""
        return [_TokenInterceptor(self.token, on_rejection)] if self.token else []

    @contextlib.contextmanager
    def restrict_socket_files(self) -> Iterator[None]:
        """If `owner_only`, Unix sockets that are bound in this block get mode 0600, whatever the process's umask.

        gRPC does not identify the peer of a Unix socket, so there the kernel enforces access through the file mode.
        """
        with contextlib.ExitStack() as stack:
            if self.owner_only:
                stack.callback(os.umask, os.umask(0o177))
            yield


def _hash_token(token: str) -> bytes:
    """Comparing digests makes the comparison time independent of the token's length."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


class _TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str, on_rejection: Callable[[str, Error], None]) -> None:
        self._digest, self._on_rejection = _hash_token(token), on_rejection

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        header = next((value for key, value in details.invocation_metadata if key == "authorization"), "")
        scheme, _, token = header.partition(" ")
        if details.method.startswith(_HEALTH_PATH_PREFIX) or (
            scheme.lower() == "bearer" and hmac.compare_digest(_hash_token(token), self._digest)
        ):
            return await continuation(details)

        async def reject_call(_: Any, context: Any) -> None:
            message = (
                "the bearer token is invalid"
                if header
                else 'the server needs a token, as "authorization: Bearer TOKEN"'
            )
            self._on_rejection(details.method, error := Unauthenticated(message))
            await context.abort(*status.to_status(error))

        # A streaming handler rejects the call before any of its messages is read.
        return grpc.stream_stream_rpc_method_handler(reject_call)


class OwnerCheck:
    """Rejects a TCP call unless the server's own user or root owns the client's socket."""

    def __init__(self, on_rejection: Callable[[str, Error], None]) -> None:
        self._on_rejection, self._server_uid = on_rejection, os.geteuid()
        self._peers: PeerLookup

    def attach(self, port: int) -> contextlib.closing[PeerLookup]:
        """Call this after the server has bound `port` and before it starts. Exit the result after it has stopped."""
        self._peers = PeerLookup(port)
        return contextlib.closing(self._peers)

    def wrap_handler(self, path: str, handler: Any) -> grpc.RpcMethodHandler[bytes, bytes]:
        """Add the check to a unary or bidirectional handler of bytes. An interceptor cannot see the peer's address."""

        # The request is read after the check, so a rejected one is never buffered, and the read fails if the connection
        # was reset and its port reused before the check.
        async def serve_unary(_: Any, context: Any) -> Any:
            await self._authorize(path, context)
            return await handler.unary_unary(await _read_request(context), context)

        async def serve_stream(requests: Any, context: Any) -> Any:
            await self._authorize(path, context)
            return await handler.stream_stream(requests, context)

        if handler.unary_unary:
            return grpc.stream_unary_rpc_method_handler(serve_unary)
        return grpc.stream_stream_rpc_method_handler(serve_stream)

    async def _authorize(self, path: str, context: Any) -> None:
        uid = self._peers.find_uid(context.peer())
        if uid in (self._server_uid, 0):
            return
        caller = "a caller that it cannot identify" if uid is None else f"uid {uid}"
        message = (
            f"the server has no credential set, so it serves only its own user (uid {self._server_uid}) and root, not "
            f"{caller}. To serve other users, start it with a token (--token-file or OPTSTEP_TOKEN) and pass that "
            "token to each client, or start it with --insecure"
        )
        self._on_rejection(path, error := Unauthenticated(message, "OTHER_USER"))
        await _abort_call(context, error)


async def _read_request(context: Any) -> Any:
    if (request := await context.read()) is grpc.aio.EOF:
        await _abort_call(context, InvalidArgument("the call has no request message", "BAD_MESSAGE"))
    return request


async def _abort_call(context: Any, error: Error) -> None:
    """Always raises. If the client has disconnected, it raises the exception that gRPC does not log."""
    try:
        await context.abort(*status.to_status(error))
    except grpc.aio.InternalError:
        raise asyncio.CancelledError from None
