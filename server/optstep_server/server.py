"""The composition root: a server that can be started and stopped. It changes no process-wide settings."""

import contextlib
import errno

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from optstep.protocol.address import normalize_address, split_host_port
from optstep.protocol.channel_options import CHANNEL_OPTIONS, MIN_PING_INTERVAL_MS
from optstep_server.config import Config
from optstep_server.limits import MAX_MESSAGE_BYTES
from optstep_server.rpc import prometheus
from optstep_server.rpc.authentication import OwnerCheck
from optstep_server.rpc.metrics import Metrics
from optstep_server.rpc.service import SERVICE, Service
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.registry import Registry
from optstep_server.system.sockets import build_listen_error, check_address_available

_SERVER_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),
    # Without this limit, each connection keeps a buffer as large as its largest read, even while it is idle.
    ("grpc.experimental.tcp_max_read_buffer_size", 2**16),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", MIN_PING_INTERVAL_MS),
]


def _replace_port(address: str, port: int) -> str:
    return address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"


def _bind_address(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> str:
    """Return `address` with the bound port, which the system chooses if the requested port is 0."""
    check_address_available(address := normalize_address(address))
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise build_listen_error(address, OSError(errno.EADDRINUSE, "it could not be bound; is it in use?")) from None
    return _replace_port(address, port)


class Server:
    """Create, start and stop it on the same event loop. After `start`, its addresses contain the bound ports."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.address, self.health_address, self.metrics_address = (
            config.listen,
            config.health_listen,
            config.metrics_listen,
        )
        self.metrics = Metrics(method.name for method in SERVICE.methods)
        self.registry = Registry(ServerContext(config.limits, self.metrics), config.open_data_directory())
        self.service = Service(self.registry, self.metrics)
        self._health_servicer = health.aio.HealthServicer()
        self._owner_check: OwnerCheck | None = None
        if config.access.owner_only and not normalize_address(config.listen).startswith("unix:"):
            self._owner_check = OwnerCheck(self.service.record_rejected_call)
        self._grpc_server = grpc.aio.server(
            options=[*_SERVER_OPTIONS, ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)],
            interceptors=config.access.build_interceptors(self.service.record_rejected_call),
        )
        self._exit_stack = contextlib.AsyncExitStack()

    async def start(self) -> None:
        """Begin serving. The stored sessions load in the background, and a call waits only for its own."""
        self.registry.start_loading()
        if self.config.checkpoint_interval:
            self.registry.start_checkpoints(self.config.checkpoint_interval, self.config.checkpoint_count)
        handlers = self.service.build_method_handlers()
        if self._owner_check:
            for name, handler in handlers.items():
                handlers[name] = self._owner_check.wrap_handler(f"/{SERVICE.full_name}/{name}", handler)
        self._grpc_server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health_servicer, self._grpc_server)
        reflection.enable_server_reflection(
            [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc_server
        )
        await self._health_servicer.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        credentials = self.config.access.load_credentials()
        with self.config.access.restrict_socket_files():
            self.address = _bind_address(self._grpc_server, self.address, credentials)
            self.service.region_allocator.listen(self.address)
            self._exit_stack.callback(self.service.region_allocator.close)
            if (data_port := self.config.data_port) is not None:
                self.service.direct_listener.listen(self.address, data_port, requires_tls=credentials is not None)
                self._exit_stack.push_async_callback(self.service.direct_listener.close)
        if self._owner_check:
            self._exit_stack.enter_context(self._owner_check.attach(split_host_port(self.address)[1]))
        await self._grpc_server.start()
        try:
            if self.config.metrics_listen:
                self._serve_metrics(normalize_address(self.config.metrics_listen))
            if self.config.health_listen:
                await self._serve_health(self.config.health_listen)
        except BaseException:
            await self.stop()
            raise

    def _serve_metrics(self, address: str) -> None:
        self.metrics.registry.register(prometheus.GaugeCollector(self.registry, self.service))
        try:
            port = self._exit_stack.enter_context(
                prometheus.serve_metrics(self.metrics.registry, *split_host_port(address))
            )
        except OSError as error:
            raise build_listen_error(address, error) from None
        self.metrics_address = _replace_port(address, port)

    async def _serve_health(self, address: str) -> None:
        """Serve health checks without TLS: many probes lack TLS, and mutual TLS cannot exempt a single method."""
        server = grpc.aio.server(options=[*_SERVER_OPTIONS, ("grpc.max_receive_message_length", 4096)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health_servicer, server)
        self.health_address = _bind_address(server, address, None)
        await server.start()
        self._exit_stack.push_async_callback(server.stop, None)

    async def stop(self) -> None:
        """Wait up to `config.drain_time` for the calls in flight, then snapshot every session."""
        async with self._exit_stack:
            await self._health_servicer.enter_graceful_shutdown()
            self.service.drain()
            await self.registry.prepare_for_shutdown()
            await self._grpc_server.stop(self.config.drain_time)
            await self.registry.close()
