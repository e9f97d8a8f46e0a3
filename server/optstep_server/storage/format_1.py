"""Reads the journal of a session in format 1, which the server then migrates.

Such a session has one snapshot and one journal file. A record's payload is its last part. In its header, `sequence`
holds the generation of the snapshot that it follows, and `synced_sequence` the file's durable length in bytes.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from optstep.errors import DataLoss
from optstep_server.storage.record_format import EncodedRecord, find_headers, read_header, read_record

SNAPSHOT_NAME, JOURNAL_NAME = "snapshot.safetensors", "journal"


class Format1Journal:
    """The journal in `directory` that follows the snapshot with `snapshot_metadata`.

    Attributes:
        has_torn_tail: Set by `read_records` if it dropped an incomplete record.
    """

    def __init__(self, directory: Path, snapshot_metadata: Mapping[str, Any]) -> None:
        self._path, identity = directory / JOURNAL_NAME, snapshot_metadata["journal"]
        self._salt, self._generation = bytes.fromhex(identity["salt"]), identity["generation"]
        self.has_torn_tail = False

    def read_records(self) -> Iterator[EncodedRecord]:
        """Yield each complete record. Raises `DataLoss` if anything but a torn tail follows."""
        with self._path.open("rb") as file:
            offset = 0
            while (header := read_header(file, offset, self._salt)) and header.sequence == self._generation:
                if not (record := read_record(file, header, is_payload_first=False)):
                    break
                yield record
                offset += header.record_bytes
            for _, header in find_headers(file, offset, self._salt):
                if header.sequence > self._generation:
                    raise DataLoss("its snapshot is older than its journal")
                if header.sequence == self._generation:
                    if header.synced_sequence > offset:
                        raise DataLoss(f"its journal is damaged at byte {offset:,}")
                    self.has_torn_tail = True
