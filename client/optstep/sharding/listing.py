"""The sessions of a cluster, merged from those of its servers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from optstep.errors import DataLoss, InvalidArgument
from optstep.protocol import codec
from optstep.rpc.call import Call, ConnectionState, Operation
from optstep.settings import SessionInfo
from optstep.sharding.discovery import Lookup, check_one_session, merge_summaries
from optstep.sharding.fanout import clone_message, create_subcall, run_calls_or_raise
from optstep.sharding.server_set import check_server_set
from optstep.v1 import optimizer_pb2 as pb


def check_listing_complete(pages: Mapping[ConnectionState, pb.ListSessionsResponse]) -> None:
    """Raise if `pages`, one from each of the client's servers, are not those of the stored server set."""
    try:
        check_server_set({link: page.server for link, page in pages.items()}, len(pages))
    except (InvalidArgument, DataLoss) as error:
        hint = "To list only these servers, use `optstep sessions list --allow-partial` or allow_partial=True"
        raise type(error)(f"{error}. {hint}", error.reason) from None


def list_sessions(call: Call, links: Sequence[ConnectionState]) -> Operation[list[SessionInfo]]:
    """Run the ListSessions `call` on `links`, to its last page."""
    infos_by_id: dict[str, dict[ConnectionState, SessionInfo]] = {}
    subcalls = [create_subcall(call, link, clone_message(call.request)) for link in links]
    while subcalls:
        yield from run_calls_or_raise(subcalls)
        if call.partial == "refuse" and len(subcalls) == len(links):
            check_listing_complete({subcall.link: subcall.response for subcall in subcalls})
        for subcall in subcalls:
            for info in map(codec.decode_info, subcall.response.sessions):
                infos_by_id.setdefault(info.session_id, {})[subcall.link] = info
            subcall.request.page_token = subcall.response.next_page_token
        subcalls = [subcall for subcall in subcalls if subcall.request.page_token]
    sessions = []
    for _, infos in sorted(infos_by_id.items()):
        summary = merge_summaries(list(infos.values()))
        if (len(infos) > 1 or summary.other_shards) and not (summary.damage or summary.load_error):
            sessions += yield from _verify_summary(call, summary, links)
        else:
            sessions.append(summary)
    return sessions


def _verify_summary(call: Call, summary: SessionInfo, links: Sequence[ConnectionState]) -> Operation[list[SessionInfo]]:
    """Complete `summary` from the full descriptions on `links`. Return nothing if the session no longer exists."""
    lookup = Lookup({})
    found_sessions = yield from lookup.fetch_sessions(call, links, summary.session_id)
    lookup.add_sessions(found_sessions, len(links))
    if not lookup.live:
        if not found_sessions or (summary.settings.ttl is not None and not lookup.uncommitted):
            return []
        cause = "its creation has not committed" if lookup.uncommitted else "its deletion has not finished"
        return [SessionInfo(summary.session_id, load_error=f"{cause}; deleting the session frees its shards")]
    try:
        check_one_session(lookup.live, summary.session_id)
    except InvalidArgument as error:
        return [replace(summary, damage=str(error))]
    if (shard_map := lookup.live[0].shard_map) is None:
        return [summary]
    summary = merge_summaries([found.info for found in lookup.live])
    groups = tuple(group._replace(names=()) for group in summary.settings.groups)
    return [
        replace(
            summary,
            incarnation=shard_map.creator,
            settings=replace(summary.settings, groups=groups, structure="", model_spec=""),
            parameters=(),
            tensor_versions=(),
            tensor_count=len(shard_map.parameters),
        )
    ]
