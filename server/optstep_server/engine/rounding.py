"""Rounding to decimals, exactly as Python's `round` does."""

import numpy as np

from optstep.tensors.layout import FLOAT64, FLOATS, Array, PackedTensors

_BLOCK_ELEMENTS = 2**16
_MAX_EXACT_EXPONENT = 22  # 10**22 is the largest power of ten that float64 represents exactly.


def round_in_place(tensors: PackedTensors, decimals: int) -> None:
    for tensor in tensors.views():
        if tensor.dtype in FLOATS:
            flat = tensor.reshape(-1)
            for start in range(0, len(flat), _BLOCK_ELEMENTS):
                block = flat[start : start + _BLOCK_ELEMENTS]
                with np.errstate(all="ignore"):
                    rounded = _round_array(block.astype(FLOAT64), decimals).astype(block.dtype)
                # Keep the original value if rounding overflows its dtype.
                np.copyto(block, rounded, where=np.isfinite(rounded))


def _round_array(values: Array, decimals: int) -> Array:
    if abs(decimals) > _MAX_EXACT_EXPONENT:
        rounded, needs_exact_rounding = values.copy(), np.ones(len(values), bool)
    else:
        power = float(10 ** abs(decimals))
        scaled = values * power if decimals >= 0 else values / power
        nearest = np.rint(scaled)
        rounded = nearest / power if decimals >= 0 else nearest * power
        # Scaling has a rounding error, which matters only if `scaled` is a tie or is too large to have a fraction.
        unchanged = ~(np.abs(scaled) < 2.0**55)
        needs_exact_rounding = ((np.abs(scaled - nearest) == 0.5) | (np.abs(scaled) >= 2.0**52)) & ~unchanged
        rounded[unchanged] = values[unchanged]
    rounded[needs_exact_rounding] = [_round_scalar(value, decimals) for value in values[needs_exact_rounding].tolist()]
    return rounded


def _round_scalar(value: float, decimals: int) -> float:
    try:
        return round(value, decimals)
    except OverflowError:
        return value
