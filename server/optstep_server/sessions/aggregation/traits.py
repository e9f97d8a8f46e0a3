"""The properties of each kind of aggregation that the code outside this package depends on."""

from dataclasses import replace
from typing import NamedTuple

from optstep.aggregation import Buffered, Elastic, Sync
from optstep.settings import Settings


class AggregationTraits(NamedTuple):
    """What an aggregation needs from its session.

    Attributes:
        tracks_workers: Whether workers join and leave, and replies carry `omitted_version`.
        has_rounds: Whether several pushes are accumulated into one step.
        stores_open_round: Whether pushes are acknowledged before their round closes, so that snapshots and exports
            must hold the accumulator.
        has_barrier: Whether pushes wait for their round to close.
        slot_count: The fixed number of workers that a round waits for, or 0 if there is none.
    """

    tracks_workers: bool
    has_rounds: bool = False
    stores_open_round: bool = False
    has_barrier: bool = False
    slot_count: int = 0


def changes_rounds(previous: Settings, settings: Settings) -> bool:
    """Return whether a change from `previous` to `settings` affects how pushes become steps."""
    return replace(previous, ttl=settings.ttl) != settings


def get_aggregation_traits(settings: Settings) -> AggregationTraits:
    match settings.aggregation:
        case Sync() as sync:
            return AggregationTraits(tracks_workers=True, has_rounds=True, has_barrier=True, slot_count=sync.workers)
        case Elastic():
            return AggregationTraits(tracks_workers=True, has_rounds=True, has_barrier=True)
        case Buffered():
            return AggregationTraits(tracks_workers=True, has_rounds=True, stores_open_round=True)
        case aggregation:
            return AggregationTraits(tracks_workers=aggregation is not None)
