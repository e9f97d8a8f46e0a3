"""The high-water mark: a file that names the last journal record that was synced.

It is overwritten after each fsync of the journal and before the acknowledgement, but is not itself synced. It can
therefore lag after power loss, and is never ahead. A journal that ends below it has lost acknowledged changes.
"""

import os
import struct
from pathlib import Path
from typing import NamedTuple

import xxhash

FILE_NAME = "high-water-mark"
_FIELDS = struct.Struct("<2Q")


class HighWaterMark(NamedTuple):
    sequence: int
    version: int

    def pack(self, salt: bytes) -> bytes:
        """Return the file's content. It fits one sector, so a write cannot tear."""
        fields = _FIELDS.pack(*self)
        return fields + xxhash.xxh3_64_digest(salt + fields)


def write_high_water_mark(path: str, salt: bytes, mark: HighWaterMark) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.pwrite(descriptor, mark.pack(salt), 0)
    finally:
        os.close(descriptor)


def read_high_water_mark(directory: Path, salt: bytes) -> HighWaterMark | None:
    """Return None if the file is missing or damaged."""
    try:
        data = (directory / FILE_NAME).read_bytes()
        mark = HighWaterMark(*_FIELDS.unpack_from(data))
    except FileNotFoundError, struct.error:
        return None
    return mark if data.startswith(mark.pack(salt)) else None
