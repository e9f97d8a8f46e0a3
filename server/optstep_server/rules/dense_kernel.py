"""The dense kernel: one pass over a table of jobs that converts, updates, validates and writes the reply, tile by tile.

A job describes one tensor's part in a call, as byte offsets into four buffers: the store's front and back buffers, the
request and the reply. The kernel writes only to the back buffer and the reply, so the store is unchanged until
`commit_jobs` swaps the buffers. No offset is bounds-checked here: `ExecutionPlan` is responsible for them.
"""

import numba
import numpy as np
from numba import boolean, float64, int64, types, uint8, void

from optstep.tensors.layout import Array
from optstep_server.rules.dtype_conversion import F16, F64, RAW, convert_elements, get_item_size, merge_master_weights
from optstep_server.rules.elementwise_loops import (
    ARGUMENT_COUNT,
    CACHED_COPY_ADDRESS,
    GRADIENT_ADDRESS,
    READ_ADDRESSES,
    SLOT_COUNT,
    WEIGHT_LIMIT,
    WRITE_ADDRESSES,
)
from optstep_server.rules.formulas import COEFFICIENT_COUNT
from optstep_server.rules.jit.compiler import as_pointer, call_loop, compiled, copy_bytes, inlined
from optstep_server.rules.jit.memory_intrinsics import (
    CACHE_LINE_BYTES,
    allocate_on_stack,
    copy_non_temporal,
    fence_stores,
)
from optstep_server.rules.squared_sum import sum_squares

ABSENT = -1
# An operand is an input or output of a job. The slots come first, at their own indices.
PARAMETER_OPERAND, STEP_OPERAND, GRADIENT_OPERAND, OPERAND_COUNT = range(SLOT_COUNT, SLOT_COUNT + 4)

# Each dtype field holds a code from `dtype_conversion`. Offsets are in bytes, or ABSENT.
JOB = np.dtype(
    [
        ("schema_index", "i8"),
        ("group_index", "i8"),
        ("start", "i8"),  # The total element count of the preceding jobs.
        ("element_count", "i8"),
        ("slot_dtype", "i8"),
        ("parameter_dtype", "i8"),
        ("reply_dtype", "i8"),  # The dtype of the parameter in the reply.
        ("writes_store", "i8"),
        ("loop_address", "i8"),
        ("is_clipped", "i8"),  # Whether the gradient counts towards the norm for `clip_norm`.
        ("weight_limit", "f8"),  # The largest finite value of the parameter's dtype.
        ("initial_state", "f8"),  # The initial value of slot 1.
        ("slot_offsets", "i8", SLOT_COUNT),  # Within the front or back buffer.
        ("input_offsets", "i8", OPERAND_COUNT),  # Within the request.
        ("input_dtypes", "i8", OPERAND_COUNT),
        ("output_offsets", "i8", OPERAND_COUNT),  # Within the reply.
    ],
    align=True,
)
# The columns of `job_metadata`, which has one row per job and is filled by `assign_coefficient_rows`.
NEW_STEP_COUNT, COEFFICIENT_ROW = range(2)

_TILE_ELEMENTS = 512
_TILE_BYTES = _TILE_ELEMENTS * 8 + 64  # The padding keeps the tiles from mapping to the same cache sets.
# Indices of the scratch tiles. There is one read tile and one write tile per slot.
_ZERO_TILE, _MERGE_TILE, _GRADIENT_TILE, _READ_TILES = range(4)
_WRITE_TILES = _READ_TILES + SLOT_COUNT
_SCRATCH_BYTES, _ARGUMENT_BYTES = (_WRITE_TILES + SLOT_COUNT) * _TILE_BYTES, ARGUMENT_COUNT * 8

NO_TILE_NORMS = np.zeros(0)

_job_array = numba.from_dtype(JOB)[::1]
_byte_array = uint8[::1]
_readonly_byte_array = types.Array(uint8, 1, "C", readonly=True)
_int_matrix = int64[:, ::1]


