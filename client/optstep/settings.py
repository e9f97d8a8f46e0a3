"""The description of a session: its groups, its settings, and the status that the server reports."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optstep.aggregation import Aggregation
from optstep.errors import InvalidArgument
from optstep.options import optional, validate_positive
from optstep.rules import Rule
from optstep.tensors.layout import TensorSpec

# The fields of `Settings` that can change in a live session.
CONFIGURABLE_SETTINGS = ("aggregation", "clip_norm", "clip_push_norm", "ttl")
# The start of the JSON shard map that the Python client stores in a shard's `Settings.structure`.
_SHARD_MAP_PREFIX = re.compile(r'\{"shard": (\d{1,9}), "format": \d+, "shards": (\d{1,9}),')


class Group(NamedTuple):
    """Tensors that share a rule. With no rule they are only stored.

    A nested tensor's name is its path, joined by dots. A name may also be a path that leads to several tensors, and
    `names=None` selects every tensor that is in no other group.
    """

    names: Sequence[str] | None
    rule: Rule | None


@dataclass(frozen=True)
class ShardInfo:
    """Identifies a session as one shard of a session that is divided among servers.

    Attributes:
        index: This shard's index, from 0.
        count: The number of shards, which is at least 2.
    """

    index: int
    count: int

    def __post_init__(self) -> None:
        if self.count < 2 or not 0 <= self.index < self.count:
            raise InvalidArgument(
                f"shard has index={self.index} and count={self.count}; expected count >= 2 and 0 <= index < count"
            )

    @classmethod
    def from_structure(cls, structure: str) -> ShardInfo | None:
        """Return the shard that the shard map in `structure` names, or None if there is no shard map.

        Older clients, servers and snapshots have no `Settings.shard`, and identify a shard only in this way.
        """
        if (match := _SHARD_MAP_PREFIX.match(structure)) is None:
            return None
        index, count = map(int, match.groups())
        return cls(index, count) if count > max(index, 1) else None


@dataclass(frozen=True)
class Settings:
    """The options that a session is created with.

    Attributes:
        groups: The tensors of each rule, by their full names.
        aggregation: How the pushes of many workers become steps. With None, each push is a step.
        clip_norm: The global L2 norm that each step's gradients are clipped to.
        ttl: The session is deleted after this many seconds with no step or pull.
        durable: Whether steps reach the disk before they are acknowledged.
        structure: The nesting of the tensors, as JSON. In a shard, it is the shard map, which contains the nesting.
        model_spec: How the tensors differ from those of the client's model, as JSON.
        shard: Set if the session is one shard of a larger session.
        clip_push_norm: The global L2 norm that each push's gradients are clipped to, before they are aggregated.
    """

    groups: tuple[Group, ...] = ()
    aggregation: Aggregation | None = None
    clip_norm: float | None = None
    ttl: float | None = None
    durable: bool = True
    structure: str = ""
    model_spec: str = ""
    shard: ShardInfo | None = None
    clip_push_norm: float | None = None

    def __post_init__(self) -> None:
        for name in ("clip_norm", "clip_push_norm", "ttl"):
            object.__setattr__(self, name, optional(validate_positive)(name, getattr(self, name)))
        if not isinstance(self.aggregation, Aggregation | None):
            raise InvalidArgument(
                f"aggregation must be Sync, Elastic, Async, Buffered or None, not {self.aggregation!r:.120}"
            )

    @property
    def other_shard_count(self) -> int:
        """The number of shards besides this one, or 0 if the session is not a shard."""
        return self.shard.count - 1 if self.shard else 0

    def to_json(self) -> dict[str, Any]:
        """Return the form that snapshots and exports store. It omits "shard" and "clip_push_norm" if unset."""
        groups = [{"names": names, "rule": rule and rule.to_json()} for names, rule in self.groups]
        values = {**self.__dict__, "groups": groups, "aggregation": self.aggregation and self.aggregation.to_json()}
        if self.clip_push_norm is None:
            del values["clip_push_norm"]
        if shard := values.pop("shard"):
            values["shard"] = {"index": shard.index, "count": shard.count}
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Settings:
        """Return the settings for `values`, a result of `to_json`."""
        groups = tuple(
            Group(tuple(group["names"]), group["rule"] and Rule.from_json(group["rule"])) for group in values["groups"]
        )
        aggregation = values["aggregation"] and Aggregation.from_json(values["aggregation"])
        structure = values.get("structure", "")
        shard = ShardInfo(**values["shard"]) if "shard" in values else ShardInfo.from_structure(structure)
        return cls(**{**values, "groups": groups, "aggregation": aggregation, "shard": shard})


class StepSummary(NamedTuple):
    """Statistics of one step.

    Attributes:
        version: The version that the step made.
        gradient_norm: The L2 norm of its gradients: after `clip_push_norm` and a round's mean, and before `clip_norm`.
        contributors: Up to 100 of the workers whose gradients are in the step, sorted by name.
        push_count: The number of pushes in the step. An abstention is not one.
        metrics: The weighted mean of each of the pushes' `metrics`, over the pushes that had it.
    """

    version: int
    gradient_norm: float
    contributors: tuple[str, ...]
    push_count: int
    metrics: Mapping[str, float]


class WorkerStatus(NamedTuple):
    """The liveness and progress of one worker.

    Attributes:
        name: The name that it pushes under.
        silent_seconds: The time since its last heartbeat, push or join.
        lag: The number of versions that the session has advanced since the reply to its last push or join.
        has_pushed: Whether the open `Sync` or `Elastic` round has its push.
    """

    name: str
    silent_seconds: float
    lag: int
    has_pushed: bool


@dataclass(frozen=True)
class SessionInfo:
    """A session as the server describes it. A listing leaves out `parameters`, the groups' names and the structure.

    Attributes:
        session_id: The ID that its creator chose.
        incarnation: A random ID that differs each time a session is created under `session_id`.
        version: The number of steps and assignments that have been committed.
        settings: The session's settings.
        tensor_count: The number of tensors.
        parameters: Each tensor's name, dtype and shape.
        size_bytes: The size of the parameters and state.
        velocity_only: True if `momentum_step` made the session.
        round_pushes: How many pushes the open round holds.
        waiting_for: The known workers that an open `Sync` or `Elastic` round is waiting for.
        damage: If the session's files are damaged, the cause. Only `session_id` is set besides it.
        other_shards: How many of the session's shards are not at the client's addresses.
        steps: The number of optimizer steps that produced the weights. It decreases when a checkpoint is restored.
        tensor_versions: For each of `parameters`, the version at which its value last changed.
        assigned_version: The version of the last assignment that replaced weights, or 0.
        restored_version: The version that the last restore made, or 0.
        restored_checkpoint_id: The ID of the checkpoint that a worker then restored. Empty for `Session.restore`.
        active_workers: Up to 100 workers that are known to be running.
        requested_checkpoint_ids: The ID of the checkpoint that each resuming worker waits to restore.
        load_error: In a listing, why the server cannot load the session now. Only `session_id` is set besides it.
        last_step: The latest step, or None if the session has taken none.
        workers: Up to 100 workers: an `Elastic` session's members, and otherwise those that were most recently active.
        settings_revision: The number of `configure` calls that have been committed.
        version_token: Identifies `version` together with the history that led to it. Empty unless durable.
    """

    session_id: str
    incarnation: str = ""
    version: int = 0
    settings: Settings = Settings()
    parameters: tuple[TensorSpec, ...] = ()
    tensor_count: int = 0
    size_bytes: int = 0
    velocity_only: bool = False
    round_pushes: int = 0
    waiting_for: tuple[str, ...] = ()
    damage: str = ""
    other_shards: int = 0
    steps: int = 0
    tensor_versions: tuple[int, ...] = ()
    assigned_version: int = 0
    restored_version: int = 0
    restored_checkpoint_id: str = ""
    active_workers: tuple[str, ...] = ()
    requested_checkpoint_ids: tuple[str, ...] = ()
    load_error: str = ""
    last_step: StepSummary | None = None
    workers: tuple[WorkerStatus, ...] = field(default=(), compare=False)  # It changes with time alone.
    settings_revision: int = 0
    version_token: bytes = b""
