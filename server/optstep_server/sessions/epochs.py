"""Version tokens, with which a client detects that a version number now belongs to a different history.

A server cannot tell a restored backup from a restart, so its first change to a loaded session begins a new epoch with
a random ID, like a PostgreSQL timeline. A token names a version and the epoch that created it.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Sequence

import xxhash

# The hash of the incarnation, the epoch ID and the version.
_TOKEN = struct.Struct("<QQq")
TOKEN_BYTES = _TOKEN.size
MAX_EPOCH_COUNT = 1024


class Epochs:
    """The latest epochs of one incarnation. The first has ID 0.

    Attributes:
        entries: The (first version, epoch ID) of each, in order.
    """

    def __init__(self, incarnation: str, entries: Iterable[Sequence[int]] = ((0, 0),)) -> None:
        self._incarnation_hash = xxhash.xxh3_64_intdigest(incarnation.encode())
        self.entries = [(first_version, epoch_id) for first_version, epoch_id in entries]

    def begin_epoch(self, first_version: int, epoch_id: int) -> None:
        earlier_entries = [entry for entry in self.entries if entry[0] < first_version]
        self.entries = [*earlier_entries[1 - MAX_EPOCH_COUNT :], (first_version, epoch_id)]

    def _find_epoch_id(self, version: int) -> int | None:
        """Version 0 precedes every change, so all histories share it."""
        if not version:
            return 0
        entries = self.entries
        if version >= entries[-1][0]:
            return entries[-1][1]
        index = bisect_right(entries, version, key=lambda entry: entry[0])
        return entries[index - 1][1] if index else None

    def build_token(self, version: int) -> bytes:
        return _TOKEN.pack(self._incarnation_hash, self._find_epoch_id(version) or 0, version)

    def find_foreign_version(self, token: bytes, current_version: int) -> int | None:
        """Return the version of `token` if that is not in this history. Another shard's token is ignored."""
        incarnation_hash, epoch_id, version = _TOKEN.unpack(token)
        is_in_history = version <= current_version and self._find_epoch_id(version) == epoch_id
        return None if is_in_history or incarnation_hash != self._incarnation_hash else int(version)
