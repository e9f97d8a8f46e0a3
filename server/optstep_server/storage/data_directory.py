"""The data directory.

    lock            held by the one server that uses the directory
    sessions/KEY/   one session's files

KEY is a hash of the ID, so no ID is ever a path. One atomic rename creates or deletes a session's directory.
"""

import shutil
from pathlib import Path

import filelock

from optstep.errors import Conflict, Unavailable, quote
from optstep.files import archive
from optstep.system.fsync import sync_path
from optstep_server.storage.session_files import SessionFiles, get_directory_name


class DataDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self._sessions_path = path, path / "sessions"
        self._lock = filelock.FileLock(path / "lock", blocking=False, thread_local=False)
        try:
            self._open()
        except filelock.Timeout:
            raise Conflict(f"another server is using the data directory {quote(path, 500)}") from None
        except OSError as error:
            cause = error.strerror or error
            raise Unavailable(f"cannot use the data directory {quote(path, 500)}: {cause}", "START_FAILED") from None

    def _open(self) -> None:
        created = [parent for parent in self._sessions_path.absolute().parents if not parent.exists()]
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self._lock.acquire()
        self._sessions_path.mkdir(0o700, exist_ok=True)
        for directory in (self._sessions_path, self.path, *(path.parent for path in created)):
            sync_path(directory)
        # This follows the fsync, or power loss could restore a partly deleted directory under its session's name.
        for path in self._sessions_path.glob(f"{archive.TEMPORARY_PREFIX}*"):
            shutil.rmtree(path, ignore_errors=True)

    def get_session_files(self, session_id: str) -> SessionFiles:
        return SessionFiles(self._sessions_path / get_directory_name(session_id))

    def list_session_files(self) -> list[SessionFiles]:
        return [SessionFiles(path) for path in self._sessions_path.iterdir() if path.is_dir() and len(path.name) == 32]

    def close(self) -> None:
        self._lock.release()
