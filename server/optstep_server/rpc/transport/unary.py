"""Unary calls, whose tensor elements are inside the request and response messages."""

from google.protobuf.message import Message

from optstep.errors import ResourceExhausted
from optstep.protocol import codec
from optstep.tensors.layout import EMPTY_LAYOUT, Layout, PackedTensors
from optstep_server.limits import MAX_MESSAGE_BYTES, format_size
from optstep_server.rpc.transport.call import Call, IncrementalConsumer, Reply
from optstep_server.rpc.transport.transfer_budget import MemoryReservation
from optstep_server.system.executor import run_blocking


class UnaryCall(Call):
    def __init__(self, request: Message, reservation: MemoryReservation) -> None:
        self._tensors = list(codec.iter_tensor_specs(codec.extract_tensors(request)))
        self._as_values = getattr(request, "as_values", False) or any(tensor.values for _, tensor in self._tensors)
        super().__init__(Layout.from_specs(spec for spec, _ in self._tensors), reservation)

    def _estimate_work(self, layout: Layout) -> int:
        # Each element of `values` is converted through a Python float, which is much slower than copying `data`.
        return layout.nbytes * 8 if self._as_values else layout.nbytes // 4

    async def receive(
        self,
        reply: Layout | None = None,
        *,
        scratch_bytes: int = 0,
        consumer: IncrementalConsumer | None = None,
        requires_private_copy: bool = True,
    ) -> PackedTensors:
        reply = reply or EMPTY_LAYOUT
        if reply.nbytes > MAX_MESSAGE_BYTES:
            raise ResourceExhausted(
                f"the reply would be {format_size(reply.nbytes)}, but the limit for a unary message is "
                f"{format_size(MAX_MESSAGE_BYTES)}; make this call on the Exchange stream",
                "MESSAGE_TOO_LARGE",
            )
        work = self._estimate_work(self.layout)
        arrays = await run_blocking(
            work, lambda: {spec[:2]: codec.decode_elements(spec, tensor) for spec, tensor in self._tensors}
        )
        await self.reservation.acquire(2 * self.layout.nbytes + 4 * reply.nbytes + scratch_bytes)
        return await run_blocking(work, PackedTensors.from_arrays, arrays)

    async def encode_reply(self, reply: Reply) -> bytes:
        def serialize_reply() -> bytes:
            tensors = codec.encode_tensors(reply.tensors, as_values=self._as_values)
            return tensors.SerializeToString() + reply.message.SerializeToString()

        await self.reservation.reacquire(4 * reply.tensors.layout.nbytes)
        return await run_blocking(self._estimate_work(reply.tensors.layout), serialize_reply)
