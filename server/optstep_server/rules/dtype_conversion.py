"""Floating-point conversions. numba has no half precision, so float16 and bfloat16 use bit operations."""

from typing import Any

import numpy as np
from numba import int64, void

from optstep.tensors.layout import FLOATS
from optstep_server.rules.jit.compiler import as_pointer, compiled, copy_bytes, inlined

# The kernels' dtype codes. RAW treats a tensor that has no rule as plain bytes.
F64, F32, F16, BF16, RAW = range(5)
DTYPE_CODES = {dtype: dtype_code for dtype_code, dtype in enumerate(FLOATS)}


@inlined
def get_item_size(dtype_code: int) -> int:
    return 8 if dtype_code == F64 else 4 if dtype_code == F32 else 1 if dtype_code == RAW else 2


@inlined
def _to_bits(value: Any) -> Any:
    return np.float32(value).view(np.uint32)


@inlined
def _from_bits(bits: Any) -> Any:
    return np.uint32(bits).view(np.float32)


@inlined
def _from_bfloat16(bits: Any) -> Any:
    return _from_bits(np.uint32(bits) << 16)


@inlined
def _to_bfloat16(value: Any) -> Any:
    """Round to nearest, ties to even, but never up to infinity."""
    bits = _to_bits(value)
    rounded = np.uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return np.uint16(rounded - 1) if rounded & 0x7FFF == 0x7F80 else rounded


@inlined
def _from_float16(bits: Any) -> Any:
    magnitude = np.int32(bits & 0x7FFF)
    # Moving the exponent's bias from 15 to 127 adds 112; infinity and NaN need another 112.
    normal = np.uint32((magnitude << 13) + (0x70000000 if magnitude >= 0x7C00 else 0x38000000))
    subnormal = _to_bits(np.float32(magnitude) * np.float32(2.0**-24))
    return _from_bits((subnormal if magnitude < 0x400 else normal) | np.uint32(bits & 0x8000) << 16)


@inlined
def _to_float16(value: Any) -> Any:
    """Round to nearest, ties to even. `value` must be in range, which the update loop has checked."""
    magnitude = np.uint32(_to_bits(value) & 0x7FFFFFFF)
    normal = np.uint16((magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13)
    # Adding 0.5 shifts a float16 subnormal's mantissa into the lowest bits, correctly rounded.
    subnormal = np.uint16(_to_bits(_from_bits(magnitude) + np.float32(0.5)))
    return np.uint16((subnormal if magnitude < 0x38800000 else normal) | np.uint16(_to_bits(value) >> 16 & 0x8000))


@inlined
def _widen_elements(source: int, dtype_code: int, target: Any, count: int) -> None:
    if dtype_code == F64:
        for i in range(count):
            target[i] = as_pointer(source, np.float64)[i]
    elif dtype_code == F32:
        for i in range(count):
            target[i] = as_pointer(source, np.float32)[i]
    elif dtype_code == F16:
        for i in range(count):
            target[i] = _from_float16(as_pointer(source, np.uint16)[i])
    else:
        for i in range(count):
            target[i] = _from_bfloat16(as_pointer(source, np.uint16)[i])


@compiled(void(int64, int64, int64, int64, int64))
def convert_elements(source: int, source_dtype: int, target: int, target_dtype: int, count: int) -> None:
    """Copy elements from any type to float64 or float32, or from float32 to half precision."""
    if source_dtype == target_dtype:
        copy_bytes(source, target, count * get_item_size(source_dtype))
    elif target_dtype == F64:
        _widen_elements(source, source_dtype, as_pointer(target, np.float64), count)
    elif target_dtype == F32:
        _widen_elements(source, source_dtype, as_pointer(target, np.float32), count)
    elif target_dtype == F16:
        for i in range(count):
            as_pointer(target, np.uint16)[i] = _to_float16(as_pointer(source, np.float32)[i])
    else:
        for i in range(count):
            as_pointer(target, np.uint16)[i] = _to_bfloat16(as_pointer(source, np.float32)[i])


@compiled(void(int64, int64, int64, int64, int64))
def merge_master_weights(master: int, half: int, dtype_code: int, target: int, count: int) -> None:
    """Widen the weights at `half` into `target`, but keep each weight at `master` that rounds to the incoming value."""
    current, incoming = as_pointer(master, np.float32), as_pointer(half, np.uint16)
    result = as_pointer(target, np.float32)
    if dtype_code == F16:
        for i in range(count):
            is_unchanged = (_to_float16(current[i]) == incoming[i]) & (abs(current[i]) <= np.float32(65504))
            result[i] = current[i] if is_unchanged else _from_float16(incoming[i])
    else:
        for i in range(count):
            result[i] = current[i] if _to_bfloat16(current[i]) == incoming[i] else _from_bfloat16(incoming[i])
