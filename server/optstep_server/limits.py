"""The server's limits, each of which has a flag."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from optstep.errors import ResourceExhausted, quote
from optstep.tensors.layout import TensorSpec
from optstep_server.system import resources

MIB = 2**20
# The largest gRPC message that the server receives. It has no flag.
MAX_MESSAGE_BYTES = 64 * MIB
# The fixed memory of Python, gRPC, the compiled kernels and the deduplication tables.
_PROCESS_OVERHEAD_BYTES = 400 * MIB


def compute_default_budgets(memory_limit: int) -> tuple[int, int]:
    """Return the default `max_memory` and `transfer_budget` of a process that may use `memory_limit` bytes."""
    available_bytes = max(memory_limit - _PROCESS_OVERHEAD_BYTES, 64 * MIB)
    return int(available_bytes * 0.65), int(available_bytes * 0.25)


def format_size(nbytes: int) -> str:
    return f"{nbytes:,} bytes" if nbytes < MIB else f"{nbytes / MIB:,.1f} MiB"


@dataclass(frozen=True)
class Limits:
    max_memory: int = field(default_factory=lambda: compute_default_budgets(resources.get_memory_limit())[0])
    transfer_budget: int = field(default_factory=lambda: compute_default_budgets(resources.get_memory_limit())[1])
    max_sessions: int = 100_000
    max_tensors: int = 100_000
    max_rank: int = 32
    max_name_length: int = 1024
    max_streams: int = 4096
    stall_timeout: float = 60.0

    def check(self, limit_name: str, value: int, description: str) -> None:
        """Raise ResourceExhausted if `value` exceeds the field `limit_name`. `description` names the value."""
        if value > (maximum := getattr(self, limit_name)):
            flag = "--" + limit_name.replace("_", "-")
            raise ResourceExhausted(
                f"{description}: {value:,} exceeds the server's limit of {maximum:,} ({flag})", limit_name.upper()
            )

    def check_name(self, name: str) -> None:
        if len(name) > self.max_name_length:
            self.check("max_name_length", len(name), f"the length of the name {quote(name, 40)}")

    def check_tensors(self, specs: Collection[TensorSpec]) -> None:
        self.check("max_tensors", len({spec.name for spec in specs}), "the number of tensors")
        for spec in specs:
            self.check_name(spec.name)
            if len(spec.shape) > self.max_rank:
                self.check("max_rank", len(spec.shape), f"the number of axes of {spec}")


class MemoryAccount:
    """The bytes reserved by sessions, out of --max-memory. A cache of unreserved memory sets `on_change` to shrink."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._used = 0
        self.on_change: Callable[[], None] = lambda: None

    @property
    def used(self) -> int:
        return self._used

    @used.setter
    def used(self, nbytes: int) -> None:
        self._used = nbytes
        self.on_change()

    def check(self, nbytes: int, description: str) -> None:
        if nbytes > self.limit - self.used:
            raise ResourceExhausted(
                f"{description} needs {format_size(nbytes)}, but the server has "
                f"{format_size(max(self.limit - self.used, 0))} left of {format_size(self.limit)} (--max-memory)",
                "MAX_MEMORY",
            )

    def claim(self, nbytes: int, description: str) -> None:
        self.check(nbytes, description)
        self.used += nbytes
