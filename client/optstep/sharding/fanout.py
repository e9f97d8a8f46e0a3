"""Concurrent subcalls to several servers."""

import functools
import math
import time
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from optstep.errors import Error
from optstep.rpc.call import Call, ConcurrentCalls, ConnectionState, Operation
from optstep.tensors.batch import EMPTY_BATCH, Batch
from optstep.tensors.layout import Array


def clone_message(request: Any) -> Any:
    """Return a deep copy of the protobuf message `request`."""
    (copy := type(request)()).CopyFrom(request)
    return copy


def format_addresses(links: Sequence[ConnectionState]) -> str:
    """Return the addresses of `links`, for an error message."""
    return ", ".join(link.endpoint.address for link in links)


def create_subcall(
    parent: Call,
    link: ConnectionState,
    request: Message,
    batch: Batch = EMPTY_BATCH,
    reply_bytes: int = 0,
    output_buffer: Array | None = None,
    *,
    changes: bool = False,
    max_timeout: float = math.inf,
) -> Call:
    """Return a call to one server that has the deadline of `parent`, or `max_timeout` seconds if that is earlier.

    `changes` is whether this call can commit the change of `parent`. The other arguments are those of `Call`.
    """
    subcall = Call(
        link,
        request,
        batch,
        changes=changes,
        reply_bytes=reply_bytes,
        timeout=min(max(parent.deadline - time.monotonic(), 0.001), max_timeout),
        may_have_applied=changes and parent.may_have_applied,
        output_buffer=output_buffer,
    )
    subcall.reply_pool = parent.reply_pool
    subcall.transcoder = parent.transcoder
    return subcall


def run_calls(subcalls: Sequence[Call]) -> Operation[list[Error | None]]:
    """Run `subcalls` concurrently, and return each one's error or None."""
    yield (concurrent_calls := ConcurrentCalls(subcalls))
    return concurrent_calls.errors


def run_calls_or_raise(subcalls: Sequence[Call]) -> Operation[None]:
    """Run `subcalls` concurrently, and raise the first error, unmodified."""
    for error in (yield from run_calls(subcalls)):
        if error:
            raise error


def report_progress(parent: Call, subcalls: Sequence[Call]) -> None:
    """Make `subcalls` report their combined progress to the callback of `parent`, if it has one."""
    if progress := parent.progress:
        byte_counts = [(0, subcall.nbytes) for subcall in subcalls]

        def report_subcall(index: int, done: int, total: int) -> None:
            byte_counts[index] = done, total
            progress(sum(done for done, _ in byte_counts), sum(total for _, total in byte_counts))

        for index, subcall in enumerate(subcalls):
            subcall.progress = functools.partial(report_subcall, index)
