"""The commit log, which receives each record before it is applied: in memory, or on disk with group commit."""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from optstep.errors import Unavailable, quote
from optstep.tensors.layout import PackedTensors
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.failures import build_write_error
from optstep_server.sessions.records import EpochRecord, Record
from optstep_server.sessions.recovery import LoadedSession
from optstep_server.sessions.shard_records import ShardRecord
from optstep_server.sessions.snapshot_policy import estimate_replay_seconds
from optstep_server.sessions.snapshot_writer import SnapshotWriter
from optstep_server.sessions.state import SessionState
from optstep_server.storage.journal import Journal, UndoError
from optstep_server.storage.segment import STAGING_BYTES, StagedPayload
from optstep_server.storage.session_files import SessionFiles
from optstep_server.system.executor import THREADED_WORK, run_blocking

logger = logging.getLogger(__name__)

# A separate pool, so that no fsync is queued behind large steps.
_sync_pool = ThreadPoolExecutor(64, "optstep-sync")


class CommitLog(Protocol):
    """`append`, `wait_until_writable`, `wait_until_idle` and `close` require the session's lock.

    Attributes:
        is_persistent: Whether records are written to disk.
    """

    is_persistent: bool

    def append(self, record: Record | ShardRecord) -> None:
        """Write a record without waiting for fsync. An error without `may_have_applied` leaves the log unchanged."""

    def stage_payload(self, payload: PackedTensors, received_bytes: int) -> None:
        """Start to write a prefix of what will probably be a record's payload. `release_payload` must follow."""

    def release_payload(self, payload: PackedTensors) -> None:
        """Discard what has been staged of `payload`, unless a record has used it."""

    async def wait_until_durable(self) -> None:
        """Wait until every record appended so far is durable. Raises `Unavailable` if an fsync failed."""

    def get_durable_version(self) -> int:
        """Return the latest version that would survive a crash, and so may be shown to a client."""

    def is_writable(self) -> bool:
        """Return False if the caller must call `wait_until_writable` before it reads or changes the session."""

    async def wait_until_writable(self) -> None:
        """Wait for space in the journal, and recover from a failed fsync. Raises `Unavailable` if that fails."""

    def start_snapshot_if_due(self, lock: asyncio.Lock) -> None:
        """Start a background snapshot if the log has grown enough. It takes `lock` to capture the state."""

    async def wait_until_idle(self) -> None:
        """Cancel any background snapshot, and wait until no thread uses the files."""

    async def close(self) -> None:
        """Replace any records with a snapshot, and free their disk space."""


class MemoryCommitLog:
    """The log of a session that is not durable. It stores nothing and never waits."""

    is_persistent = False

    def __init__(self, state: SessionState) -> None:
        self._state = state

    def append(self, record: Record | ShardRecord) -> None:
        pass

    def stage_payload(self, payload: PackedTensors, received_bytes: int) -> None:
        pass

    def release_payload(self, payload: PackedTensors) -> None:
        pass

    async def wait_until_durable(self) -> None:
        pass

    def get_durable_version(self) -> int:
        return self._state.version

    def is_writable(self) -> bool:
        return True

    async def wait_until_writable(self) -> None:
        pass

    def start_snapshot_if_due(self, lock: asyncio.Lock) -> None:
        pass

    async def wait_until_idle(self) -> None:
        pass

    async def close(self) -> None:
        pass


def _sync_journal(journal: Journal, version: int) -> tuple[OSError | None, float]:
    """Return the error of the journal's fsync, if any, and its duration in seconds."""
    start_time, sync_error = time.perf_counter(), None
    try:
        journal.sync(version)
    except OSError as error:
        sync_error = error
    return sync_error, time.perf_counter() - start_time


