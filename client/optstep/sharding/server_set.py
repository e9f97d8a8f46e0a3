"""The identities of a client's servers, checked against the server set that they have stored."""

import math
from collections.abc import Mapping, Sequence

import xxhash

from optstep.errors import DataLoss, DeadlineExceeded, InvalidArgument, Unavailable
from optstep.rpc.call import Call, ConnectionState, Operation
from optstep.sharding.fanout import create_subcall, format_addresses, run_calls, run_calls_or_raise
from optstep.v1 import shard_pb2

type Identities = Mapping[ConnectionState, shard_pb2.GetServerResponse]

# In the metadata of an error: the client's addresses are not those of the server set.
SERVER_SET_MISMATCH = "server_set_mismatch"
_UPDATE_HINT = "run `optstep servers update`, or client.update_servers(), with the addresses of all servers"
_REMOVAL_HINT = "run `optstep servers update --allow-removal`, or client.update_servers(allow_removal=True)"


def fetch_identities(
    call: Call, links: Sequence[ConnectionState], max_timeout: float = math.inf
) -> Operation[Identities]:
    """Return the identity of each of `links`. With a finite `max_timeout`, omit servers that do not reply in time."""
    subcalls = [create_subcall(call, link, shard_pb2.GetServerRequest(), max_timeout=max_timeout) for link in links]
    identities: dict[ConnectionState, shard_pb2.GetServerResponse] = {}
    links_by_id: dict[str, ConnectionState] = {}
    for subcall, error in zip(subcalls, (yield from run_calls(subcalls)), strict=True):
        if error is None:
            identities[subcall.link] = subcall.response
            if (first_link := links_by_id.setdefault(subcall.response.server_id, subcall.link)) is not subcall.link:
                raise InvalidArgument(
                    f"{format_addresses([first_link, subcall.link])} have one server ID: a server is listed twice, or "
                    "its data directory is a copy of the other's",
                    "FOREIGN_SHARD",
                )
        elif math.isinf(max_timeout) or not isinstance(error, Unavailable | DeadlineExceeded):
            raise error
    return identities


def check_server_set(identities: Identities, address_count: int) -> None:
    """Raise unless the client's `address_count` addresses can be the set that `identities` have stored, if any."""
    member_links = [link for link, identity in identities.items() if identity.server_ids]
    if not member_links:
        return
    server_ids, subject = identities[member_links[0]].server_ids, member_links[0].endpoint.address
    if other_links := [link for link in member_links if identities[link].server_ids != server_ids]:
        raise InvalidArgument(
            f"{subject} and {format_addresses(other_links)} belong to different server sets. If the addresses are "
            f"right, {_REMOVAL_HINT}",
            "FOREIGN_SHARD",
        )
    summary = f"{subject} is one of a set of {len(server_ids)} servers"
    foreign_links = [link for link, identity in identities.items() if identity.server_id not in server_ids]
    if foreign_links and address_count == len(server_ids):
        raise DataLoss(
            f"{summary}, which does not include {format_addresses(foreign_links)}. Either an address is wrong, or a "
            f"server has lost its data. Restore its data directory or, to replace it, {_REMOVAL_HINT}",
            "SHARD_MISSING",
            metadata={SERVER_SET_MISMATCH: "true"},
        )
    if foreign_links or address_count > len(server_ids):
        raise InvalidArgument(
            f"{summary}, but the client has {address_count} addresses, not all of that set. To change the set, "
            + _UPDATE_HINT,
            "FOREIGN_SHARD",
        )
    if address_count < len(server_ids):
        raise InvalidArgument(
            f"{summary}, but the client has {address_count}; connect with the addresses of all its servers",
            "SHARD_MISSING",
        )


def check_no_removal(identities: Identities) -> None:
    """Raise if any of `identities` has stored a set with a server that is not among them."""
    stored_ids = {server_id for identity in identities.values() for server_id in identity.server_ids}
    if removed_count := len(stored_ids.difference(get_server_ids(identities))):
        raise InvalidArgument(
            f"the update would remove {removed_count} server{'s' * (removed_count != 1)} from the set, and any "
            "session with data there could no longer be opened. If no address is missing, export those sessions, "
            f"and then {_REMOVAL_HINT}",
            "SHARD_MISSING",
        )


def get_server_ids(identities: Identities) -> list[str]:
    """Return the sorted IDs of the servers."""
    return sorted(identity.server_id for identity in identities.values())


def store_server_set(call: Call, identities: Identities, *, replace: bool) -> Operation[None]:
    """Make the servers of `identities`, which are all the client's, one set. Without `replace`, only complete it."""
    request = shard_pb2.UpdateServerRequest(server_ids=get_server_ids(identities), replace=replace)
    # In order of ID, so that of two clients with overlapping lists, one usually fails before it changes a server.
    for link, identity in sorted(identities.items(), key=lambda item: item[1].server_id):
        if identity.server_ids != request.server_ids:
            yield from run_calls_or_raise([create_subcall(call, link, request)])


def rank_servers(identities: Identities, session_id: str) -> list[ConnectionState]:
    """Return the servers in the rendezvous hashing order of `session_id`, which depends on no address."""
    return sorted(
        identities, key=lambda link: xxhash.xxh3_64_intdigest(f"{identities[link].server_id} {session_id}".encode())
    )
