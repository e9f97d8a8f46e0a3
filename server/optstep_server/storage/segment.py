"""A journal's segment file, and the writing of a large payload into one while the payload is still arriving."""

import contextlib
import os
import threading
from dataclasses import dataclass

import xxhash

from optstep.tensors.layout import PackedTensors
from optstep_server.storage.record_format import HEADER_BYTES

# A staged payload is written in parts that end at multiples of this offset, so that no page is written twice.
STAGING_BYTES = 2**21


@dataclass
class Segment:
    """
    Attributes:
        end_offset: The end of the last record.
        is_new: Whether the file may not exist yet, or may have a directory entry that no sync has been asked to cover.
    """

    path: str
    file_bytes: int = 0
    end_offset: int = 0
    last_sequence: int = 0
    is_new: bool = False

    def open(self) -> int:
        return os.open(self.path, os.O_WRONLY | (os.O_CREAT if self.is_new else 0), 0o600)


def write_all(descriptor: int, parts: list[memoryview], offset: int) -> None:
    while parts:
        written = os.pwritev(descriptor, parts, offset)
        offset += written
        while parts and written >= len(parts[0]):
            written -= len(parts.pop(0))
        parts[:1] = [part[written:] for part in parts[:1]]


class StagedPayload:
    """The payload of a future record at the start of `segment`. With no header yet, recovery ignores it.

    Attributes:
        received_bytes: The length of the prefix of `payload` that is final. Its receiver raises this.
        written_bytes: The length of the prefix that is in the file and in `digest`.
        lock: Held while writing, and to end the staging.
        is_ended: Whether the journal has taken `segment` and `descriptor` back.
    """

    def __init__(self, segment: Segment, payload: PackedTensors) -> None:
        self.segment, self.payload, self.descriptor = segment, payload, segment.open()
        self.digest = xxhash.xxh3_64()
        self.received_bytes = self.written_bytes = 0
        self.lock, self.is_ended = threading.Lock(), False

    def write_received_parts(self) -> None:
        """Write until no complete part is left. After an error, the record's append writes the rest and reports it."""
        with self.lock, contextlib.suppress(OSError):
            while not self.is_ended:
                offset = HEADER_BYTES + self.written_bytes
                end = (offset // STAGING_BYTES + 1) * STAGING_BYTES - HEADER_BYTES
                if end > self.received_bytes:
                    return
                data = self.payload.buffer[self.written_bytes : end].data
                self.segment.file_bytes = max(self.segment.file_bytes, offset + len(data))
                write_all(self.descriptor, [data], offset)
                self.digest.update(data)
                self.written_bytes = end
                if hasattr(os, "posix_fadvise"):  # On Linux, this starts the writeback without waiting for it.
                    os.posix_fadvise(self.descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)
