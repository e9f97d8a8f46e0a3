"""Creating a session from a model, or checking that a model can join an existing one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optstep import validation
from optstep.aggregation import Aggregation, Elastic
from optstep.client import Client, Session
from optstep.errors import AlreadyExists, Error, InvalidArgument, NotFound, format_names, quote
from optstep.model_spec import ModelSpec
from optstep.operations.parameter_groups import resolve_groups
from optstep.rules import Average, Rule
from optstep.settings import Group, SessionInfo, Settings
from optstep.tensors.batch import FlattenedArgument, build_batch, flatten_state
from optstep.tensors.layout import FLOATS, PARAMETER
from optstep.torch.parameter_groups import include_existing_slots
from optstep.torch.tracked_model import TrackedModel
from optstep.v1 import optimizer_pb2 as pb


def find_session(client: Client, session_id: str) -> Session | None:
    if not isinstance(client, Client):
        raise InvalidArgument(f"client must come from optstep.connect or optstep.local, not be {type(client)}")
    try:
        return client.session(session_id)
    except NotFound:
        return None


def get_tensor_names(session: Session | None) -> set[str]:
    return {tensor.name for tensor in session.description.parameters} if session else set()


def get_names_by_key(session: Session | None) -> dict[str, str]:
    """Return the session's tensor name for each `state_dict` key that a joining model may have."""
    moved_keys = ModelSpec.from_json(session.description.settings.model_spec).moved_keys if session else {}
    return {key: name for name, key in moved_keys.items()} | {name: name for name in get_tensor_names(session)}


def get_rules_by_name(groups: Sequence[Group]) -> dict[str, Rule]:
    return {name: rule for names, rule in groups if rule for name in names or ()}


def is_optimizer_rule(rule: Rule | None) -> bool:
    return not isinstance(rule, Average | None)


def is_imported(info: SessionInfo) -> bool:
    """Return whether the session still has the groups that were chosen on import."""
    return ModelSpec.from_json(info.settings.model_spec).imported


def complete_groups(
    optimized: Sequence[Group], model: TrackedModel, aggregation: Aggregation | None, existing: Sequence[Group] = ()
) -> list[Group]:
    """Add the groups for tensors that no rule optimizes. A mask that holds infinity has no mean, so it is stored."""
    rules = get_rules_by_name(existing)
    averaged = [
        buffer.name
        for buffer in (model.buffers if aggregation else ())
        if isinstance(rules.get(buffer.name), Average)
        or (buffer.spec.dtype in FLOATS and np.isfinite(buffer.read()).all())
    ]
    return [*optimized, *[Group(averaged, Average())] * bool(averaged), Group(None, None)]


def build_outer_groups(model: TrackedModel, default_rule: Rule, existing: Sequence[Group]) -> list[Group]:
    """Return LocalSGD's optimized groups. A parameter keeps its `existing` rule, or else joins the first."""
    rules = {name: rule for name, rule in get_rules_by_name(existing).items() if is_optimizer_rule(rule)}
    first_rule = next(iter(rules.values()), default_rule)
    names_by_rule: dict[Rule, list[str]] = {first_rule: []}
    for tracked in model.parameters:
        if tracked.spec.dtype in FLOATS and (tracked.tensor.requires_grad or np.isfinite(tracked.read()).all()):
            names_by_rule.setdefault(rules.get(tracked.name, first_rule), []).append(tracked.name)
    return [Group(names, rule) for rule, names in names_by_rule.items()]


def open_session(
    client: Client,
    session_id: str,
    existing: Session | None,
    model: TrackedModel,
    groups: Sequence[Group],
    *,
    state: dict[str, Any] | None = None,
    aggregation: Aggregation | None,
    durable: bool | None,
    clip_push_norm: float | None,
    worker: str | None,
) -> Session:
    """Return the worker's handle to a new session, or to the `existing` one if it has the model's tensors."""
    if existing:
        _check_compatible(existing.description, model, aggregation, durable, clip_push_norm)
        session = existing if worker is None else client.session(session_id, worker=worker)
    else:
        weights = FlattenedArgument.from_value(PARAMETER, model.read())
        all_groups = resolve_groups(complete_groups(groups, model, aggregation), weights.structure.names)
        model_spec = model.build_spec().to_json()
        settings = Settings(all_groups, aggregation, model_spec=model_spec, clip_push_norm=clip_push_norm)
        batch = build_batch(weights, *flatten_state(state, weights.structure))
        request = pb.CreateSessionRequest(exist_ok=True)
        script = client._operations.send_creation(session_id, request, settings, batch, worker, durable)
        session = client._driver.run(script)  # type: ignore[assignment]  # The driver wraps the result.
    if not session.description.tensor_versions:
        raise Error("the server is older than this client's PyTorch adapters; upgrade it", "UNIMPLEMENTED")
    if worker is None and isinstance(aggregation, Elastic):  # Otherwise the others' round would not wait for it.
        session.join()
    return session


def _build_difference_error(info: SessionInfo, difference: str) -> AlreadyExists:
    return AlreadyExists(f"session {quote(info.session_id)} already exists, but {difference}", "SESSION_DIFFERS")


def _check_compatible(
    info: SessionInfo,
    model: TrackedModel,
    aggregation: Aggregation | None,
    durable: bool | None,
    clip_push_norm: float | None,
) -> None:
    if info.velocity_only:
        raise _build_difference_error(info, "only keeps velocity")
    names = [tensor.name for tensor in info.parameters]
    extra = [name for name in names if name not in model.tensors]
    if missing := sorted(model.tensors.keys() - set(names)):
        hint = (
            f". It has {format_names(extra)}; if only a prefix differs, pass the submodule as the model"
            if extra
            else ""
        )
        raise _build_difference_error(info, f"lacks the model's {format_names(missing)}{hint}")
    spec = ModelSpec.from_json(info.settings.model_spec)
    if spec.imported and info.settings.aggregation != aggregation:
        difference = f"was imported with aggregation={info.settings.aggregation}; import it with {aggregation}"
        raise _build_difference_error(info, difference)
    settings = replace(info.settings, groups=(Group(tuple(model.tensors), None),))
    requested = replace(settings, aggregation=aggregation, durable=settings.durable if durable is None else durable)
    if clip_push_norm is not None:
        requested = replace(requested, clip_push_norm=clip_push_norm)
    common = [tensor for tensor in info.parameters if tensor.name in model.tensors]
    validation.check_same_session(
        info.session_id, common, settings, [each.spec for each in model.tensors.values()], requested
    )


def check_rules(info: SessionInfo, groups: Sequence[Group]) -> None:
    """Raise if the session has other rules for these tensors. An imported rule may differ if no state is lost."""
    existing, was_imported = get_rules_by_name(info.settings.groups), is_imported(info)
    for group in groups:
        names, rule = include_existing_slots(group, info.settings.groups)
        for name in names or ():
            old = existing.get(name)
            if (info.steps and old and type(old) is not type(rule)) if was_imported else old != rule:
                raise _build_difference_error(info, f"the rule of {quote(name)} is {old} there, and {group.rule} here")


def check_group_members(info: SessionInfo, model: TrackedModel, group_count: int) -> None:
    """Raise if the session's first groups train tensors that the model lacks, since workers would keep regrouping."""
    spec = ModelSpec.from_json(info.settings.model_spec)
    trained = get_rules_by_name(info.settings.groups[:group_count]).keys()
    if not spec.imported and (extra := trained - model.tensors.keys() - set(spec.unused)):
        raise _build_difference_error(info, f"trains {format_names(sorted(extra))}, which the model lacks")
