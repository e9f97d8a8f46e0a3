"""The step IDs of a session's recent changes, which make retries idempotent."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from optstep.errors import Conflict
from optstep.tensors.layout import Array

_DIGEST_BYTES = 16
# The range of the number of step IDs that one session keeps.
MIN_WINDOW, MAX_WINDOW = 256, 65_536


def hash_step_id(step_id: str) -> bytes:
    """Return the 16-byte digest of a step ID, or no bytes for an empty ID."""
    return xxhash.xxh3_128_digest(step_id.encode()) if step_id else b""


class Guard(NamedTuple):
    """A call's preconditions, and the digest of its step ID."""

    step_digest: bytes = b""
    incarnation: str = ""
    seen_version: int = 0
    expected_version: int | None = None
    version_token: bytes = b""


class DeduplicationTable:
    """The step digests of the latest changes, with the version that each committed.

    A change can only have committed a version above its `seen_version`. If no such version has been evicted, a change
    that is not in the table is new.

    The index is a chained hash table over flat arrays, since a dict would take four times the memory. Records are
    numbered in order of arrival, and a chain runs from newer to older, so a lookup stops at the first trimmed record.
    """

    def __init__(self) -> None:
        self._digests = bytearray()
        self._versions = array("q")
        self._first_number = 0  # The number of the oldest record.
        self._bucket_heads = array("q", [-1])  # The number of each bucket's newest record.
        self._chain_links = array("q")  # For each record, the number of the previous one in its bucket.
        self.max_evicted_version = 0  # The highest version of an evicted record.

    @property
    def nbytes(self) -> int:
        """The size of the records in a snapshot."""
        return len(self._versions) * (_DIGEST_BYTES + 8)

    def _get_bucket(self, step_digest: bytes) -> int:
        return int.from_bytes(step_digest[:8], "little") % len(self._bucket_heads)

    def _rebuild_index(self) -> None:
        count = len(self._versions)
        heads, links = np.full(count + count // 2 + 1, -1, np.int64), np.full(count, -1, np.int64)
        buckets = np.frombuffer(bytes(self._digests), "<u8")[::2] % np.uint64(len(heads))
        order = np.argsort(buckets, kind="stable")
        chained = buckets[order[1:]] == buckets[order[:-1]]
        links[order[1:][chained]] = order[:-1][chained]
        np.maximum.at(heads, buckets.astype(np.int64), np.arange(count))
        self._first_number = 0
        self._bucket_heads, self._chain_links = array("q", heads.tobytes()), array("q", links.tobytes())

    def find_committed_version(self, guard: Guard, current_version: int) -> int | None:
        """Return the version that the change committed, or None if it is new."""
        if not guard.step_digest:
            return None
        number = self._bucket_heads[self._get_bucket(guard.step_digest)]
        while (index := number - self._first_number) >= 0:
            if self._digests.startswith(guard.step_digest, index * _DIGEST_BYTES):
                return self._versions[index]
            number = self._chain_links[index]
        if guard.seen_version < self.max_evicted_version:
            raise Conflict(
                f"the server can no longer tell whether this step was applied: it was first sent at version "
                f"{guard.seen_version}, and step IDs up to version {self.max_evicted_version} were evicted. If it "
                f"was never sent before, send it with seen_version {current_version}",
                "RETRY_WINDOW_PASSED",
                metadata={"version": str(current_version)},
            )
        return None

    def record(self, step_digests: Iterable[bytes], version: int) -> None:
        for digest in filter(None, step_digests):
            bucket = self._get_bucket(digest)
            self._chain_links.append(self._bucket_heads[bucket])
            self._bucket_heads[bucket] = self._first_number + len(self._versions)
            self._digests += digest
            self._versions.append(version)
        if len(self._versions) > len(self._bucket_heads):
            self._rebuild_index()

    def trim(self, window: int, version: int) -> None:
        """Evict down to `window` records once they exceed it by 25%. Records of `version` or later are kept."""
        if len(self._versions) > window * 1.25:
            count = min(len(self._versions) - window, bisect_right(self._versions, version - 1))
            if count:
                self.max_evicted_version = self._versions[count - 1]
                del self._digests[: count * _DIGEST_BYTES], self._versions[:count], self._chain_links[:count]
                self._first_number += count
                if len(self._bucket_heads) > 2 * len(self._versions):
                    self._rebuild_index()

    def dump(self) -> Array:
        """Return one int64 row for each record: the two halves of its digest, and its version."""
        step_digests = np.frombuffer(bytes(self._digests), "<i8").reshape(-1, 2)
        return np.column_stack([step_digests, np.array(self._versions, "<i8")])

    def restore(self, rows: Array) -> None:
        self._digests = bytearray(rows[:, :2].tobytes())
        self._versions = array("q", rows[:, 2].tolist())
        self._rebuild_index()
