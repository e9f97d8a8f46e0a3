"""One session's directory.

id                          the session's ID, for people and for naming a damaged session
manifest.json               names the current snapshots
snapshot-N.safetensors      the whole session at some version, as an export
delta-N.safetensors         what changed since the previous snapshot
journal-N                   segments of the records since the last snapshot
high-water-mark             the last record that was synced
checkpoint-N.safetensors    a periodic checkpoint, in the form of a snapshot
damaged-N/                  the files that `optstep sessions recover` replaced
"""

import contextlib
import hashlib
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from optstep.errors import DataLoss, quote
from optstep.files import archive
from optstep.system.fsync import sync_descriptor, sync_path
from optstep.tensors.layout import Array, Key
from optstep_server.storage import format_1, high_water_mark
from optstep_server.storage.journal import Journal
from optstep_server.storage.manifest import Manifest, read_manifest, write_manifest

FULL, INCREMENTAL, CHECKPOINT = "snapshot", "delta", "checkpoint"
_TRUNCATION_BYTES = 2**25
_ARCHIVE_NAME = re.compile(rf"({FULL}|{INCREMENTAL}|{CHECKPOINT})-([0-9]+)\.safetensors")


class DirectorySyncError(OSError):
    """A rename succeeded but the fsync of its directory failed, so it may not survive power loss."""


class SnapshotContent(NamedTuple):
    metadata: Mapping[str, Any]
    tensors: Mapping[Key, Array | archive.ChunkedTensor]
    is_incremental: bool = False


def get_directory_name(session_id: str) -> str:
    return hashlib.sha256(session_id.encode()).hexdigest()[:32]


def _sync_directory(path: Path) -> None:
    try:
        sync_path(path)
    except OSError as error:
        raise DirectorySyncError(*error.args) from error


def _delete_files(paths: Iterable[Path], *, is_gradual: bool = False) -> None:
    """Delete obsolete files. One that remains is deleted by the next recovery.

    Args:
        is_gradual: Frees a large file's blocks in small transactions, because every fsync waits behind a large one.
    """
    for path in paths:
        with contextlib.suppress(OSError):
            if not is_gradual:
                path.unlink()
                continue
            with path.open("r+b") as file:
                path.unlink()
                if not (status := os.fstat(file.fileno())).st_nlink:  # A backup may have another link to the file.
                    for size in range(status.st_size - _TRUNCATION_BYTES, 0, -_TRUNCATION_BYTES):
                        file.truncate(size)
                        sync_descriptor(file.fileno())


