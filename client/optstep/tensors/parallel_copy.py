"""Copying, hashing and range-checking many arrays, on several cores when they are large."""

import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from optstep.system.threads import parallel_for
from optstep.tensors.layout import Array

# The bytes that one thread processes at a time.
_CHUNK_BYTES = 2**22
_DIGEST_CHUNK_BYTES = 2**20  # A chunk of this size is still in the CPU cache after it has been copied.
# With more threads than this, memory bandwidth is the limit.
_THREAD_COUNT = min(os.process_cpu_count() or 1, 4)

type _Pairs = Iterable[tuple[Array, Array]]


def _process_pairs(function: Callable[[_Pairs], bool], pairs: _Pairs, nbytes: int) -> bool:
    """Return whether `function` is true for all `pairs`. If `nbytes` is large, threads call it on chunks of them."""
    if nbytes <= 2 * _CHUNK_BYTES:
        return function(pairs)
    chunks = []
    for first, second in pairs:
        if first.nbytes <= _CHUNK_BYTES or first.shape != second.shape:
            chunks.append((first, second))
            continue
        if first.flags.c_contiguous and second.flags.c_contiguous:
            first, second = first.reshape(-1), second.reshape(-1)
        row_count = max(len(first) * _CHUNK_BYTES // first.nbytes, 1)
        chunks += [(first[i : i + row_count], second[i : i + row_count]) for i in range(0, len(first), row_count)]
    return all(parallel_for(function, chunks, _THREAD_COUNT))


def _copy(pairs: _Pairs) -> bool:
    for target, source in pairs:
        target[...] = source
    return True


def copy_arrays(targets: Sequence[Array], sources: Sequence[Array], nbytes: int) -> None:
    """Copy each source, converting its dtype, into its target. `nbytes` is their approximate total size."""
    _process_pairs(_copy, zip(targets, sources, strict=True), nbytes)


def are_bitwise_equal(first: Array, second: Array) -> bool:
    """Compare dtypes, shapes and bits. Unlike with `==`, a NaN equals itself."""
    unsigned_dtype = f"u{first.itemsize}"
    return first.dtype == second.dtype and np.array_equal(first.view(unsigned_dtype), second.view(unsigned_dtype))


def compute_digests(arrays: Sequence[Array], sources: Sequence[Array] = ()) -> list[int]:
    """Return a hash of each row-major array. Any `sources` are first copied into `arrays`, in the same pass."""
    sizes = [array.nbytes for array in arrays]
    use_threads = sum(sizes) > _CHUNK_BYTES
    if not use_threads and max(sizes, default=0) <= _DIGEST_CHUNK_BYTES:
        _copy(zip(arrays, sources, strict=False))
        return list(map(xxh3_64_intdigest, arrays))
    chunk_digests: list[list[int]] = [[] for _ in arrays]

    def hash_chunks(chunks: Iterable[tuple[int, int]]) -> bool:
        for i, start in chunks:
            span = slice(start, start + _DIGEST_CHUNK_BYTES // arrays[i].itemsize)
            chunk = arrays[i].reshape(-1)[span]
            if sources:
                chunk[...] = sources[i].reshape(-1)[span]
            chunk_digests[i].append(xxh3_64_intdigest(chunk, start))
        return True

    starts = [range(0, array.size or 1, _DIGEST_CHUNK_BYTES // array.itemsize) for array in arrays]
    chunks = [(i, start) for i, array_starts in enumerate(starts) for start in array_starts]
    if use_threads:
        parallel_for(hash_chunks, chunks, _THREAD_COUNT)
    else:
        hash_chunks(chunks)
    return list(map(sum, chunk_digests))


def compute_digest(array: Array) -> int:
    return xxh3_64_intdigest(array) if array.nbytes <= _DIGEST_CHUNK_BYTES else compute_digests([array])[0]


def are_all_within_range(arrays: Sequence[Array], limit: float, nbytes: int) -> bool:
    """Return whether no element is NaN or beyond ±`limit`. No array may be empty."""

    def are_within_range(pairs: _Pairs) -> bool:
        with np.errstate(invalid="ignore"):
            return all(-limit <= float(array.min()) <= float(array.max()) <= limit for array, _ in pairs)

    return _process_pairs(are_within_range, zip(arrays, arrays, strict=True), nbytes)
