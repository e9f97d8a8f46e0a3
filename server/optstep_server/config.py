"""A server's configuration. It can be validated without loading the kernels, which is slow."""

from dataclasses import dataclass, field
from pathlib import Path

from optstep.errors import InvalidArgument, Unavailable, quote
from optstep.protocol.address import DEFAULT_PORT, normalize_address
from optstep_server.limits import Limits
from optstep_server.rpc.authentication import Access
from optstep_server.storage.data_directory import DataDirectory
from optstep_server.system.sockets import check_address_available

DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"


@dataclass(frozen=True)
class Config:
    listen: str = DEFAULT_ADDRESS
    data_dir: Path | None = None  # None keeps sessions in memory only.
    access: Access = field(default_factory=Access)
    limits: Limits = field(default_factory=Limits)
    drain_time: float = 5.0
    health_listen: str | None = None
    metrics_listen: str | None = None
    checkpoint_interval: float | None = None  # In seconds. None writes no checkpoints.
    checkpoint_count: int = 3
    data_port: int | None = 0  # 0 selects a free port, and None disables direct connections.

    def __post_init__(self) -> None:
        self.access.check_address(normalize_address(self.listen))
        if self.checkpoint_interval and self.data_dir is None:
            raise InvalidArgument("--checkpoint-interval needs a data directory, so it cannot be used with --scratch")
        if self.metrics_listen and self.metrics_listen.startswith("unix:"):
            raise InvalidArgument(f"--metrics-listen must be HOST:PORT, not {quote(self.metrics_listen)}")

    def validate(self) -> None:
        """Raise now if a certificate, an address or the data directory would prevent the server from starting."""
        self.access.load_credentials()
        for address in filter(None, (self.listen, self.health_listen, self.metrics_listen)):
            check_address_available(normalize_address(address))
        if self.data_port and not (address := normalize_address(self.listen)).startswith("unix:"):
            host, _, grpc_port = address.rpartition(":")
            if int(grpc_port) == self.data_port:
                raise InvalidArgument(f"--data-port must differ from the port of --listen, which is {grpc_port}")
            check_address_available(f"{host}:{self.data_port}")
        if directory := self.open_data_directory():
            directory.close()

    def open_data_directory(self) -> DataDirectory | None:
        try:
            return DataDirectory(self.data_dir) if self.data_dir else None
        except OSError as error:
            raise Unavailable(
                f"cannot use the data directory {quote(self.data_dir, 500)} (--data-dir): {error.strerror}",
                "START_FAILED",
            ) from None
