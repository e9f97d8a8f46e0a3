"""The loop that applies a formula to each element, compiled for every formula in float64 and float32."""

from collections.abc import Callable
from typing import Any

import numpy as np

from optstep_server.rules.dtype_conversion import F32, F64
from optstep_server.rules.formulas import FORMULAS, UpdateResult, update_identity
from optstep_server.rules.jit.compiler import as_pointer, compile_loop, inlined, vectorize_loop
from optstep_server.rules.jit.memory_intrinsics import CACHE_LINE_BYTES, allocate_line, copy_line

SLOT_COUNT = 4  # Slot 0 holds a tensor's weights, and slots 1 to 3 hold its optimizer state.
# Indices into a loop's array of 8-byte arguments: a read and a write address per slot, the gradient's address, and the
# largest valid magnitude of a weight as a float64.
READ_ADDRESSES, WRITE_ADDRESSES, GRADIENT_ADDRESS, WEIGHT_LIMIT = 0, SLOT_COUNT, 2 * SLOT_COUNT, 2 * SLOT_COUNT + 1
# If this address is not 0, the slots are written with non-temporal stores and the new weights are also copied to it.
# Each slot must then consist of aligned cache lines, and a slot whose write address is 0 is not written.
CACHED_COPY_ADDRESS, ARGUMENT_COUNT = WEIGHT_LIMIT + 1, WEIGHT_LIMIT + 2


@inlined
def _get_slot_pointers(w: int, a: int, b: int, c: int, float_type: Any) -> Any:
    return as_pointer(w, float_type), as_pointer(a, float_type), as_pointer(b, float_type), as_pointer(c, float_type)


def _compile_formula(update: Callable[..., UpdateResult], state_count: int, float_type: Any) -> Any:
    item_size = np.dtype(float_type).itemsize
    lane_count = CACHE_LINE_BYTES // item_size

    @inlined
    def update_elements(first: int, count: int, inputs: Any, outputs: Any, constants: Any) -> bool:
        (w, a, b, c, gradient), (new_w, new_a, new_b, new_c), (weight_limit, scale, k) = inputs, outputs, constants
        is_valid, zero = True, float_type(0)
        for j in range(count):
            i = first + j
            g = gradient[i] * scale
            result = update(
                w[i],
                g,
                a[i] if state_count > 0 else zero,
                b[i] if state_count > 1 else zero,
                c[i] if state_count > 2 else zero,
                k,
            )
            new_w[j] = result[0]
            nan_if_invalid = zero * g  # Zero, or NaN if a factor is NaN or infinite. NaN fails the comparison.
            if state_count > 0:
                new_a[j] = result[1]
                nan_if_invalid *= result[1]
            if state_count > 1:
                new_b[j] = result[2]
                nan_if_invalid *= result[2]
            if state_count > 2:
                new_c[j] = result[3]
                nan_if_invalid *= result[3]
            is_valid &= abs(result[0]) + nan_if_invalid <= weight_limit
        vectorize_loop(lane_count)
        return is_valid

    def run_loop(count: int, arguments_address: int, coefficients: int) -> int:
        arguments, row = as_pointer(arguments_address, np.int64), as_pointer(coefficients, np.float64)
        inputs = (
            *_get_slot_pointers(arguments[0], arguments[1], arguments[2], arguments[3], float_type),
            as_pointer(arguments[GRADIENT_ADDRESS], float_type),
        )
        new_w, new_a, new_b, new_c = arguments[4], arguments[5], arguments[6], arguments[7]
        cached_copy = arguments[CACHED_COPY_ADDRESS]
        k = (
            *(float_type(row[1]), float_type(row[2]), float_type(row[3])),
            *(float_type(row[4]), float_type(row[5]), float_type(row[6])),
            *(float_type(row[7]), float_type(row[8]), float_type(row[9])),
        )
        constants = float_type(as_pointer(arguments_address, np.float64)[WEIGHT_LIMIT]), float_type(row[0]), k
        if not cached_copy:
            outputs = _get_slot_pointers(new_w, new_a, new_b, new_c, float_type)
            return not update_elements(0, count, inputs, outputs, constants)
        # LLVM keeps these cache lines in registers, so that loads, arithmetic and stores overlap.
        w, a = allocate_line(float_type), allocate_line(float_type)
        b, c = allocate_line(float_type), allocate_line(float_type)
        is_valid = True
        for line in range(count // lane_count):
            is_valid &= update_elements(line * lane_count, lane_count, inputs, (w, a, b, c), constants)
            copy_line(w, cached_copy + line * CACHE_LINE_BYTES, False)
            copy_line(w, new_w + line * CACHE_LINE_BYTES, True)
            if state_count > 0 and new_a:
                copy_line(a, new_a + line * CACHE_LINE_BYTES, True)
            if state_count > 1 and new_b:
                copy_line(b, new_b + line * CACHE_LINE_BYTES, True)
            if state_count > 2 and new_c:
                copy_line(c, new_c + line * CACHE_LINE_BYTES, True)
        return not is_valid

    return compile_loop(run_loop, f"{update.__name__}_{state_count}_{float_type.__name__}", update_elements)


def _count_required_slots(rule: Any) -> int:
    """Return how many state slots `rule` has regardless of its options. They must come first in its `SLOTS`."""
    return list(rule.SLOTS.values()).count(None)


def _compile_all_loops() -> dict[tuple[Callable[..., UpdateResult], int, int], Any]:
    """Compile each loop. A rule with optional state gets a second loop without it, which is up to 20% faster."""
    variants = [(update_identity, SLOT_COUNT - 1)]
    for rule, formula in FORMULAS.items():
        variants += [(formula.update, _count_required_slots(rule)), (formula.update, len(rule.SLOTS))]  # type: ignore[attr-defined]
    return {
        (update, state_count, dtype_code): _compile_formula(update, state_count, float_type)
        for update, state_count in dict.fromkeys(variants)
        for dtype_code, float_type in ((F64, np.float64), (F32, np.float32))
    }


_LOOPS = _compile_all_loops()


def get_loop_address(rule: Any, dtype_code: int) -> int:
    """Return the address of the loop for `rule` and `dtype_code`. If `rule` is None, it only copies and validates."""
    if rule is None:
        return int(_LOOPS[update_identity, SLOT_COUNT - 1, dtype_code].address)
    state_count = len(rule.slots) if len(rule.slots) == _count_required_slots(rule) else len(rule.SLOTS)
    return int(_LOOPS[FORMULAS[type(rule)].update, state_count, dtype_code].address)
