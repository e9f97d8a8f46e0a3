"""A step or an assignment on a sharded session, by two-phase commit. shard.proto describes the protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from optstep import validation
from optstep.aggregation import Buffered, Elastic, Sync
from optstep.errors import Conflict, DataLoss, Error, InvalidArgument, ResourceExhausted
from optstep.protocol import codec
from optstep.rpc.call import Call, Operation
from optstep.sharding import reads
from optstep.sharding.discovery import ShardedSession
from optstep.sharding.fanout import clone_message, create_subcall, report_progress, run_calls, run_calls_or_raise
from optstep.sharding.scatter_gather import ScatterGather
from optstep.sharding.transaction import Transaction, build_shard_guard
from optstep.tensors.batch import EMPTY_BATCH, Batch
from optstep.tensors.layout import FLOATS, GRADIENT, PARAMETER, ROWS, PackedTensors
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.session_pb2 import Outcome
from optstep.v1.shard_pb2 import CoordinateRequest, CoordinateResponse, ShardHead, ShardTotals, Vote

# The lock covers computing and journaling a change, but no transfer. Its lease is these seconds, plus the time to
# process one shard's bytes at this rate.
_MIN_LEASE, _LEASE_BYTES_PER_SECOND = 1.0, 2e8
# The errors with which a shard refuses a change. They are final only under the lock.
_REFUSALS = InvalidArgument | Conflict | DataLoss | ResourceExhausted
# One server checks whether a push is superseded before it checks for these.
_REASONS_AFTER_SUPERSEDED = ("TOO_STALE", "NOT_FINITE", "OPTIONS_DISAGREE")


@dataclass
class _Ballot:
    """The shards' answers to one attempt to prepare, by shard index. `calls` has those that returned a vote."""

    calls: dict[int, Call] = field(default_factory=dict)
    errors: dict[int, Error] = field(default_factory=dict)
    heads: list[ShardHead] = field(default_factory=list)  # Of every vote, including any that was repeated.

    def find_shards(self, status: Vote.Status.ValueType) -> list[int]:
        return [shard for shard, subcall in self.calls.items() if subcall.response.vote.status == status]

    @property
    def is_blocked(self) -> bool:
        """Whether the shards answered in different states, or another change is in the way."""
        return any(head != self.heads[0] for head in self.heads) or bool(self.find_shards(Vote.STATUS_CONFLICT))

    @property
    def is_unanimous(self) -> bool:
        return (
            not self.errors and not self.is_blocked and len(self.find_shards(Vote.STATUS_PREPARED)) == len(self.calls)
        )

    @property
    def is_superseded(self) -> bool:
        reasons = (error.reason for error in self.errors.values())
        return bool(self.find_shards(Vote.STATUS_SUPERSEDED)) and all(
            map(_REASONS_AFTER_SUPERSEDED.__contains__, reasons)
        )

    def get_first_error(self) -> Error | None:
        return self.errors[min(self.errors)] if self.errors else None

    def sum_totals(self) -> ShardTotals:
        totals = [self.calls[shard].response.vote.totals for shard in sorted(self.calls)]
        names = ShardTotals.DESCRIPTOR.fields_by_name
        return ShardTotals(**{name: sum(getattr(shard_totals, name) for shard_totals in totals) for name in names})


def commit_change(call: Call, session: ShardedSession) -> Operation[None]:
    """Commit the Step or Assign `call` on every shard of `session` or on none, and set its result."""
    request = call.request
    if isinstance(request, pb.AssignRequest) and request.groups:
        yield from reads.refresh_description(call, session)
        assert session.shard_map
        shard_map = session.shard_map.with_tensors(call.batch.layout.filter_by_role(PARAMETER), request.structure)
        validation.get_group_indices(list(shard_map.parameters.values()), codec.decode_groups(request.groups))
        scatter_gather = ScatterGather(shard_map, call.batch)
    else:
        scatter_gather = yield from reads.split_tensors(call, session, call.batch, getattr(request, "fetch", ()))
    yield from _Change(call, session, scatter_gather).run()


