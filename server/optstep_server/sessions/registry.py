"""The server's sessions by ID: creating, finding, listing and deleting them."""

import asyncio
import contextlib
import functools
import heapq
import logging
import secrets
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakValueDictionary

from optstep.errors import DataLoss, InvalidArgument, NotFound, Unavailable, quote
from optstep.files import archive
from optstep.settings import SessionInfo, Settings
from optstep.storage_info import RecoveryReport
from optstep.tensors.cache import LRUCache
from optstep_server.engine.frozen_store import ChangeTracker
from optstep_server.engine.schema import Schema
from optstep_server.engine.tensor_store import TensorStore
from optstep_server.sessions.checkpoints import write_periodic_checkpoints
from optstep_server.sessions.commit_log import DiskCommitLog, MemoryCommitLog
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.deduplication import MAX_WINDOW, MIN_WINDOW, Guard
from optstep_server.sessions.expiry import ExpiryScheduler
from optstep_server.sessions.export_limits import check_exportable, check_id_length
from optstep_server.sessions.failures import build_allocation_error, build_write_error
from optstep_server.sessions.recovery import LoadedSession, LoadFailure, load_session
from optstep_server.sessions.salvage import salvage_session
from optstep_server.sessions.server_set import ServerSet
from optstep_server.sessions.session import Session
from optstep_server.sessions.snapshot import build_full_snapshot
from optstep_server.sessions.state import SessionState, estimate_memory_bytes
from optstep_server.storage.data_directory import DataDirectory
from optstep_server.storage.session_files import DirectorySyncError, SessionFiles, get_directory_name
from optstep_server.system.executor import THREADED_WORK, run_blocking

logger = logging.getLogger(__name__)

_CONCURRENT_LOAD_COUNT = 4


def _find_failure(failures: dict[str, LoadFailure], session_id: str) -> LoadFailure | None:
    """A session whose ID cannot be read is addressed by the name of its directory."""
    return failures.get(get_directory_name(session_id)) or failures.get(session_id)


