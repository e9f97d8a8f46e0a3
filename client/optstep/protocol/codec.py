"""Conversion of tensors, options and sessions to and from protobuf messages."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import Message

from optstep.aggregation import Aggregation
from optstep.errors import InvalidArgument, quote
from optstep.options import Options
from optstep.rules import Rule
from optstep.settings import CONFIGURABLE_SETTINGS, Group, SessionInfo, Settings, ShardInfo, StepSummary, WorkerStatus
from optstep.tensors.cache import LRUCache, cache_per_instance
from optstep.tensors.layout import (
    DTYPES,
    FLOAT64,
    FLOATS,
    GRADIENT,
    MAX_ELEMENTS,
    MAX_RANK,
    PARAMETER,
    ROWS,
    STEP,
    VELOCITY,
    Array,
    Layout,
    PackedTensors,
    TensorSpec,
    get_wire_list_index,
)
from optstep.tensors.types import Initializer, Normal, Uniform
from optstep.v1 import rule_pb2, session_pb2
from optstep.v1 import tensor_pb2 as pb

_DTYPE_CODES = {dtype: pb.Dtype.Value(f"DTYPE_{name.upper()}") for name, dtype in DTYPES.items()}
_DTYPES_BY_CODE = {code: dtype for dtype, code in _DTYPE_CODES.items()}
_LIST_ROLES = (PARAMETER, GRADIENT, None, ROWS)
_RULE_TYPES = frozenset(Rule.__subclasses__())


def _get_tensor_lists(tensors: pb.Tensors) -> tuple[Any, ...]:
    return tensors.parameters, tensors.gradients, tensors.state, tensors.rows


def encode_tensor_spec(spec: TensorSpec) -> pb.Tensor:
    """Return the message for `spec`, without elements."""
    slot = "" if spec.role in _LIST_ROLES else spec.role
    return pb.Tensor(name=spec.name, dtype=_DTYPE_CODES[spec.dtype], shape=spec.shape, slot=slot)


def decode_tensor_spec(tensor: pb.Tensor, role: str, index: int) -> TensorSpec:
    """Return the validated spec of `tensor`, which has `role`. Its default name is `index`, its index in its list."""
    name = tensor.name or str(index)
    if len(tensor.shape) > MAX_RANK:
        raise InvalidArgument(
            f"{role} {quote(name)} has {len(tensor.shape)} axes; the limit is {MAX_RANK}", "BAD_SHAPE"
        )
    shape = tuple(tensor.shape) or ((len(tensor.values),) if len(tensor.values) > 1 else ())
    if any(size < 0 for size in shape) or math.prod(size or 1 for size in shape) >= MAX_ELEMENTS:
        raise InvalidArgument(f"{role} {quote(name)} has the impossible shape {shape!s:.200}", "BAD_SHAPE")
    default = DTYPES["int64"] if role in (ROWS, STEP) and not tensor.data else FLOAT64
    if (dtype := _DTYPES_BY_CODE.get(tensor.dtype) if tensor.dtype else default) is None:
        raise InvalidArgument(f"{role} {quote(name)} has the unknown dtype {tensor.dtype}", "BAD_DTYPE")
    return TensorSpec(role, name, dtype, shape)


def iter_tensor_specs(tensors: pb.Tensors) -> Iterator[tuple[TensorSpec, pb.Tensor]]:
    """Yield the spec and the message of each tensor in `tensors`, in wire order."""
    for role, tensor_list in zip(_LIST_ROLES, _get_tensor_lists(tensors), strict=True):
        for index, tensor in enumerate(tensor_list):
            if role is None and (tensor.slot in _LIST_ROLES or not tensor.slot.isprintable() or len(tensor.slot) > 64):
                raise InvalidArgument(f"{quote(tensor.slot)} is not a kind of state", "UNKNOWN_STATE")
            yield decode_tensor_spec(tensor, role or tensor.slot or VELOCITY, index), tensor


def extract_tensors(message: Message) -> pb.Tensors:
    """Return the tensors of `message`. All requests and responses use the same field numbers for them."""
    tensors = pb.Tensors.FromString(message.SerializeToString())
    tensors.DiscardUnknownFields()
    return tensors


_decoded_layouts = LRUCache[bytes, Layout]()


@cache_per_instance
def encode_layout(layout: Layout) -> bytes:
    """Return `layout` as a serialized `Tensors` without elements, which can be merged into any request."""
    tensors = pb.Tensors()
    for spec in layout.entries:
        _get_tensor_lists(tensors)[get_wire_list_index(spec.role)].append(encode_tensor_spec(spec))
    return tensors.SerializeToString()


def decode_layout(key: bytes) -> Layout:
    """Return the layout of `key`, a serialized `Tensors` whose elements are sent in chunks."""
    if layout := _decoded_layouts.get(key):
        return layout
    specs = []
    for spec, tensor in iter_tensor_specs(pb.Tensors.FromString(key)):
        if tensor.data or tensor.values:
            raise InvalidArgument(f"{spec} has `data` or `values`, but on the stream its bytes must come in chunks")
        specs.append(spec)
    return _decoded_layouts.put(key, Layout.from_specs(specs), len(specs) + len(key) // 64)


def decode_elements(spec: TensorSpec, tensor: pb.Tensor) -> Array:
    """Return the elements of `tensor`, from a unary call, as an array that matches `spec`."""
    data, value_count = tensor.data, len(tensor.values)
    if data and value_count:
        raise InvalidArgument(f"{spec} has both `data` and `values`; send one", "SIZE_MISMATCH")
    actual, expected, unit = (
        (value_count, math.prod(spec.shape), "values") if value_count else (len(data), spec.nbytes, "bytes")
    )
    if actual != expected:
        raise InvalidArgument(
            f"{spec} has {actual:,} {unit}, but {spec.dtype} of shape {spec.shape} needs {expected:,}",
            "SIZE_MISMATCH",
        )
    if not value_count:
        return np.frombuffer(data, spec.dtype).reshape(spec.shape)
    values = np.array(tensor.values, FLOAT64).reshape(spec.shape)
    with np.errstate(all="ignore"):
        array = values.astype(spec.dtype)
    if spec.dtype not in FLOATS and not np.array_equal(array, values):
        raise InvalidArgument(f"{spec} has values that {spec.dtype} cannot hold", "BAD_DTYPE")
    return array


def encode_tensors(packed: PackedTensors, *, as_values: bool) -> pb.Tensors:
    """Return `packed` with its elements, for a unary call: in `values` if `as_values`, or else in `data`."""
    tensors = pb.Tensors.FromString(encode_layout(packed.layout))
    for tensor, array in zip(
        (tensor for tensor_list in _get_tensor_lists(tensors) for tensor in tensor_list), packed.views(), strict=True
    ):
        if as_values:
            tensor.values.extend(array.astype(FLOAT64).ravel().tolist())
        else:
            tensor.data = array.tobytes()
    return tensors


def _encode_options(options: Options | None, message: Message) -> None:
    if options is not None:
        class_name = type(options).__name__
        field = next(
            descriptor
            for descriptor in message.DESCRIPTOR.fields
            if descriptor.message_type and descriptor.message_type.name == class_name
        )
        selected = getattr(message, field.name)
        selected.CopyFrom(type(selected)(**options.__dict__))


def _decode_options[Family: Options](message: Message, family: type[Family]) -> Family | None:
    if (field := message.WhichOneof("kind")) is None:
        return None
    selected = getattr(message, field)
    return family.from_json(
        {"kind": selected.DESCRIPTOR.name, **{descriptor.name: value for descriptor, value in selected.ListFields()}}
    )


def encode_rule(rule: Rule | None) -> rule_pb2.Rule:
    """Return the message for `rule`. It is cached, and must not be modified."""
    # The server cannot run a subclass's code.
    if rule is not None and type(rule) not in _RULE_TYPES:
        raise InvalidArgument(f"a rule must be one of optstep's, such as optstep.Adam(lr=0.001), not {rule!r:.120}")
    return _encode_rule(rule)


@lru_cache(256)
def _encode_rule(rule: Rule | None) -> rule_pb2.Rule:
    _encode_options(rule, message := rule_pb2.Rule())
    return message


def decode_rule(message: rule_pb2.Rule) -> Rule | None:
    """Return the rule in `message`, or None if it is empty."""
    return _decode_options(message, Rule)


def encode_groups(groups: Iterable[Group]) -> list[session_pb2.Group]:
    """Return the messages for `groups`."""
    return [session_pb2.Group(names=names, rule=None if rule is None else encode_rule(rule)) for names, rule in groups]


def decode_groups(groups: Sequence[session_pb2.Group]) -> tuple[Group, ...]:
    """Return the groups for the messages `groups`."""
    return tuple(Group(tuple(group.names), decode_rule(group.rule)) for group in groups)


def get_optional_field(message: Any, field: str) -> Any:
    """Return the optional `field` of `message`, or None if it is not set."""
    return getattr(message, field) if message.HasField(field) else None


def encode_settings(settings: Settings) -> session_pb2.Settings:
    """Return the message for `settings`."""
    fields: dict[str, Any] = {**settings.__dict__, "groups": encode_groups(settings.groups), "aggregation": None}
    fields["shard"] = settings.shard and vars(settings.shard)
    message = session_pb2.Settings(**fields)
    _encode_options(settings.aggregation, message.aggregation)
    return message


def set_durable(message: session_pb2.Settings, durable: bool | None) -> None:
    """Set `message.durable` to `durable`. None leaves the field unset, so that the server chooses."""
    message.ClearField("durable")
    if durable is not None:
        message.durable = durable


def decode_settings(message: session_pb2.Settings) -> Settings:
    """Return the validated settings in `message`."""
    return Settings(
        groups=decode_groups(message.groups),
        aggregation=_decode_options(message.aggregation, Aggregation),
        clip_norm=get_optional_field(message, "clip_norm"),
        ttl=get_optional_field(message, "ttl"),
        durable=get_optional_field(message, "durable") is not False,
        structure=message.structure,
        model_spec=message.model_spec,
        shard=_decode_shard(message),
        clip_push_norm=get_optional_field(message, "clip_push_norm"),
    )


def _decode_shard(message: session_pb2.Settings) -> ShardInfo | None:
    if message.HasField("shard"):
        return ShardInfo(message.shard.index, message.shard.count)
    return ShardInfo.from_structure(message.structure)


def encode_info(info: SessionInfo) -> session_pb2.Session:
    """Return the message for `info`."""
    parameters = [encode_tensor_spec(spec) for spec in info.parameters]
    fields: dict[str, Any] = {**info.__dict__, "settings": encode_settings(info.settings), "parameters": parameters}
    fields["workers"] = [worker._asdict() for worker in info.workers]
    fields["last_step"] = info.last_step and info.last_step._asdict()
    return session_pb2.Session(**fields)


def apply_configured_settings(info: SessionInfo, outcome: session_pb2.Outcome) -> SessionInfo:
    """Return `info` with the settings of `outcome`, if those are of a later revision."""
    if outcome.settings_revision <= info.settings_revision:
        return info
    configured = decode_settings(outcome.settings)
    settings = replace(info.settings, **{name: getattr(configured, name) for name in CONFIGURABLE_SETTINGS})
    return replace(info, settings=settings, settings_revision=outcome.settings_revision)


def decode_last_step(message: session_pb2.Session | session_pb2.Outcome) -> StepSummary | None:
    """Return the `last_step` of `message`, or None if it is not set."""
    if not message.HasField("last_step"):
        return None
    step = message.last_step
    metrics = dict(sorted(step.metrics.items()))
    return StepSummary(step.version, step.gradient_norm, tuple(step.contributors), step.push_count, metrics)


def decode_info(message: session_pb2.Session) -> SessionInfo:
    """Return the session description in `message`."""
    fields = {name: getattr(message, name) for name in SessionInfo.__dataclass_fields__}
    fields.update(
        settings=decode_settings(message.settings),
        last_step=decode_last_step(message),
        workers=tuple(WorkerStatus(w.name, w.silent_seconds, w.lag, w.has_pushed) for w in message.workers),
        parameters=tuple(decode_tensor_spec(tensor, PARAMETER, i) for i, tensor in enumerate(message.parameters)),
    )
    for name in ("waiting_for", "tensor_versions", "active_workers", "requested_checkpoint_ids"):
        fields[name] = tuple(fields[name])
    return SessionInfo(**fields)


def encode_initializer(name: str, initializer: Initializer) -> pb.Initializer:
    """Return the message for `initializer`, which fills the parameter `name`."""
    fields = dict(initializer.__dict__)
    tensor = encode_tensor_spec(TensorSpec(PARAMETER, name, fields.pop("dtype"), fields.pop("shape")))
    seed, skip = fields.pop("seed"), fields.pop("skip")
    distribution: dict[str, Any] = {type(initializer).__name__.lower(): fields}
    return pb.Initializer(tensor=tensor, seed=seed, skip=skip, **distribution)


def decode_initializer(message: pb.Initializer, index: int) -> tuple[TensorSpec, Initializer]:
    """Return the spec and the initializer in `message`. The tensor's default name is `index`."""
    spec = decode_tensor_spec(message.tensor, PARAMETER, index)
    common: dict[str, Any] = {"dtype": spec.dtype, "seed": message.seed, "skip": message.skip}
    if message.HasField("normal"):
        return spec, Normal(spec.shape, mean=message.normal.mean, std=message.normal.std, **common)
    if message.HasField("uniform"):
        return spec, Uniform(spec.shape, low=message.uniform.low, high=message.uniform.high, **common)
    raise InvalidArgument(f"the initializer of {spec} has no distribution")
