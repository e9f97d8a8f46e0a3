"""A server's identity, and the set of servers among which its clients place sessions."""

import asyncio
import json
import secrets
from collections.abc import Sequence

from optstep.errors import DataLoss, InvalidArgument, ResourceExhausted, quote
from optstep.system.fsync import sync_path
from optstep_server.storage.data_directory import DataDirectory
from optstep_server.system.executor import THREADED_WORK, run_blocking

_MAX_SERVER_COUNT, _ID_LENGTH = 4096, 32


class ServerSet:
    """Stored in the file server.json, which is written when a client first asks for the identity.

    Attributes:
        server_id: This server's random ID.
        server_ids: The sorted IDs of the set's servers, or nothing if this server is used alone.
    """

    def __init__(self, data_directory: DataDirectory | None) -> None:
        self._path = data_directory.path / "server.json" if data_directory else None
        self._lock = asyncio.Lock()
        self.server_id = secrets.token_hex(_ID_LENGTH // 2)
        self.server_ids: list[str] = []
        self._is_stored = self._path is not None and self._path.exists()
        if self._path and self._is_stored:
            try:
                values = json.loads(self._path.read_bytes())
                self.server_id, self.server_ids = str(values["server_id"]), list(map(str, values["server_ids"]))
            except (ValueError, LookupError, TypeError) as error:
                raise DataLoss(
                    f"{quote(self._path, 500)} is damaged ({error!r:.100}); restore it, or delete it and run "
                    "`optstep servers update` with the addresses of all servers"
                ) from None

    def check_creator(self, server_ids: Sequence[str]) -> None:
        """Raise unless a client of the servers `server_ids` may create a session here."""
        if self.server_ids and list(server_ids) != self.server_ids:
            raise InvalidArgument(
                f"this server is one of a set of {len(self.server_ids)}, and the client has "
                f"{len(server_ids) or 1}{' others' * (len(server_ids) == len(self.server_ids))}; connect with the "
                "addresses of all its servers, or change the set with `optstep servers update`",
                "FOREIGN_SHARD" if server_ids else "SHARD_MISSING",
            )

    async def store_identity(self) -> None:
        async with self._lock:
            if not self._is_stored:
                await self._write_file(self.server_ids)

    async def update(self, server_ids: Sequence[str], *, replace: bool) -> None:
        new_ids = sorted(set(server_ids))
        if len(new_ids) > _MAX_SERVER_COUNT or any(len(server_id) != _ID_LENGTH for server_id in new_ids):
            raise InvalidArgument(f"server_ids must be at most {_MAX_SERVER_COUNT} IDs from GetServer")
        if new_ids and self.server_id not in new_ids:
            raise InvalidArgument("server_ids must include this server's ID", "FOREIGN_SHARD")
        async with self._lock:
            if not replace:
                self.check_creator(new_ids)
            await self._write_file(new_ids)

    async def _write_file(self, server_ids: list[str]) -> None:
        def write_atomically() -> None:
            if self._path:
                temporary_path = self._path.with_suffix(".tmp")
                temporary_path.write_text(json.dumps({"server_id": self.server_id, "server_ids": server_ids}))
                sync_path(temporary_path)
                temporary_path.replace(self._path)
                sync_path(self._path.parent)

        try:
            await run_blocking(THREADED_WORK, write_atomically)
        except OSError as error:
            message = f"the server cannot write server.json to its data directory (--data-dir): {error.strerror}"
            raise ResourceExhausted(message, "STORAGE_ERROR") from error
        self.server_ids, self._is_stored = server_ids, True
