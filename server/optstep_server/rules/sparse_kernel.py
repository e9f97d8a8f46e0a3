"""Gathering, summing and scattering the rows of a table."""

import secrets
from typing import NamedTuple

import numpy as np
from numba import boolean, float32, float64, int64, types, uint8, uint64, void

from optstep.tensors.layout import Array, Dtype
from optstep_server.rules.jit.compiler import compiled, copy_bytes
from optstep_server.rules.jit.memory_intrinsics import prefetch_bytes

# Rows of a large table miss the cache and the TLB. Prefetching many at once lets the CPU overlap those misses.
_PREFETCH_ROW_COUNT = 64
# Random, so that a client cannot choose indices that collide. Results do not depend on it.
_HASH_MULTIPLIER = np.uint64(secrets.randbits(64) | 1)
_EMPTY_BUCKET = -1


@compiled(
    *[
        void(float_type[:, ::1], int64[::1], types.Array(float_type, 2, "C", readonly=True))
        for float_type in (float32, float64)
    ]
)
def _add_rows(sums: Array, inverse: Array, rows: Array) -> None:
    for i in range(len(inverse)):
        total, row = sums[inverse[i]], rows[i]
        for column in range(len(row)):
            total[column] += row[column]


@compiled(void(uint8[:, ::1], int64[::1], uint8[:, ::1], boolean))
def _copy_rows(table: Array, indices: Array, rows: Array, to_table: bool) -> None:
    row_bytes, table_address, rows_address = table.shape[1], np.int64(table.ctypes.data), np.int64(rows.ctypes.data)
    for i in range(len(indices)):
        if i % _PREFETCH_ROW_COUNT == 0:
            for prefetch_index in range(i, min(i + _PREFETCH_ROW_COUNT, len(indices))):
                prefetch_bytes(table_address + indices[prefetch_index] * row_bytes, row_bytes)
        table_row, row = table_address + indices[i] * row_bytes, rows_address + i * row_bytes
        copy_bytes(row if to_table else table_row, table_row if to_table else row, row_bytes)


def gather_rows(table: Array, indices: Array, rows: Array) -> None:
    """rows[:] = table[indices], for matrices of the same dtype. `indices` must be in range."""
    _copy_rows(table.view(np.uint8), indices, rows.view(np.uint8), False)


def scatter_rows(table: Array, indices: Array, rows: Array) -> None:
    """table[indices] = rows, with the same requirements as `gather_rows`."""
    _copy_rows(table.view(np.uint8), indices, rows.view(np.uint8), True)


@compiled(int64(int64[::1], uint64, int64[::1], int64[::1], int64[::1]))
def _find_unique_indices(indices: Array, multiplier: np.uint64, buckets: Array, unique: Array, inverse: Array) -> int:
    """Fill `unique` and `inverse`, with the empty `buckets` as a hash table. Return the number of distinct indices."""
    count, mask, shift = 0, len(buckets) - 1, np.uint64(32)
    for i, index in enumerate(indices):
        mixed = np.uint64(index) * multiplier
        bucket = np.int64((mixed ^ mixed >> shift) * multiplier >> shift) & mask
        while buckets[bucket] != _EMPTY_BUCKET and unique[buckets[bucket]] != index:
            bucket = bucket + 1 & mask
        if buckets[bucket] == _EMPTY_BUCKET:
            buckets[bucket], unique[count] = count, index
            count += 1
        inverse[i] = buckets[bucket]
    return count


class CoalescedGradient(NamedTuple):
    """A sparse gradient without duplicate indices, in order of first occurrence."""

    indices: Array
    sums: Array
    inverse: Array  # For each original row, its index in `sums`.


def coalesce_rows(indices: Array, rows: Array, dtype: Dtype) -> CoalescedGradient:
    """Sum the rows of a matrix that share an index, in `dtype`."""
    unique, inverse = indices.copy(), np.arange(len(indices))
    if not (indices[1:] > indices[:-1]).all():
        buckets = np.full(2 << len(indices).bit_length(), _EMPTY_BUCKET)
        unique = unique[: _find_unique_indices(indices, _HASH_MULTIPLIER, buckets, unique, inverse)].copy()
    sums = np.zeros((len(unique), rows.shape[1]), dtype)
    with np.errstate(over="ignore"):
        _add_rows(sums, inverse, np.require(rows, dtype, ["C", "A"]))
    return CoalescedGradient(unique, sums, inverse)
