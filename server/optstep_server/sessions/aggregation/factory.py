"""Selects the aggregator for a session's settings."""

from optstep.aggregation import Buffered, Elastic, Sync
from optstep_server.sessions.aggregation.base import Aggregator
from optstep_server.sessions.aggregation.buffered import BufferedAggregator
from optstep_server.sessions.aggregation.coordinated import (
    CoordinatedElasticAggregator,
    CoordinatedSynchronousAggregator,
)
from optstep_server.sessions.aggregation.elastic import ElasticAggregator
from optstep_server.sessions.aggregation.immediate import ImmediateAggregator
from optstep_server.sessions.aggregation.synchronous import SynchronousAggregator
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.state_machine import StateMachine


def create_aggregator(machine: StateMachine, context: ServerContext) -> Aggregator:
    settings = machine.state.settings
    is_coordinator = settings.shard is not None and settings.shard.index == 0
    match settings.aggregation:
        case Sync() as sync:
            return (CoordinatedSynchronousAggregator if is_coordinator else SynchronousAggregator)(
                machine, sync, context
            )
        case Elastic() as elastic:
            return (CoordinatedElasticAggregator if is_coordinator else ElasticAggregator)(machine, elastic, context)
        case Buffered() as buffered:
            return BufferedAggregator(machine, buffered)
        case _:
            return ImmediateAggregator(machine)
