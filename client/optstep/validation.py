"""Validation of a request against a session. The server runs it. A client checks only what sharding would hide."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from optstep.errors import AlreadyExists, InvalidArgument, format_names, quote
from optstep.rules import Average
from optstep.settings import CONFIGURABLE_SETTINGS, Group, Settings
from optstep.tensors.layout import (
    FLOATS,
    GRADIENT,
    INT64,
    MAX_ELEMENTS,
    MAX_RANK,
    PARAMETER,
    ROWS,
    STEP,
    Array,
    TensorSpec,
)


def check_known_names(names: Iterable[str], known: Collection[str]) -> None:
    if unknown := dict.fromkeys(name for name in names if name not in known):
        raise InvalidArgument(
            f"there is no parameter named {format_names(unknown)}; the parameters are {format_names(known) or 'none'}",
            "UNKNOWN_NAME",
        )


def check_tensor_spec(
    entry: TensorSpec, parameter: TensorSpec, slots: Collection[str] | None, rows: TensorSpec | None
) -> None:
    """Check a request's tensor `entry` against its `parameter`.

    `slots` are the parameter's state slots, or None if it has no rule. `rows` are the request's row indices for it.
    """
    if entry.role == ROWS:
        return _check_rows(entry, parameter)
    if rows is not None and entry.role != GRADIENT:
        raise InvalidArgument(f"{entry} cannot be given by rows")
    if slots is None and entry.role != PARAMETER:
        cause = "in a group with no rule" if parameter.dtype in FLOATS else parameter.dtype
        raise InvalidArgument(
            f"{quote(entry.name)} is {cause}, so it is stored and never optimized; it takes no {entry.role}",
            "NOT_OPTIMIZED",
        )
    if slots is not None and entry.role not in (PARAMETER, GRADIENT, STEP, *slots):
        raise InvalidArgument(
            f"{quote(entry.name)} has no state called {quote(entry.role)}; it has {format_names([*slots, STEP])}",
            "UNKNOWN_STATE",
        )
    if entry.role == STEP:
        if entry.dtype != INT64 or entry.shape:
            raise InvalidArgument(f"{entry} must be an int64 scalar, not {entry.dtype} {entry.shape}", "BAD_DTYPE")
    elif entry.dtype != parameter.dtype if slots is None else entry.dtype not in FLOATS:
        raise InvalidArgument(f"{entry} is {entry.dtype}, but the parameter is {parameter.dtype}", "BAD_DTYPE")
    elif rows is None and entry.shape != parameter.shape:
        subject = "the session's" if entry.role == PARAMETER else "the parameter"
        raise InvalidArgument(
            f"{entry} has shape {entry.shape}, but {subject} has shape {parameter.shape}", "SHAPE_MISMATCH"
        )
    elif rows is not None and entry.shape != rows.shape + parameter.shape[1:]:
        raise InvalidArgument(
            f"{entry} has shape {entry.shape}, but row indices of shape {rows.shape} into a parameter of shape "
            f"{parameter.shape} need {rows.shape + parameter.shape[1:]}",
            "SHAPE_MISMATCH",
        )
    return None


def _check_rows(rows: TensorSpec, parameter: TensorSpec) -> None:
    if rows.dtype.kind not in "iu":
        raise InvalidArgument(f"the row indices of {quote(rows.name)} are {rows.dtype}, not integers", "BAD_DTYPE")
    if not parameter.shape:
        raise InvalidArgument(f"{parameter} is a scalar, so it has no rows", "SHAPE_MISMATCH")
    shape = rows.shape + parameter.shape[1:]
    if len(shape) > MAX_RANK or math.prod(size or 1 for size in shape) >= MAX_ELEMENTS:
        raise InvalidArgument(f"the rows of {quote(rows.name)} would have the shape {shape!s:.200}", "BAD_SHAPE")


def check_row_indices(indices: Array, parameter: TensorSpec) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < parameter.shape[0]:
        invalid_index = indices.min() if indices.min() < 0 else indices.max()
        raise InvalidArgument(
            f"row {invalid_index} is out of range for {quote(parameter.name)}, which has {parameter.shape[0]:,} rows",
            "ROW_OUT_OF_RANGE",
        )


def check_sparse_rule(name: str, rule: object) -> None:
    if isinstance(rule, Average):
        raise InvalidArgument(f"{quote(name)} is averaged, so it must be sent whole, not by rows")
    if getattr(rule, "weight_decay", None):
        raise InvalidArgument(
            f"gradient {quote(name)} is sparse, but its rule has weight_decay, which would move every row; put the "
            "tensor in a group with weight_decay=0",
            "SPARSE_WEIGHT_DECAY",
        )


def check_finite(entry: TensorSpec, values: Array) -> None:
    is_finite = np.isfinite(values.reshape(-1))
    if not is_finite.all():
        index = tuple(map(int, np.unravel_index(is_finite.argmin(), values.shape)))
        value_name = "NaN" if np.isnan(values[index]) else "infinity"
        raise InvalidArgument(f"{entry} holds {value_name}" + (f" at index {index}" if index else ""), "NOT_FINITE")


def check_not_optimized(optimized: Collection[str]) -> None:
    """Reject a step whose `stored` argument has values for the tensors `optimized`."""
    if optimized:
        raise InvalidArgument(f"a step cannot overwrite {format_names(optimized)}, which a rule optimizes; use assign")


def get_group_indices(parameters: Sequence[TensorSpec], groups: Sequence[Group]) -> dict[str, int]:
    """Return the index of each tensor's group. Every floating-point tensor must have one."""
    group_indices: dict[str, int] = {}
    for index, group in enumerate(groups):
        for name in group.names or ():
            if name in group_indices:
                raise InvalidArgument(f"the groups name {quote(name)} more than once", "REPEATED_NAME")
            group_indices[name] = index
    if unknown := group_indices.keys() - {entry.name for entry in parameters}:
        raise InvalidArgument(
            f"a group names {format_names(sorted(unknown))}, but there is no such parameter", "UNKNOWN_NAME"
        )
    if ungrouped := [entry.name for entry in parameters if entry.name not in group_indices and entry.dtype in FLOATS]:
        raise InvalidArgument(
            f"no rule is given for {format_names(ungrouped)}; to only store a tensor, put it in a group with no rule",
            "MISSING_RULE",
        )
    return group_indices


