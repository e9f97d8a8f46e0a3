"""The check that a session can be snapshotted, exported and imported again, whatever it is sent later."""

import json
from collections.abc import Iterator

import numpy as np

from optstep.errors import InvalidArgument, ResourceExhausted, quote
from optstep.files import archive
from optstep.protocol import codec
from optstep.protocol.framing import CHUNK_BYTES
from optstep.settings import Settings
from optstep.tensors.layout import INT64, PARAMETER, STEP, TensorSpec, get_dtype_name
from optstep_server.engine.contributions import MAX_CONTRIBUTION_BYTES
from optstep_server.engine.gradient_accumulator import ROUND_PREFIX
from optstep_server.engine.schema import Schema
from optstep_server.limits import MAX_MESSAGE_BYTES
from optstep_server.sessions.aggregation.traits import get_aggregation_traits
from optstep_server.sessions.epochs import MAX_EPOCH_COUNT
from optstep_server.sessions.membership import MAX_MEMBERSHIP_BYTES

# Session, step and checkpoint IDs are stored in the header, however high --max-name-length is.
_MAX_ID_LENGTH = 16_384
# Three IDs whose characters are each escaped to 14 bytes, the epochs, the contributions to the last step and to the
# open round, and the metadata's keys and counters.
_RESERVED_BYTES = (
    3 * 14 * _MAX_ID_LENGTH + MAX_EPOCH_COUNT * len(f"{[2**63, 2**63]}, ") + 2 * MAX_CONTRIBUTION_BYTES + 4096
)
# A tensor's two versions in the history.
_HISTORY_BYTES = 2 * len(f"{2**63}, ")
# The maximum size of one rule's options as JSON, and the float with the longest representation.
_RULE_BYTES, _LONGEST_FLOAT = 512, -2.2250738585072014e-308


def check_id_length(field_name: str, value: str) -> None:
    if len(value) > _MAX_ID_LENGTH:
        raise ResourceExhausted(
            f"{field_name} has {len(value):,} characters, and a snapshot holds {_MAX_ID_LENGTH:,}", "HEADER_TOO_LARGE"
        )


def _iterate_dense_entries(schema: Schema, settings: Settings) -> Iterator[TensorSpec]:
    stores_open_round = get_aggregation_traits(settings).stores_open_round
    for tensor in schema.tensor_list:
        yield tensor.get_spec(PARAMETER)
        if tensor.rule is not None:
            yield from map(tensor.get_spec, (*tensor.slots, STEP))
        if stores_open_round:
            yield tensor.get_spec(f"{ROUND_PREFIX}sum")


def get_export_bytes(schema: Schema, settings: Settings) -> int:
    return sum(entry.nbytes for entry in _iterate_dense_entries(schema, settings))


def check_exportable(schema: Schema, settings: Settings) -> None:
    """Raise if the header or the import request could become too large, or if the initial state is infinite."""
    traits = get_aggregation_traits(settings)
    entries, round_metadata = list(_iterate_dense_entries(schema, settings)), ""
    for tensor in schema.tensor_list:
        if tensor.initial_state and tensor.initial_state > float(np.finfo(tensor.slot_dtype).max):
            raise InvalidArgument(
                f"initial_accumulator_value={tensor.initial_state:g} is beyond the range of {tensor.slot_dtype}, "
                f"the dtype of the state of {quote(tensor.name)}",
                "NOT_FINITE",
            )
    if traits.stores_open_round:
        for tensor in schema.tensor_list:
            if tensor.rule is not None and tensor.shape:
                entries.append(TensorSpec(f"{ROUND_PREFIX}indices", tensor.name, INT64, tensor.shape[:1]))
                entries.append(TensorSpec(f"{ROUND_PREFIX}rows", tensor.name, INT64, (tensor.shape[0], tensor.size)))
        round_metadata = json.dumps(dict.fromkeys(schema.tensors, _LONGEST_FLOAT)) + " " * _RULE_BYTES * len(
            schema.rules
        )
    metadata = {
        "names": list(schema.tensors),
        "settings": settings.to_json(),
        "round": round_metadata,
        "tensors": [(get_dtype_name(entry.dtype), entry.shape) for entry in schema.parameters],
    }
    reserved_bytes = _RESERVED_BYTES + _HISTORY_BYTES * len(schema.tensors)
    reserved_bytes += MAX_MEMBERSHIP_BYTES if traits.tracks_workers else 0
    archive.check_header_size(entries, json.dumps(metadata), reserved_bytes=reserved_bytes)

    # An import describes every tensor in its first message, which may also hold a chunk of up to 1.5 * CHUNK_BYTES.
    message_bytes = codec.encode_settings(settings).ByteSize() + len(round_metadata) + _RESERVED_BYTES + 2 * CHUNK_BYTES
    message_bytes += sum(len(name.encode()) + len(role) + 10 * len(shape) + 20 for role, name, _, shape in entries)
    if message_bytes > MAX_MESSAGE_BYTES:
        raise ResourceExhausted(
            f"the session's tensor names, shapes and settings could need an import request of {message_bytes:,} bytes, "
            f"above the limit of {MAX_MESSAGE_BYTES:,} bytes for a message; use fewer tensors, shorter names, or a "
            "smaller structure or model_spec",
            "HEADER_TOO_LARGE",
        )
