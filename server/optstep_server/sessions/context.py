"""The limits, accounts and thresholds that all sessions of a server share."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

from optstep.settings import Settings
from optstep_server.engine.schema import Schema
from optstep_server.limits import Limits, MemoryAccount
from optstep_server.sessions.deduplication import MAX_WINDOW
from optstep_server.sessions.export_limits import get_export_bytes
from optstep_server.sessions.references import ReferenceCache
from optstep_server.sessions.snapshot_policy import SnapshotPolicy
from optstep_server.sessions.state import SessionState


class StorageMetrics(Protocol):
    def record_sync(self, seconds: float) -> None:
        """Record the duration of a journal's fsync."""

    def record_snapshot(self, kind: str, seconds: float) -> None:
        """Record the duration of writing a file of this `kind`: "snapshot", "delta" or "checkpoint"."""

    def record_snapshot_failure(self, kind: str) -> None:
        """Count a failure to write a "snapshot", which includes a delta, or a "checkpoint"."""


@dataclass
class ServerContext:
    """What all sessions of one server share.

    Attributes:
        clock: The monotonic clock, in seconds, that measures how long a session has been idle, or a worker silent.
        reconnect_seconds: Added to each worker's first heartbeat timeout after a session is loaded or configured.
        max_total_step_ids: How many step IDs all sessions together keep for deduplication.
        deduplication_window: How many step IDs each session keeps. The registry derives it from `max_total_step_ids`.
    """

    limits: Limits
    metrics: StorageMetrics
    clock: Callable[[], float] = time.monotonic
    reconnect_seconds: float = 3.0
    snapshot_policy: SnapshotPolicy = field(default_factory=SnapshotPolicy)
    max_total_step_ids: int = 2_000_000
    deduplication_window: int = MAX_WINDOW

    def __post_init__(self) -> None:
        self.memory = MemoryAccount(self.limits.max_memory)
        self.reference_cache = ReferenceCache(self.memory, lambda: self.clock())
        # By session ID: the bytes by which an export or import exceeds the transfer budget, if it does.
        self.export_excess_bytes: dict[str, int] = {}
        # What background snapshots have copied. It comes out of the unreserved memory, but makes no reservation fail.
        self.snapshot_copy_bytes = 0
        self._background_tasks: set[asyncio.Task[None]] = set()

    def check_export_memory(self, session_id: str, schema: Schema, settings: Settings, added_bytes: int) -> None:
        """Raise if reserving `added_bytes` leaves too little memory to export this session, or one that fits now."""
        available_bytes = self.memory.limit - self.memory.used
        other_excesses = [
            excess
            for other_id, excess in self.export_excess_bytes.items()
            if other_id != session_id and excess <= available_bytes
        ]
        max_excess = max([get_export_bytes(schema, settings) - self.limits.transfer_budget, *other_excesses])
        if max_excess > 0:
            self.memory.check(
                added_bytes + max_excess,
                "the session, with the memory that the largest export needs past --transfer-budget,",
            )

    def record_export_size(self, state: SessionState) -> None:
        self.export_excess_bytes.pop(state.session_id, None)
        if (excess := get_export_bytes(state.store.schema, state.settings) - self.limits.transfer_budget) > 0:
            self.export_excess_bytes[state.session_id] = excess

    def start_background_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine in a task that no call's cancellation affects."""
        self._background_tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._background_tasks.discard)
