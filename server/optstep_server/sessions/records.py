"""The records of a commit log: one type for each way in which a session changes.

A record is a prepared change: it has been validated and computed, so `SessionState.apply` does not reject it. `encode`
returns the metadata and payload that the journal stores. The metadata keys are part of the storage format.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from optstep.settings import CONFIGURABLE_SETTINGS, Settings, StepSummary
from optstep.tensors.layout import EMPTY_TENSORS, PackedTensors
from optstep_server.engine.contributions import Contribution
from optstep_server.engine.gradient_accumulator import GradientAccumulator
from optstep_server.engine.pending_update import PendingUpdate
from optstep_server.engine.step_options import StepOptions
from optstep_server.sessions.history import Assignment
from optstep_server.sessions.membership import Worker
from optstep_server.storage.record_format import EncodedRecord

if TYPE_CHECKING:
    from optstep_server.sessions.state import SessionState


class UpdateRecord(NamedTuple):
    """A step or an assignment, which creates the next version.

    Attributes:
        step_digests: The hashed step ID of each call that the update includes.
        unchanged_indices: The tensors to which an assignment gives the values that they already have.
        summary: None for an assignment, and for a step in a format 1 journal.
    """

    update: PendingUpdate
    step_digests: Sequence[bytes]
    closes_round: bool
    assignment: Assignment | None
    unchanged_indices: list[int]
    summary: StepSummary | None

    def encode(self) -> EncodedRecord:
        metadata: dict[str, Any] = {
            "kind": "change",
            "marks": [digest.hex() for digest in self.step_digests],
            "rows": [[*key, *coefficients] for key, coefficients in self.update.coefficient_rows.items()],
            "closes": self.closes_round,
        }
        if self.assignment:
            metadata["assignment"] = self.assignment._asdict()
        if self.summary:
            metadata["summary"] = self.summary
        return metadata, self.update.request


class PushRecord(NamedTuple):
    """A push that is added to the open round, and acknowledged before the round closes."""

    request: PackedTensors
    weight: float
    scale: float
    step_options: StepOptions
    step_digest: bytes
    contribution: Contribution
    commit_to_accumulator: Callable[[], None]

    def encode(self) -> EncodedRecord:
        metadata = {"kind": "push", "mark": self.step_digest.hex(), "weight": self.weight, "scale": self.scale}
        return {**metadata, "contribution": self.contribution, **self.step_options.to_json()}, self.request


class JoinRecord(NamedTuple):
    worker: Worker

    def encode(self) -> EncodedRecord:
        return {"kind": "join", "worker": self.worker}, EMPTY_TENSORS


class LeaveRecord(NamedTuple):
    worker: Worker

    def encode(self) -> EncodedRecord:
        return {"kind": "leave", "worker": self.worker}, EMPTY_TENSORS


class RegroupRecord(NamedTuple):
    """An assignment that also changes the groups. `new_state` is the session after it."""

    new_state: SessionState
    request: PackedTensors
    step_digest: bytes
    assignment: Assignment

    def encode(self) -> EncodedRecord:
        metadata = {"kind": "regroup", "mark": self.step_digest.hex(), "assignment": self.assignment._asdict()}
        return {**metadata, "settings": self.new_state.settings.to_json()}, self.request


class ConfigureRecord(NamedTuple):
    """A change of settings, which makes no version. `accumulator` is the session's after it."""

    settings: Settings
    step_digest: bytes
    accumulator: GradientAccumulator | None

    def encode(self) -> EncodedRecord:
        values = Settings(**{name: getattr(self.settings, name) for name in CONFIGURABLE_SETTINGS}).to_json()
        return {"kind": "configure", "mark": self.step_digest.hex(), "settings": values}, EMPTY_TENSORS


class TtlRecord(NamedTuple):
    ttl: float

    def encode(self) -> EncodedRecord:
        return {"kind": "ttl", "ttl": self.ttl}, EMPTY_TENSORS


class EpochRecord(NamedTuple):
    """Precedes a server's first change to a session that it has loaded."""

    epoch_id: int

    def encode(self) -> EncodedRecord:
        return {"kind": "epoch", "id": self.epoch_id}, EMPTY_TENSORS


class DiscardRoundRecord:
    """Discards the open round. Only format 1 wrote it, when the step of a full buffer failed."""


type Record = (
    UpdateRecord | PushRecord | JoinRecord | LeaveRecord | RegroupRecord | ConfigureRecord | TtlRecord | EpochRecord
)
