"""The tensors and results that a shard keeps between the calls of a transaction. Each entry is only a cache."""

import asyncio
import contextlib
from dataclasses import dataclass

from optstep.errors import ResourceExhausted
from optstep.tensors.layout import PackedTensors
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.limits import MemoryAccount
from optstep_server.sessions.state_machine import Result

# An entry outlives the upload to the slowest shard: it expires after this time plus that of its bytes at this rate.
_MIN_LIFETIME_SECONDS, _SLOWEST_BYTES_PER_SECOND = 30.0, 5e6


@dataclass
class StagedChange:
    """One transaction's entry.

    Attributes:
        request: The tensors, until the commit. None if there is no memory for them.
        reply: The prepared reply that the client has yet to receive. None if the change has no result of its own.
        plan: The plan whose `omitted_version` the result reports.
        result: Set by the commit, if there is a `reply`.
    """

    timer: asyncio.TimerHandle
    reserved_bytes: int = 0
    request: PackedTensors | None = None
    reply: PackedTensors | None = None
    plan: ExecutionPlan | None = None
    result: Result | None = None


class StagingArea:
    """The entries of one shard, by transaction ID. Their bytes count toward --max-memory."""

    def __init__(self, memory: MemoryAccount) -> None:
        self._memory = memory
        self._entries: dict[str, StagedChange] = {}

    def add(self, transaction_id: str, request: PackedTensors, reply_bytes: int) -> StagedChange:
        self.remove(transaction_id)
        nbytes = request.layout.nbytes + reply_bytes
        lifetime = _MIN_LIFETIME_SECONDS + nbytes / _SLOWEST_BYTES_PER_SECOND
        entry = StagedChange(asyncio.get_running_loop().call_later(lifetime, self.remove, transaction_id))
        with contextlib.suppress(ResourceExhausted):
            self._memory.claim(nbytes, "a staged change")
            entry.reserved_bytes, entry.request = nbytes, request
        self._entries[transaction_id] = entry
        return entry

    def get(self, transaction_id: str) -> StagedChange | None:
        return self._entries.get(transaction_id)

    def remove(self, transaction_id: str) -> Result | None:
        """Free the entry, if there is one, and return its result."""
        if (entry := self._entries.pop(transaction_id, None)) is None:
            return None
        entry.timer.cancel()
        self._memory.used -= entry.reserved_bytes
        return entry.result

    def clear(self) -> None:
        for transaction_id in list(self._entries):
            self.remove(transaction_id)
