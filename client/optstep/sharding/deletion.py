"""Deletion of a sharded session: the coordinator records it, the other shards are removed, and then the coordinator."""

from collections.abc import Sequence

from optstep.errors import NotFound
from optstep.rpc.call import Call, Operation
from optstep.sharding.discovery import FoundSession, ShardedSession
from optstep.sharding.fanout import create_subcall, run_calls
from optstep.sharding.transaction import Transaction
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.shard_pb2 import CoordinateRequest


def delete_shards(
    call: Call, session: ShardedSession, decision: CoordinateRequest.Decision.ValueType
) -> Operation[None]:
    """Send `decision` to the coordinator of `session`. If the session is then deleted, remove all its shards."""
    is_own_change = isinstance(call.request, pb.DeleteSessionRequest)
    directive = yield from Transaction(call, session).coordinate(decision=decision, changes=is_own_change)
    if directive.head.deleted:
        call.may_have_applied |= is_own_change
        yield from _remove_shards(call, session, range(1, len(session.links)))
        yield from _remove_shards(call, session, [0])


def remove_unfinished(call: Call, shards: Sequence[FoundSession]) -> Operation[None]:
    """Remove `shards`, an item of `Lookup.uncommitted` or `Lookup.remnants`, unless their creation commits first."""
    session = ShardedSession(
        [shard.link for shard in shards], [shard.info.incarnation for shard in shards], shards[0].info
    )
    try:
        if shards[0].shard_index:
            yield from _remove_shards(call, session, range(len(shards)))
        else:  # If a lookup saw the deletion, this also waits until it is durable.
            yield from delete_shards(call, session, CoordinateRequest.DECISION_ABORT_CREATION)
    except NotFound:
        pass  # Another client has removed them.


def _remove_shards(call: Call, session: ShardedSession, shards: Sequence[int]) -> Operation[None]:
    session_id = session.info.session_id
    requests = [
        pb.DeleteSessionRequest(session_id=session_id, incarnation=incarnation) for incarnation in session.incarnations
    ]
    for error in (
        yield from run_calls([create_subcall(call, session.links[shard], requests[shard]) for shard in shards])
    ):
        if error and not isinstance(error, NotFound):
            raise error
