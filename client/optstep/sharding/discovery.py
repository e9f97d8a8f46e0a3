"""Discovery of the servers that hold a session."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from optstep.errors import DataLoss, InvalidArgument, NotFound, quote
from optstep.protocol import codec
from optstep.rpc.call import Call, ConnectionState, Operation
from optstep.settings import Group, SessionInfo, StepSummary
from optstep.sharding.fanout import create_subcall, format_addresses, run_calls
from optstep.sharding.server_set import Identities, check_server_set, fetch_identities
from optstep.sharding.shard_map import ShardMap
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.shard_pb2 import ShardHead

# How long a lookup waits for every server, before it looks for an unsharded session on those that have replied.
_PROBE_TIMEOUT = 0.5


class FoundSession(NamedTuple):
    """What one server has under a session ID. `shard_map` is None for an unsharded session."""

    link: ConnectionState
    info: SessionInfo
    head: ShardHead
    shard_map: ShardMap | None

    @classmethod
    def from_call(cls, subcall: Call) -> FoundSession:
        """Return the session in the response of `subcall`, a GetSession or CreateSession call."""
        info = codec.decode_info(subcall.response.session)
        return cls(
            subcall.link, info, getattr(subcall.response, "head", ShardHead()), ShardMap.from_settings(info.settings)
        )

    @property
    def shard_index(self) -> int:
        """The index of the shard, or 0 for an unsharded session."""
        return self.info.settings.shard.index if self.info.settings.shard else 0


@dataclass
class Lookup:
    """What a cluster has under one session ID. Each inner list is the shards of one creation, in shard order.

    Attributes:
        identities: Those of the servers that were asked.
        live: Unsharded sessions, and the shards of sessions that exist.
        uncommitted: The shards of a creation that can still commit.
        remnants: The shards of sessions that were deleted, have expired, or whose creation was aborted.
        is_uploading: Whether a server is receiving a shard under this ID.
        expired_creators: The creators of the shards under this ID that a server reports as expired.
    """

    identities: Identities
    live: list[FoundSession] = field(default_factory=list)
    uncommitted: list[list[FoundSession]] = field(default_factory=list)
    remnants: list[list[FoundSession]] = field(default_factory=list)
    is_uploading: bool = False
    expired_creators: set[str] = field(default_factory=set)

    def fetch_sessions(
        self, call: Call, links: Sequence[ConnectionState], session_id: str
    ) -> Operation[list[FoundSession]]:
        """Return what `links` have under `session_id`, and update `is_uploading` and `expired_creators`."""
        subcalls = [create_subcall(call, link, pb.GetSessionRequest(session_id=session_id)) for link in links]
        found_sessions = []
        for subcall, error in zip(subcalls, (yield from run_calls(subcalls)), strict=True):
            if error is None:
                found_sessions.append(FoundSession.from_call(subcall))
            elif isinstance(error, NotFound):
                self.is_uploading |= "uploading" in error.metadata
                if creator := error.metadata.get("expired_creator"):
                    self.expired_creators.add(creator)
            else:
                raise error
        return found_sessions

    def add_sessions(self, found_sessions: Sequence[FoundSession], server_count: int) -> None:
        """Classify `found_sessions`, which are all that the client's `server_count` servers have under the ID."""
        shards_by_creator: dict[str, list[FoundSession]] = {}
        for found in sorted(found_sessions, key=lambda found: found.shard_index):
            (shards_by_creator.setdefault(found.shard_map.creator, []) if found.shard_map else self.live).append(found)
        for creator, shards in shards_by_creator.items():
            first, settings = shards[0], shards[0].info.settings
            # The coordinator's shard is created first and deleted last, but it expires first.
            is_orphaned = (
                first.shard_index > 0
                and server_count > settings.other_shard_count
                and (creator in self.expired_creators or not any(shard.head.sequence for shard in shards))
            )
            if first.head.deleted or is_orphaned:
                self.remnants.append(shards)
            elif not first.shard_index and not first.head.sequence:
                self.uncommitted.append(shards)
            else:
                self.live += shards


@dataclass
class ShardedSession:
    """The location of a session in a cluster.

    Attributes:
        links: The server of each shard, in shard order. An unsharded session has one.
        incarnations: The incarnation of each shard.
        info: The description of the whole session.
        shard_map: None for an unsharded session.
    """

    links: list[ConnectionState]
    incarnations: list[str]
    info: SessionInfo
    shard_map: ShardMap | None = None


def look_up_session(call: Call, links: Sequence[ConnectionState], session_id: str) -> Operation[Lookup]:
    """Check that `links` are one server set, and return what they have under `session_id`.

    An unsharded session is found even if other servers are down.
    """
    identities = yield from fetch_identities(call, links, _PROBE_TIMEOUT)
    check_server_set(identities, len(links))
    if len(identities) < len(links):
        found_sessions = yield from Lookup(identities).fetch_sessions(call, list(identities), session_id)
        if found_sessions and not any(found.shard_map for found in found_sessions):
            return Lookup(identities, found_sessions)
        identities = yield from fetch_identities(call, links)
        check_server_set(identities, len(links))
    # The servers reply at different times, so anything but a whole session or none must be seen twice in a row.
    previous_state = None
    while True:
        lookup = Lookup(identities)
        found_sessions = yield from lookup.fetch_sessions(call, links, session_id)
        lookup.add_sessions(found_sessions, len(links))
        state = [(found.info.incarnation, found.head.sequence > 0, found.head.deleted) for found in found_sessions]
        is_whole = all(len(lookup.live) == found.info.other_shards + 1 for found in found_sessions)
        if state == previous_state or (is_whole and len(lookup.live) == len(found_sessions)):
            return lookup
        previous_state = state


