"""Block-scaled int8 and int4, as `Quantization` in tensor.proto specifies them. Client and server both use this."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optstep.tensors.layout import BFLOAT16, DTYPES, FLOAT16, FLOAT32, Array, Shape
from optstep.v1 import tensor_pb2

BLOCK_DTYPE = DTYPES["uint8"]
QUANTIZABLE_DTYPES = FLOAT32, FLOAT16, BFLOAT16
BLOCK_SIZE = 128
_SCALE_BYTES = 2
# This many blocks are processed at a time, so that the temporary arrays stay in the CPU cache.
_CHUNK_BLOCK_COUNT = 512
_NAN_BITS = 0x7FC00000


class Quantizer(NamedTuple):
    """One block format. Its methods take row-major arrays: values as float32, and blocks as rows of bytes."""

    code: tensor_pb2.Quantization.ValueType
    bit_count: int

    def get_blocks_shape(self, element_count: int) -> Shape:
        """Return the shape of the uint8 array that encodes `element_count` values."""
        return -(-element_count // BLOCK_SIZE), _SCALE_BYTES + BLOCK_SIZE * self.bit_count // 8

    def encode(self, values: Array) -> Array:
        """Return the blocks for `values`, and overwrite `values` with their rounding errors.

        A block that has a NaN or an infinity decodes to NaN, so the server refuses it as it would the values.
        """
        blocks = np.empty(self.get_blocks_shape(values.size), BLOCK_DTYPE)
        max_level = np.float32(2 ** (self.bit_count - 1) - 1)
        with np.errstate(all="ignore"):
            for block_range, chunk in _iter_chunks(values):
                levels = np.abs(chunk)
                # Round the scale up to a bfloat16, so that no level exceeds `max_level`.
                scale_bits = np.minimum((levels.max(axis=1, keepdims=True) / max_level).view("<u4"), _NAN_BITS)
                scale_bits = (scale_bits + 0xFFFF) >> 16
                scales = (scale_bits << 16).view(FLOAT32)
                np.rint(np.divide(chunk, np.where(scales, scales, np.float32(1)), out=levels), out=levels)
                blocks[block_range, :_SCALE_BYTES] = scale_bits.astype("<u2").view(BLOCK_DTYPE)
                blocks[block_range, _SCALE_BYTES:] = self._pack_levels(levels.astype(np.int8))
                chunk -= np.multiply(levels, scales, out=levels)
        return blocks

    def decode(self, blocks: Array, out: Array, base: Array | None = None) -> None:
        """Write the values of `blocks` to `out`, plus those of `base`, which may be `out` itself."""
        flat_out, flat_base = out.reshape(-1), None if base is None else base.reshape(-1)
        with np.errstate(all="ignore"):
            for start in range(0, len(blocks), _CHUNK_BLOCK_COUNT):
                chunk = blocks[start : start + _CHUNK_BLOCK_COUNT]
                values = self._unpack_levels(chunk[:, _SCALE_BYTES:]).astype(FLOAT32)
                values *= get_scales(chunk)
                element_range = slice(start * BLOCK_SIZE, min((start + len(chunk)) * BLOCK_SIZE, out.size))
                values = values.reshape(-1)[: element_range.stop - element_range.start]
                if flat_base is None:
                    flat_out[element_range] = values
                else:
                    np.add(flat_base[element_range], values, out=flat_out[element_range])

    def _pack_levels(self, levels: Array) -> Array:
        if self.bit_count == 8:
            return levels.view(BLOCK_DTYPE)
        pairs = (levels + 8).view("<u2")
        packed: Array = (pairs | pairs >> 4).astype(BLOCK_DTYPE)
        return packed

    def _unpack_levels(self, packed: Array) -> Array:
        if self.bit_count == 8:
            return packed.view(np.int8)
        pairs = packed.astype("<u2")
        levels: Array = ((pairs | pairs << 4) & 0x0F0F).view(np.int8) - 8
        return levels


INT8, INT4 = Quantizer(tensor_pb2.QUANTIZATION_INT8, 8), Quantizer(tensor_pb2.QUANTIZATION_INT4, 4)


def get_scales(blocks: Array) -> Array:
    """Return the scale of each block, as a float32 column."""
    return blocks[:, :_SCALE_BYTES].view(BFLOAT16).astype(FLOAT32)


def _iter_chunks(values: Array) -> Iterator[tuple[slice, Array]]:
    """Yield each range of blocks, and its `values` with one row per block. Changes to those are written back."""
    flat = values.reshape(-1)
    full_block_count, tail_size = divmod(flat.size, BLOCK_SIZE)
    full_blocks = flat[: flat.size - tail_size].reshape(full_block_count, BLOCK_SIZE)
    for start in range(0, full_block_count, _CHUNK_BLOCK_COUNT):
        block_range = slice(start, min(start + _CHUNK_BLOCK_COUNT, full_block_count))
        yield block_range, full_blocks[block_range]
    if tail_size:
        padded = np.zeros((1, BLOCK_SIZE), FLOAT32)
        padded[0, :tail_size] = flat[-tail_size:]
        yield slice(full_block_count, None), padded
        flat[-tail_size:] = padded[0, :tail_size]
