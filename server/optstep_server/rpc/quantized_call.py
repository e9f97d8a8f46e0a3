"""Decoding a step's quantized gradients, and quantizing a reply. Sessions see only float32."""

from optstep.errors import InvalidArgument
from optstep.protocol.quantization import BLOCK_DTYPE, INT4, INT8, QUANTIZABLE_DTYPES, Quantizer
from optstep.tensors.layout import FLOAT32, GRADIENT, PARAMETER, ROWS, Layout, PackedTensors, TensorSpec
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.engine.schema import Schema
from optstep_server.limits import Limits
from optstep_server.rpc.transport.call import Call, IncrementalConsumer, Reply
from optstep_server.sessions.references import QuantizedReply
from optstep_server.sessions.session import Session
from optstep_server.system.executor import run_blocking


def _get_quantizer(field_name: str, code: int) -> Quantizer:
    for quantizer in (INT8, INT4):
        if code == quantizer.code:
            return quantizer
    raise InvalidArgument(
        f"{field_name} must be QUANTIZATION_INT8 or QUANTIZATION_INT4, not {code}", "BAD_QUANTIZATION"
    )


def _decode_spec(spec: TensorSpec, layout: Layout, schema: Schema, quantizer: Quantizer) -> TensorSpec:
    """Return the spec of the values that `spec`, an entry of `layout`, encodes."""
    if (spec.role, spec.dtype) != (GRADIENT, BLOCK_DTYPE):
        return spec
    (tensor,) = schema.find([spec.name])
    if (ROWS, spec.name) in layout.index:
        raise InvalidArgument(f"{spec} has row indices, so it cannot be quantized", "BAD_QUANTIZATION")
    if spec.shape != (expected_shape := quantizer.get_blocks_shape(tensor.size)):
        raise InvalidArgument(
            f"{spec} has blocks of shape {spec.shape}, but int{quantizer.bit_count} for a parameter of shape "
            f"{tensor.shape} needs {expected_shape}",
            "BAD_QUANTIZATION",
        )
    return spec._replace(dtype=FLOAT32, shape=tensor.shape)


class QuantizedCall(Call):
    """Wraps the Step or Pull `call` to `session`, whose `request` asks for quantization in either direction."""

    def __init__(self, call: Call, request: pb.StepRequest | pb.PullRequest, session: Session, limits: Limits) -> None:
        # `reply_buffer` stays None: the references must not be computed from memory that a client can write.
        super().__init__(call.layout, call.reservation)
        self._call, self._session_to_encode = call, session
        self._upload: Quantizer | None = None
        self._download: QuantizedReply | None = None
        if code := getattr(request, "gradient_quantization", 0):
            self._upload = quantizer = _get_quantizer("gradient_quantization", code)
            schema, layout = session.state.store.schema, call.layout
            self.layout = Layout.from_specs(_decode_spec(spec, layout, schema, quantizer) for spec in layout.entries)
        if request.HasField("quantized_reply"):
            if getattr(request, "bfloat16_reply", False):
                raise InvalidArgument("quantized_reply cannot be combined with bfloat16_reply", "BAD_QUANTIZATION")
            message = request.quantized_reply
            limits.check_name(message.reference_name)
            limits.check_name(message.fallback_reference_name)
            quantizer = _get_quantizer("quantized_reply.quantization", message.quantization)
            self._download = QuantizedReply(
                quantizer, message.reference_name, message.reference_ids, message.fallback_reference_name
            )

    def _estimate_encoded_bytes(self, reply: Layout | None) -> int:
        """Return the size of `reply` if each tensor that can be quantized is sent as a full copy."""
        if reply is None or self._download is None:
            return 0
        return sum(spec.nbytes * max(4 // spec.dtype.itemsize, 1) for spec in reply.entries)

    async def receive(
        self,
        reply: Layout | None = None,
        *,
        scratch_bytes: int = 0,
        consumer: IncrementalConsumer | None = None,
        requires_private_copy: bool = True,
    ) -> PackedTensors:
        scratch_bytes += self._estimate_encoded_bytes(reply)
        if self._upload is None:
            return await self._call.receive(
                reply, scratch_bytes=scratch_bytes, requires_private_copy=requires_private_copy
            )
        encoded = await self._call.receive(
            reply, scratch_bytes=scratch_bytes + self.layout.nbytes, requires_private_copy=False
        )
        return await run_blocking(self.layout.nbytes, self._decode_gradients, self._upload, encoded)

    def _decode_gradients(self, quantizer: Quantizer, encoded: PackedTensors) -> PackedTensors:
        decoded = PackedTensors.allocate(self.layout)
        for source, target in zip(encoded.views(), decoded.views(), strict=True):
            if source.dtype == target.dtype:
                target[...] = source
            else:
                quantizer.decode(source, target)
        return decoded

    async def build_reply(self, response: pb.StepResponse | pb.PullResponse, tensors: PackedTensors) -> Reply:
        if (download := self._download) is None:
            return Reply(response, tensors)
        held_ids = {
            spec.name: download.reference_ids[spec.name]
            for spec in tensors.layout.filter_by_role(PARAMETER)
            if spec.name in download.reference_ids
            and spec.dtype in QUANTIZABLE_DTYPES
            and (ROWS, spec.name) not in self.layout.index
        }
        # A push that has waited for its round has released its reservation.
        await self.reservation.reacquire(self._estimate_encoded_bytes(tensors.layout))
        session = self._session_to_encode
        tensors, reference_ids = await session.references.encode_reply(
            session.state, tensors, response.outcome.version, download._replace(reference_ids=held_ids)
        )
        response.reference_ids.update(reference_ids)
        return Reply(response, tensors)
