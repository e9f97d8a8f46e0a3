"""Loads a stored session: reads its snapshots, replays its journal, and cleans up after a crash."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from optstep.errors import DataLoss, Error, quote
from optstep_server.engine.frozen_store import ChangeTracker
from optstep_server.sessions.failures import build_load_error
from optstep_server.sessions.snapshot import build_full_snapshot, decode_snapshot
from optstep_server.sessions.snapshot_policy import estimate_replay_seconds
from optstep_server.sessions.state import SessionState
from optstep_server.storage import format_1
from optstep_server.storage.record_format import EncodedRecord
from optstep_server.storage.session_files import SessionFiles

logger = logging.getLogger(__name__)


class LoadedSession(NamedTuple):
    state: SessionState
    sync_error: OSError | None = None  # Set if the files could not be synced.
    replay_seconds: float = 0  # The estimated time to replay the journal again.
    is_new: bool = False  # Whether the session has just been created, so that no other history of it can exist.


class LoadFailure(NamedTuple):
    files: SessionFiles
    error: Error  # `DataLoss` if the files are damaged. A retry may succeed after any other error.


def replay_records(state: SessionState, records: Iterable[EncodedRecord]) -> float:
    """Apply `records`, and return the estimate of the time that this takes."""
    replay_seconds = 0.0
    for metadata, payload in records:
        state.apply(state.prepare_replay(metadata, payload))
        replay_seconds += estimate_replay_seconds(payload)
    return replay_seconds


def read_format_1_snapshot(files: SessionFiles) -> tuple[SessionState, format_1.Format1Journal]:
    with files.open_archive(format_1.SNAPSHOT_NAME) as (reader, metadata):
        return decode_snapshot(reader), format_1.Format1Journal(files.path, metadata)


def _read_snapshots(files: SessionFiles) -> SessionState:
    files.use_manifest()
    manifest, state = files.manifest, None
    for parent, name in zip([None, *manifest.snapshots], manifest.snapshots, strict=False):
        with files.open_archive(name) as (reader, metadata):
            storage = metadata["storage"]
            is_sequence_wrong = name == manifest.snapshots[-1] and storage["sequence"] != manifest.sequence
            if (storage["salt"], storage["parent"]) != (manifest.salt, parent) or is_sequence_wrong:
                raise DataLoss(f"{quote(name)} is not the file that its manifest describes")
            state = decode_snapshot(reader, state.store if state else None)
    assert state
    return state


def recover_state(files: SessionFiles) -> LoadedSession:
    """Read the snapshots and replay the journal, without changing any file."""
    if files.is_format_1:
        state, old_journal = read_format_1_snapshot(files)
        replay_records(state, old_journal.read_records())
        loaded, has_torn_tail = LoadedSession(state), old_journal.has_torn_tail
    else:
        state = _read_snapshots(files)
        ChangeTracker(state.store)
        replay_seconds = replay_records(state, files.journal.read_records())
        # A replayed regrouping leaves a store with no tracker, whose next snapshot must be a full one.
        loaded, has_torn_tail = LoadedSession(state, replay_seconds=replay_seconds), files.journal.has_torn_tail
    if has_torn_tail:
        details = {"session": state.session_id, "version": state.version}
        logger.warning("the journal's torn tail is dropped; it was never acknowledged", extra=details)
    return loaded


def load_session(files: SessionFiles) -> LoadedSession | LoadFailure:
    try:
        loaded = recover_state(files)
        if files.is_format_1:
            files.replace_contents(build_full_snapshot(loaded.state))
            ChangeTracker(loaded.state.store)
            logger.info("session migrated from storage format 1", extra={"session": loaded.state.session_id})
            return loaded
    except Exception as error:  # Damage can raise almost any exception, and must not stop the other sessions.
        return LoadFailure(files, build_load_error(files.read_session_id(), error))
    try:
        files.clean_up_after_recovery(loaded.state.version)
    except OSError as error:  # No data is lost, and the next snapshot repairs the files.
        return loaded._replace(sync_error=error)
    return loaded
