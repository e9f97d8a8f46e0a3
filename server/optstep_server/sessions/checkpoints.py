"""Periodic checkpoints in the data directory: writing them, listing them, and reading one for a rollback."""

import asyncio
import contextlib
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from optstep.errors import DataLoss, InvalidArgument, NotFound, Unavailable, quote
from optstep.storage_info import CheckpointInfo
from optstep.tensors.layout import PARAMETER, STEP, Array, Key, Layout, PackedTensors
from optstep_server.engine.schema import Schema
from optstep_server.sessions.commit_log import DiskCommitLog
from optstep_server.sessions.failures import build_load_error
from optstep_server.sessions.session import Session
from optstep_server.sessions.snapshot import decode_schema
from optstep_server.storage.session_files import CHECKPOINT, SessionFiles
from optstep_server.system.executor import THREADED_WORK, run_blocking


def get_checkpoint_files(session: Session) -> SessionFiles:
    """Return the files that hold the session's checkpoints. Raises if it is of a kind that has none."""
    session_name = f"session {quote(session.state.session_id)}"
    if session.state.settings.shard:
        raise InvalidArgument(
            f"{session_name} is sharded, and has no server checkpoints, because its servers would write them at "
            "different versions; use export and restore",
            "NOT_SHARDABLE",
        )
    if not isinstance(session.log, DiskCommitLog):
        raise InvalidArgument(f"{session_name} is not durable, and so has no server checkpoints", "NOT_DURABLE")
    return session.log.files


def list_checkpoints(files: SessionFiles) -> list[CheckpointInfo]:
    """Describe each checkpoint, from the oldest to the newest. This blocks."""
    infos = []
    for number, name in files.list_archives(CHECKPOINT).items():
        try:
            status = (files.path / name).stat()
            with files.open_archive(name) as (_, metadata):
                infos.append(
                    CheckpointInfo(number, metadata["version"], metadata["steps"], status.st_mtime, status.st_size)
                )
        except FileNotFoundError:
            pass  # A newer checkpoint has just replaced it.
        except DataLoss as error:
            infos.append(CheckpointInfo(number, damage=str(error)))
    return infos


def _get_layout(schema: Schema) -> Layout:
    """Return the layout of an assignment of every parameter, state and step count."""
    state_entries = [
        tensor.get_spec(role)
        for tensor in schema.tensor_list
        if tensor.rule is not None
        for role in (*tensor.slots, STEP)
    ]
    return Layout.from_specs([*(tensor.get_spec(PARAMETER) for tensor in schema.tensor_list), *state_entries])


def read_checkpoint(files: SessionFiles, number: int, schema: Schema) -> tuple[PackedTensors, int]:
    """Return the checkpoint's tensors as an assignment to a session with `schema`, and its steps. This blocks."""
    session_id, layout = files.read_session_id(), _get_layout(schema)
    missing_error = NotFound(f"session {quote(session_id)} has no checkpoint {number}", "CHECKPOINT_NOT_FOUND")
    if (name := files.list_archives(CHECKPOINT).get(number)) is None:
        raise missing_error
    try:
        with files.open_archive(name) as (reader, metadata):
            stored_schema = decode_schema(metadata)
            if _get_layout(stored_schema).entries != layout.entries or any(
                type(stored.rule) is not type(current.rule)
                for stored, current in zip(stored_schema.tensor_list, schema.tensor_list, strict=True)
            ):
                raise InvalidArgument(
                    f"checkpoint {number} has other tensors or kinds of rule than session {quote(session_id)} has now",
                    "CHECKPOINT_MISMATCH",
                )
            tensors = PackedTensors.allocate(layout)

            def get_destination(key: Key, nbytes: int) -> Array | None:
                index = layout.index.get(key)
                if index is None or layout.entries[index].nbytes != nbytes:
                    return None
                return tensors.buffer[layout.offsets[index] : layout.offsets[index + 1]]

            for _ in reader.arrays(allocate=get_destination):
                pass
            return tensors, metadata["steps"]
    except FileNotFoundError:
        raise missing_error from None
    except OSError as error:
        raise build_load_error(session_id, error) from error


async def write_periodic_checkpoints(sessions: Mapping[str, Session], interval: float, kept_count: int) -> None:
    """Every `interval` seconds, write a checkpoint of each session that has changed since its last, one at a time."""
    checkpoint_versions: WeakKeyDictionary[Session, int] = WeakKeyDictionary()
    loop = asyncio.get_running_loop()
    due_time = loop.time()
    while True:
        due_time = max(due_time + interval, loop.time())
        await asyncio.sleep(due_time - loop.time())
        for session_id in list(sessions):
            await _write_checkpoint_if_changed(sessions.get(session_id), checkpoint_versions, kept_count)


async def _write_checkpoint_if_changed(
    session: Session | None, checkpoint_versions: WeakKeyDictionary[Session, int], kept_count: int
) -> None:
    if session is None or not isinstance(log := session.log, DiskCommitLog) or session.state.settings.shard:
        return
    if session not in checkpoint_versions:
        # Otherwise each restart would replace an older checkpoint of an idle session with a copy of the newest.
        with contextlib.suppress(OSError):
            for info in (await run_blocking(THREADED_WORK, list_checkpoints, log.files))[-1:]:
                checkpoint_versions[session] = -1 if info.version is None else info.version

    async def wait_until_ready() -> bool:
        """A checkpoint must not hold a change that a crash could still remove from the journal."""
        try:
            await log.wait_until_durable()
        except Unavailable:
            return False
        return session.close_error is None

    version = session.state.version
    if version != checkpoint_versions.get(session) and await log.snapshots.write_checkpoint(
        session.lock, kept_count, wait_until_ready
    ):
        checkpoint_versions[session] = version
