"""Finds the latest state that a damaged session's files still hold, for `optstep sessions recover`."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from optstep.errors import DataLoss, quote
from optstep.storage_info import RecoveryReport
from optstep_server.engine.frozen_store import ChangeTracker
from optstep_server.sessions.failures import build_load_error, build_write_error
from optstep_server.sessions.recovery import LoadedSession, read_format_1_snapshot, replay_records
from optstep_server.sessions.snapshot import build_full_snapshot, decode_snapshot
from optstep_server.sessions.state import SessionState
from optstep_server.storage import format_1
from optstep_server.storage.high_water_mark import read_high_water_mark
from optstep_server.storage.manifest import Manifest, read_manifest
from optstep_server.storage.session_files import CHECKPOINT, FULL, INCREMENTAL, SessionFiles

logger = logging.getLogger(__name__)


class _Survivor(NamedTuple):
    """A state, the last file that was read before the journal, and its position in the journal with `salt`."""

    state: SessionState
    source: str
    salt: str = ""
    sequence: int = 0


@contextlib.contextmanager
def _skip_damage(files: SessionFiles) -> Iterator[None]:
    """End the block if a file is damaged. Raise if it is in a newer format, or fails for a cause outside the file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DataLoss) and error.reason == "NEWER_FORMAT":
            raise
        if not isinstance(load_error := build_load_error(files.read_session_id(), error), DataLoss):
            raise load_error from error


def _read_storage_metadata(files: SessionFiles, *kinds: str) -> dict[str, dict[str, Any]]:
    """Return the storage metadata by file name, from the oldest to the newest readable file of these kinds."""
    metadata_by_name = {}
    for name in files.list_archives(*kinds).values():
        with _skip_damage(files), files.open_archive(name) as (_, metadata):
            metadata_by_name[name] = metadata["storage"]
    return metadata_by_name


def _read_chain(files: SessionFiles, first_name: str, storage: dict[str, Any]) -> _Survivor | None:
    """Read a full snapshot or a checkpoint, and then as many of its deltas and journal records as are intact."""
    survivor = None
    with _skip_damage(files), files.open_archive(first_name) as (reader, _):
        survivor = _Survivor(decode_snapshot(reader), first_name, storage["salt"], storage["sequence"])
    if survivor is None:
        return None
    deltas = _read_storage_metadata(files, INCREMENTAL)
    sequences = {name: each["sequence"] for name, each in (_read_storage_metadata(files, FULL) | deltas).items()}
    for name, delta in deltas.items():
        # A delta has the values of all that changed since its parent, so it also applies to a checkpoint in between.
        is_next = sequences.get(delta["parent"], math.inf) <= survivor.sequence < delta["sequence"]
        if delta["salt"] == survivor.salt and (delta["parent"] == survivor.source or is_next):
            with _skip_damage(files), files.open_archive(name) as (reader, _):
                survivor = _Survivor(
                    decode_snapshot(reader, survivor.state.store), name, survivor.salt, delta["sequence"]
                )
    files.use_manifest(Manifest(survivor.salt, survivor.sequence, []))
    with _skip_damage(files):
        records = files.journal.read_records(may_start_inside_segment=survivor.source.startswith(CHECKPOINT))
        replay_records(survivor.state, records)
    return survivor._replace(sequence=files.journal.sequence)


def _find_survivor(files: SessionFiles) -> _Survivor | None:
    """The manifest is not needed: each snapshot names its parent and its position in the journal."""
    survivor = None
    if files.is_format_1:
        with _skip_damage(files):
            state, journal = read_format_1_snapshot(files)
            survivor = _Survivor(state, format_1.SNAPSHOT_NAME)
            replay_records(state, journal.read_records())
        return survivor
    with _skip_damage(files):
        read_manifest(files.path)  # This raises for a newer format.
    for kind in (FULL, CHECKPOINT):
        for name, storage in reversed(_read_storage_metadata(files, kind).items()):
            if survivor is None or (storage["salt"] == survivor.salt and storage["sequence"] > survivor.sequence):
                survivor = _read_chain(files, name, storage) or survivor
    return survivor


def salvage_session(files: SessionFiles, damage: str, *, accept: bool) -> tuple[RecoveryReport, LoadedSession | None]:
    """Report what survives. With `accept`, also store that state in `files`, and return it."""
    session_id = files.read_session_id()
    if (survivor := _find_survivor(files)) is None:
        raise DataLoss(
            f"nothing of session {quote(session_id)} survives: it has no intact full snapshot or checkpoint. "
            "Delete it, and import an export under its ID",
            "NOTHING_SURVIVES",
        )
    state, mark = survivor.state, read_high_water_mark(files.path, bytes.fromhex(survivor.salt))
    report = RecoveryReport(
        state.session_id,
        damage,
        state.version,
        state.history.steps,
        state.accumulator.pushes if state.accumulator else 0,
        survivor.source,
        max(mark.version, state.version) if mark else None,
        max(mark.sequence - survivor.sequence, 0) if mark else None,
        accepted=accept,
    )
    if not accept:
        return report, None
    if state.shard and not state.shard.head.sequence:
        # The record that committed the creation may be lost. Clients would then delete every shard as a leftover.
        state.shard.head = state.shard.head._replace(sequence=1)
    try:
        preserved_path = files.preserve_damaged_files()
        (files.path / "id").write_bytes(state.session_id.encode())
        files.replace_contents(build_full_snapshot(state))
    except OSError as error:
        raise build_write_error(session_id, error) from error
    ChangeTracker(state.store)
    details = {"session": state.session_id, "version": state.version, "lost_records": report.lost_record_count}
    details["directory"] = str(preserved_path)
    logger.warning("a damaged session's surviving state was accepted", extra=details)
    return report, LoadedSession(state)