class SessionFiles:
    """One thread at a time may write a snapshot or a checkpoint, while others use `journal`.

    Attributes:
        file_bytes: The size of each current snapshot and checkpoint, by file name. It is replaced, never modified.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest(secrets.token_hex(8), 0, [])
        self.journal = self._create_journal()
        self.file_bytes: Mapping[str, int] = {}
        self._temporary_path = path.with_name(archive.TEMPORARY_PREFIX + secrets.token_hex(8))

    def _create_journal(self) -> Journal:
        return Journal(self.path, bytes.fromhex(self.manifest.salt), self.manifest.sequence)

    def read_session_id(self) -> str:
        """Return the session's ID, or the directory's name if the ID file is missing or damaged."""
        try:
            session_id = (self.path / "id").read_bytes().decode()
        except OSError, UnicodeError:
            return self.path.name
        return session_id if get_directory_name(session_id) == self.path.name else self.path.name

    def list_archives(self, *kinds: str) -> dict[int, str]:
        """Return the file names of these kinds by number, from the oldest to the newest."""
        matches = filter(None, map(_ARCHIVE_NAME.fullmatch, os.listdir(self.path)))  # noqa: PTH208
        return dict(sorted((int(match[2]), match[0]) for match in matches if match[1] in kinds))

    def get_incremental_bytes(self) -> int:
        return sum(self.file_bytes.get(name, 0) for name in self.manifest.snapshots[1:])

    def get_disk_bytes(self) -> int:
        return sum(self.file_bytes.values()) + self.journal.get_disk_bytes()

    def _measure_files(self) -> None:
        with contextlib.suppress(OSError):
            names = [*self.manifest.snapshots, *self.list_archives(CHECKPOINT).values()]
            self.file_bytes = {name: (self.path / name).stat().st_size for name in names}

    def _write_archive(
        self, path: Path, content: SnapshotContent, sequence: int, on_chunk: archive.ChunkCallback | None = None
    ) -> None:
        parent = self.manifest.snapshots[-1] if content.is_incremental else None
        storage = {"salt": self.manifest.salt, "sequence": sequence, "parent": parent}
        archive.write(path, {**content.metadata, "storage": storage}, content.tensors, on_chunk=on_chunk)

    def _get_next_name(self, kind: str) -> str:
        numbers = self.list_archives(CHECKPOINT) if kind == CHECKPOINT else self.list_archives(FULL, INCREMENTAL)
        return f"{kind}-{max(numbers, default=0) + 1}.safetensors"

    def _initialize_directory(self, directory: Path, snapshot_name: str, content: SnapshotContent) -> None:
        """Write a full snapshot, and an empty journal with a new salt, in which no earlier record is valid."""
        self.manifest = Manifest(secrets.token_hex(8), 0, [snapshot_name])
        self.journal = self._create_journal()
        self._write_archive(directory / snapshot_name, content, 0)
        with archive.replace_file(directory / high_water_mark.FILE_NAME) as file:
            file.write(high_water_mark.HighWaterMark(0, content.metadata["version"]).pack(self.journal.salt))
        write_manifest(directory, self.manifest)
        sync_path(directory)

    def create(self, content: SnapshotContent) -> None:
        temporary_path = self._temporary_path
        try:
            temporary_path.mkdir(0o700)
            (temporary_path / "id").write_bytes(content.metadata["session_id"].encode())
            self._initialize_directory(temporary_path, f"{FULL}-1.safetensors", content)
            temporary_path.rename(self.path)
        except OSError:
            shutil.rmtree(temporary_path, ignore_errors=True)
            raise
        self._measure_files()
        self.sync_parent()

    def sync_parent(self) -> None:
        _sync_directory(self.path.parent)

    @property
    def is_format_1(self) -> bool:
        return (self.path / format_1.SNAPSHOT_NAME).exists()

    def replace_contents(self, content: SnapshotContent) -> None:
        """Store a session that was read from format 1 or from damaged files.

        A directory is in format 1 until its snapshot is deleted, so a crash before that only repeats the migration.
        """
        self._initialize_directory(self.path, self._get_next_name(FULL), content)
        (self.path / format_1.SNAPSHOT_NAME).unlink(missing_ok=True)
        self.clean_up_after_recovery(content.metadata["version"])

    def preserve_damaged_files(self) -> Path:
        """Hard-link the files into a new subdirectory, and return that."""
        target = next(path for number in itertools.count(1) if not (path := self.path / f"damaged-{number}").exists())
        target.mkdir(0o700)
        for path in self.path.iterdir():
            if path.is_file() and not path.name.startswith(("id", CHECKPOINT, archive.TEMPORARY_PREFIX)):
                (target / path.name).hardlink_to(path)
        sync_path(target)
        return target

    def write_snapshot(self, content: SnapshotContent, sequence: int, on_chunk: archive.ChunkCallback | None) -> None:
        """Commit a snapshot that includes the records up to `sequence`. If this raises, no record is replaced."""
        name = self._get_next_name(INCREMENTAL if content.is_incremental else FULL)
        names = [*self.manifest.snapshots, name] if content.is_incremental else [name]
        new_manifest = Manifest(self.manifest.salt, sequence, names)
        self._write_archive(self.path / name, content, sequence, on_chunk)
        try:
            sync_path(self.path)
            write_manifest(self.path, new_manifest)
        except OSError:
            _delete_files([self.path / name])
            raise
        self.manifest = new_manifest
        self._measure_files()
        sync_path(self.path)

    def delete_unlisted_snapshots(self, *, is_gradual: bool = False) -> None:
        """Delete the snapshots that the manifest does not name. The manifest must be durable."""
        names = set(self.list_archives(FULL, INCREMENTAL).values()).difference(self.manifest.snapshots)
        _delete_files([self.path / name for name in names], is_gradual=is_gradual)
        self._measure_files()

    def release_segments(self, max_journal_bytes: int) -> None:
        """Reuse the journal segments that the snapshots have replaced, or delete those above `max_journal_bytes`."""
        _delete_files(self.journal.release_segments(self.manifest.sequence, max_journal_bytes))

    def write_checkpoint(
        self, content: SnapshotContent, sequence: int, kept_count: int, on_chunk: archive.ChunkCallback | None
    ) -> None:
        """Write a checkpoint, and then delete all but the newest `kept_count`."""
        self._write_archive(self.path / self._get_next_name(CHECKPOINT), content, sequence, on_chunk)
        sync_path(self.path)
        old_names = list(self.list_archives(CHECKPOINT).values())[:-kept_count]
        _delete_files([self.path / name for name in old_names], is_gradual=True)
        self._measure_files()

    def use_manifest(self, new_manifest: Manifest | None = None) -> None:
        """Set `manifest`, by default from its file, and set `journal` to the one that follows it."""
        self.manifest = new_manifest or read_manifest(self.path)
        self.journal = self._create_journal()

    @contextlib.contextmanager
    def open_archive(self, name: str) -> Iterator[tuple[archive.Reader, dict[str, Any]]]:
        """Open a snapshot or a checkpoint, and yield its reader and its metadata."""
        # safetensors reports every failure to open a file as "No such file or directory".
        os.close(os.open(self.path / name, os.O_RDONLY | os.O_NONBLOCK))
        with archive.read(self.path / name) as reader:
            if reader.record is None or get_directory_name(reader.record["session_id"]) != self.path.name:
                raise DataLoss(f"{quote(name)} is not this session's")
            yield reader, reader.record

    def clean_up_after_recovery(self, version: int) -> None:
        """Remove a torn journal tail and obsolete files. Call this only after a successful replay to `version`."""
        # A killed server may have renamed the manifest without an fsync. Sync it before any file is deleted.
        sync_path(self.path)
        self.journal.finish_recovery(version)
        _delete_files([self.path / format_1.JOURNAL_NAME])
        for path in self.path.glob(f"{archive.TEMPORARY_PREFIX}*"):
            if path.is_dir():  # Format 1 wrote each snapshot in a temporary directory.
                shutil.rmtree(path, ignore_errors=True)
            else:
                _delete_files([path])
        self.delete_unlisted_snapshots()

    def delete(self) -> None:
        """Delete the directory. After `DirectorySyncError`, call this again to make the deletion durable."""
        self.journal.close()
        if self.path.exists():
            self.path.rename(self._temporary_path)
        self.sync_parent()
        shutil.rmtree(self._temporary_path, ignore_errors=True)
