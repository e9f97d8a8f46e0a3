"""Turning an export or a model into the request that creates a session from it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optstep.aggregation import Aggregation
from optstep.errors import InvalidArgument, format_names
from optstep.files.model_files import Checkpoint, read_checkpoint
from optstep.model_spec import ModelSpec
from optstep.operations.parameter_groups import Rules, iter_preserved_state, resolve_groups
from optstep.protocol.address import StrPath
from optstep.rules import Average, Rule
from optstep.settings import Group, Settings
from optstep.tensors.batch import Batch
from optstep.tensors.layout import FLOATS, PARAMETER, Array
from optstep.v1 import optimizer_pb2 as pb

# The roles of an export's buffered sums start with this.
_ROUND_PREFIX = "round."
_CHUNK_ELEMENTS = 2**20


def build_import(
    path: StrPath, rule: Rules | None, aggregation: Aggregation | None
) -> tuple[pb.CreateSessionRequest, Settings, Batch]:
    """Read `path`, and return what `import_session` sends. This blocks."""
    checkpoint = read_checkpoint(path, allow_model=rule is not None)
    record, arrays = checkpoint.record, checkpoint.arrays
    settings = replace(checkpoint.settings, durable=True, aggregation=aggregation or checkpoint.settings.aggregation)
    request = pb.CreateSessionRequest(round=record.get("round", ""), steps=record.get("steps"))
    tensors = {(PARAMETER, name): arrays[PARAMETER, name] for name in checkpoint.names}
    if rule is None:
        request.velocity_only = record["velocity_only"]
        return request, settings, Batch.from_arrays(tensors | arrays)
    groups = _resolve_import_groups(checkpoint, rule)
    tensors |= {key: arrays[key] for key in iter_preserved_state(settings.groups, groups) if key in arrays}
    if request.round:
        request.round = _regroup_round(checkpoint, groups)
        tensors |= {key: array for key, array in arrays.items() if key[0].startswith(_ROUND_PREFIX)}
    model_spec = replace(ModelSpec.from_json(settings.model_spec), imported=True)
    return request, replace(settings, groups=groups, model_spec=model_spec.to_json()), Batch.from_arrays(tensors)


def _is_optimizer(rule: Rule | None) -> bool:
    return not isinstance(rule, Average | None)


def _is_mask(array: Array) -> bool:
    """Return whether the array holds -inf, and neither NaN nor +inf, which mark weights that have diverged."""
    if array.dtype not in FLOATS:
        return False
    chunks = np.array_split(array.reshape(-1), array.size // _CHUNK_ELEMENTS + 1)
    with np.errstate(invalid="ignore"):
        return not all(np.isfinite(chunk).all() for chunk in chunks) and all((chunk < np.inf).all() for chunk in chunks)


def _remove_names(groups: Iterable[Group], removed: set[str]) -> list[Group]:
    return [Group(tuple(name for name in names or () if name not in removed), rule) for names, rule in groups]


def _resolve_import_groups(checkpoint: Checkpoint, rule: Rules) -> tuple[Group, ...]:
    groups = list(resolve_groups(rule, checkpoint.names))
    if checkpoint.record and isinstance(rule, Rule):
        # An optimizer would corrupt batch-norm statistics, and give frozen weights state.
        unoptimized = [group for group in checkpoint.settings.groups if not _is_optimizer(group.rule)]
        groups = _remove_names(groups, {name for group in unoptimized for name in group.names or ()}) + unoptimized
        if not groups[0].names:
            raise InvalidArgument(
                "the export's tensors are all averaged or only stored, so one rule would apply to none; pass a list "
                "of optstep.Group(names, rule), or import a weights-only export"
            )
    optimized_names = [name for names, group_rule in groups if group_rule for name in names or ()]
    masks = [name for name in optimized_names if _is_mask(checkpoint.arrays[PARAMETER, name])]
    return (*_remove_names(groups, set(masks)), Group(tuple(masks), None)) if masks else tuple(groups)


def _regroup_round(checkpoint: Checkpoint, groups: Sequence[Group]) -> str:
    """Return the export's round record with a rule for each of `groups`, or raise if that would drop its pushes.

    An option that the pushes set for their step, such as a scheduled lr, still overrides the group's.
    """
    record = json.loads(checkpoint.record["round"])
    old_groups, float_names = checkpoint.settings.groups, _get_float_names(checkpoint)
    old_indices = {name: index for index, group in enumerate(old_groups) for name in group.names or ()}
    buffered = {name for role, name in checkpoint.arrays if role.startswith(_ROUND_PREFIX)}
    overrides = [_get_overrides(group.rule, values) for group, values in zip(old_groups, record["rules"], strict=True)]

    def build_error(names: Sequence[str], cause: str) -> InvalidArgument:
        return InvalidArgument(
            f"the export holds {record['pushes']:,} buffered pushes, which the new rule cannot keep: "
            f"{format_names(names)} "
            f"{cause}. Import it with no rule, and assign new groups once the buffer has made its step",
            "ROUND_OPEN",
        )

    record["rules"] = []
    for names, rule in groups:
        members = {name: old_indices[name] for name in names or () if name in float_names}
        pushed, treatment = [name for name in members if name in buffered], _describe_treatment(rule)
        if changed := [name for name in pushed if _describe_treatment(old_groups[members[name]].rule) != treatment]:
            raise build_error(changed, f"would become {treatment}")
        indices = sorted({members[name] for name in pushed or members})
        options = next((overrides[index] for index in indices if overrides[index]), {})
        if options and any(overrides[i] != options or type(old_groups[i].rule) is not type(rule) for i in indices):
            if pushed:
                raise build_error(
                    pushed, f"were pushed with step options, such as {options}, that do not fit the new group"
                )
            options = {}
        record["rules"].append(rule and rule.to_json() | options)
    return json.dumps(record)


def _get_float_names(checkpoint: Checkpoint) -> set[str]:
    return {name for name in checkpoint.names if checkpoint.arrays[PARAMETER, name].dtype in FLOATS}


def _describe_treatment(rule: Rule | None) -> str:
    return "optimized" if _is_optimizer(rule) else "averaged" if rule else "only stored"


def _get_overrides(rule: Rule | None, step_rule: dict[str, Any]) -> dict[str, Any]:
    """Return the options in which a step's rule, as JSON, differs from its group's."""
    options = vars(Rule.from_json(step_rule)) if rule else {}
    return {name: value for name, value in options.items() if value != getattr(rule, name)}
