"""Routing of a cluster client's calls to the servers that they concern."""

import itertools
import random
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from optstep.errors import Error, NotFound, quote
from optstep.protocol import codec
from optstep.rpc.call import Call, ConnectionState, Operation
from optstep.rpc.endpoint import Endpoint
from optstep.rpc.retry import attach_retry, record_failure
from optstep.sharding import reads
from optstep.sharding.commit import commit_change
from optstep.sharding.creation import create_session, look_up_for_creation
from optstep.sharding.deletion import delete_shards, remove_unfinished
from optstep.sharding.discovery import ShardedSession, assemble_session, look_up_session
from optstep.sharding.fanout import clone_message, create_subcall, report_progress, run_calls, run_calls_or_raise
from optstep.sharding.listing import list_sessions
from optstep.sharding.realignment import realign_shards
from optstep.sharding.server_set import (
    check_no_removal,
    check_server_set,
    fetch_identities,
    rank_servers,
    store_server_set,
)
from optstep.sharding.transaction import build_shard_guard
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1 import shard_pb2

_MAX_CACHED_SESSIONS = 10_000


class _ClusterTarget(NamedTuple):
    address: str
    timeout: float | None


class Router(ConnectionState):
    """The link to a cluster. It divides each call into subcalls on the servers' `links`, which do the retrying."""

    def __init__(self, links: Sequence[ConnectionState]) -> None:
        super().__init__(_ClusterTarget(",".join(link.endpoint.address for link in links), links[0].endpoint.timeout))
        self._links = links
        self._round_robin_links = itertools.cycle(random.SystemRandom().sample(links, len(links)))
        self._sessions: dict[str, ShardedSession] = {}

    def run_call[T](self, call: Call, finish: Callable[[Call], T]) -> Operation[T]:
        """Route `call` once, and return `finish(call)`. The `retry()` of an error routes it again."""
        call.deadline = time.monotonic() + call.timeout
        try:
            self.check_usable()
            yield from self._route(call)
        except Error as error:
            record_failure(call, error)
            raise attach_retry(error, call, finish) from None
        return finish(call)

    def get_membership_server(self, session_id: str, incarnation: str) -> tuple[Endpoint, str] | None:
        """Return the server of the first shard, if a call has located the session."""
        session = self._sessions.get(session_id)
        if session is None or session.info.incarnation != incarnation:
            return None
        return session.links[0].get_membership_server(session_id, session.incarnations[0])

    def _route(self, call: Call) -> Operation[None]:
        request = call.request
        match request:
            case pb.ListSessionsRequest():
                infos = yield from list_sessions(call, self._links)
                call.set_result(pb.ListSessionsResponse(sessions=map(codec.encode_info, infos)))
            case shard_pb2.UpdateServerRequest():
                identities = yield from fetch_identities(call, self._links)
                if call.partial == "refuse":
                    check_no_removal(identities)
                yield from store_server_set(call, identities, replace=True)
                call.set_result(shard_pb2.UpdateServerResponse())
            case pb.CreateSessionRequest():
                session, created = yield from create_session(call, self._links)
                self._cache_session(session)
                call.set_result(pb.CreateSessionResponse(session=codec.encode_info(session.info), created=created))
            case pb.DeleteSessionRequest():
                yield from self._delete_session(call)
            case pb.RecoverSessionRequest():
                yield from self._recover_session(call)
            case pb.MomentumStepRequest() if request.HasField("session_id"):
                yield from self._route_momentum_step(call)
            case pb.GradientStepRequest() | pb.MomentumStepRequest() | pb.ApplyRequest():
                yield from _forward_call(call, next(self._round_robin_links))
            case _:
                yield from self._route_session_call(call)

    def _route_session_call(self, call: Call) -> Operation[None]:
        session_id, incarnation = call.request.session_id, call.request.guard.incarnation
        session = yield from self._locate_session(call, session_id, incarnation)
        try:
            yield from _run_sharded_call(call, session) if session.shard_map else _forward_call(call, session.links[0])
        except NotFound:
            # A lookup distinguishes a deleted session from a server or a shard that has lost its data.
            self._sessions.pop(session_id, None)
            yield from self._locate_session(call, session_id, session.info.incarnation)
            raise

    def _cache_session(self, session: ShardedSession) -> ShardedSession:
        if len(self._sessions) >= _MAX_CACHED_SESSIONS:
            self._sessions.clear()
        self._sessions[session.info.session_id] = session
        return session

    def _locate_session(self, call: Call, session_id: str, incarnation: str) -> Operation[ShardedSession]:
        session = self._sessions.get(session_id)
        if session is None or session.info.incarnation != incarnation:
            lookup = yield from look_up_session(call, self._links, session_id)
            is_deletion = call.partial == "ignore"
            for shards in lookup.remnants + lookup.uncommitted * is_deletion:
                # Only a deletion that the coordinator has recorded is certain enough for a read to finish.
                if is_deletion or shards[0].head.deleted:
                    yield from remove_unfinished(call, shards)
            session = self._cache_session(assemble_session(lookup.live, len(self._links), session_id))
        if incarnation not in ("", session.info.incarnation):
            raise NotFound(
                f"session {quote(session_id)} was deleted, and another has been created under its ID",
                "SESSION_REPLACED",
            )
        return session

    def _route_momentum_step(self, call: Call) -> Operation[None]:
        request = call.request
        if request.create_if_missing:
            lookup = yield from look_up_for_creation(call, self._links)
            link = lookup.live[0].link if lookup.live else rank_servers(lookup.identities, request.session_id)[0]
        else:
            try:
                link = (yield from self._locate_session(call, request.session_id, request.guard.incarnation)).links[0]
            except NotFound:
                link = self._links[0]  # Its error says how to start again.
        yield from _forward_call(call, link)

    def _recover_session(self, call: Call) -> Operation[None]:
        """Recover the session on every server that has it, and report the damaged shard that has lost the most."""
        subcalls = [create_subcall(call, link, call.request, changes=call.changes) for link in self._links]
        errors = yield from run_calls(subcalls)
        if all(isinstance(error, NotFound) for error in errors):
            check_server_set((yield from fetch_identities(call, self._links)), len(self._links))
        for error in errors:
            if error and (not isinstance(error, NotFound) or all(errors)):
                raise error
        reports = [subcall.response for subcall, error in zip(subcalls, errors, strict=True) if not error]
        call.set_result(min(reports, key=lambda report: (not report.damage, report.version)))

    def _delete_session(self, call: Call) -> Operation[None]:
        session_id, incarnation = call.request.session_id, call.request.incarnation
        if not incarnation:
            yield from self._delete_from_every_server(call)
        elif (session := (yield from self._locate_session(call, session_id, incarnation))).shard_map:
            yield from delete_shards(call, session, shard_pb2.CoordinateRequest.DECISION_DELETE)
        else:
            yield from _forward_call(call, session.links[0])
        self._sessions.pop(session_id, None)
        call.set_result(pb.DeleteSessionResponse())

    def _delete_from_every_server(self, call: Call) -> Operation[None]:
        """Delete whatever the servers have under the ID. This is for damaged sessions, and is not atomic."""
        errors = yield from run_calls([create_subcall(call, link, call.request, changes=True) for link in self._links])
        for error in errors:
            if error and (not isinstance(error, NotFound) or all(errors)):
                error.may_have_applied = any(not other or other.may_have_applied for other in errors)
                raise error


