"""The client's calls to a session's coordinator, and the resolution of its decisions. See shard.proto."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

from optstep.errors import Error
from optstep.rpc.call import Call, Operation, generate_id
from optstep.sharding.discovery import ShardedSession
from optstep.sharding.fanout import create_subcall, run_calls_or_raise
from optstep.tensors.layout import Array
from optstep.v1.session_pb2 import Guard
from optstep.v1.shard_pb2 import CoordinateRequest, CoordinateResponse, ResolveRequest, ShardHead

_MAX_LEASE = 3600.0
# Cleanup only frees memory and the lock sooner, so it must not delay the error that caused it.
CLEANUP_TIMEOUT = 1.0


class Transaction:
    """One run of `call` on the shards of `session`, which can hold the coordinator's lock for `lease` seconds.

    Attributes:
        id: Identifies the run to the shards.
        head: The head that the next decision is for, and that `resolve` sends.
    """

    def __init__(self, call: Call, session: ShardedSession, lease: float = 0) -> None:
        self._call, self._session, self._lease = call, session, lease
        self.id, self.head = generate_id(), ShardHead()
        self._min_term = 0

    def record_preemption(self, shard_heads: Iterable[ShardHead]) -> None:
        """Double the lease, so that a slow client finishes eventually, and request a term after `shard_heads`."""
        self._lease *= 2
        self._min_term = max((head.term for head in shard_heads), default=0)

    def coordinate(
        self, *, guard: Guard | None = None, changes: bool = False, max_timeout: float = math.inf, **fields: Any
    ) -> Operation[CoordinateResponse]:
        """Send a `CoordinateRequest` with `fields`. With `changes`, the outcome is recorded in the parent call."""
        call, session = self._call, self._session
        request = CoordinateRequest(
            session_id=session.info.session_id,
            guard=guard,
            transaction_id=self.id,
            term=self.head.term,
            lease=min(self._lease, _MAX_LEASE),
            min_term=self._min_term,
            **fields,
        )
        request.guard.incarnation = session.incarnations[0]
        changes |= call.may_have_applied
        subcall = create_subcall(call, session.links[0], request, changes=changes, max_timeout=max_timeout)
        try:
            response: CoordinateResponse = yield from subcall.run(lambda completed: completed.response)
        finally:
            call.may_have_applied |= subcall.may_have_applied
            if guard:
                guard.seen_version = request.guard.seen_version  # The retry policy can have refreshed it.
        self.head = response.head
        return response

    def build_resolve_call(
        self, shard: int, reply_bytes: int = 0, output_buffer: Array | None = None, max_timeout: float = math.inf
    ) -> Call:
        """Return the call that sends `head` to `shard`. The other arguments are those of `create_subcall`."""
        session = self._session
        guard = Guard(incarnation=session.incarnations[shard])
        request = ResolveRequest(
            session_id=session.info.session_id, guard=guard, head=self.head, transaction_id=self.id
        )
        return create_subcall(
            self._call,
            session.links[shard],
            request,
            reply_bytes=reply_bytes,
            output_buffer=output_buffer,
            max_timeout=max_timeout,
        )

    def resolve(self, shards: Sequence[int], max_timeout: float = math.inf) -> Operation[list[ShardHead]]:
        """Send `head` to `shards`, and return their heads."""
        subcalls = [self.build_resolve_call(shard, max_timeout=max_timeout) for shard in shards]
        yield from run_calls_or_raise(subcalls)
        return [subcall.response.head for subcall in subcalls]

    def abort(self) -> Operation[None]:
        """Release the lock, and discard what is prepared or staged. If this fails, the next client does it."""
        with contextlib.suppress(Error):
            yield from self.coordinate(decision=CoordinateRequest.DECISION_ABORT, max_timeout=CLEANUP_TIMEOUT)
            yield from self.resolve(range(len(self._session.links)), CLEANUP_TIMEOUT)


def build_shard_guard(guard: Guard, session: ShardedSession, shard: int) -> Guard:
    """Return `guard` for one shard. Only the coordinator checks step IDs and versions."""
    shard_guard = Guard()
    if shard == 0:
        shard_guard.CopyFrom(guard)
    shard_guard.incarnation = session.incarnations[shard]
    return shard_guard
