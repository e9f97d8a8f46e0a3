"""The actions that an operation yields to its driver.

An operation is a generator that does no I/O. It yields a `Call` to send it once, `ConcurrentCalls` to run several, a
`BlockingCall`, or a number of seconds to sleep. The blocking and asyncio drivers differ only in how they wait.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Protocol

from google.protobuf.message import Message

from optstep.errors import Error
from optstep.protocol.framing import Frame
from optstep.rpc.endpoint import Endpoint
from optstep.rpc.shared_memory import Region, SharedArrays
from optstep.tensors.batch import EMPTY_BATCH, Batch
from optstep.tensors.buffer_pool import BufferPool
from optstep.tensors.layout import EMPTY_TENSORS, Array, PackedTensors

type Operation[T] = Generator[Call | ConcurrentCalls | BlockingCall[Any] | float, None, T]
type Messages = Iterator[Frame]
type Progress = Callable[[int, int], None]  # (transferred_bytes, total_bytes)

# The default timeout of a call is DEFAULT_TIMEOUT seconds plus the time to transfer its bytes at this rate.
DEFAULT_TIMEOUT = 60.0
SLOWEST_BYTES_PER_SECOND = 5e6


def generate_id() -> str:
    """Return 128 random bits in hexadecimal."""
    return os.urandom(16).hex()


class BlockingCall[T]:
    """A `function` that blocks, such as file I/O, and must therefore not run on an event loop."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._errors: list[Exception] = []

    def execute(self) -> None:
        """Call the function, and store its result or exception."""
        try:
            self._result = self._function()
        except Exception as error:
            self._errors.append(error)

    def take_result(self) -> T:
        """Return the stored result, or raise the stored exception."""
        if self._errors:
            # The traceback refers to this object, so keeping the error here would make a reference cycle.
            raise self._errors.pop()
        return self._result


def run_blocking[T](function: Callable[[], T]) -> Operation[T]:
    """Return or raise as `function` does. The blocking client calls it directly, the asyncio client in a thread.

    A cancelled asyncio call waits for `function` to return, so the operation's cleanup never runs concurrently with it.
    """
    yield (call := BlockingCall(function))
    return call.take_result()


class Target(Protocol):
    """The arguments of `connect` that apply to one server and to a cluster alike."""

    @property
    def address(self) -> str:
        """The server's address, or a cluster's comma-separated addresses."""

    @property
    def timeout(self) -> float | None:
        """The timeout of each call in seconds, or None for the default."""


class Transcoder(Protocol):
    """Converts the tensors of a call to one server to and from their format on the wire. Its methods can block.

    Attributes:
        decodes_reply: Whether decoding needs a reply at a committed version, which a shard's vote does not have.
    """

    decodes_reply: bool

    def encode_request(self, call: Call) -> None:
        """Replace `call.batch`, and set the fields of `call.request` that describe the format. It can be repeated."""

    def decode_reply(self, call: Call) -> None:
        """Replace `call.reply`."""


