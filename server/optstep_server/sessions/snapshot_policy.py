"""When a snapshot is written, and whether it is incremental."""

from typing import NamedTuple

from optstep.tensors.layout import ROWS, PackedTensors
from optstep_server.sessions.state import SessionState


class SnapshotPolicy(NamedTuple):
    """
    Attributes:
        journal_ratio: The journal and the incremental snapshots may take this many times the session's size.
        min_journal_bytes: They may always take this many bytes.
        tensor_overhead_bytes: Added to the session's size for each tensor, to model the fixed time of writing one.
        start_fraction: A snapshot starts at this fraction of that limit. Steps use the rest while it is written.
        max_replay_seconds: A snapshot also starts when `estimate_replay_seconds` adds up to this.
        min_incremental_bytes: A smaller session always gets a full snapshot.
        max_incremental_fraction: The incremental snapshots together stay below this fraction of the session's size.
        max_incremental_count: A full snapshot follows this many incremental ones.
        sync_interval_bytes: A snapshot is synced after each this many bytes, so that no step's fsync waits behind more.
    """

    journal_ratio: int = 4
    min_journal_bytes: int = 2**20
    tensor_overhead_bytes: int = 16_384
    start_fraction: float = 0.75
    max_replay_seconds: float = 1.0
    min_incremental_bytes: int = 2**24
    max_incremental_fraction: float = 0.25
    max_incremental_count: int = 32
    sync_interval_bytes: int = 2**22

    def get_journal_limit(self, state: SessionState) -> int:
        schema = state.store.schema
        nbytes = schema.nbytes + state.deduplication_table.nbytes + self.tensor_overhead_bytes * len(schema.tensors)
        return max(self.journal_ratio * nbytes, self.min_journal_bytes)


def estimate_replay_seconds(payload: PackedTensors) -> float:
    """Return the replay time that the journal's size limit does not bound: that of each record and of sparse rows.

    Dense tensors replay at about the speed at which they are read.
    """
    layout = payload.layout
    return 2e-4 + (4e-9 * layout.nbytes if ROWS in layout.roles else 0)
