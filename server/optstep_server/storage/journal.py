"""A session's journal: numbered records in segment files, each written before its change is committed.

A segment whose records are all in a snapshot is overwritten in place, because that syncs faster than appending does.
File names therefore have no order. Recovery orders the segments by the sequence numbers of their first records.
"""

import json
import os
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from optstep.errors import DataLoss
from optstep.system.fsync import sync_descriptor, sync_path
from optstep.tensors.layout import PackedTensors
from optstep_server.storage import high_water_mark
from optstep_server.storage.high_water_mark import HighWaterMark, read_high_water_mark, write_high_water_mark
from optstep_server.storage.record_format import (
    HEADER_BYTES,
    EncodedRecord,
    Header,
    encode_layout,
    find_headers,
    read_header,
    read_record,
)
from optstep_server.storage.segment import Segment, StagedPayload, write_all

SEGMENT_PREFIX = "journal-"
# This follows a segment's last record, so that a torn record differs from the stale bytes of a reused file.
_END_MARKER = b"\xffend\xffend"
_REWRITE_BYTES = 2**22


class UndoError(OSError):
    """A write failed and so did its truncation, so replay may find a record that was never applied."""


class _UnsyncedRecord(NamedTuple):
    descriptor: int
    segment: Segment
    sequence: int
    is_file_new: bool