class _Change:
    def __init__(self, call: Call, session: ShardedSession, scatter_gather: ScatterGather) -> None:
        self._call, self._session, self._scatter_gather = call, session, scatter_gather
        self._shards = range(len(session.links))
        self._is_push = isinstance(call.request, pb.StepRequest)
        self._joins_round = self._is_push and isinstance(session.info.settings.aggregation, Sync | Elastic | Buffered)
        lease = _MIN_LEASE + session.info.size_bytes / len(self._shards) / _LEASE_BYTES_PER_SECOND
        self._transaction = Transaction(call, session, lease)
        self._staged_shards: set[int] = set()
        # The fields of the next `CoordinateRequest` that the last attempt to prepare has determined.
        self._decision: dict[str, Any] = {}
        self._postpones_round = self._has_sent_commit = False
        self._early_replies: list[PackedTensors] = []  # Those that came with the votes of an attempt with no lock.
        self._pulls_reply = bool(call.transcoder and call.transcoder.decodes_reply)
        has_reply = self._is_push and not (self._joins_round or self._pulls_reply)
        self._shard_reply_bytes = call.reply_bytes // len(self._shards) if has_reply else 0
        buffer_bytes = call.reply_bytes if has_reply and not call.request.bfloat16_reply else 0
        self._output_buffers = dict(enumerate(scatter_gather.allocate_output_buffers(buffer_bytes, call.reply_pool)))

    def run(self) -> Operation[None]:
        try:
            directive = yield from self._reach_decision()
        except Error as error:
            if isinstance(error, _REFUSALS) or error.reason == "ROUND_TIMEOUT":
                yield from self._transaction.abort()
            raise
        outcome, tensors = yield from self._fetch_result(directive)
        outcome.step_version, outcome.missed = directive.outcome.step_version, directive.outcome.missed
        outcome.repeated = not outcome.missed and not self._has_sent_commit
        self._session.info = codec.apply_configured_settings(self._session.info, outcome)
        self._call.set_result((pb.StepResponse if self._is_push else pb.AssignResponse)(outcome=outcome), tensors)

    def _reach_decision(self) -> Operation[CoordinateResponse]:
        """Follow the coordinator's directives until the change has committed, or has missed its round."""
        call, transaction = self._call, self._transaction
        ballot = yield from self._prepare(None)
        if ballot.heads:
            transaction.head = ballot.heads[0]
        if ballot.is_unanimous:
            self._decide_to_commit([ballot.calls[shard].reply for shard in self._shards])
        while True:
            decision, self._decision = self._decision, {}
            directive = yield from transaction.coordinate(
                guard=call.request.guard,
                changes=bool(decision),
                worker=call.request.worker if self._is_push else None,
                intent=CoordinateRequest.INTENT_PUSH if self._is_push else CoordinateRequest.INTENT_ASSIGN,
                postpone_round=self._postpones_round,
                **decision,
            )
            if directive.action == CoordinateResponse.ACTION_UNSPECIFIED:
                call.may_have_applied = not directive.outcome.missed
                return directive
            if directive.action == CoordinateResponse.ACTION_CLOSE_ROUND:
                call.may_have_applied |= self._has_sent_commit
                yield from self._prepare_round()
                continue
            call.may_have_applied = self._has_sent_commit = False  # The coordinator has not found the step ID.
            if (yield from self._prepare_under_lock()).is_superseded:
                yield from transaction.coordinate(decision=CoordinateRequest.DECISION_ABORT, worker=call.request.worker)
                return CoordinateResponse(outcome=Outcome(missed=True))

    def _decide_to_commit(self, early_replies: list[PackedTensors]) -> None:
        self._decision = {"decision": CoordinateRequest.DECISION_COMMIT}
        self._has_sent_commit, self._early_replies = True, early_replies

    def _prepare_under_lock(self) -> Operation[_Ballot]:
        ballot = yield from self._prepare(self._transaction.head)
        if ballot.is_unanimous:
            self._decide_to_commit([])
        elif not ballot.is_superseded:
            if error := ballot.get_first_error():
                raise self._locate_non_finite_value(ballot) or error
            self._handle_blocked_ballot(ballot)
        return ballot

    def _prepare_round(self) -> Operation[None]:
        """Prepare the step of the complete round, which may be one of other workers."""
        ballot = yield from self._prepare(self._transaction.head, closes_round=True)
        error = ballot.get_first_error()
        if ballot.is_unanimous:
            self._decision = {"decision": CoordinateRequest.DECISION_COMMIT}
        elif error is None:
            self._handle_blocked_ballot(ballot)
        elif isinstance(error, DataLoss):
            raise error
        elif isinstance(self._session.info.settings.aggregation, Buffered):
            # As on one server, the buffer stays open, and the failure is not that of this push.
            self._decision, self._postpones_round = {"decision": CoordinateRequest.DECISION_ABORT}, True
        elif isinstance(error, InvalidArgument):
            directive = yield from self._transaction.coordinate(
                decision=CoordinateRequest.DECISION_FAIL_ROUND, round_error=str(error), round_error_reason=error.reason
            )
            if self._has_sent_commit:
                self._call.may_have_applied = bool(directive.head.push_id)
                raise error
        else:
            raise error

    def _handle_blocked_ballot(self, ballot: _Ballot) -> None:
        head = self._transaction.head
        if any(other.term == head.term and other.push_id != head.push_id for other in ballot.heads):
            self._decision = {"decision": CoordinateRequest.DECISION_FAIL_ROUND}  # A shard has lost the open round.
        else:
            self._transaction.record_preemption(ballot.heads)

    def _prepare(self, head: ShardHead | None, *, closes_round: bool = False) -> Operation[_Ballot]:
        """Collect every shard's vote at `head`, or with no lock. Resend to a shard that needs tensors or totals."""
        ballot, totals = _Ballot(), None
        shards: Sequence[int] = self._shards
        while shards:
            subcalls = [self._build_prepare_call(shard, head, totals, closes_round) for shard in shards]
            report_progress(self._call, [subcall for subcall in subcalls if subcall.batch.arrays])
            for shard, subcall, error in zip(shards, subcalls, (yield from run_calls(subcalls)), strict=True):
                self._record_answer(ballot, shard, subcall, error, closes_round)
            shards = ballot.find_shards(Vote.STATUS_NEEDS_TENSORS)
            if not shards and not (ballot.errors or ballot.is_blocked or ballot.is_superseded) and totals is None:
                shards = ballot.find_shards(Vote.STATUS_NEEDS_TOTALS)
                totals = ballot.sum_totals() if shards else None
        return ballot

    def _record_answer(
        self, ballot: _Ballot, shard: int, subcall: Call, error: Error | None, closes_round: bool
    ) -> None:
        if error is None:
            ballot.calls[shard] = subcall
            ballot.heads.append(subcall.response.vote.head)
            if not closes_round:
                (self._staged_shards.add if subcall.response.vote.staged else self._staged_shards.discard)(shard)
        elif isinstance(error, _REFUSALS):
            ballot.calls.pop(shard, None)
            ballot.errors[shard] = error
        else:
            raise error

    def _build_prepare_call(
        self, shard: int, head: ShardHead | None, totals: ShardTotals | None, closes_round: bool
    ) -> Call:
        call, session = self._call, self._session
        request = pb.StepRequest(session_id=session.info.session_id) if closes_round else self._build_request(shard)
        request.guard.CopyFrom(build_shard_guard(call.request.guard, session, shard))
        is_staged = shard in self._staged_shards
        request.transaction.CopyFrom(
            type(request.transaction)(
                id=self._transaction.id,
                head=head,
                staged=is_staged,
                roles=call.batch.layout.roles,
                totals=totals,
                closes_round=closes_round,
            )
        )
        batch = EMPTY_BATCH if is_staged or closes_round else self._scatter_gather.batches[shard]
        reply_bytes, output_buffer = (0, None) if head else (self._shard_reply_bytes, self._output_buffers.get(shard))
        subcall = create_subcall(call, session.links[shard], request, batch, reply_bytes, output_buffer)
        subcall.may_have_applied = call.may_have_applied  # If so, the retry policy must keep the `seen_version`.
        subcall.changes = call.may_have_applied
        return subcall

    def _build_request(self, shard: int) -> Any:
        parent_request, shard_map = self._call.request, self._scatter_gather.shard_map
        request = clone_message(parent_request)
        if self._is_push:
            request.fetch[:] = [name for name in parent_request.fetch if shard_map.has_tensor(shard, name)]
            request.omit_parameters |= self._pulls_reply
        elif parent_request.groups:
            groups = shard_map.get_shard_groups(shard, codec.decode_groups(parent_request.groups))
            del request.groups[:]
            request.groups.extend(codec.encode_groups(groups))
            request.structure = shard_map.to_json(shard)
        return request

    def _locate_non_finite_value(self, ballot: _Ballot) -> Error | None:
        """Return the error for a NaN or an infinity that a shard reported, with its index in the whole tensor."""
        messages = [str(error) for error in ballot.errors.values() if error.reason == "NOT_FINITE"]
        batch = self._call.batch
        for spec, array in zip(batch.layout.entries, batch.arrays, strict=True) if messages else ():
            if spec.dtype in FLOATS and any(message.startswith(f"{spec} holds") for message in messages):
                try:
                    validation.check_finite(spec, array)
                except InvalidArgument as error:
                    return error
        return None

    def _fetch_result(self, directive: CoordinateResponse) -> Operation[tuple[Outcome, PackedTensors]]:
        """Resolve the decision on every shard. Return the change's own result if they have it, or else read one."""
        call, transaction = self._call, self._transaction
        if self._has_sent_commit and not (self._joins_round or self._pulls_reply):
            reply_bytes = 0 if self._early_replies else self._shard_reply_bytes
            subcalls = [
                transaction.build_resolve_call(shard, reply_bytes, self._output_buffers.get(shard))
                for shard in self._shards[directive.has_result :]
            ]
            yield from run_calls_or_raise(subcalls)
            if all(subcall.response.has_result for subcall in subcalls):
                outcomes = [directive.outcome] * directive.has_result + [
                    subcall.response.outcome for subcall in subcalls
                ]
                replies = [call.reply] * directive.has_result + [subcall.reply for subcall in subcalls]
                tensors = self._scatter_gather.gather(self._early_replies or replies, call.reply_pool)
                return reads.merge_outcomes(self._session, outcomes), tensors
        request, rows = self._build_pull()
        request.transaction.id = transaction.id
        request.transaction.head.CopyFrom(transaction.head)
        response, tensors = yield from reads.pull_tensors(call, self._session, request, rows)
        return response.outcome, tensors

    def _build_pull(self) -> tuple[pb.PullRequest, Batch]:
        """Return the pull, and its row indices, that reads what the reply to the change holds."""
        change, batch = self._call.request, self._call.batch
        request = pb.PullRequest(session_id=change.session_id, omit_parameters=True)
        if not self._is_push or change.omit_parameters:
            return request, EMPTY_BATCH
        rows = {key: batch.arrays[index] for key, index in batch.layout.index.items() if key[0] == ROWS}
        request.names.extend(name for role, name in batch.layout.index if role == GRADIENT and (ROWS, name) not in rows)
        request.names.extend(change.fetch)
        request.omit_parameters, request.bfloat16_reply = not request.names, change.bfloat16_reply
        return request, Batch.from_arrays(rows)
