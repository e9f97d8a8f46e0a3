"""`accept_partial`: continuing a session after one of its shards has lost changes."""

from optstep.errors import DataLoss, quote
from optstep.protocol import codec
from optstep.rpc.call import Call, Operation
from optstep.settings import SessionInfo
from optstep.sharding import reads
from optstep.sharding.discovery import ShardedSession
from optstep.sharding.fanout import run_calls, run_calls_or_raise
from optstep.sharding.shard_map import ShardMap
from optstep.sharding.transaction import Transaction
from optstep.v1.session_pb2 import Guard
from optstep.v1.shard_pb2 import CoordinateRequest

_LEASE = 2.0


def realign_shards(call: Call, session: ShardedSession) -> Operation[None]:
    """Read the description of `session`. If its shards have diverged, first give them one new version."""
    transaction, shards = Transaction(call, session, _LEASE), range(len(session.links))
    while True:
        try:
            return (yield from reads.refresh_description(call, session))
        except DataLoss as error:
            if error.reason != "SHARDS_DIVERGED":
                raise
        yield from run_calls_or_raise(info_calls := reads.build_info_calls(call, session, Guard()))
        heads = [subcall.response.head for subcall in info_calls]
        transaction.record_preemption(heads)
        yield from transaction.coordinate(intent=CoordinateRequest.INTENT_ASSIGN)
        # A shard that has lost nothing applies its prepared change here, if that has committed. The others refuse.
        yield from run_calls([transaction.build_resolve_call(shard) for shard in shards])
        yield from run_calls_or_raise(info_calls := reads.build_info_calls(call, session, Guard()))
        infos = [codec.decode_info(subcall.response.session) for subcall in info_calls]
        if any(_describe_groups(info) != _describe_groups(infos[0]) for info in infos):
            yield from transaction.abort()
            raise DataLoss(
                f"a shard of session {quote(session.info.session_id)} has lost a change of groups, so the shards have "
                "different tensors or rules; restore its data directory, or delete the session and import an export",
                "SHARDS_DIVERGED",
            )
        # A reported version can lag by the one change that is not durable yet.
        version = max(info.version for info in infos) + 2
        transaction.head.sequence = max(subcall.response.head.sequence for subcall in info_calls) + 1
        transaction.head.transaction_id = transaction.id
        # The coordinator is last, so an interrupted realignment leaves the shards diverged, and is repeated.
        for shard in reversed(shards):
            subcall = transaction.build_resolve_call(shard)
            subcall.request.realigned_version = version
            subcall.request.realigned_steps = max(info.steps for info in infos)
            yield from run_calls_or_raise([subcall])
        yield from transaction.coordinate(decision=CoordinateRequest.DECISION_ABORT)


def _describe_groups(info: SessionInfo) -> object:
    """Return the properties of a shard that a change of groups sets to the same value on every shard."""
    shard_map = ShardMap.from_settings(info.settings)
    return shard_map and shard_map.to_json(0), [rule for _, rule in info.settings.groups]
