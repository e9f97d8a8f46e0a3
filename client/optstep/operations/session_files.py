"""Exporting a session to a file, and restoring it from one."""

import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from optstep.errors import Error, InvalidArgument, format_names, quote
from optstep.files import archive
from optstep.files.model_files import Checkpoint, quote_path, read_checkpoint
from optstep.model_spec import ModelSpec
from optstep.options import validate_bool
from optstep.protocol import codec
from optstep.protocol.address import StrPath
from optstep.rpc.call import Call, Operation, Progress, run_blocking
from optstep.rules import Rule
from optstep.settings import SessionInfo, Settings
from optstep.system.fsync import sync_path
from optstep.system.mapped_files import allocate_temporary_bytes
from optstep.tensors.batch import FlattenedArgument
from optstep.tensors.buffer_pool import BufferPool
from optstep.tensors.layout import FLOATS, INT64, MASTER, PARAMETER, STEP, Array, Key, TensorSpec, get_state_dtype
from optstep.tensors.pytree import TreeSpec
from optstep.v1 import optimizer_pb2 as pb

if TYPE_CHECKING:
    from optstep.operations.session import SessionOperations


@contextmanager
def _restart_on_retry(restart: Callable[[], Operation[None]]) -> Iterator[None]:
    """Make `Error.retry` repeat the whole call, and not only the read in the block that failed."""
    try:
        yield
    except Error as error:
        error.resend = error.resend and restart
        raise


def select_chunked_transfer(progress: Progress | None) -> Progress:
    """Return a progress callback. A call that has one uses no shared memory, which would hold all of its tensors."""
    return progress or (lambda *_: None)


@contextmanager
def _convert_write_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidArgument(f"cannot write {quote_path(path)}: {error.strerror or error}") from None


class _ExportBufferPool(BufferPool):
    """Receives a large reply into an unnamed file beside the export at `path`."""

    def __init__(self, path: StrPath) -> None:
        super().__init__()
        self._path = path

    def take(self, size: int) -> Array:
        with _convert_write_errors(self._path):
            return allocate_temporary_bytes(size, Path(self._path).parent)


def export_session(
    session: SessionOperations, path: StrPath, weights_only: bool, progress: Progress | None
) -> Operation[None]:
    download = _download_weights if validate_bool("weights_only", weights_only) else _download_session
    with _restart_on_retry(partial(export_session, session, path, weights_only, progress)):
        write = yield from download(session, _ExportBufferPool(path), progress)
    yield from run_blocking(partial(_write_export, path, write))


def _pull_tensors(
    session: SessionOperations, request: pb.PullRequest, pool: BufferPool, progress: Progress | None
) -> Operation[Call]:
    work = session.description.size_bytes
    call = Call(session.link, session.add_guard(request), work=work, progress=select_chunked_transfer(progress))
    call.reply_pool = pool
    return call.run(lambda completed: completed)


def _download_session(
    session: SessionOperations, pool: BufferPool, progress: Progress | None
) -> Operation[Callable[[Path], None]]:
    """Return a function that writes the whole session to a path."""
    completed = yield from _pull_tensors(session, pb.PullRequest(include_state=True, export=True), pool, progress)
    info = codec.decode_info(completed.response.session)
    record = archive.SessionRecord(
        session_id=session.id,
        version=completed.response.outcome.version,
        steps=completed.response.outcome.steps,
        names=[entry.name for entry in info.parameters],
        settings=info.settings.to_json(),
        round=completed.response.round,
        velocity_only=info.velocity_only,
    )
    return partial(archive.write, record=record, arrays=completed.reply.to_dict(), private=False)


def _download_weights(
    session: SessionOperations, pool: BufferPool, progress: Progress | None
) -> Operation[Callable[[Path], None]]:
    """Return a function that writes the model's tensors to a path."""
    completed = yield from _pull_tensors(session, pb.PullRequest(), pool, progress)
    model_spec = ModelSpec.from_json((yield from session.info()).settings.model_spec)
    if model_spec.local:
        warnings.warn(
            f"the export of session {quote(session.id)} lacks {format_names(model_spec.local)}: the model has "
            "these tensors, but the session does not, because they have no dense form",
            skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",),
            stacklevel=2,
        )
    unused = set(model_spec.unused)
    arrays = {name: array for (role, name), array in completed.reply.to_dict().items() if role == PARAMETER}
    used_arrays = _rename({name: array for name, array in arrays.items() if name not in unused}, model_spec.moved_keys)
    return partial(
        archive.write_weights, arrays=used_arrays, model_dtypes=_rename(model_spec.dtypes, model_spec.moved_keys)
    )


def _rename[T](values: Mapping[str, T], new_names: Mapping[str, str]) -> dict[str, T]:
    return {new_names.get(name, name): value for name, value in values.items()}


def _use_session_names(checkpoint: Checkpoint, info: SessionInfo) -> Checkpoint:
    """Undo the renaming that a weights-only export of this session applies."""
    names_by_key = {key: name for name, key in ModelSpec.from_json(info.settings.model_spec).moved_keys.items()}
    if checkpoint.record or not names_by_key:
        return checkpoint
    dtypes = _rename(ModelSpec.from_json(checkpoint.settings.model_spec).dtypes, names_by_key)
    arrays = {(role, names_by_key.get(key, key)): array for (role, key), array in checkpoint.arrays.items()}
    return Checkpoint({}, Settings(model_spec=ModelSpec(dtypes).to_json()), [name for _, name in arrays], arrays)