def check_same_session(
    session_id: str,
    existing_parameters: Sequence[TensorSpec],
    existing_settings: Settings,
    requested_parameters: Sequence[TensorSpec],
    requested_settings: Settings,
) -> None:
    """Raise `AlreadyExists`, naming the first difference, unless the existing session equals the requested one."""
    existing = _describe_properties(existing_parameters, existing_settings)
    requested = _describe_properties(requested_parameters, requested_settings)
    for key in existing | requested:
        if existing.get(key) != requested.get(key):
            difference = f"{key} is {existing.get(key, 'missing')} there, and {requested.get(key, 'missing')} here"
            raise AlreadyExists(f"session {quote(session_id)} already exists, but {difference}", "SESSION_DIFFERS")


def _describe_properties(parameters: Sequence[TensorSpec], settings: Settings) -> dict[str, str]:
    properties = {name: str(getattr(settings, name)) for name in (*CONFIGURABLE_SETTINGS, "durable")}
    group_indices = get_group_indices(parameters, settings.groups)
    for _, name, dtype, shape in parameters:
        rule, quoted = settings.groups[group_indices[name]].rule if dtype in FLOATS else None, quote(name, len(name))
        properties[f"parameter {quoted}"] = f"{dtype} {shape}"
        properties[f"the rule of {quoted}"] = f"{rule} in group {group_indices[name]}" if rule else "none"
    return properties