class ConnectionState(ABC):
    """A link: the destination of calls, and the state that they share.

    `ServerLink` runs a call on one server, with retries. `Router` divides it into subcalls on `ServerLink`s.

    Attributes:
        endpoint: The address and timeout.
        buffer_pool: Buffers for replies.
        input_pool: Buffers for `Call.copy_inputs`.
        velocities: The incarnation, version and version token of each velocity session in use, for its guard.
    """

    def __init__(self, endpoint: Target) -> None:
        self.endpoint = endpoint
        self.buffer_pool, self.input_pool = BufferPool(), BufferPool()
        self.velocities: dict[str, tuple[str, int, bytes]] = {}
        self._is_closed = False
        self._pid = os.getpid()

    @abstractmethod
    def run_call[T](self, call: Call, finish: Callable[[Call], T]) -> Operation[T]:
        """Run `call` within its timeout, and return `finish(call)`."""

    @abstractmethod
    def get_membership_server(self, session_id: str, incarnation: str) -> tuple[Endpoint, str] | None:
        """Return the server that tracks the session's workers and its incarnation there, if they are known."""

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that created the link."""
        return os.getpid() != self._pid

    def close(self) -> None:
        """Free the pooled buffers, and reject later calls."""
        self._is_closed = True
        self.buffer_pool.close()
        self.input_pool.close()

    def check_usable(self) -> None:
        """Raise if the link is closed, or was inherited through a fork."""
        if self.is_inherited:
            raise Error("a client cannot be used after a fork; connect again in the child process", "FORKED")
        if self._is_closed:
            raise Error("the client is closed", "CLIENT_CLOSED")


class Call:
    """The data of one request and, once it has run, of its reply.

    Args:
        link: The server or cluster that receives the request.
        request: The request message, without tensors.
        batch: The request's tensors.
        changes: Whether the request modifies a session.
        wait: Seconds that the server may hold the request by design, which are added to the timeout.
        work: Bytes that the server processes besides those transferred, which extend the default timeout.
        reply_bytes: The estimated size of the reply's tensors.
        progress: Called as tensors are transferred.
        timeout: Seconds for all attempts. Replaces the link's timeout.
        may_have_applied: Whether an earlier attempt may have committed.
        output_buffer: Receives the reply's tensors, if it has exactly their size.

    Attributes:
        nbytes: The size of the request's tensors plus `reply_bytes`.
        reply_pool: Allocates the reply's tensors.
        shared: The shared arrays whose gradients are the last tensors of `batch`, if any.
        deliver: Consumes the reply's tensors. If it is also passed a region, they are in that shared memory, and are
            valid only until it returns.
        transcoder: Encodes the request and decodes the reply, of this call or of its subcalls.
        partial: How a cluster treats shards that have diverged: "refuse", "accept", or "ignore" before a deletion.
            For a listing or a server set update, "accept" permits addresses that omit a server of the set.
        deadline: The `time.monotonic()` value at which the current run times out.
        is_cancelled: Set from another thread when the caller has stopped waiting, and may modify the arrays.
        response: The response message, without tensors.
        reply: The reply's tensors.
    """

    def __init__(
        self,
        link: ConnectionState,
        request: Any,
        batch: Batch = EMPTY_BATCH,
        *,
        changes: bool = False,
        wait: float = 0,
        work: int = 0,
        reply_bytes: int = 0,
        progress: Progress | None = None,
        timeout: float | None = None,
        may_have_applied: bool = False,
        output_buffer: Array | None = None,
    ) -> None:
        self.link, self.request, self.batch = link, request, batch
        self.changes, self.progress, self.output_buffer = changes, progress, output_buffer
        self.reply_bytes, self.nbytes = reply_bytes, batch.layout.nbytes + reply_bytes
        default_timeout = DEFAULT_TIMEOUT + (self.nbytes + work) / SLOWEST_BYTES_PER_SECOND
        self.timeout = (timeout or link.endpoint.timeout or default_timeout) + wait
        self.may_have_applied = may_have_applied
        self.reply_pool = link.buffer_pool
        self.shared: SharedArrays | None = None
        self.deliver: Callable[[PackedTensors, Region | None], None] | None = None
        self.transcoder: Transcoder | None = None
        self.partial = "refuse"
        self.deadline = 0.0
        self.is_cancelled = False
        self.response: Any = None
        self.reply = EMPTY_TENSORS

    def run[T](self, finish: Callable[[Call], T]) -> Operation[T]:
        """Run the call on its link, and return `finish(self)`."""
        return self.link.run_call(self, finish)

    def copy_inputs(self) -> None:
        """Copy the request's tensors, so that the caller may modify its arrays before they are sent."""
        layout = self.batch.layout
        self.batch, self.shared = Batch(layout, self.link.input_pool.copy(layout, self.batch.arrays).views()), None

    def set_result(self, response: Message, reply: PackedTensors = EMPTY_TENSORS) -> None:
        """Store a `response` and `reply` that were assembled from subcalls, and pass `reply` to `deliver`."""
        self.response, self.reply = response, reply
        if self.deliver:
            self.deliver(reply, None)


class ConcurrentCalls:
    """Runs `calls` concurrently, each with its own retries.

    Attributes:
        operations: The operation that runs each call.
        errors: Set by the driver: each call's error, or None.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls, self.operations = calls, [call.run(lambda _: None) for call in calls]
        self.errors: list[Error | None] = []
