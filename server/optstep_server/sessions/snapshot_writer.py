"""Writes a durable session's snapshots and checkpoints in the background."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, BinaryIO

from optstep.system.fsync import sync_descriptor
from optstep_server.engine.frozen_store import ChangeTracker
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.snapshot_capture import SnapshotCapture
from optstep_server.sessions.state import SessionState
from optstep_server.storage.session_files import CHECKPOINT, FULL, INCREMENTAL, SessionFiles
from optstep_server.system.executor import THREADED_WORK, run_blocking

logger = logging.getLogger(__name__)

# A journal segment is this fraction of the journal's size limit, within these bounds.
_SEGMENT_FRACTION, _MIN_SEGMENT_BYTES, _MAX_SEGMENT_BYTES = 1 / 16, 2**18, 2**26
# Capturing a tensor's metadata takes as long as stepping this many elements.
_CAPTURE_WORK_PER_TENSOR = 1024


class _WriteCancelled(Exception):
    pass


class SnapshotWriter:
    """One file at a time: it is captured under the session's lock, and then written by a thread without the lock.

    Attributes:
        replay_seconds: The estimated time to replay the records since the last capture.
        last_snapshot_time: The time on the context's clock of the last snapshot's capture, or of the session's load.
    """

    def __init__(self, state: SessionState, files: SessionFiles, context: ServerContext, replay_seconds: float) -> None:
        self._state, self._files, self._context = state, files, context
        self.replay_seconds, self.last_snapshot_time = replay_seconds, context.clock()
        self._waiting_task: asyncio.Task[None] | None = None  # A snapshot that has not yet been captured.
        self._write_task: asyncio.Task[bool] | None = None
        self._is_cancelled = self._needs_full_snapshot = False
        self._update_limits(ignored_bytes=0)

    def _update_limits(self, ignored_bytes: int) -> None:
        """`ignored_bytes` is the journal's size at a failed snapshot, so that a retry waits for as much growth."""
        policy = self._context.snapshot_policy
        limit = policy.get_journal_limit(self._state)
        self._files.journal.segment_bytes = int(
            min(max(limit * _SEGMENT_FRACTION, _MIN_SEGMENT_BYTES), _MAX_SEGMENT_BYTES)
        )
        available_bytes = max(limit - self._files.get_incremental_bytes(), 0)
        self._start_bytes = ignored_bytes + int(available_bytes * policy.start_fraction)
        self._limit_bytes = ignored_bytes + available_bytes

    def has_records(self) -> bool:
        return self._files.journal.sequence > self._files.manifest.sequence or self._needs_full_snapshot

    def is_journal_full(self) -> bool:
        return self._files.journal.size > self._limit_bytes

    def get_active_task(self) -> asyncio.Task[Any] | None:
        """Return the task of the file that is being captured or written, if any."""
        return self._waiting_task or self._write_task

    def is_due(self) -> bool:
        return not self.get_active_task() and (
            self._files.journal.size > self._start_bytes
            or self.replay_seconds > self._context.snapshot_policy.max_replay_seconds
            or self._state.store.observer is None  # A regrouping replaced the store. Its replay would copy it again.
        )

    def start_snapshot(self, lock: asyncio.Lock) -> None:
        self._waiting_task = asyncio.create_task(self._run_snapshot(lock))

    async def _run_snapshot(self, lock: asyncio.Lock) -> None:
        if isinstance(tracker := self._state.store.observer, ChangeTracker):
            with contextlib.suppress(MemoryError):
                await run_blocking(tracker.get_row_count(), tracker.allocate_for_freeze)
        async with lock:
            try:
                await self._start_write(None)
            finally:
                self._waiting_task = None

    async def write_checkpoint(
        self, lock: asyncio.Lock, kept_count: int, is_ready: Callable[[], Awaitable[bool]]
    ) -> bool:
        """Write a checkpoint after any snapshot in progress, if `is_ready` under `lock`. Return whether it was."""
        while True:
            while task := self.get_active_task():
                await asyncio.wait([task])
            async with lock:
                if not await is_ready():
                    return False
                if not self.get_active_task():
                    write_task = await self._start_write(kept_count)
                    break
        return await asyncio.shield(write_task)

    def _cancel_waiting_snapshot(self) -> None:
        """The caller holds the session's lock, so the task cannot have begun its capture."""
        if self._waiting_task:
            self._waiting_task.cancel()
            self._waiting_task = None

    async def finish_or_cancel(self) -> None:
        """Under the session's lock: finish a file that is being written, and cancel one that is not yet captured."""
        self._cancel_waiting_snapshot()
        if self._write_task:
            await asyncio.wait([self._write_task])

    async def cancel(self) -> None:
        """Under the session's lock: abandon any file that is being written."""
        self._is_cancelled = True
        try:
            await self.finish_or_cancel()
        finally:
            self._is_cancelled = False

    async def make_space(self) -> None:
        """Under the session's lock: wait for the snapshot in progress, and write another if that is not enough."""
        await self.finish_or_cancel()
        if self.is_journal_full():
            await self.write_now()

    async def write_now(self) -> bool:
        """Under the session's lock: write a snapshot of every record. Return whether that succeeded."""
        await self.finish_or_cancel()
        return await asyncio.shield(await self._start_write(None, is_lock_kept=True))

    async def _start_write(self, checkpoint_count: int | None, *, is_lock_kept: bool = False) -> asyncio.Task[bool]:
        """Under the session's lock: capture the state, and start to write a snapshot, or else a checkpoint."""
        state, context = self._state, self._context
        if not isinstance(tracker := state.store.observer, ChangeTracker):
            tracker, self._needs_full_snapshot = ChangeTracker(state.store), True
        store = tracker.freeze(state.store, restart_changes=checkpoint_count is None)
        if checkpoint_count is None:
            self._files.journal.seal()
            self.replay_seconds = 0
        # Without the memory to copy the dense tensors, steps have to wait until they are written.
        copy_bytes = 0 if is_lock_kept else store.get_dense_bytes()
        cached_bytes = context.snapshot_copy_bytes + context.reference_cache.nbytes
        if copy_bytes > context.memory.limit - context.memory.used - cached_bytes:
            copy_bytes, is_lock_kept = 0, True
        context.snapshot_copy_bytes += copy_bytes
        sequence, captured = self._files.journal.sequence, asyncio.Event()
        work = _CAPTURE_WORK_PER_TENSOR * len(store.steps)
        work += state.store.schema.nbytes // 4 if state.traits.stores_open_round else 0

        async def capture_and_write() -> bool:
            start_time, kind = context.clock(), CHECKPOINT if checkpoint_count else FULL
            try:
                capture = await run_blocking(work, SnapshotCapture, state, store, sequence)
                if not is_lock_kept:
                    captured.set()
                kind = await run_blocking(
                    THREADED_WORK, self._write_file, capture, checkpoint_count, bool(copy_bytes), is_lock_kept
                )
            except Exception as error:
                self._record_failure(kind, error)
                return False
            else:
                self._record_success(kind, start_time)
                return True
            finally:
                tracker.unfreeze()
                context.snapshot_copy_bytes -= copy_bytes
                self._write_task = None
                captured.set()

        write_task = self._write_task = asyncio.create_task(capture_and_write())
        await _wait_uninterruptibly(captured)
        return write_task

    def _record_success(self, kind: str, start_time: float) -> None:
        self._context.metrics.record_snapshot(kind, self._context.clock() - start_time)
        if kind != CHECKPOINT:
            self._needs_full_snapshot, self.last_snapshot_time = False, start_time

    def _record_failure(self, kind: str, error: Exception) -> None:
        if kind != CHECKPOINT:
            self._needs_full_snapshot = True  # The failed snapshot's set of changed rows is gone.
            self._update_limits(ignored_bytes=self._files.journal.size)
        if not isinstance(error, _WriteCancelled):
            self._context.metrics.record_snapshot_failure(kind)
            details = {"session": self._state.session_id, "cause": str(error) or type(error).__name__}
            is_expected = isinstance(error, OSError | MemoryError)
            logger.warning(f"a {kind} failed", extra=details, exc_info=None if is_expected else error)

    def _write_file(
        self, capture: SnapshotCapture, checkpoint_count: int | None, copies_dense_tensors: bool, is_lock_kept: bool
    ) -> str:
        """Return the kind of file that was written. This runs in a thread."""
        files, unsynced_bytes = self._files, 0

        def pace_write(file: BinaryIO, nbytes: int) -> None:
            nonlocal unsynced_bytes
            if self._is_cancelled:
                raise _WriteCancelled
            unsynced_bytes += nbytes
            if unsynced_bytes >= self._context.snapshot_policy.sync_interval_bytes:
                sync_descriptor(file.fileno(), data_only=True)
                unsynced_bytes = 0

        try:
            if copies_dense_tensors:
                capture.store.copy_dense_tensors()
            if checkpoint_count:
                content = capture.build_content(is_incremental=False)
                files.write_checkpoint(content, capture.sequence, checkpoint_count, pace_write)
                return CHECKPOINT
            content = capture.build_content(is_incremental=self._is_incremental_worthwhile(capture))
            files.write_snapshot(content, capture.sequence, pace_write)
        finally:
            capture.store.release()
        self._update_limits(ignored_bytes=0)
        files.release_segments(self._limit_bytes + files.journal.segment_bytes)
        files.delete_unlisted_snapshots(is_gradual=not is_lock_kept)
        return INCREMENTAL if content.is_incremental else FULL

    def _is_incremental_worthwhile(self, capture: SnapshotCapture) -> bool:
        policy, full_bytes = self._context.snapshot_policy, capture.store.schema.nbytes
        return (
            not self._needs_full_snapshot
            and full_bytes >= policy.min_incremental_bytes
            and len(self._files.manifest.snapshots) <= policy.max_incremental_count
            and self._files.get_incremental_bytes() + capture.estimate_incremental_bytes()
            <= full_bytes * policy.max_incremental_fraction
        )


async def _wait_uninterruptibly(event: asyncio.Event) -> None:
    """Defer cancellation until `event` is set, so that the caller releases no lock before then."""
    try:
        await event.wait()
    except asyncio.CancelledError:
        await _wait_uninterruptibly(event)
        raise