class Journal:
    """One thread at a time may append or seal, while a second syncs and a third releases segments.

    Attributes:
        sequence: The number of the last record. It starts at that of the snapshot which the journal follows.
        synced_sequence: The number of the last durable record.
        segment_bytes: A segment that has reached this size takes no more records.
        has_torn_tail: Set by `read_records` if it dropped an incomplete record.
    """

    def __init__(self, directory: Path, salt: bytes, sequence: int) -> None:
        self._directory, self.salt = directory, salt
        self._mark_path = os.fspath(directory / high_water_mark.FILE_NAME)
        self.sequence = self.synced_sequence = sequence
        self.segment_bytes = 2**26
        self.has_torn_tail = False
        self._segments_lock = threading.Lock()
        self._sealed_segments: list[Segment] = []
        self._sealed_bytes = 0
        self._open_segment: Segment | None = None
        self._free_segments: list[Segment] = []
        self._next_file_number = 1
        # Each record holds a descriptor until it is synced, so an idle session holds none.
        self._unsynced: deque[_UnsyncedRecord] = deque()
        # After `read_records`: the (segment, start offset, end offset) of each record that may not be durable.
        self._unconfirmed_ranges: list[tuple[Segment, int, int]] = []

    @property
    def size(self) -> int:
        """The disk space, in bytes, of the records that no snapshot has replaced."""
        return self._sealed_bytes + (segment.end_offset if (segment := self._open_segment) else 0)

    def get_disk_bytes(self) -> int:
        """Return the size of all segment files, including those that await reuse."""
        with self._segments_lock:
            segments = [*self._sealed_segments, self._open_segment, *self._free_segments]
        return sum(segment.file_bytes for segment in segments if segment)

    def append(self, metadata: Mapping[str, Any], payload: PackedTensors, staged: StagedPayload | None = None) -> None:
        """Write a record. If this raises anything but `UndoError`, the journal is unchanged.

        Args:
            staged: A result of `stage_payload` for the same `payload`, which this ends.
        """
        text, layout, data = json.dumps(metadata).encode(), encode_layout(payload.layout), payload.buffer.data
        if staged:
            with staged.lock:
                staged.is_ended = True
            segment, digest, written_bytes = staged.segment, staged.digest, staged.written_bytes
        else:
            segment, digest, written_bytes = self._get_writable_segment(), xxhash.xxh3_64(), 0
        if segment is not self._open_segment:
            self.seal()
            self._open_segment = segment
        descriptor = staged.descriptor if staged else segment.open()
        digest.update(data[written_bytes:])
        digest.update(description := text + layout)
        sizes = len(text), len(layout), len(data)
        header = Header(self.salt, self.sequence + 1, self.synced_sequence, *sizes, digest.intdigest())
        parts = [memoryview(header.pack()), data[written_bytes:], memoryview(description + _END_MARKER)]
        try:
            if written_bytes:
                write_all(descriptor, parts[1:], HEADER_BYTES + written_bytes)
                del parts[1:]
            write_all(descriptor, parts, segment.end_offset)
        except OSError as error:
            self._undo_write(descriptor, segment, error)
            raise
        self._unsynced.append(_UnsyncedRecord(descriptor, segment, header.sequence, segment.is_new))
        segment.end_offset, segment.is_new = segment.end_offset + header.record_bytes, False
        segment.file_bytes = max(segment.file_bytes, segment.end_offset + len(_END_MARKER))
        self.sequence = segment.last_sequence = header.sequence

    def stage_payload(self, payload: PackedTensors) -> StagedPayload:
        """Reserve a segment for a payload that is still arriving. `append` or `discard_staged` must follow."""
        segment = self._take_free_segment()
        try:
            return StagedPayload(segment, payload)
        except OSError:
            self._return_segment(segment)
            raise

    def discard_staged(self, staged: StagedPayload) -> None:
        with staged.lock:
            staged.is_ended = True
        self._return_segment(staged.segment)
        os.close(staged.descriptor)

    def _undo_write(self, descriptor: int, segment: Segment, write_error: OSError) -> None:
        """Truncate a partial record. Stale bytes could complete it, and replay would then apply a rejected change."""
        try:
            os.ftruncate(descriptor, segment.end_offset)
            segment.file_bytes = segment.end_offset
            sync_descriptor(descriptor)
        except OSError as error:
            # Use up the record's number, so that the next snapshot replaces the record.
            self.sequence = segment.last_sequence = self.sequence + 1
            raise UndoError(*write_error.args) from error
        finally:
            os.close(descriptor)

    def _get_writable_segment(self) -> Segment:
        segment = self._open_segment
        return segment if segment and segment.end_offset < self.segment_bytes else self._take_free_segment()

    def _take_free_segment(self) -> Segment:
        with self._segments_lock:
            if self._free_segments:
                segment = self._free_segments.pop()
                segment.end_offset = 0
                return segment
            self._next_file_number += 1
            return Segment(os.fspath(self._directory / f"{SEGMENT_PREFIX}{self._next_file_number - 1}"), is_new=True)

    def _return_segment(self, segment: Segment) -> None:
        with self._segments_lock:
            self._free_segments.append(segment)

    def _list_segment_paths(self) -> dict[int, Path]:
        paths = {path.name.removeprefix(SEGMENT_PREFIX): path for path in self._directory.glob(f"{SEGMENT_PREFIX}*")}
        return {int(number): path for number, path in paths.items() if number.isdecimal()}

    def seal(self) -> None:
        """Make the next record start a segment, so that a snapshot at `sequence` replaces whole segments."""
        with self._segments_lock:
            if segment := self._open_segment:
                self._sealed_segments.append(segment)
                self._open_segment, self._sealed_bytes = None, self._sealed_bytes + segment.file_bytes

    def release_segments(self, sequence: int, max_disk_bytes: int) -> list[Path]:
        """Reuse the segments that a durable snapshot at `sequence` has replaced, up to `max_disk_bytes` in all.

        Return the files above that limit, which the caller deletes.
        """
        with self._segments_lock:
            self._free_segments += [segment for segment in self._sealed_segments if segment.last_sequence <= sequence]
            self._sealed_segments = [segment for segment in self._sealed_segments if segment.last_sequence > sequence]
            self._sealed_bytes = sum(segment.file_bytes for segment in self._sealed_segments)
            disk_bytes, excess_paths = self.size + sum(segment.file_bytes for segment in self._free_segments), []
            while self._free_segments and disk_bytes >= max_disk_bytes:
                disk_bytes -= (segment := self._free_segments.pop()).file_bytes
                excess_paths.append(Path(segment.path))
        return excess_paths

    def sync(self, version: int) -> None:
        """Make every record appended so far durable, and raise the high-water mark to them and to `version`."""
        records = [self._unsynced.popleft() for _ in range(len(self._unsynced))]
        try:
            synced_segment = None
            for record in records:
                # A segment's oldest descriptor was open before all the writes, so it reports their writeback errors.
                if record.segment is not synced_segment:
                    sync_descriptor(record.descriptor, data_only=True)
                    synced_segment = record.segment
            if any(record.is_file_new for record in records):
                sync_path(self._directory)
            if records:
                self.synced_sequence = records[-1].sequence
                self.write_high_water_mark(version)
        finally:
            for record in records:
                os.close(record.descriptor)

    def write_high_water_mark(self, version: int) -> None:
        write_high_water_mark(self._mark_path, self.salt, HighWaterMark(self.synced_sequence, version))

    def close(self) -> None:
        """Close the descriptors of the unsynced records."""
        while self._unsynced:
            os.close(self._unsynced.pop().descriptor)

    def read_records(self, *, may_start_inside_segment: bool = False) -> Iterator[EncodedRecord]:
        """Yield each record that follows `sequence`. Then raise `DataLoss` if any synced record is missing.

        Args:
            may_start_inside_segment: Set this after a checkpoint, which unlike a snapshot does not seal a segment.
        """
        mark = read_high_water_mark(self._directory, self.salt)
        self.synced_sequence = max(self.sequence, mark.sequence if mark else 0)
        segments_by_first_sequence, unread_offsets = {}, {}
        for number, path in self._list_segment_paths().items():
            self._next_file_number = max(self._next_file_number, number + 1)
            with path.open("rb") as file:
                header = read_header(file, 0, self.salt)
            if header is None or header.sequence > self.sequence:
                unread_offsets[os.fspath(path)] = 0
                segments_by_first_sequence[header and header.sequence] = Segment(os.fspath(path), path.stat().st_size)
        if may_start_inside_segment and (start_segment := self._find_record(self.sequence + 1)):
            segments_by_first_sequence[self.sequence + 1] = start_segment
        while segment := segments_by_first_sequence.pop(self.sequence + 1, None):
            yield from self._read_segment(segment)
            if previous := self._sealed_segments[-1:]:
                del unread_offsets[previous[0].path]
            unread_offsets[segment.path] = segment.end_offset
            if segment.end_offset:
                self._open_segment = segment
                self.seal()
        self._check_tail(unread_offsets, mark)

    def _find_record(self, sequence: int) -> Segment | None:
        """Return the segment that has record `sequence`, with that record's offset as its `end_offset`."""
        for path in self._list_segment_paths().values():
            with path.open("rb") as file:
                for offset, header in find_headers(file, 0, self.salt):
                    if header.sequence == sequence:
                        (segment := Segment(os.fspath(path), path.stat().st_size)).end_offset = offset
                        return segment
        return None

    def _read_segment(self, segment: Segment) -> Iterator[EncodedRecord]:
        with Path(segment.path).open("rb") as file:
            while (header := read_header(file, start := segment.end_offset, self.salt)) and (
                header.sequence == self.sequence + 1 and (record := read_record(file, header))
            ):
                yield record
                self.sequence = segment.last_sequence = header.sequence
                segment.end_offset += header.record_bytes
                if header.sequence > self.synced_sequence:
                    self._unconfirmed_ranges.append((segment, start, segment.end_offset))

    def _check_tail(self, unread_offsets: Mapping[str, int], mark: HighWaterMark | None) -> None:
        """Classify what follows the last record: stale bytes, a torn tail, or damage."""
        for path, offset in unread_offsets.items():
            with Path(path).open("rb") as file:
                file.seek(offset)
                self.has_torn_tail |= file.read(len(_END_MARKER)) not in (b"", _END_MARKER)
                for _, header in find_headers(file, offset, self.salt):
                    self.has_torn_tail |= header.sequence > self.sequence
                    self.synced_sequence = max(self.synced_sequence, header.synced_sequence)
        if self.synced_sequence > self.sequence:
            # Records are not counted here, because some, such as the start of an epoch, are not a client's change.
            last_version = f"; the session had reached version {mark.version:,}" if mark else ""
            raise DataLoss(f"its journal lacks acknowledged changes{last_version}")
        if mark is None:
            raise DataLoss(
                f"its {high_water_mark.FILE_NAME} file is missing or damaged, so its journal may be incomplete"
            )

    def finish_recovery(self, version: int) -> None:
        """Remove all that follows the last record, and sync the records: they may be only in the page cache.

        The next records reuse the numbers of the dropped ones, so none of those may remain.
        """
        live_paths = {segment.path for segment in self._sealed_segments}
        for path in self._list_segment_paths().values():
            if os.fspath(path) not in live_paths:
                path.unlink()
        sync_path(self._directory)
        unconfirmed_ranges, self._unconfirmed_ranges = self._unconfirmed_ranges, []
        for segment in self._sealed_segments:
            ranges = [(start, end) for owner, start, end in unconfirmed_ranges if owner is segment]
            if not ranges and segment is not self._sealed_segments[-1]:
                continue
            with Path(segment.path).open("r+b") as file:
                file.truncate(min(segment.file_bytes, segment.end_offset + len(_END_MARKER)))
                write_all(file.fileno(), [memoryview(_END_MARKER)], segment.end_offset)
                # A failed sync leaves pages in the cache that no later sync writes, unless they are written again.
                for start in range(ranges[0][0], ranges[-1][1], _REWRITE_BYTES) if ranges else ():
                    write_all(file.fileno(), [memoryview(os.pread(file.fileno(), _REWRITE_BYTES, start))], start)
                sync_descriptor(file.fileno())
            segment.file_bytes = segment.end_offset + len(_END_MARKER)
        if self._sealed_segments:
            self._open_segment = self._sealed_segments.pop()
        self._sealed_bytes = sum(segment.file_bytes for segment in self._sealed_segments)
        self.synced_sequence = self.sequence
        self.write_high_water_mark(version)