def check_one_session(found_sessions: Sequence[FoundSession], session_id: str) -> None:
    """Raise unless `found_sessions` are one unsharded session, or distinct shards of one session."""
    indices = {found.shard_index for found in found_sessions}
    creators = {found.shard_map and found.shard_map.creator for found in found_sessions}
    if len(indices) < len(found_sessions) or len(creators) > 1:
        raise InvalidArgument(
            f"the sessions called {quote(session_id)} on {format_addresses([found.link for found in found_sessions])} "
            "are not the shards of one session. If the addresses are right, delete the stray one with force, through "
            "its server alone",
            "FOREIGN_SHARD",
        )


def assemble_session(found_sessions: Sequence[FoundSession], server_count: int, session_id: str) -> ShardedSession:
    """Return the session `session_id`, whose every shard must be among `found_sessions`, in shard order.

    `server_count` is the client's number of servers, which tells a missing address from a lost shard.
    """
    if not found_sessions:
        raise NotFound(f"there is no session {quote(session_id)}")
    check_one_session(found_sessions, session_id)
    links, infos = [found.link for found in found_sessions], [found.info for found in found_sessions]
    incarnations, shard_map = [info.incarnation for info in infos], found_sessions[0].shard_map
    if shard_map is None:
        return ShardedSession(links, incarnations, infos[0])
    if len(links) < shard_map.shard_count:
        summary = f"session {quote(session_id)} has {shard_map.shard_count} shards, but only {len(links)} were found"
        if server_count < shard_map.shard_count:
            raise InvalidArgument(f"{summary}; connect with the addresses of all its servers", "SHARD_MISSING")
        other_cause = ""
        if not infos[0].settings.durable:
            other_cause = ". The session is not durable, so a restart of a server loses that server's shard"
        elif infos[0].settings.ttl is not None:
            other_cause = ". The session has a ttl, so the shard may also have expired before its server restarted"
        raise DataLoss(
            f"{summary}, on {format_addresses(links)}. Either an address is wrong, or a server has lost its shard: "
            f"restore its data directory, or delete the session and import an export{other_cause}",
            "SHARD_MISSING",
        )
    return ShardedSession(links, incarnations, merge_infos(infos, shard_map), shard_map)


def merge_infos(infos: Sequence[SessionInfo], shard_map: ShardMap) -> SessionInfo:
    """Return the description of the whole session, from its `shard_map` and its shards' `infos`."""
    groups = []
    tensor_indices = {name: index for index, name in enumerate(shard_map.parameters)}
    for shard_groups in zip(*(info.settings.groups for info in infos), strict=False):
        names = {name for group in shard_groups for name in group.names or ()}
        groups.append(
            Group(
                tuple(sorted(filter(tensor_indices.__contains__, names), key=tensor_indices.__getitem__)),
                shard_groups[0].rule,
            )
        )
    tensor_versions = dict.fromkeys(shard_map.parameters, 0)
    for info in infos:
        for spec, version in zip(info.parameters, info.tensor_versions, strict=False):
            tensor_versions[spec.name] = max(version, tensor_versions.get(spec.name, 0))
    return replace(
        merge_summaries(infos),
        incarnation=shard_map.creator,
        settings=replace(
            infos[0].settings,
            groups=tuple(groups),
            structure=shard_map.structure,
            shard=None,
            durable=all(info.settings.durable for info in infos),
        ),
        parameters=tuple(shard_map.parameters.values()),
        tensor_count=len(shard_map.parameters),
        tensor_versions=tuple(map(tensor_versions.__getitem__, shard_map.parameters)),
    )


def _merge_last_steps(infos: Sequence[SessionInfo]) -> StepSummary | None:
    """Return None unless all shards describe the same step, since each has only its part of the norm."""
    steps = [info.last_step for info in infos if info.last_step]
    if len(steps) < len(infos) or len({step.version for step in steps}) > 1:
        return None
    return steps[0]._replace(gradient_norm=math.hypot(*(step.gradient_norm for step in steps)))


def merge_summaries(infos: Sequence[SessionInfo]) -> SessionInfo:
    """Combine the fields of the shards' `infos` that a listing has. The others are those of the first shard."""
    return replace(
        infos[0],
        settings=replace(infos[0].settings, shard=None),
        assigned_version=max(info.assigned_version for info in infos),
        steps=max(info.steps for info in infos),
        last_step=_merge_last_steps(infos),
        size_bytes=sum(info.size_bytes for info in infos),
        damage="; ".join(info.damage for info in infos if info.damage),
        load_error="; ".join(info.load_error for info in infos if info.load_error),
        other_shards=max(max(info.other_shards for info in infos) + 1 - len(infos), 0),
    )
