"""The sum of squares of a tile of gradients, in SIMD. The order of additions is the same on every CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float64, types
from numba.core import cgutils
from numba.extending import intrinsic

from optstep.tensors.layout import Array
from optstep_server.rules.dtype_conversion import F64
from optstep_server.rules.jit.compiler import as_pointer, compiled, inlined
from optstep_server.rules.jit.memory_intrinsics import CACHE_LINE_BYTES, emit_prefetch

# LLVM divides a vector of this many partial sums among several registers, whose additions then overlap.
_LANE_COUNT = 32


def _sum_vector_squares(_: Any, pointer: Any, vector_count: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector_type, index_type = ir.VectorType(context.get_value_type(pointer.dtype), _LANE_COUNT), ir.IntType(32)
        vectors = builder.bitcast(args[0], vector_type.as_pointer())
        partial_sums = cgutils.alloca_once_value(builder, vector_type([0.0] * _LANE_COUNT))
        with cgutils.for_range(builder, args[1]) as loop:
            # The tile is in the cache, so prefetching the next one keeps the memory bus busy meanwhile.
            next_tile = builder.ptrtoint(builder.gep(vectors, [builder.add(loop.index, args[1])]), ir.IntType(64))
            for offset in range(0, _LANE_COUNT * pointer.dtype.bitwidth // 8, CACHE_LINE_BYTES):
                emit_prefetch(builder, builder.add(next_tile, next_tile.type(offset)))
            values = builder.load(builder.gep(vectors, [loop.index]), align=1)
            builder.store(builder.fadd(builder.load(partial_sums), builder.fmul(values, values)), partial_sums)
        sums, width = builder.load(partial_sums), _LANE_COUNT
        while width := width // 2:
            low, high = (
                builder.shuffle_vector(sums, sums, ir.VectorType(index_type, width)(list(range(first, first + width))))
                for first in (0, width)
            )
            sums = builder.fadd(low, high)
        return builder.extract_element(sums, index_type(0))

    return pointer.dtype(pointer, types.int64), generate


# Returns the sum of squares of `vector_count` * `_LANE_COUNT` elements at a typed pointer, in their own precision.
sum_vector_squares: Callable[[Any, int], float] = intrinsic(_sum_vector_squares)


@inlined
def _sum_typed_squares(values: Any, count: int) -> float:
    first, total = count - count % _LANE_COUNT, np.float64(sum_vector_squares(values, count // _LANE_COUNT))
    if total == np.inf:  # A float32 square can overflow where a float64 one does not.
        first, total = 0, np.float64(0)
    for i in range(first, count):
        total += np.float64(values[i]) * np.float64(values[i])
    return total


@inlined
def sum_squares(address: int, dtype_code: int, count: int) -> float:
    """Return the sum of squares of `count` float64 or float32 elements."""
    if dtype_code == F64:
        return _sum_typed_squares(as_pointer(address, np.float64), count)
    return _sum_typed_squares(as_pointer(address, np.float32), count)


@compiled(float64(float64[::1]))
def sum_in_order(values: Array) -> float:
    """Return the sum of `values`, added from first to last. NumPy's order depends on its version."""
    total = 0.0
    for value in values:
        total += value
    return total