def allocate_tile_norms(element_count: int, job_count: int) -> Array:
    """Return zeros for the `tile_norms` of `run_jobs`. A job can start and end with a partial tile."""
    return np.zeros(element_count // _TILE_ELEMENTS + 2 * job_count)


@inlined
def _get_address(array: Array) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@inlined
def _find_job_index(jobs: Array, element_index: int) -> int:
    """Return the index of the last job that starts at or before `element_index`, by binary search."""
    low, high = 0, len(jobs)
    while high - low > 1:
        middle = (low + high) // 2
        if jobs[middle]["start"] <= element_index:
            low = middle
        else:
            high = middle
    return low


@inlined
def _load_input(job: np.void, operand: int, request: int, first: int, count: int, tile: int) -> int:
    """Return the address of `count` input elements in the slot dtype: in the request, or converted into `tile`."""
    dtype_code = job["input_dtypes"][operand]
    source: int = request + job["input_offsets"][operand] + first * get_item_size(dtype_code)
    if dtype_code == job["slot_dtype"]:
        return source
    convert_elements(source, dtype_code, tile, job["slot_dtype"], count)
    return tile


@inlined
def _write_bytes(source: int, target: int, size: int, non_temporal: bool) -> None:
    if non_temporal:
        copy_non_temporal(source, target, size)
    else:
        copy_bytes(source, target, size)


@inlined
def _can_bypass_cache(job: np.void, back_buffer: int, start: int, size: int) -> bool:
    """Return whether non-temporal stores, which need aligned cache lines, can write this byte range of each slot."""
    is_possible: bool = job["writes_store"] != 0 and job["slot_dtype"] != RAW and size % CACHE_LINE_BYTES == 0
    for slot in range(SLOT_COUNT):
        offset = job["slot_offsets"][slot]
        is_possible &= offset == ABSENT or (back_buffer + offset + start) % CACHE_LINE_BYTES == 0
        # State that the reply includes would have to be read back from main memory.
        is_possible &= slot == 0 or job["output_offsets"][slot] == ABSENT
    return is_possible


@inlined
def _write_reply_tile(job: np.void, results: int, reply: int, first: int, count: int, non_temporal: bool) -> None:
    """Copy `count` elements into the reply. `results` points to an array of one source address per slot."""
    sources, dtype_code, item_size = as_pointer(results, np.int64), job["slot_dtype"], get_item_size(job["slot_dtype"])
    for slot in range(SLOT_COUNT):
        if job["output_offsets"][slot] != ABSENT:
            target = reply + job["output_offsets"][slot] + first * item_size
            _write_bytes(sources[slot], target, count * item_size, non_temporal)
    if job["output_offsets"][PARAMETER_OPERAND] != ABSENT:
        target = reply + job["output_offsets"][PARAMETER_OPERAND] + first * get_item_size(job["reply_dtype"])
        if job["reply_dtype"] == dtype_code:
            _write_bytes(sources[0], target, count * item_size, non_temporal)
        else:
            convert_elements(sources[0], dtype_code, target, job["reply_dtype"], count)


@compiled(
    int64(
        _job_array,
        int64,
        int64,
        _byte_array,
        _byte_array,
        _readonly_byte_array,
        _byte_array,
        _int_matrix,
        float64[::1],
        boolean,
        boolean,
        int64,
        float64[::1],
    )
)
def run_jobs(
    jobs: Array,
    begin: int,
    end: int,
    store: Array,
    buffer_indices: Array,
    request: Array,
    reply: Array,
    job_metadata: Array,
    coefficient_rows: Array,
    non_temporal_store: bool,
    non_temporal_reply: bool,
    reply_shift: int,
    tile_norms: Array,
) -> int:
    """Process elements `begin` to `end` of `jobs`. Return the index of the first job with an invalid result, or ABSENT.

    With an empty `store`, slots that the request omits have their initial values, and results go only to the reply.
    `non_temporal_store` and `non_temporal_reply` make writes to those buffers bypass the CPU cache.
    `reply_shift` is subtracted from every offset in `reply`.
    `tile_norms`, from `allocate_tile_norms`, receives each tile's squared gradient norm, unless it is empty. The call
    that ends a tile sums all of it, so the result does not depend on how the elements are divided among calls.
    """
    tiles, arguments_address = allocate_on_stack(_SCRATCH_BYTES), allocate_on_stack(_ARGUMENT_BYTES)
    request_address, reply_address = _get_address(request), _get_address(reply) - reply_shift
    arguments = as_pointer(arguments_address, np.int64)
    zero_tile, merge_tile = tiles + _ZERO_TILE * _TILE_BYTES, tiles + _MERGE_TILE * _TILE_BYTES
    for i in range(_TILE_ELEMENTS):
        as_pointer(zero_tile, np.int64)[i] = 0
    buffer_bytes = len(store) // 2
    for job_index in range(_find_job_index(jobs, begin), len(jobs)):
        job = jobs[job_index]
        if job["start"] >= end:
            break
        dtype_code, item_size = job["slot_dtype"], get_item_size(job["slot_dtype"])
        front_buffer = _get_address(store) + (buffer_bytes if buffer_indices[job["schema_index"]] else 0)
        back_buffer = _get_address(store) + (0 if buffer_indices[job["schema_index"]] else buffer_bytes)
        as_pointer(arguments_address, np.float64)[WEIGHT_LIMIT] = job["weight_limit"]
        job_begin, job_end = max(begin - job["start"], 0), min(end - job["start"], job["element_count"])
        # Align the tiles to cache lines even if the slot is unaligned, as in a gradient accumulator's packed store.
        first_aligned = -(back_buffer + job["slot_offsets"][0]) % CACHE_LINE_BYTES // item_size
        for tile_start in range(job_begin - (job_begin - first_aligned) % _TILE_ELEMENTS, job_end, _TILE_ELEMENTS):
            first = max(tile_start, job_begin)
            count = min(tile_start + _TILE_ELEMENTS, job_end) - first
            bypasses_cache = (
                non_temporal_store
                and buffer_bytes > 0
                and _can_bypass_cache(job, back_buffer, first * item_size, count * item_size)
            )
            arguments[CACHED_COPY_ADDRESS] = tiles + _WRITE_TILES * _TILE_BYTES if bypasses_cache else 0
            for slot in range(SLOT_COUNT):
                is_stored = buffer_bytes > 0 and job["slot_offsets"][slot] != ABSENT
                offset = job["slot_offsets"][slot] + first * item_size
                read_tile = tiles + (_READ_TILES + slot) * _TILE_BYTES
                discard_address = 0 if bypasses_cache else tiles + (_WRITE_TILES + slot) * _TILE_BYTES
                arguments[WRITE_ADDRESSES + slot] = back_buffer + offset if is_stored else discard_address
                arguments[READ_ADDRESSES + slot] = front_buffer + offset if is_stored else zero_tile
                if job["input_offsets"][slot] != ABSENT:
                    arguments[READ_ADDRESSES + slot] = _load_input(job, slot, request_address, first, count, read_tile)
                elif slot == 1 and not is_stored and job["initial_state"]:
                    for i in range(count):
                        as_pointer(merge_tile, np.float64)[i] = job["initial_state"]
                    convert_elements(merge_tile, F64, read_tile, dtype_code, count)
                    arguments[READ_ADDRESSES + slot] = read_tile

            if job["input_offsets"][PARAMETER_OPERAND] != ABSENT:
                input_dtype = job["input_dtypes"][PARAMETER_OPERAND]
                if dtype_code != RAW and job["parameter_dtype"] >= F16 and input_dtype == job["parameter_dtype"]:
                    half_weights = request_address + job["input_offsets"][PARAMETER_OPERAND] + first * 2
                    merge_master_weights(arguments[READ_ADDRESSES], half_weights, input_dtype, merge_tile, count)
                    arguments[READ_ADDRESSES] = merge_tile
                else:
                    arguments[READ_ADDRESSES] = _load_input(
                        job, PARAMETER_OPERAND, request_address, first, count, merge_tile
                    )

            if job["writes_store"] and dtype_code == RAW:
                copy_bytes(arguments[READ_ADDRESSES], arguments[WRITE_ADDRESSES], count)
            elif job["writes_store"]:
                arguments[GRADIENT_ADDRESS] = zero_tile
                if job["input_offsets"][GRADIENT_OPERAND] != ABSENT:
                    gradient_tile = tiles + _GRADIENT_TILE * _TILE_BYTES
                    arguments[GRADIENT_ADDRESS] = _load_input(
                        job, GRADIENT_OPERAND, request_address, first, count, gradient_tile
                    )
                row_offset = job_metadata[job_index, COEFFICIENT_ROW] * COEFFICIENT_COUNT * 8
                if call_loop(
                    job["loop_address"], count, arguments_address, _get_address(coefficient_rows) + row_offset
                ):
                    fence_stores()
                    return job_index
                arguments[WRITE_ADDRESSES] = arguments[CACHED_COPY_ADDRESS] or arguments[WRITE_ADDRESSES]
                tile_first, tile_end = max(tile_start, 0), min(tile_start + _TILE_ELEMENTS, job["element_count"])
                if len(tile_norms) and job["is_clipped"] and count > 0 and first + count == tile_end:
                    gradients, gradient_count = arguments[GRADIENT_ADDRESS], tile_end - tile_first
                    if first != tile_first:
                        gradient_tile = tiles + _GRADIENT_TILE * _TILE_BYTES
                        gradients = _load_input(
                            job, GRADIENT_OPERAND, request_address, tile_first, gradient_count, gradient_tile
                        )
                    tile_index = (job["start"] + tile_start) // _TILE_ELEMENTS + 2 * job_index + 1
                    tile_norms[tile_index] = sum_squares(gradients, dtype_code, gradient_count)
            results = arguments_address + 8 * (WRITE_ADDRESSES if job["writes_store"] else READ_ADDRESSES)
            _write_reply_tile(job, results, reply_address, first, count, non_temporal_reply)
    fence_stores()
    return ABSENT


@compiled(int64(_job_array, int64[::1], int64, _readonly_byte_array, _byte_array, _int_matrix, _int_matrix))
def assign_coefficient_rows(
    jobs: Array,
    step_counts: Array,
    group_count: int,
    request: Array,
    reply: Array,
    job_metadata: Array,
    row_keys: Array,
) -> int:
    """Fill `job_metadata` and the step counts in `reply`. Return the number of coefficient rows, not counting row 0.

    Row 0 is for jobs with no gradient. Successive jobs of one group share a row if their step counts are equal.
    `row_keys[n - 1]` receives the group index and step count of row n.
    """
    row_count = 0
    latest_rows = np.zeros(group_count, np.int64)
    for job_index in range(len(jobs)):
        job = jobs[job_index]
        step_count = step_counts[job["schema_index"]]
        if job["input_offsets"][STEP_OPERAND] != ABSENT:
            step_count = as_pointer(_get_address(request) + job["input_offsets"][STEP_OPERAND], np.int64)[0]
        job_metadata[job_index, COEFFICIENT_ROW] = 0
        if job["input_offsets"][GRADIENT_OPERAND] != ABSENT:
            step_count, group_index = step_count + 1, job["group_index"]
            if latest_rows[group_index] == 0 or row_keys[latest_rows[group_index] - 1, 1] != step_count:
                row_keys[row_count, 0], row_keys[row_count, 1] = group_index, step_count
                row_count += 1
                latest_rows[group_index] = row_count
            job_metadata[job_index, COEFFICIENT_ROW] = latest_rows[group_index]
        job_metadata[job_index, NEW_STEP_COUNT] = step_count
        if job["output_offsets"][STEP_OPERAND] != ABSENT:
            as_pointer(_get_address(reply) + job["output_offsets"][STEP_OPERAND], np.int64)[0] = step_count
    return row_count


@compiled(void(_job_array, _int_matrix, _byte_array, int64[::1]))
def commit_jobs(jobs: Array, job_metadata: Array, buffer_indices: Array, step_counts: Array) -> None:
    """Swap the front and back buffers of each tensor that `jobs` wrote, and store its new step count."""
    for job_index in range(len(jobs)):
        if jobs[job_index]["writes_store"]:
            buffer_indices[jobs[job_index]["schema_index"]] ^= 1
            step_counts[jobs[job_index]["schema_index"]] = job_metadata[job_index, NEW_STEP_COUNT]


@compiled(float64(_job_array, _readonly_byte_array))
def compute_squared_norm(jobs: Array, request: Array) -> float:
    """Return the sum of squares of the gradients that are clipped. The order of additions is the same on every CPU."""
    tile_address, sums = allocate_on_stack(_TILE_BYTES), np.zeros(_TILE_ELEMENTS)
    tile = as_pointer(tile_address, np.float64)
    for job in jobs:
        if job["is_clipped"]:
            dtype_code = job["input_dtypes"][GRADIENT_OPERAND]
            for first in range(0, job["element_count"], _TILE_ELEMENTS):
                count = min(_TILE_ELEMENTS, job["element_count"] - first)
                offset = job["input_offsets"][GRADIENT_OPERAND] + first * get_item_size(dtype_code)
                convert_elements(_get_address(request) + offset, dtype_code, tile_address, F64, count)
                for i in range(count):
                    sums[i] += tile[i] * tile[i]
    total = 0.0
    for partial_sum in sums:
        total += partial_sum
    return total
