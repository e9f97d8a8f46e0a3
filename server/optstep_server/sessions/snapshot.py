"""Converts a session's state to and from a snapshot. The metadata keys are part of the storage format."""

from typing import Any

import numpy as np

from optstep import validation
from optstep.files import archive
from optstep.settings import Settings
from optstep.tensors.layout import DTYPES, PARAMETER, STEP, Array, Key, TensorSpec, get_dtype_name
from optstep_server.engine.gradient_accumulator import ROUND_PREFIX
from optstep_server.engine.schema import Schema
from optstep_server.engine.tensor_store import TensorStore
from optstep_server.rules.sparse_kernel import scatter_rows
from optstep_server.sessions.epochs import Epochs
from optstep_server.sessions.history import History
from optstep_server.sessions.shard_records import PREPARED_ROLE, Head, build_format_1_head, decode_prepared
from optstep_server.sessions.state import SessionState, decode_summary
from optstep_server.storage.session_files import SnapshotContent

# In an incremental snapshot, the role of a table's row indices. The table's other entries then hold only those rows.
CHANGED_ROWS = "delta.rows"


def encode_snapshot(state: SessionState) -> tuple[dict[str, Any], dict[Key, Array]]:
    """Return everything but the store's tensors: the metadata of an export, plus what only recovery needs."""
    parameters = state.store.schema.parameters
    round_metadata, round_arrays = state.get_stored_round()
    metadata = {
        "session_id": state.session_id,
        "version": state.version,
        "names": [entry.name for entry in parameters],
        "settings": state.settings.to_json(),
        "round": round_metadata,
        "tensors": [(get_dtype_name(entry.dtype), entry.shape) for entry in parameters],
        "incarnation": state.incarnation,
        "velocity_only": state.velocity_only,
        "created_by": state.created_by,
        "forgotten": state.deduplication_table.max_evicted_version,
        "members": state.membership.members,
        "left": state.membership.departed,
        "steps": state.history.steps,
        "history": state.history.to_json(),
        "epochs": state.epochs.entries,
        "last_step": state.last_step,
        "settings_revision": state.settings_revision,
    }
    if state.shard:
        metadata["shard_head"] = state.shard.head.to_json()
    return metadata, {
        **(state.shard.encode_prepared() if state.shard else {}),
        **round_arrays,
        archive.DEDUPLICATION_KEY: state.deduplication_table.dump(),
    }


def build_full_snapshot(state: SessionState) -> SnapshotContent:
    """Return a snapshot of a state that does not change until it has been written."""
    metadata, arrays = encode_snapshot(state)
    return SnapshotContent(metadata, {**dict(state.store.arrays()), **arrays})


def decode_schema(metadata: dict[str, Any]) -> Schema:
    parameters = [
        TensorSpec(PARAMETER, name, DTYPES[dtype], tuple(shape))
        for name, (dtype, shape) in zip(metadata["names"], metadata["tensors"], strict=True)
    ]
    return Schema.get_or_create(parameters, Settings.from_json(metadata["settings"]).groups)


def _read_full_snapshot(snapshot: archive.Reader, store: TensorStore) -> dict[Key, Array]:
    """Return all tensors. Those that `store` holds unconverted are read directly into it."""

    def get_destination(key: Key, nbytes: int) -> Array | None:
        tensor = store.schema.tensors.get(key[1])
        slot = store.get_stored_slot(*key) if tensor and key[0] in (PARAMETER, *tensor.slots) else None
        return slot.reshape(-1).view(np.uint8) if slot is not None and slot.nbytes == nbytes else None

    return dict(snapshot.arrays(deduplication_table=True, allocate=get_destination))


def _restore_rows(store: TensorStore, key: Key, row_indices: Array, rows: Array) -> None:
    validation.check_row_indices(row_indices, store.schema.tensors[key[1]].get_spec(PARAMETER))
    if (slot := store.get_stored_slot(*key)) is not None and rows.size:
        scatter_rows(slot.reshape(len(slot), -1), row_indices, rows.reshape(len(row_indices), -1))


def decode_snapshot(snapshot: archive.Reader, store: TensorStore | None = None) -> SessionState:
    """An incremental snapshot modifies `store`, which is that of the previous one, only after it has been verified."""
    metadata = snapshot.record or {}
    settings = Settings.from_json(metadata["settings"])
    if store is None:
        store = TensorStore(decode_schema(metadata), initialize=False)
        arrays = _read_full_snapshot(snapshot, store)
    else:
        arrays = dict(snapshot.arrays(deduplication_table=True))
    fields = {name: metadata[name] for name in ("session_id", "incarnation", "velocity_only", "created_by", "version")}
    state, round_arrays = SessionState(settings=settings, store=store, **fields), {}
    prepared_arrays = {name: arrays.pop((role, name)) for role, name in list(arrays) if role == PREPARED_ROLE}
    for key, array in arrays.items():
        if key == archive.DEDUPLICATION_KEY:
            state.deduplication_table.restore(array)
        elif key[0].startswith(ROUND_PREFIX):
            round_arrays[key] = array
        elif key[0] == STEP or (CHANGED_ROWS, key[1]) not in arrays:
            store.restore(*key, array)
        elif key[0] != CHANGED_ROWS:
            _restore_rows(store, key, arrays[CHANGED_ROWS, key[1]], array)
    state.deduplication_table.max_evicted_version = metadata["forgotten"]
    state.membership.restore(metadata["members"], metadata["left"])
    state.last_step = decode_summary(metadata.get("last_step"))
    state.settings_revision = metadata.get("settings_revision", 0)
    if "history" in metadata:
        state.history = History.from_json(metadata["history"])
    else:  # Format 1 stores no history.
        state.history = History.create(store, state.version)
    if "epochs" in metadata:
        state.epochs = Epochs(state.incarnation, metadata["epochs"])
    if state.accumulator and metadata["round"]:
        state.accumulator.restore(metadata["round"], round_arrays)
    if state.shard:
        head = metadata.get("shard_head")
        state.shard.head = Head(**head) if head else build_format_1_head(state.version)
    if prepared_arrays:
        state.apply(state.prepare_replay(*decode_prepared(prepared_arrays)))
    return state
