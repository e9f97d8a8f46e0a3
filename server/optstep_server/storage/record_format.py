"""The bytes of a journal record.

    record  = header, payload, metadata (JSON), layout (JSON)
    header  = salt, sequence, synced_sequence, part sizes, checksum of the parts, checksum of the header

The salt is random for each session, so no payload parses as a header. `synced_sequence` is the last record that was
durable when this one was written. It distinguishes damage from a torn tail, because only unsynced records can tear.
"""

import json
import os
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from optstep.tensors.cache import LRUCache, cache_per_instance
from optstep.tensors.layout import DTYPES, Layout, PackedTensors, TensorSpec, get_dtype_name

type EncodedRecord = tuple[dict[str, Any], PackedTensors]

_FIELDS = struct.Struct("<8s6Q")
HEADER_BYTES = _FIELDS.size + 8
_SCAN_BYTES = 2**22

_decoded_layouts = LRUCache[bytes, Layout]()


class Header(NamedTuple):
    salt: bytes
    sequence: int
    synced_sequence: int
    metadata_bytes: int
    layout_bytes: int
    payload_bytes: int
    checksum: int

    @property
    def record_bytes(self) -> int:
        return HEADER_BYTES + self.payload_bytes + self.metadata_bytes + self.layout_bytes

    def pack(self) -> bytes:
        fields = _FIELDS.pack(*self)
        return fields + xxhash.xxh3_64_digest(fields)


@cache_per_instance
def encode_layout(layout: Layout) -> bytes:
    entries = [(role, name, get_dtype_name(dtype), shape) for role, name, dtype, shape in layout.entries]
    return json.dumps(entries, separators=(",", ":")).encode()


def _decode_layout(text: bytes) -> Layout:
    if (layout := _decoded_layouts.get(text)) is None:
        entries = [TensorSpec(role, name, DTYPES[dtype], tuple(shape)) for role, name, dtype, shape in json.loads(text)]
        layout = _decoded_layouts.put(text, Layout.from_specs(entries), len(entries))
    return layout


def read_header(file: BinaryIO, offset: int, salt: bytes) -> Header | None:
    """Return the header at `offset`, or None if there is no valid one with this `salt`."""
    file.seek(offset)
    data = file.read(HEADER_BYTES)
    if len(data) < HEADER_BYTES or not data.startswith(salt):
        return None
    header = Header(*_FIELDS.unpack_from(data))
    return header if header.pack() == data else None


def read_record(file: BinaryIO, header: Header, *, is_payload_first: bool = True) -> EncodedRecord | None:
    """Read the parts that follow `header`. Return None if they are incomplete or do not match its checksum."""
    payload, description = (
        np.empty(header.payload_bytes, np.uint8),
        bytearray(header.metadata_bytes + header.layout_bytes),
    )
    digest = xxhash.xxh3_64()
    for part in (payload.data, description) if is_payload_first else (description, payload.data):
        if file.readinto(part) != len(part):  # type: ignore[attr-defined]
            return None
        digest.update(part)
    if digest.intdigest() != header.checksum:
        return None
    layout = _decode_layout(bytes(description[header.metadata_bytes :]))
    return json.loads(description[: header.metadata_bytes]), PackedTensors(layout, payload)


def find_headers(file: BinaryIO, offset: int, salt: bytes) -> Iterator[tuple[int, Header]]:
    """Yield the (offset, header) of every valid header at or after `offset`, wherever it starts."""
    for start in range(offset, os.fstat(file.fileno()).st_size, _SCAN_BYTES):
        file.seek(start)
        block, index = file.read(_SCAN_BYTES + len(salt) - 1), -1
        while (index := block.find(salt, index + 1)) >= 0:
            if header := read_header(file, start + index, salt):
                yield start + index, header