def _write_export(path: StrPath, write: Callable[[Path], None]) -> None:
    with _convert_write_errors(path):
        write(target := Path(os.path.realpath(path)))  # Replaces a symbolic link's target, and not the link.
        if sys.platform != "win32":  # Windows cannot open a directory to sync it.
            sync_path(target.parent)


def restore_session(session: SessionOperations, path: StrPath, progress: Progress | None) -> Operation[None]:
    checkpoint = yield from run_blocking(partial(read_checkpoint, path))
    with _restart_on_retry(partial(restore_session, session, path, progress)):
        info = yield from session.info()
    checkpoint = _use_session_names(checkpoint, info)
    if mismatch := _find_mismatch(checkpoint, info):
        raise InvalidArgument(
            f"cannot restore session {quote(session.id)} from {quote_path(path)}: {mismatch}", "CHECKPOINT_MISMATCH"
        )
    arguments = yield from run_blocking(partial(_build_arguments, checkpoint, info))
    # A format 1 export has no steps, and the server then takes its highest step count.
    request = pb.AssignRequest(restore=True, steps=checkpoint.record.get("steps") if checkpoint.record else 0)
    progress = select_chunked_transfer(progress)
    yield from session.send_assignment(request, arguments.pop(PARAMETER, None), arguments, progress=progress)


def _get_rules(settings: Settings) -> dict[str, Rule]:
    return {name: rule for names, rule in settings.groups if rule for name in names or ()}


def _describe_rule(rule: Rule | None) -> str:
    return f"the rule {type(rule).__name__}" if rule else "no rule"


def _find_mismatch(checkpoint: Checkpoint, info: SessionInfo) -> str | None:
    """Return why the checkpoint cannot replace the session's tensors, or None if it can."""
    file_spec, session_spec = (ModelSpec.from_json(source.settings.model_spec) for source in (checkpoint, info))
    entries = {entry.name: entry for entry in info.parameters}
    if unknown := [name for name in checkpoint.names if name not in entries]:
        return f"the file has {format_names(unknown)}, which the session lacks"
    if missing := entries.keys() - {*checkpoint.names, *session_spec.unused}:
        return f"the file lacks {format_names(sorted(missing))}"
    file_rules, session_rules = _get_rules(checkpoint.settings), _get_rules(info.settings)
    for name in checkpoint.names:
        array, entry = checkpoint.arrays[PARAMETER, name], entries[name]
        # Each property, as (in the file, in the session).
        properties = [
            (f"dtype {file_spec.dtypes.get(name, array.dtype)}", f"dtype {session_spec.dtypes.get(name, entry.dtype)}"),
            (f"shape {array.shape}", f"shape {entry.shape}"),
        ]
        if checkpoint.record and entry.dtype in FLOATS:
            properties.append((_describe_rule(file_rules.get(name)), _describe_rule(session_rules.get(name))))
        for actual, expected in properties:
            if actual != expected:
                return f"{quote(name)} has {actual} in the file, but {expected} in the session"
    if round_record := checkpoint.record.get("round"):
        return (
            f"the file holds {json.loads(round_record)['pushes']:,} buffered pushes, which a restore would drop; "
            "import_session keeps them in a new session"
        )
    return None


def _build_filled_array(entry: TensorSpec, values: Array | float) -> Array:
    """Return `values` in the shape and the state dtype of `entry`."""
    spec = entry._replace(dtype=get_state_dtype(entry.dtype))
    with _convert_write_errors(tempfile.gettempdir()):
        array = allocate_temporary_bytes(spec.nbytes).view(spec.dtype).reshape(spec.shape)
    array[...] = values
    return array


def _build_initial_state(entry: TensorSpec, rule: Rule, checkpoint: Checkpoint) -> Iterator[tuple[Key, Array]]:
    """Yield the initial value of each kind of state that the session keeps for a tensor and the checkpoint lacks."""
    name, dtype, arrays = entry.name, get_state_dtype(entry.dtype), checkpoint.arrays
    if (STEP, name) not in arrays:
        yield (STEP, name), np.zeros((), INT64)
    # The server would keep a master weight that rounds to the restored half-precision value.
    if dtype != entry.dtype and (MASTER, name) not in arrays and (PARAMETER, name) in arrays:
        yield (MASTER, name), _build_filled_array(entry, arrays[PARAMETER, name])
    for index, slot in enumerate(rule.slots):
        if (slot, name) not in arrays:
            value = getattr(rule, "initial_accumulator_value", 0) if index == 0 else 0
            yield (slot, name), _build_filled_array(entry, value)


def _build_arguments(checkpoint: Checkpoint, info: SessionInfo) -> dict[str, FlattenedArgument]:
    """Return the tensors of each role that together replace all weights and state of the session."""
    rules, arrays = _get_rules(info.settings), dict(checkpoint.arrays)
    for entry in info.parameters:
        if entry.name in rules and entry.dtype in FLOATS:
            arrays.update(_build_initial_state(entry, rules[entry.name], checkpoint))
    by_role: dict[str, dict[str, Array]] = {}
    for (role, name), array in arrays.items():
        by_role.setdefault(role, {})[name] = array
    return {
        role: FlattenedArgument(role, TreeSpec.from_names(list(tensors)), list(tensors.values()))
        for role, tensors in by_role.items()
    }
