"""The manifest: the file that names a session's snapshots. Replacing it commits a snapshot."""

import json
from pathlib import Path
from typing import NamedTuple

import xxhash

from optstep.errors import DataLoss
from optstep.files import archive

FILE_NAME = "manifest.json"


class Manifest(NamedTuple):
    """
    Attributes:
        salt: In hexadecimal, the random bytes that identify the files and records of this session.
        sequence: The number of the last journal record that the snapshots include.
        snapshots: The file names of a full snapshot and of the incremental ones that follow it, in order.
    """

    salt: str
    sequence: int
    snapshots: list[str]


def _compute_checksum(fields: dict[str, object]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Replace the manifest atomically. The caller syncs `directory`."""
    fields = {"format": archive.FORMAT, **manifest._asdict()}
    with archive.replace_file(directory / FILE_NAME) as file:
        file.write(json.dumps({**fields, "checksum": _compute_checksum(fields)}).encode() + b"\n")


def read_manifest(directory: Path) -> Manifest:
    try:
        fields = json.loads((directory / FILE_NAME).read_bytes())
        is_intact = fields.pop("checksum") == _compute_checksum(fields)
    except ValueError, KeyError, TypeError, AttributeError:
        is_intact = False
    if not is_intact:
        raise DataLoss(f"its {FILE_NAME} is damaged")
    if fields.pop("format") > archive.FORMAT:
        raise DataLoss(f"its {FILE_NAME} was written by a newer optstep; upgrade", "NEWER_FORMAT")
    return Manifest(**fields)