class DiskCommitLog:
    """Snapshots and a journal.

    A record is applied in memory as soon as it is appended, so the next one can be prepared during the fsync, and
    concurrent calls share one fsync. No call replies with that version or a later one before `wait_until_durable`.

    A failed fsync cannot be retried, because the kernel may have marked the unwritten pages as clean. Memory still
    holds every change, so `wait_until_writable` writes a new snapshot.
    """

    is_persistent = True

    def __init__(self, loaded: LoadedSession, files: SessionFiles, context: ServerContext) -> None:
        self._state, self._journal, self._context = loaded.state, files.journal, context
        self.files, self.snapshots = files, SnapshotWriter(loaded.state, files, context, loaded.replay_seconds)
        self._staged: StagedPayload | None = None
        self._needs_epoch = not loaded.is_new
        self._sync_error: OSError | None = None
        self._durable_version, self._durable_sequence = loaded.state.version, files.journal.sequence
        self._sync_finished: asyncio.Event | None = None  # None while no fsync is running.
        if loaded.sync_error:
            self._record_sync_error(loaded.sync_error)

    def append(self, record: Record | ShardRecord) -> None:
        if self._needs_epoch:
            self._write_record(epoch := EpochRecord(secrets.randbits(63)))
            self._state.apply(epoch)
            self._needs_epoch = False
        self._write_record(record)

    def _write_record(self, record: Record | ShardRecord) -> None:
        if self._sync_error:
            raise self._build_sync_error()
        metadata, payload = record.encode()
        staged = self._take_staged(payload) if self._staged else None
        try:
            self._journal.append(metadata, payload, staged)
        except UndoError as error:
            self._record_sync_error(error)
            raise self._build_sync_error() from error
        except OSError as error:
            raise build_write_error(self._state.session_id, error) from error
        self.snapshots.replay_seconds += estimate_replay_seconds(payload)

    def stage_payload(self, payload: PackedTensors, received_bytes: int) -> None:
        # A staged payload starts a segment, so a smaller one would leave too much of the previous segment unused.
        if payload.layout.nbytes < max(2 * STAGING_BYTES, self._journal.segment_bytes // 2):
            return
        if self._staged is None and not received_bytes:
            with contextlib.suppress(OSError):  # The record's append meets the error again, and reports it.
                self._staged = self._journal.stage_payload(payload)
        if (staged := self._staged) and staged.payload is payload:
            staged.received_bytes = received_bytes
            if received_bytes - staged.written_bytes >= STAGING_BYTES and not staged.lock.locked():
                _sync_pool.submit(staged.write_received_parts)

    def _take_staged(self, payload: PackedTensors) -> StagedPayload | None:
        """Only the call that receives `payload` gets a result, so this needs no lock."""
        if (staged := self._staged) and staged.payload.buffer is payload.buffer:
            self._staged = None
            return staged
        return None

    def release_payload(self, payload: PackedTensors) -> None:
        if staged := self._take_staged(payload):
            _sync_pool.submit(self._journal.discard_staged, staged)

    async def wait_until_durable(self) -> None:
        sequence = self._journal.sequence
        while self._durable_sequence < sequence and not self._sync_error:
            await (self._sync_finished or self._start_sync()).wait()
        if self._sync_error:
            raise self._build_sync_error()

    def _build_sync_error(self) -> Unavailable:
        assert self._sync_error
        return Unavailable(
            f"session {quote(self._state.session_id)} could not be synced to disk, so the outcome of its latest "
            f"changes is unknown until it has recovered: {self._sync_error.strerror}",
            "SYNC_FAILED",
            may_have_applied=True,
        )

    def get_durable_version(self) -> int:
        version = self._state.version  # Read first, for the same reason as in `_start_sync`.
        return version if self._durable_sequence == self._journal.sequence else self._durable_version

    def _start_sync(self) -> asyncio.Event:
        # A worker thread may be committing. It appends before it increments the version, so reading the version first
        # guarantees that this fsync covers it.
        version, sequence = self._state.version, self._journal.sequence
        future = asyncio.get_running_loop().run_in_executor(_sync_pool, _sync_journal, self._journal, version)
        future.add_done_callback(functools.partial(self._finish_sync, version, sequence))
        self._sync_finished = asyncio.Event()
        return self._sync_finished

    def _finish_sync(self, version: int, sequence: int, future: asyncio.Future[tuple[OSError | None, float]]) -> None:
        sync_error, seconds = future.result()
        if sync_error:
            self._record_sync_error(sync_error)
        else:
            self._durable_version, self._durable_sequence = version, sequence
        assert self._sync_finished
        self._sync_finished.set()
        self._sync_finished = None
        self._context.metrics.record_sync(seconds)

    def _record_sync_error(self, error: OSError) -> None:
        logger.error("a sync failed", extra={"session": self._state.session_id, "cause": str(error)})
        self._sync_error = error

    async def _wait_for_syncs(self) -> None:
        while self._sync_finished or (self._durable_sequence < self._journal.sequence and not self._sync_error):
            await (self._sync_finished or self._start_sync()).wait()

    def is_writable(self) -> bool:
        return not self._sync_error and not self.snapshots.is_journal_full()

    async def wait_until_writable(self) -> None:
        if self.snapshots.is_journal_full():
            await self.snapshots.make_space()
        if self._sync_error:
            await self._write_final_snapshot()
            await self.wait_until_durable()

    async def _write_final_snapshot(self) -> bool:
        """Replace every record with a snapshot, which clears a failed fsync. Return whether that succeeded."""
        await self._wait_for_syncs()
        if not await self.snapshots.write_now():
            return False
        if self._sync_error:
            # The fsync that failed may have been that of the parent directory, when the session was created.
            with contextlib.suppress(OSError):
                await run_blocking(THREADED_WORK, self.files.sync_parent)
                self._journal.close()
                self._durable_version, self._durable_sequence = self._state.version, self._journal.sequence
                self._sync_error = None
        return True

    def start_snapshot_if_due(self, lock: asyncio.Lock) -> None:
        if self.snapshots.is_due():
            self.snapshots.start_snapshot(lock)

    async def wait_until_idle(self) -> None:
        await self.snapshots.cancel()
        await self._wait_for_syncs()

    async def close(self) -> None:
        await self.snapshots.finish_or_cancel()
        if not (self.snapshots.has_records() or self._sync_error) or await self._write_final_snapshot():
            await run_blocking(THREADED_WORK, self.files.release_segments, 0)
