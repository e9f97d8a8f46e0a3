"""Decorators that compile with numba, and intrinsics for operations that its Python subset lacks."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, register_jitable

from optstep_server.rules.jit.cache import KernelCache

# No fastmath: with it, results would depend on the processor, and a journal could not be replayed on another.
_OPTIONS = {"error_model": "numpy"}
# (element count, address of the arguments, address of the coefficients) -> 1 if any result is invalid, else 0.
_LOOP_SIGNATURE = types.int64(types.int64, types.int64, types.int64)


def compiled[F: Callable[..., Any]](*signatures: Any) -> Callable[[F], F]:
    """Compile at import, so that no request waits for it, and release the GIL."""

    def compile_function(function: F) -> Any:
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
        dispatcher._cache = KernelCache(function)
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    return compile_function


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from compiled code, which inlines it."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)  # type: ignore[no-any-return]


def compile_loop(loop: Callable[[int, int, int], int], name: str, *inner_functions: Callable[..., Any]) -> Any:
    """Compile the closure `loop` into an object whose `address` can be passed to `call_loop`.

    `name` must be unique to the variables that `loop` and the `inner_functions` that it calls have captured. numba
    derives symbols and cache file names from `__qualname__`, which all closures of one definition would share.
    """
    for function in (loop, *inner_functions):
        function.__qualname__ = f"{function.__name__}_{name}"
    callback: Any = CFunc(loop, (_LOOP_SIGNATURE.args, _LOOP_SIGNATURE.return_type), {}, dict(_OPTIONS))
    callback._cache = KernelCache(loop)
    callback.compile()
    return callback


def _as_pointer(_: Any, address: Any, element_type: Any) -> Any:
    result = types.CPointer(element_type.instance_type)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element_type), generate


def _call_loop(_: Any, address: Any, count: Any, arguments: Any, coefficients: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 3)
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), args[1:])

    return types.int64(types.int64, *_LOOP_SIGNATURE.args), generate


def _copy_bytes(_: Any, source: Any, target: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        source_pointer, target_pointer = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, target_pointer, source_pointer, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _vectorize_loop(_: Any, lane_count: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> None:
        module, blocks, int32 = builder.module, builder.function.blocks, ir.IntType(32)
        hint_values = {"vectorize.width": [int32(lane_count.literal_value)], "interleave.count": [int32(1)]}
        hints = ir.MDValue(module, [], str(len(module.metadata)))
        # LLVM requires loop metadata to have itself as its first operand, and to be attached to the loop's back edge.
        hints.operands = (
            hints,
            *(module.add_metadata([f"llvm.loop.{name}", *values]) for name, values in hint_values.items()),
        )
        for block_index, block in enumerate(blocks):
            for instruction in block.instructions:
                if isinstance(instruction, ir.LoadInstr | ir.StoreInstr):
                    instruction.set_metadata("llvm.mem.parallel_loop_access", hints)
                elif isinstance(instruction, ir.Branch) and instruction.operands[0] in blocks[:block_index]:
                    instruction.set_metadata("llvm.loop", hints)

    return (types.void(lane_count), generate) if isinstance(lane_count, types.IntegerLiteral) else None


as_pointer: Callable[[int, Any], Any] = intrinsic(_as_pointer)  # as_pointer(address, np.float32)[i]
call_loop: Callable[[int, int, int, int], int] = intrinsic(_call_loop)
copy_bytes: Callable[[int, int, int], None] = intrinsic(_copy_bytes)  # copy_bytes(source, target, size)
# Vectorizes the preceding loop with `lane_count` lanes. No iteration may access memory that another one writes.
vectorize_loop: Callable[[int], None] = intrinsic(prefer_literal=True)(_vectorize_loop)
