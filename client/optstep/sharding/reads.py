"""Reads of a sharded session, each at one version."""

import contextlib
import json
import math
from collections.abc import Callable, Sequence

from optstep import validation
from optstep.errors import Error, InvalidArgument
from optstep.protocol import codec
from optstep.rpc.call import Call, Operation
from optstep.sharding.discovery import ShardedSession, merge_infos
from optstep.sharding.fanout import clone_message, create_subcall, report_progress, run_calls, run_calls_or_raise
from optstep.sharding.round_metadata import merge_round_metadata
from optstep.sharding.scatter_gather import ScatterGather
from optstep.sharding.shard_map import ShardMap
from optstep.sharding.transaction import CLEANUP_TIMEOUT, Transaction, build_shard_guard
from optstep.tensors.batch import Batch
from optstep.tensors.layout import PackedTensors
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.session_pb2 import Guard, Outcome
from optstep.v1.shard_pb2 import CoordinateRequest

# A read needs the lock only until every shard has started on it, and not for its download.
_READ_LEASE = 0.1


def _read_consistently(
    call: Call,
    session: ShardedSession,
    build_subcalls: Callable[[], Sequence[Call]],
    get_position: Callable[[Call], object],
) -> Operation[Sequence[Call]]:
    """Run a call on each shard, until `get_position` is the same for all. Only later attempts take the lock."""
    subcalls = build_subcalls()
    errors = yield from run_calls(subcalls)
    # A shard that has yet to apply a regrouping can find a valid request invalid.
    if error := next((error for error in errors if error and not isinstance(error, InvalidArgument)), None):
        raise error
    if not any(errors) and len(set(map(get_position, subcalls))) == 1:
        return subcalls
    transaction = Transaction(call, session, _READ_LEASE)
    while True:
        yield from transaction.coordinate(intent=CoordinateRequest.INTENT_READ)
        try:
            heads = yield from transaction.resolve(range(1, len(session.links)))
            yield from run_calls_or_raise(subcalls := build_subcalls())
        except Error:
            yield from transaction.abort()
            raise
        if len(set(map(get_position, subcalls))) == 1:
            with contextlib.suppress(Error):
                yield from transaction.coordinate(max_timeout=CLEANUP_TIMEOUT)  # This releases the lock.
            return subcalls
        transaction.record_preemption(heads)


def update_description(session: ShardedSession, subcalls: Sequence[Call]) -> None:
    """Set the `info` and `shard_map` of `session` from the response of each shard's call."""
    infos = [codec.decode_info(subcall.response.session) for subcall in subcalls]
    shard_map = ShardMap.from_settings(infos[0].settings)
    assert shard_map
    session.info, session.shard_map = merge_infos(infos, shard_map), shard_map


def build_info_calls(call: Call, session: ShardedSession, guard: Guard) -> list[Call]:
    """Return a GetSession call for each shard."""
    session_id = session.info.session_id
    return [
        create_subcall(
            call, link, pb.GetSessionRequest(session_id=session_id, guard=build_shard_guard(guard, session, shard))
        )
        for shard, link in enumerate(session.links)
    ]


def refresh_description(call: Call, session: ShardedSession) -> Operation[None]:
    """Read the `info` and `shard_map` of `session` again."""
    subcalls = yield from _read_consistently(
        call,
        session,
        lambda: build_info_calls(call, session, getattr(call.request, "guard", Guard())),
        lambda subcall: (subcall.response.head.sequence, subcall.response.head.deleted),
    )
    update_description(session, subcalls)


def split_tensors(call: Call, session: ShardedSession, batch: Batch, names: Sequence[str]) -> Operation[ScatterGather]:
    """Split `batch` by the shard map, which must also have `names`. Another client may have added them since."""
    assert session.shard_map
    all_names = [*names, *(name for _, name in batch.layout.index)]
    if not all(map(session.shard_map.parameters.__contains__, all_names)):
        yield from refresh_description(call, session)
        validation.check_known_names(all_names, session.shard_map.parameters)
    return ScatterGather(session.shard_map, batch)


def merge_outcomes(session: ShardedSession, outcomes: Sequence[Outcome]) -> Outcome:
    """Return the outcome of the whole session, from those of its shards at one version."""
    outcome: Outcome = clone_message(outcomes[0])
    outcome.incarnation = session.info.incarnation
    outcome.steps = max(shard_outcome.steps for shard_outcome in outcomes)
    outcome.omitted_version = max(shard_outcome.omitted_version for shard_outcome in outcomes)
    outcome.assigned_version = max(shard_outcome.assigned_version for shard_outcome in outcomes)
    if outcome.HasField("last_step"):
        norms = (shard_outcome.last_step.gradient_norm for shard_outcome in outcomes)
        outcome.last_step.gradient_norm = math.hypot(*norms)
    return outcome


def _get_pull_position(subcall: Call) -> tuple[int, int]:
    """Return the version, and for an export the number of buffered pushes."""
    response = subcall.response
    return response.outcome.version, json.loads(response.round)["pushes"] if response.round else 0


def pull_tensors(
    call: Call, session: ShardedSession, request: pb.PullRequest, rows: Batch
) -> Operation[tuple[pb.PullResponse, PackedTensors]]:
    """Run `request`, which has the row indices `rows`, within the deadline of `call`."""
    scatter_gather = yield from split_tensors(call, session, rows, request.names)
    shard_map, buffer_pool = scatter_gather.shard_map, call.reply_pool
    reply_bytes = 0 if request.bfloat16_reply or call.transcoder else call.reply_bytes
    output_buffers = dict(enumerate(scatter_gather.allocate_output_buffers(reply_bytes, buffer_pool)))

    def build_subcalls() -> list[Call]:
        subcalls = []
        for shard, (link, batch) in enumerate(zip(session.links, scatter_gather.batches, strict=True)):
            shard_request: pb.PullRequest = clone_message(request)
            shard_request.guard.CopyFrom(build_shard_guard(request.guard, session, shard))
            shard_request.names[:] = [name for name in request.names if shard_map.has_tensor(shard, name)]
            if (request.names or rows.arrays) and not shard_request.names:
                # With nothing named, a pull would read every tensor.
                shard_request.omit_parameters, shard_request.include_state = True, False
            shard_bytes = call.reply_bytes // shard_map.shard_count
            subcalls.append(create_subcall(call, link, shard_request, batch, shard_bytes, output_buffers.get(shard)))
        report_progress(call, subcalls)
        return subcalls

    subcalls = yield from _read_consistently(call, session, build_subcalls, _get_pull_position)
    response = pb.PullResponse(outcome=merge_outcomes(session, [subcall.response.outcome for subcall in subcalls]))
    if request.export:
        update_description(session, subcalls)
        response.session.CopyFrom(codec.encode_info(session.info))
        response.round = merge_round_metadata([subcall.response.round for subcall in subcalls])
    return response, scatter_gather.gather([subcall.reply for subcall in subcalls], buffer_pool)