class Registry:
    """All sessions of one server.

    Attributes:
        sessions: The sessions that are served, by ID.
        pending: The stored sessions that have not been loaded yet, by directory name.
        damaged: The sessions whose files are damaged, by directory name.
        unloaded: The sessions that failed to load for a cause outside their files, by directory name.
    """

    def __init__(self, context: ServerContext, data_directory: DataDirectory | None) -> None:
        self.context, self.data_directory = context, data_directory
        self.sessions: dict[str, Session] = {}
        self.pending: dict[str, SessionFiles] = {}
        self.stored_session_count = 0  # How many sessions the data directory had at the start.
        self._loading_tasks: list[asyncio.Task[None]] = []
        self._checkpoint_task: asyncio.Task[None] | None = None
        self._is_closing = False
        self.damaged: dict[str, LoadFailure] = {}
        self.unloaded: dict[str, LoadFailure] = {}
        self.server_set = ServerSet(data_directory)
        self.expiry = ExpiryScheduler(context, self.delete_if_idle)
        # By session ID. An entry outlives its session if the deletion could not be synced, so that a retry syncs it.
        self._files: dict[str, SessionFiles] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # By session ID: `created_by` of each recently expired shard, with which clients tell an expiry from a loss.
        self._expired_shard_creators: LRUCache[str, str] = LRUCache()
        self._pending_creation_count = 0
        self._window_at_last_trim = MAX_WINDOW

    def _get_lock(self, key: str) -> asyncio.Lock:
        """Return the lock that serializes creations and deletions of a session ID, or loads of a directory name."""
        return self._locks.setdefault(key, asyncio.Lock())

    def start_loading(self) -> None:
        """Load every stored session, even above the limits: lowering a limit must not hide a session."""
        stored_files = self.data_directory.list_session_files() if self.data_directory else []
        self.pending = {files.path.name: files for files in stored_files}
        self.stored_session_count = len(stored_files)
        remaining_names = iter(list(self.pending))

        async def load_remaining_sessions() -> None:
            for name in remaining_names:
                if name in self.pending:
                    await self._load(name)

        task_count = min(len(self.pending), _CONCURRENT_LOAD_COUNT)
        self._loading_tasks = [asyncio.create_task(load_remaining_sessions()) for _ in range(task_count)]

    async def wait_until_loaded(self) -> None:
        """Wait for the first attempt to load each stored session."""
        if self.pending:
            await asyncio.wait(self._loading_tasks)
        while self.pending and not self._is_closing:  # Their loads were started by calls.
            await self._load(next(iter(self.pending)))
        if self.pending:
            raise Unavailable("the server is stopping", "STOPPING")

    async def retry_load(self, session_id: str) -> None:
        """Load the session now if it is in `pending`, or try again if it is in `unloaded`."""
        if self.pending or self.unloaded:
            # A session whose ID cannot be read is addressed by the name of its directory.
            for name in (get_directory_name(session_id), session_id):
                if name in self.pending or name in self.unloaded:
                    await self._load(name)
                    if name in self.pending:
                        raise Unavailable("the server is stopping", "STOPPING")

    async def _load(self, directory_name: str) -> None:
        async with self._get_lock(directory_name):
            failure = self.unloaded.get(directory_name)
            if (files := failure.files if failure else self.pending.get(directory_name)) and not self._is_closing:
                self._record_load(files, await run_blocking(THREADED_WORK, load_session, files))

    def _record_load(self, files: SessionFiles, result: LoadedSession | LoadFailure) -> None:
        if self.pending.pop(files.path.name, None) and not self.pending:
            logger.info("stored sessions loaded", extra={"sessions": self.stored_session_count})
        previous_failure = self.unloaded.pop(files.path.name, None)
        if isinstance(result, LoadedSession):
            session = self._register(result, files)
            self.context.memory.used += session.reserved_bytes
            return
        details = {"session": files.read_session_id(), "directory": str(files.path), "cause": str(result.error)}
        if isinstance(result.error, DataLoss):
            logger.error("a session is damaged", extra=details)
            self.damaged[files.path.name] = result
            return
        if previous_failure is None:
            logger.error("a session could not be loaded", extra=details)
        self.unloaded[files.path.name] = result

    def _register(self, loaded: LoadedSession, files: SessionFiles | None) -> Session:
        state = loaded.state
        log = DiskCommitLog(loaded, files, self.context) if files else MemoryCommitLog(state)
        session = self.sessions[state.session_id] = Session(state, log, self.context)
        if files:
            self._files[state.session_id] = files
        self.context.record_export_size(state)
        self._update_retry_window()
        session.on_configured = self.expiry.reschedule
        self.expiry.schedule(session)
        return session

    async def recover_session(self, session_id: str, *, accept: bool) -> RecoveryReport:
        """Report what survives of a damaged session. With `accept`, serve that state from now on."""
        await self.retry_load(session_id)
        async with self._get_lock(session_id):
            if session_id in self.sessions or not (failure := _find_failure(self.damaged, session_id)):
                info = self.get_session(session_id).get_info(Guard(), brief=True)
                return RecoveryReport(session_id, "", info.version, info.steps, info.round_pushes)
            name, files = failure.files.path.name, SessionFiles(failure.files.path)
            # The caller holds the directory's lock already if that name is the `session_id`.
            async with contextlib.nullcontext() if name == session_id else self._get_lock(name):
                if self._is_closing or name not in self.damaged:
                    raise Unavailable("the server is stopping, or the session has just changed", "STOPPING")
                salvage = functools.partial(salvage_session, files, str(failure.error), accept=accept)
                report, loaded = await run_blocking(THREADED_WORK, salvage)
                if loaded:
                    del self.damaged[name]
                    self._record_load(files, loaded)
                return report

    def start_checkpoints(self, interval: float, kept_count: int) -> None:
        self._checkpoint_task = asyncio.create_task(write_periodic_checkpoints(self.sessions, interval, kept_count))

    def list_disk_logs(self) -> list[DiskCommitLog]:
        """Return the log of each durable session. Any thread may call this."""
        return [session.log for session in list(self.sessions.values()) if isinstance(session.log, DiskCommitLog)]

    def _update_retry_window(self) -> None:
        """Divide `max_total_step_ids` among the sessions."""
        window = min(max(self.context.max_total_step_ids // (len(self.sessions) or 1), MIN_WINDOW), MAX_WINDOW)
        self.context.deduplication_window = window
        self._window_at_last_trim = max(self._window_at_last_trim, window)
        # A session trims its deduplication table after each call, so only idle sessions need this.
        if window < 0.8 * self._window_at_last_trim:
            self._window_at_last_trim = window
            for session in self.sessions.values():
                if not session.lock.locked():
                    session.state.deduplication_table.trim(window, session.state.version)

    def find_session(self, session_id: str) -> Session | None:
        """Return the session, or None if there is none. Raises if it is stored but could not be loaded."""
        if session := self.sessions.get(session_id):
            return session
        if not session_id:
            raise InvalidArgument("session_id must not be empty")
        self.context.limits.check_name(session_id)
        if failure := _find_failure(self.damaged, session_id):
            raise DataLoss(
                f"session {quote(session_id)} cannot be served: {failure.error}. Its files are left as they are; "
                '"optstep sessions recover" shows what survives'
            )
        if failure := _find_failure(self.unloaded, session_id):
            raise type(failure.error)(str(failure.error), failure.error.reason)
        return None

    def get_session(self, session_id: str) -> Session:
        if session := self.find_session(session_id):
            return session
        error = NotFound(f"there is no session {quote(session_id)}")
        if self.server_set.server_ids:
            error.metadata["server_count"] = str(len(self.server_set.server_ids))
        if creator := self._expired_shard_creators.get(session_id):
            error.metadata["expired_creator"] = creator
        raise error

    async def list_sessions(self, after_id: str, count: int) -> list[SessionInfo]:
        """Return brief descriptions of the first `count` sessions whose IDs sort after `after_id`."""
        await self.wait_until_loaded()
        for directory_name in list(self.unloaded):
            await self._load(directory_name)
        infos = [SessionInfo(files.read_session_id(), damage=str(error)) for files, error in self.damaged.values()]
        infos += [
            SessionInfo(files.read_session_id(), load_error=str(error)) for files, error in self.unloaded.values()
        ]
        failed = {info.session_id: info for info in infos}
        session_ids = heapq.nsmallest(count, (key for key in (*self.sessions, *failed) if key > after_id))
        return [failed.get(key) or self.sessions[key].get_info(Guard(), brief=True) for key in session_ids]

    def resolve_settings(self, settings: Settings, schema: Schema) -> Settings:
        """Return `settings` with the schema's groups, and with `durable` false if there is no data directory."""
        return replace(settings, groups=schema.groups, durable=settings.durable and self.data_directory is not None)

    def check_capacity(self, session_id: str, schema: Schema, settings: Settings) -> None:
        """Check the limits for a new session before its upload reserves any memory."""
        self._check_limits(schema, settings)
        self.context.check_export_memory(session_id, schema, settings, estimate_memory_bytes(schema, settings))

    def _check_limits(self, schema: Schema, settings: Settings) -> None:
        archive.check_reserved_names(schema.tensors)
        session_count = len(self.sessions) + self._pending_creation_count + 1
        self.context.limits.check("max_sessions", session_count, "the number of sessions")
        self.context.memory.check(estimate_memory_bytes(schema, settings), "the session")

    async def create_session(
        self, session_id: str, schema: Schema, settings: Settings, initialize: Callable[[SessionState], object]
    ) -> tuple[Session, bool]:
        """Return the session with this ID, and whether this call created it. `initialize` sets a new one's values."""
        if session_id not in self.sessions:
            await self.wait_until_loaded()  # The limits count every stored session.
        async with self._get_lock(session_id):
            if existing := self.find_session(session_id):
                return existing, False
            self._check_limits(schema, settings)
            check_id_length("session_id", session_id)
            directory = self.data_directory
            files = directory.get_session_files(session_id) if directory and settings.durable else None

            def build_state() -> LoadedSession:
                check_exportable(schema, resolved_settings := self.resolve_settings(settings, schema))
                initialize(
                    state := SessionState(session_id, secrets.token_hex(16), resolved_settings, TensorStore(schema))
                )
                try:
                    if files:
                        ChangeTracker(state.store)
                        files.create(build_full_snapshot(state))
                except DirectorySyncError as error:
                    return LoadedSession(state, error, is_new=True)
                except OSError as error:
                    raise build_write_error(session_id, error) from error
                return LoadedSession(state, is_new=True)

            reserved_bytes = estimate_memory_bytes(schema, settings)
            self.context.memory.used += reserved_bytes
            self._pending_creation_count += 1
            try:
                loaded = await run_blocking(THREADED_WORK if files else reserved_bytes // 16, build_state)
                session = self._register(loaded, files)
            except BaseException as error:
                self.context.memory.used -= reserved_bytes
                if isinstance(error, MemoryError):
                    raise build_allocation_error(session_id) from None
                raise
            finally:
                self._pending_creation_count -= 1
            logger.info("session created", extra={"session": session_id, "bytes": schema.nbytes})
            await session.log.wait_until_durable()  # Raises if the new directory could not be synced.
            return session, True

    async def delete_if_idle(self, session: Session) -> None:
        await self.delete_session(session.state.session_id, session.state.incarnation, only_if_idle=True)

    async def delete_session(self, session_id: str, incarnation: str, *, only_if_idle: bool = False) -> None:
        async with self._get_lock(session_id):
            if session_id not in self.sessions and await self._delete_unserved_session(session_id, incarnation):
                return
            session = self.get_session(session_id)
            if incarnation not in ("", session.state.incarnation):
                raise NotFound(f"session {quote(session_id)} is not the one that was to be deleted", "SESSION_REPLACED")
            async with session.lock:
                if only_if_idle and self.expiry.get_remaining_seconds(session) > 0:  # A call took the lock first.
                    self.expiry.schedule(session)
                    return
                await session.log.wait_until_idle()
                event = "expired" if only_if_idle else "was deleted"
                files = self._files.get(session_id) if session.log.is_persistent else None
                await self._delete_files(session_id, files, lambda: self._unregister(session, event))

    async def _delete_unserved_session(self, session_id: str, incarnation: str) -> bool:
        """Finish any unsynced deletion of this ID. Return whether a damaged or unloaded session was deleted."""
        if files := self._files.get(session_id):
            await self._delete_files(session_id, files, lambda: None)
        if session_id in self.sessions:  # A concurrent call has loaded it.
            return False
        if failure := _find_failure(self.damaged, session_id):
            damaged_name = failure.files.path.name
            await self._delete_files(session_id, failure.files, lambda: self.damaged.pop(damaged_name))
            return True
        if not incarnation and (failure := _find_failure(self.unloaded, session_id)):
            name = failure.files.path.name
            # A load locks the directory name. The caller holds that lock already if it is the `session_id`.
            async with contextlib.nullcontext() if name == session_id else self._get_lock(name):
                if name in self.unloaded:
                    await self._delete_files(session_id, failure.files, lambda: self.unloaded.pop(name))
                    return True
        return False

    async def _delete_files(
        self, session_id: str, files: SessionFiles | None, unregister: Callable[[], object]
    ) -> None:
        """Delete a session's files, and call `unregister` unless they are still in place."""
        try:
            if files:
                await run_blocking(THREADED_WORK, files.delete)
        except DirectorySyncError as error:
            assert files
            self._files[session_id] = files
            unregister()
            raise Unavailable(
                f"the deletion could not be synced to disk: {error.strerror}", "SYNC_FAILED", may_have_applied=True
            ) from error
        except OSError as error:
            raise build_write_error(session_id, error) from error
        self._files.pop(session_id, None)
        unregister()

    def _unregister(self, session: Session, event: str) -> None:
        session_id = session.state.session_id
        session.close(NotFound(f"session {quote(session_id)} {event}"))
        del self.sessions[session_id]
        if event == "expired" and session.participant:
            self._expired_shard_creators.put(session_id, session.state.created_by)
        self.context.memory.used -= session.reserved_bytes
        self.context.export_excess_bytes.pop(session_id, None)
        self._update_retry_window()
        self.expiry.cancel(session_id)
        logger.info(f"session {event}", extra={"session": session_id})

    async def prepare_for_shutdown(self) -> None:
        """Stop expiry, and close each session that has a barrier: its rounds cannot complete during shutdown."""
        self._is_closing = True
        if self._checkpoint_task:
            self._checkpoint_task.cancel()
        for name in [*self.pending, *self.unloaded, *self.damaged]:
            async with self._get_lock(name):  # Wait for a load or a recovery that is in progress.
                pass
        self.expiry.cancel_all()
        for session in list(self.sessions.values()):
            if session.state.traits.has_barrier:
                async with session.lock:
                    session.close(Unavailable("the server is stopping", "STOPPING"))

    async def close(self) -> None:
        """Snapshot every loaded session, so that the next server, of any release, has no journal to replay."""

        async def close_log(session: Session) -> None:
            async with session.lock:
                session.close(Unavailable("the server is stopping", "STOPPING"))
                await session.log.close()

        await asyncio.gather(*map(close_log, self.sessions.values()))
        if self.data_directory:
            self.data_directory.close()
