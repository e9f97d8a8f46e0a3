"""Creation of a session in a cluster.

Every client starts on the same server, the first in `rank_servers`, so only one creation is in progress at a time. A
sharded session becomes visible when its coordinator commits the creation, after every shard exists.
"""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from optstep import validation
from optstep.errors import AlreadyExists, DeadlineExceeded, NotFound, Unavailable, quote
from optstep.protocol import codec
from optstep.rpc.call import Call, ConnectionState, Operation, generate_id
from optstep.settings import Settings, ShardInfo
from optstep.sharding import reads
from optstep.sharding.deletion import remove_unfinished
from optstep.sharding.discovery import FoundSession, Lookup, ShardedSession, assemble_session, look_up_session
from optstep.sharding.fanout import clone_message, create_subcall, report_progress, run_calls, run_calls_or_raise
from optstep.sharding.round_metadata import split_round_metadata
from optstep.sharding.scatter_gather import ScatterGather
from optstep.sharding.server_set import get_server_ids, rank_servers, store_server_set
from optstep.sharding.shard_map import ShardMap
from optstep.sharding.transaction import Transaction
from optstep.tensors.layout import PARAMETER, TensorSpec
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.shard_pb2 import CoordinateRequest

# Another client's creation is aborted after this many seconds in which no server has been receiving it.
_CREATOR_TIMEOUT = 2.0
_POLL_INTERVAL = 0.05


def look_up_for_creation(call: Call, links: Sequence[ConnectionState]) -> Operation[Lookup]:
    """Return a lookup of the request's session that has nothing unfinished, and set the request's `server_ids`.

    This waits for another client's creation, or aborts it if that client has stopped.
    """
    session_id, idle_since = call.request.session_id, dict[str, float]()
    while True:
        lookup, now = (yield from look_up_session(call, links, session_id)), time.monotonic()
        if not lookup.uncommitted and not lookup.remnants:
            break
        if now > call.deadline:
            raise DeadlineExceeded(f"another client is still creating session {quote(session_id)}")
        for shards in lookup.remnants:
            yield from remove_unfinished(call, shards)
        for shards in lookup.uncommitted:
            incarnation = shards[0].info.incarnation
            if lookup.is_uploading or incarnation not in idle_since:
                idle_since = {incarnation: now}
            if now - idle_since[incarnation] > _CREATOR_TIMEOUT or _is_own_creation(call, shards[0]):
                yield from remove_unfinished(call, shards)
            else:
                yield _POLL_INTERVAL
    if not lookup.live:
        yield from store_server_set(call, lookup.identities, replace=False)
    call.request.server_ids[:] = get_server_ids(lookup.identities)
    return lookup


def _is_own_creation(call: Call, found: FoundSession) -> bool:
    """Return whether an earlier attempt of `call` created the shard `found`."""
    step_id = getattr(call.request, "step_id", None)
    return found.shard_map is not None and found.shard_map.creator.partition(".")[0] == step_id


def create_session(call: Call, links: Sequence[ConnectionState]) -> Operation[tuple[ShardedSession, bool]]:
    """Run the CreateSession `call` on `links`. Return the session, and whether this call created it."""
    request = call.request
    session_id, settings = request.session_id, codec.decode_settings(request.settings)
    specs = call.batch.layout.filter_by_role(PARAMETER)
    specs += [codec.decode_initializer(initializer, 0)[0] for initializer in request.initializers]
    while True:
        lookup = yield from look_up_for_creation(call, links)
        if lookup.live:
            session = assemble_session(lookup.live, len(links), session_id)
            if session.shard_map is None:
                return (yield from _create_unsharded(call, session.links[0]))
            is_created = _is_own_creation(call, lookup.live[0])
            if not is_created:
                _check_existing(call, session, specs, settings)
            yield from reads.refresh_description(call, session)
            return session, is_created
        call.may_have_applied = False
        # Each attempt has its own ID, so that the shards of an aborted one are never taken for those of the next.
        creator = f"{request.step_id}.{generate_id()[:8]}"
        shard_map = None if request.velocity_only else ShardMap.create(specs, len(links), settings.structure, creator)
        ranked_links = rank_servers(lookup.identities, session_id)
        # After these errors, another client has created the session or aborted this attempt.
        with contextlib.suppress(AlreadyExists, NotFound):
            if shard_map is None:
                return (yield from _create_unsharded(call, ranked_links[0]))
            validation.get_group_indices(specs, settings.groups)
            return (yield from _create_shards(call, ranked_links, shard_map, settings)), True


