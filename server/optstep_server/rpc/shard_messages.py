"""Conversions between the messages of shard.proto and the types of `sessions.shards`."""

from typing import Any

from optstep.errors import InvalidArgument, quote
from optstep.options import make_integer_validator
from optstep.v1 import shard_pb2
from optstep_server.sessions.deduplication import Guard
from optstep_server.sessions.membership import Worker
from optstep_server.sessions.session import Session
from optstep_server.sessions.shard_records import Head, RealignRecord
from optstep_server.sessions.shards.coordinator import Command
from optstep_server.sessions.shards.participant import Participant, Totals, Transaction, Vote
from optstep_server.sessions.state import MAX_STEP_COUNT

_MAX_ID_LENGTH, _MAX_ROLE_COUNT, _MAX_LEASE_SECONDS = 128, 64, 3600
_validate_position = make_integer_validator(0, 2**62)
_validate_count = make_integer_validator(0, MAX_STEP_COUNT + 1)


def get_participant(session: Session) -> Participant:
    if session.participant is None:
        raise InvalidArgument(f"session {quote(session.state.session_id)} is not a shard, so it takes no transaction")
    return session.participant


def _check_id(name: str, value: str) -> str:
    if len(value) > _MAX_ID_LENGTH:
        raise InvalidArgument(f"{name} has {len(value):,} characters, and the limit is {_MAX_ID_LENGTH}")
    return value


def decode_head(message: shard_pb2.ShardHead) -> Head:
    return Head(
        _validate_position("term", message.term),
        _validate_position("sequence", message.sequence),
        _check_id("transaction_id", message.transaction_id),
        _check_id("push_id", message.push_id),
    )


def encode_head(head: Head) -> shard_pb2.ShardHead:
    return shard_pb2.ShardHead(**head._asdict())


def decode_transaction(request: Any) -> Transaction:
    """Return the transaction of a request to a shard."""
    if not request.HasField("transaction"):
        raise InvalidArgument(
            f"session {quote(request.session_id)} is a shard, which changes only together with the others; connect "
            "with the addresses of all its servers, and upgrade the client if it is older than the server",
            "SHARD_MISSING",
        )
    message, totals = request.transaction, request.transaction.totals
    if len(message.id) > _MAX_ID_LENGTH // 2 or len(message.roles) > _MAX_ROLE_COUNT or totals.squared_norm < 0:
        raise InvalidArgument(
            f"a transaction takes an id of up to {_MAX_ID_LENGTH // 2} characters, up to {_MAX_ROLE_COUNT} roles, "
            "and a squared_norm of at least 0"
        )
    return Transaction(
        message.id,
        decode_head(message.head) if message.HasField("head") else None,
        message.staged,
        tuple(_check_id("a role", role) for role in message.roles),
        Totals(totals.squared_norm, totals.gradient_count, totals.remaining_sum_count)
        if message.HasField("totals")
        else None,
    )


def encode_vote(vote: Vote) -> shard_pb2.Vote:
    totals = shard_pb2.ShardTotals(**vote.totals._asdict())
    return shard_pb2.Vote(status=vote.status, head=encode_head(vote.head), staged=vote.staged, totals=totals)


def decode_command(request: shard_pb2.CoordinateRequest, guard: Guard, worker: Worker) -> Command:
    if not 0 <= request.lease <= _MAX_LEASE_SECONDS:
        raise InvalidArgument(f"lease must be from 0 to {_MAX_LEASE_SECONDS} seconds, not {request.lease}")
    reason = _check_id("round_error_reason", request.round_error_reason)
    return Command(
        guard,
        worker,
        _check_id("transaction_id", request.transaction_id),
        request.decision,
        request.term,
        request.intent,
        request.lease,
        _validate_position("min_term", request.min_term),
        request.postpone_round,
        InvalidArgument(request.round_error, reason) if request.round_error else None,
    )


def decode_realignment(request: shard_pb2.ResolveRequest) -> RealignRecord:
    return RealignRecord(
        decode_head(request.head)._replace(push_id=""),
        _validate_position("realigned_version", request.realigned_version),
        _validate_count("realigned_steps", request.realigned_steps),
    )
