"""Tensor encodings: the formats in which a step's gradients and parameters are transferred.

To add an encoding, implement `TensorEncoding` and register it in `_ENCODINGS`.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

from optstep.errors import InvalidArgument, quote
from optstep.protocol.quantization import INT4, INT8, Quantizer
from optstep.tensors.batch import Batch
from optstep.tensors.buffer_pool import BufferPool
from optstep.tensors.cache import cache_per_instance
from optstep.tensors.layout import BFLOAT16, FLOAT32, GRADIENT, Layout, PackedTensors
from optstep.v1 import optimizer_pb2 as pb


class TensorEncoding(ABC):
    """The client's side of one value of `upload=` and `download=`."""

    # Whether the server can read the gradients directly from the caller's shared arrays.
    supports_zero_copy: ClassVar[bool] = False
    # Set if the encoding has state between steps, which `QuantizedStep` then manages.
    quantizer: Quantizer | None = None

    @abstractmethod
    def encode_gradients(self, batch: Batch) -> Batch:
        """Return `batch` as it is to be sent."""

    @abstractmethod
    def set_reply_encoding(self, request: pb.StepRequest) -> None:
        """Make `request` ask for parameters in this encoding."""

    @abstractmethod
    def decode_parameters(self, reply: PackedTensors, result_layout: Layout, buffer_pool: BufferPool) -> PackedTensors:
        """Return the tensors of `reply` in `result_layout`, which has the parameters' own dtypes."""


class RawEncoding(TensorEncoding):
    """Each tensor is transferred in its own dtype."""

    supports_zero_copy = True

    def encode_gradients(self, batch: Batch) -> Batch:
        return batch

    def set_reply_encoding(self, request: pb.StepRequest) -> None:
        """This encoding is the default, so no field is set."""

    def decode_parameters(self, reply: PackedTensors, result_layout: Layout, buffer_pool: BufferPool) -> PackedTensors:
        return reply


class Bfloat16Encoding(TensorEncoding):
    """float32 tensors are rounded to bfloat16. Tensors of other dtypes are unchanged."""

    def encode_gradients(self, batch: Batch) -> Batch:
        # Only the layout changes here. The values are rounded one chunk at a time, as they are sent.
        return Batch(_get_bfloat16_layout(batch.layout), batch.arrays, True)

    def set_reply_encoding(self, request: pb.StepRequest) -> None:
        request.bfloat16_reply = True

    def decode_parameters(self, reply: PackedTensors, result_layout: Layout, buffer_pool: BufferPool) -> PackedTensors:
        return reply if result_layout is reply.layout else buffer_pool.copy(result_layout, reply.views())


class QuantizedEncoding(RawEncoding):
    """Blocks in the format of `quantizer`. They are encoded after sharding, so the handle sees unchanged tensors."""

    supports_zero_copy = False

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer


@cache_per_instance
def _get_bfloat16_layout(layout: Layout) -> Layout:
    return Layout.from_specs(
        entry._replace(dtype=BFLOAT16) if (entry.role, entry.dtype) == (GRADIENT, FLOAT32) else entry
        for entry in layout.entries
    )


RAW_ENCODING = RawEncoding()
_ENCODINGS: dict[object, TensorEncoding] = {
    "bfloat16": Bfloat16Encoding(),
    "int8": QuantizedEncoding(INT8),
    "int4": QuantizedEncoding(INT4),
    None: RAW_ENCODING,
}


def get_encoding(parameter_name: str, value: object) -> TensorEncoding:
    """Return the encoding that `value` names. `parameter_name` is "upload" or "download", for the error message."""
    try:
        return _ENCODINGS[value]
    except KeyError, TypeError:
        names = ", ".join(quote(name) for name in _ENCODINGS if name)
        raise InvalidArgument(f"{parameter_name} must be {names} or None, not {quote(value)}") from None
