"""How the pushes of many workers become steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from optstep.errors import InvalidArgument
from optstep.options import (
    Options,
    Validator,
    make_integer_validator,
    make_range_validator,
    optional,
    validate_non_negative,
    validate_positive,
)


@dataclass(frozen=True)
class Aggregation(Options):
    """Base class of `Sync`, `Elastic`, `Async` and `Buffered`.

    A push's staleness is the number of versions that the session has advanced since its worker last received
    parameters.
    """

    CHECKS: ClassVar[Mapping[str, Validator]] = {
        "workers": make_integer_validator(1),
        "size": make_integer_validator(1),
        "quorum": optional(make_integer_validator(1)),
        "max_staleness": optional(make_integer_validator(0)),
        "grace": validate_non_negative,
        "timeout": validate_positive,
        "staleness_exponent": validate_non_negative,
    }


@dataclass(frozen=True)
class Sync(Aggregation):
    """Synchronous rounds: each push waits for its round, which takes one step on the weighted mean gradient.

    Args:
        workers: The number of workers. A round closes once all have pushed.
        quorum: Lets a round close with only this many pushes, after `grace`. None requires all workers.
        grace: The seconds to wait for the other workers once `quorum` have pushed.
        timeout: A round fails if it has no quorum this many seconds after its first push. A new round then starts.
    """

    workers: int
    quorum: int | None = None
    grace: float = 5.0
    timeout: float = 600.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quorum is not None and self.quorum > self.workers:
            raise InvalidArgument(f"quorum ({self.quorum}) must not be above workers ({self.workers})")


@dataclass(frozen=True)
class Elastic(Aggregation):
    """Synchronous rounds among the workers that are alive. A round closes once all of them have pushed.

    A worker becomes a member when it joins or pushes, and its handle then sends heartbeats in the background.

    Args:
        min_workers: A round needs this many pushes.
        heartbeat_timeout: A worker that is silent for this many seconds expires. Its next push rejoins.
        grace: The seconds to wait for the other workers once `min_workers` have pushed. None waits until `timeout`.
        timeout: This many seconds after its first push, a round closes, or fails if it lacks `min_workers` pushes.
        max_staleness: A late push with up to this staleness joins the open round, with its gradients scaled by
            1/√(1 + staleness). A later one is not counted.
    """

    CHECKS: ClassVar[Mapping[str, Validator]] = {
        "min_workers": make_integer_validator(1),
        "heartbeat_timeout": make_range_validator("at least 0.1", lambda value: value >= 0.1),
        "grace": optional(validate_non_negative),
        "timeout": validate_positive,
        "max_staleness": make_integer_validator(0),
    }

    min_workers: int = 1
    heartbeat_timeout: float = 15.0
    grace: float | None = None
    timeout: float = 600.0
    max_staleness: int = 0


@dataclass(frozen=True)
class Async(Aggregation):
    """Each push is one step, with its gradients scaled by (1 + staleness)^−staleness_exponent.

    Args:
        max_staleness: Rejects a push whose staleness is above this. None accepts any.
        staleness_exponent: How strongly stale gradients are scaled down. 0 leaves them unscaled.
    """

    max_staleness: int | None = None
    staleness_exponent: float = 0.0


@dataclass(frozen=True)
class Buffered(Aggregation):
    """FedBuff (Nguyen et al., 2022). No push waits, and every `size` pushes make one step on

        Σ weight·(1 + staleness)^−staleness_exponent·g / Σ weight.

    Args:
        size: The number of pushes per step.
        max_staleness: Rejects a push whose staleness is above this. None accepts any.
        staleness_exponent: How strongly stale gradients are scaled down. 0 leaves them unscaled.
    """

    size: int
    max_staleness: int | None = None
    staleness_exponent: float = 0.5
