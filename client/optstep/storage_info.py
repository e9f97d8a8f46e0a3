"""What the server reports of a session's stored files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint that the server has written, with --checkpoint-interval.

    Attributes:
        number: Identifies the checkpoint within its session. A newer one has a higher number.
        version: The session's version in the checkpoint.
        steps: The session's number of optimizer steps in the checkpoint.
        created_time: When it was written, in seconds since the Unix epoch.
        size_bytes: The size of its file.
        damage: If its header is damaged or its file is truncated, the cause. All other fields but `number` are then
            None. The tensors' checksum is verified only by a restore.
    """

    number: int
    version: int | None = None
    steps: int | None = None
    created_time: float | None = None
    size_bytes: int | None = None
    damage: str = ""


@dataclass(frozen=True)
class RecoveryReport:
    """The latest state that a damaged session's files still hold.

    Attributes:
        session_id: The session's ID.
        damage: Why the session was not served. Empty if it is not damaged.
        version: The version that survives.
        steps: The number of optimizer steps at that version.
        round_pushes: The number of buffered pushes that survive.
        source: The last snapshot or checkpoint file that was read. Any intact journal records follow it.
        acknowledged_version: The last version that is known to have been acknowledged, or None if that is unknown.
        lost_record_count: How many acknowledged journal records are known to be lost, or None if that is unknown. It
            counts steps and buffered pushes, and also the server's own records, such as one after each restart.
        accepted: Whether this call made the server continue from the surviving state.
    """

    session_id: str
    damage: str
    version: int
    steps: int
    round_pushes: int = 0
    source: str = ""
    acknowledged_version: int | None = None
    lost_record_count: int | None = None
    accepted: bool = False
