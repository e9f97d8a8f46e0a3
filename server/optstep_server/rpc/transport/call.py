"""The interface between a handler and its call, whether the call is unary or on the Exchange stream."""

from typing import Any, NamedTuple, Protocol

from google.protobuf.message import Message

from optstep.tensors.layout import EMPTY_TENSORS, Array, Layout, PackedTensors
from optstep_server.rpc.transport.transfer_budget import MemoryReservation
from optstep_server.sessions.session import Session


class Reply(NamedTuple):
    """A response message whose tensor lists are empty, and the tensors that the transport sends with it."""

    message: Message
    tensors: PackedTensors = EMPTY_TENSORS


class IncrementalConsumer(Protocol):
    """Processes a request's tensors while they are being received."""

    # Whether the outcome waits for an fsync. If so, the last chunk is processed incrementally too, so that the entire
    # reply is sent during the fsync.
    waits_for_fsync: bool

    def begin(self, request: PackedTensors, /) -> PackedTensors | None:
        """Start on the unfilled `request`. Return the reply if its bytes may be sent as they are computed."""

    def advance(self, received_bytes: int, reply_shift: int, /) -> int:
        """Process the first `received_bytes` of the request. Return the number of reply bytes computed so far.

        `reply_shift` is 0, or the previous result if all those bytes have been sent. The new bytes then go to the start
        of the reply's buffer, which is in the CPU cache. So a reply that `begin` returned can be sent only once.
        """


class Call:
    """One request and its reply. A handler validates `layout` first, and only then receives the tensors."""

    def __init__(self, layout: Layout, reservation: MemoryReservation) -> None:
        self.layout, self.reservation = layout, reservation
        self._session: Session | None = None
        self.reply_buffer: Array | None = (
            None  # A buffer into which the reply's tensors can be written, to avoid a copy.
        )

    async def receive(
        self,
        reply: Layout | None = None,
        *,
        scratch_bytes: int = 0,
        consumer: IncrementalConsumer | None = None,
        requires_private_copy: bool = True,
    ) -> PackedTensors:
        """Reserve memory from the transfer budget, then return the request's tensors.

        Args:
            reply: The layout of the reply, whose memory is reserved too.
            scratch_bytes: The number of scratch bytes to reserve.
            consumer: Processes the tensors while they are being received, if the transport supports that.
            requires_private_copy: If False, the result may be in shared memory, which the client can still modify.
        """
        raise NotImplementedError

    async def build_reply(self, response: Any, tensors: PackedTensors) -> Reply:
        """Return the reply to a step or a pull, with `tensors` in the encoding that the request asked for."""
        return Reply(response, tensors)

    def pin_session(self, session: Session) -> None:
        """Prevent `session` from expiring until this call is closed."""
        self._session = session
        session.begin_call()

    def close(self) -> None:
        self.reservation.release()
        if self._session:
            self._session.end_call()