def _create_unsharded(call: Call, link: ConnectionState) -> Operation[tuple[ShardedSession, bool]]:
    report_progress(call, [subcall := create_subcall(call, link, call.request, call.batch, changes=True)])
    yield from run_calls_or_raise([subcall])
    info = codec.decode_info(subcall.response.session)
    return ShardedSession([link], [info.incarnation], info), subcall.response.created


def _create_shards(
    call: Call, links: Sequence[ConnectionState], shard_map: ShardMap, settings: Settings
) -> Operation[ShardedSession]:
    session_id = call.request.session_id
    subcalls = [
        create_subcall(call, links[shard], _build_shard_request(shard, call.request, shard_map, settings), batch)
        for shard, batch in enumerate(ScatterGather(shard_map, call.batch).batches)
    ]
    report_progress(call, subcalls)
    yield from run_calls_or_raise(subcalls[:1])
    for subcall in subcalls[1:]:
        subcall.timeout = max(call.deadline - time.monotonic(), 0.001)
    errors = [None, *(yield from run_calls(subcalls[1:]))]
    shards = [FoundSession.from_call(subcall) for subcall, error in zip(subcalls, errors, strict=True) if not error]
    if error := next(filter(None, errors), None):
        with contextlib.suppress(Unavailable, DeadlineExceeded):  # The next client to meet the shards removes them.
            yield from remove_unfinished(call, shards)
        raise error
    session = assemble_session(shards, len(links), session_id)
    transaction = Transaction(call, session)
    yield from transaction.coordinate(decision=CoordinateRequest.DECISION_COMMIT_CREATION, changes=True)
    if transaction.head.deleted:
        raise NotFound(f"another client has aborted the creation of session {quote(session_id)}")
    call.may_have_applied = True
    yield from transaction.resolve(range(1, len(shards)))
    return session


def _build_shard_request(
    shard: int, parent_request: pb.CreateSessionRequest, shard_map: ShardMap, settings: Settings
) -> pb.CreateSessionRequest:
    request: pb.CreateSessionRequest = clone_message(parent_request)
    request.exist_ok, request.step_id = False, shard_map.creator
    request.round = split_round_metadata(parent_request.round, shard_map, shard)
    if shard:
        request.ClearField("worker")
    shard_settings = replace(
        settings,
        groups=shard_map.get_shard_groups(shard, settings.groups),
        structure=shard_map.to_json(shard),
        shard=ShardInfo(shard, shard_map.shard_count),
    )
    request.settings.CopyFrom(codec.encode_settings(shard_settings))
    codec.set_durable(request.settings, codec.get_optional_field(parent_request.settings, "durable"))
    del request.initializers[:]
    for initializer in parent_request.initializers:
        for row_range in shard_map.row_ranges[initializer.tensor.name]:
            if row_range.shard == shard:
                request.initializers.append(initializer)
                if shape := (shard_initializer := request.initializers[-1]).tensor.shape:
                    shard_initializer.skip += row_range.start * math.prod(shape[1:])
                    shape[0] = row_range.stop - row_range.start
    return request


def _check_existing(call: Call, session: ShardedSession, specs: Sequence[TensorSpec], settings: Settings) -> None:
    session_id, existing = call.request.session_id, session.info
    if not call.request.exist_ok:
        raise AlreadyExists(f"session {quote(session_id)} already exists; open it, delete it, or choose another ID")
    durable = settings.durable and existing.settings.durable  # The servers may have no data directory.
    validation.check_same_session(
        session_id, existing.parameters, existing.settings, specs, replace(settings, durable=durable)
    )