def _run_sharded_call(call: Call, session: ShardedSession) -> Operation[None]:
    match request := call.request:
        case pb.StepRequest():
            yield from commit_change(call, session)
        case pb.AssignRequest() if not request.HasField("checkpoint_number"):
            yield from commit_change(call, session)
        case pb.PullRequest():
            call.set_result(*(yield from reads.pull_tensors(call, session, request, call.batch)))
        case pb.GetSessionRequest():
            if call.partial != "ignore":
                yield from (realign_shards if call.partial == "accept" else reads.refresh_description)(call, session)
            call.set_result(pb.GetSessionResponse(session=codec.encode_info(session.info)))
        case _:  # The coordinator owns the membership, and refuses calls about server checkpoints.
            shard_request = clone_message(request)
            shard_request.guard.CopyFrom(build_shard_guard(request.guard, session, 0))
            yield from run_calls_or_raise([subcall := create_subcall(call, session.links[0], shard_request)])
            if isinstance(request, pb.JoinSessionRequest):
                yield from reads.refresh_description(call, session)
                subcall.response.session.CopyFrom(codec.encode_info(session.info))
            call.set_result(subcall.response)


def _forward_call(call: Call, link: ConnectionState) -> Operation[None]:
    subcall = create_subcall(call, link, call.request, call.batch, call.reply_bytes, changes=call.changes)
    report_progress(call, [subcall])
    yield from run_calls_or_raise([subcall])
    call.set_result(subcall.response, subcall.reply)
