"""The state and records with which a shard takes part in atomic commit. shard.proto describes the protocol.

The metadata keys are part of the storage format.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optstep.protocol import codec
from optstep.tensors.layout import EMPTY_TENSORS, Array, Key, PackedTensors
from optstep_server.sessions.records import ConfigureRecord, PushRecord, RegroupRecord, UpdateRecord
from optstep_server.storage.record_format import EncodedRecord

# In a snapshot, the role of the arrays that hold the prepared change.
PREPARED_ROLE = "prepared"

type ChangeRecord = UpdateRecord | PushRecord | RegroupRecord | ConfigureRecord
# Receives a computed change. One server commits it, and a shard holds it as its prepared change.
type CommitFunction = Callable[[ChangeRecord], None]


class Head(NamedTuple):
    """The fields of a `ShardHead` message."""

    term: int = 0
    sequence: int = 0
    transaction_id: str = ""
    push_id: str = ""
    deleted: bool = False

    def to_json(self) -> dict[str, Any]:
        """`push_id` is not stored, because a restart loses the open Sync round."""
        return self._replace(push_id="")._asdict()


def build_format_1_head(version: int) -> Head:
    """Return the head of a shard that format 1 stored, in which the creation and each version count as a change."""
    return Head(sequence=version + 1)


class PrepareRecord(NamedTuple):
    """A change that has been computed, and that the next `DecisionRecord` applies or discards.

    Attributes:
        change: None for a push that adds nothing to its Sync round.
        roles: The roles of the change's tensors on all shards.
        is_durable: False for a push to a Sync round, which is not journaled.
    """

    transaction_id: str
    term: int
    change: ChangeRecord | None
    roles: tuple[str, ...]
    is_durable: bool = True

    @property
    def commit_id(self) -> str:
        """The name of this change in a head. It includes the term, since a delayed request can be prepared again."""
        return f"{self.transaction_id}@{self.term}"

    def is_committed_at(self, head: Head) -> bool:
        return self.commit_id == (head.transaction_id if self.is_durable else head.push_id)

    def encode(self) -> EncodedRecord:
        assert self.change
        change, payload = self.change.encode()
        metadata = {"kind": "prepare", "id": self.transaction_id, "term": self.term, "roles": self.roles}
        return {**metadata, "change": change}, payload


class DecisionRecord(NamedTuple):
    """Advances to `head`. Only commits are journaled: a recovered change that was aborted is aborted again."""

    head: Head

    def encode(self) -> EncodedRecord:
        return {"kind": "decision", "head": self.head.to_json()}, EMPTY_TENSORS


class RealignRecord(NamedTuple):
    """Accepts lost data: gives all shards one head and version, and changes no tensor."""

    head: Head
    version: int
    steps: int

    def encode(self) -> EncodedRecord:
        metadata = {"kind": "realign", "head": self.head.to_json(), "version": self.version, "steps": self.steps}
        return metadata, EMPTY_TENSORS


type ShardRecord = PrepareRecord | DecisionRecord | RealignRecord


@dataclass
class ShardState:
    """A shard's position. `prepared` is from the term of `head`, and owns the store's back buffer."""

    head: Head
    prepared: PrepareRecord | None = None

    def encode_prepared(self) -> dict[Key, Array]:
        """Return the prepared change as byte arrays, so that it adds a constant size to a snapshot's header."""
        if not self.prepared or not self.prepared.is_durable:
            return {}
        metadata, payload = self.prepared.encode()
        return {
            (PREPARED_ROLE, "metadata"): np.frombuffer(json.dumps(metadata).encode(), np.uint8),
            (PREPARED_ROLE, "layout"): np.frombuffer(codec.encode_layout(payload.layout), np.uint8),
            (PREPARED_ROLE, "payload"): payload.buffer,
        }


def decode_prepared(arrays: Mapping[str, Array]) -> EncodedRecord:
    """Return the record in `arrays`, the result of `ShardState.encode_prepared` by name."""
    layout = codec.decode_layout(arrays["layout"].tobytes())
    return json.loads(arrays["metadata"].tobytes()), PackedTensors(layout, arrays["payload"].copy())
