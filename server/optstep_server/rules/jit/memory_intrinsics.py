"""Memory intrinsics for the kernels: stack allocation, prefetching and non-temporal stores."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from optstep.tensors.layout import Array
from optstep_server.rules.jit.compiler import as_pointer, compiled, copy_bytes, inlined

CACHE_LINE_BYTES = 64
# Larger results are evicted from the CPU cache before they are read again, so they use non-temporal stores.
MAX_CACHED_ELEMENTS = 2**21


def _emit_alloca(builder: Any, size: int) -> Any:
    # numba's `alloca_once` would zero the block with one store per byte, which takes LLVM minutes to compile.
    with builder.goto_entry_block():
        block = builder.alloca(ir.ArrayType(ir.IntType(8), size))
    block.align = CACHE_LINE_BYTES
    return block


def _allocate_on_stack(_: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return builder.ptrtoint(_emit_alloca(builder, size.literal_value), ir.IntType(64))

    return (types.int64(size), generate) if isinstance(size, types.IntegerLiteral) else None


def _allocate_line(_: Any, element_type: Any) -> Any:
    result = types.CPointer(element_type.instance_type)

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return builder.bitcast(_emit_alloca(builder, CACHE_LINE_BYTES), context.get_value_type(result))

    return result(element_type), generate


def _copy_line(_: Any, source: Any, target: Any, non_temporal: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        line_pointer = ir.VectorType(ir.IntType(64), CACHE_LINE_BYTES // 8).as_pointer()
        values = builder.load(builder.bitcast(args[0], line_pointer), align=1)
        store = builder.store(values, builder.inttoptr(args[1], line_pointer), align=CACHE_LINE_BYTES)
        if non_temporal.literal_value:
            store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(source, types.int64, non_temporal), generate


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emit a prefetch of the cache line at the integer `address`, which need not be valid."""
    byte_pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
    function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
    for_reading, max_locality, data_cache = int32(0), int32(3), int32(1)
    function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], function_type)
    builder.call(function, [builder.inttoptr(address, byte_pointer), for_reading, max_locality, data_cache])


def _prefetch_line(_: Any, address: Any) -> Any:
    return types.void(types.int64), lambda context, builder, _, args: emit_prefetch(builder, args[0])


def emit_store_fence(builder: Any) -> None:
    """Emit a fence that orders earlier non-temporal stores before later stores, for the module's target triple."""
    if builder.module.triple.startswith("x86_64"):
        # LLVM may lower `fence seq_cst` to a locked instruction, which need not order non-temporal stores.
        signature = ir.FunctionType(ir.VoidType(), [])
        builder.call(builder.module.declare_intrinsic("llvm.x86.sse.sfence", (), signature), [])
    else:
        builder.fence("seq_cst")  # On AArch64 this is DMB ISH, which orders STNP as it does any other store.


def _fence_stores(_: Any) -> Any:
    return types.void(), lambda context, builder, *_: emit_store_fence(builder)


# Returns the address of `size` uninitialized bytes, valid until the calling function returns. An array is not a
# substitute: numba frees it after its last reference, even while its address is in use.
allocate_on_stack: Callable[[int], int] = intrinsic(prefer_literal=True)(_allocate_on_stack)
# Returns a typed pointer to one cache line on the stack. Its address does not escape, so LLVM can keep it in registers.
allocate_line: Callable[[Any], Any] = intrinsic(_allocate_line)
# Copies one cache line from a pointer to an aligned address, with a non-temporal store if the last argument is True.
copy_line: Callable[[Any, int, bool], None] = intrinsic(prefer_literal=True)(_copy_line)
prefetch_line: Callable[[int], None] = intrinsic(_prefetch_line)
# Non-temporal stores are weakly ordered, so other threads may read their results only after this fence.
fence_stores: Callable[[], None] = intrinsic(_fence_stores)


@inlined
def prefetch_bytes(address: int, size: int) -> None:
    """Prefetch up to four cache lines from `address`. The hardware prefetcher continues from there."""
    end = address + min(size, 4 * CACHE_LINE_BYTES)
    for line_address in range(address - address % CACHE_LINE_BYTES, end, CACHE_LINE_BYTES):
        prefetch_line(line_address)


@inlined
def copy_non_temporal(source: int, target: int, size: int) -> None:
    """Copy `size` bytes with non-temporal stores, which skip the read of each cache line that a normal store causes."""
    head = min(-target % CACHE_LINE_BYTES, size)
    tail = size - (size - head) % CACHE_LINE_BYTES
    copy_bytes(source, target, head)
    for offset in range(head, tail, CACHE_LINE_BYTES):
        copy_line(as_pointer(source + offset, np.uint8), target + offset, True)
    copy_bytes(source + tail, target + tail, size - tail)


@compiled(types.void(types.uint8[::1], types.uint8[::1]))
def stream_bytes(source: Array, target: Array) -> None:
    """Copy `source` to `target`, which has the same length, with non-temporal stores."""
    copy_non_temporal(np.int64(source.ctypes.data), np.int64(target.ctypes.data), len(source))  # type: ignore[arg-type]
    fence_stores()
