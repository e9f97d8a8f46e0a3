"""An optimizer's parameter groups, as a session's groups."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, starmap
from operator import is_
from typing import Any, NamedTuple

import torch

from optstep.errors import InvalidArgument, format_names
from optstep.rules import SGD, Adam, AdamW, Rule
from optstep.settings import Group
from optstep.torch.overlap import check_no_overlap
from optstep.torch.rule_conversion import RuleConverter
from optstep.torch.tracked_model import TrackedModel
from optstep.torch.tracked_tensor import TrackedTensor

_DEFAULT_NESTEROV_MOMENTUM = 0.9


class Member(NamedTuple):
    """A tensor in the optimizer, and its rule."""

    tracked: TrackedTensor
    tensor: torch.Tensor
    rule: Rule


class ParameterGroups:
    """The session's first groups are the optimizer's, in order. The groups of buffers and stored tensors follow.

    Args:
        allows_renaming: Lets a trained tensor take another name of the model, as when layers are renumbered.

    Attributes:
        tracked_groups, tensor_groups, rules: Each group's members and its current rule, as of the last `refresh`.
        addresses: The `data_ptr` of each tensor of `tensor_groups`, as of the last `refresh`.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, model: TrackedModel, *, allows_renaming: bool) -> None:
        self._optimizer, self._model, self._allows_renaming = optimizer, model, allows_renaming
        self._converter = RuleConverter(optimizer)
        self.tracked_groups: list[list[TrackedTensor]] = []
        self.tensor_groups: list[list[torch.Tensor]] = []
        self.rules: list[Rule] = []
        self.addresses: list[int] = []
        self._names: list[tuple[str, ...]] = []
        # What the last `refresh` saw, and the last arguments for which the session's groups needed no change.
        self._listed_tensors: list[list[torch.Tensor]] = []
        self._model_generation = 0
        self._compatible_case: object = None
        self.refresh()

    def refresh(self) -> list[Member] | None:
        """Read the model and the optimizer's groups again, since schedulers and users change them in place.

        Return the previous members if a name now stands for another tensor, or a tensor has another name.
        """
        self._model.refresh()
        param_groups, previous_members = self._optimizer.param_groups, None
        rules = list(starmap(self._converter.convert, enumerate(param_groups)))
        listed = [group["params"] for group in param_groups]
        if (
            self._model.generation != self._model_generation
            or len(listed) != len(self._listed_tensors)
            or not all(map(_are_identical, listed, self._listed_tensors, strict=True))
        ):
            previous_members = self._find_members(listed)
        self.rules = rules
        if (addresses := list(map(torch.Tensor.data_ptr, chain.from_iterable(self.tensor_groups)))) != self.addresses:
            check_no_overlap(self._model.tensors.values(), set(chain.from_iterable(self._names)))
            self.addresses = addresses
        return previous_members

    def _find_members(self, listed: list[list[torch.Tensor]]) -> list[Member] | None:
        previous = self.get_members()
        tracked_groups = [self._model.find(tensors, f"param_groups.{i}") for i, tensors in enumerate(listed)]
        tracked_by_id = {id(tracked.tensor): tracked for tracked in chain.from_iterable(tracked_groups)}
        changed = [each for each in previous if tracked_by_id.get(id(each.tensor), each.tracked) is not each.tracked]
        renamed = [each.tracked.name for each in changed if tracked_by_id[id(each.tensor)].in_state_dict]
        if renamed and not self._allows_renaming:
            raise InvalidArgument(
                f"the model now has {format_names(renamed)} under other keys, which a shared session cannot follow. "
                "Rearrange the model before wrapping it",
                "UNKNOWN_NAME",
            )
        self.tracked_groups = tracked_groups
        self.tensor_groups = [[tracked.tensor for tracked in group] for group in self.tracked_groups]
        self._names = [tuple(tracked.name for tracked in group) for group in self.tracked_groups]
        self._listed_tensors, self._model_generation = list(map(list, listed)), self._model.generation
        self.addresses = []
        return previous if changed or any(member.tracked.tensor is not member.tensor for member in previous) else None

    def get_members(self, groups: Sequence[Group] | None = None) -> list[Member]:
        """Return each tensor with its rule among a session's `groups`, or by default with its current rule."""
        rules = self.rules if groups is None else [group.rule for group in groups]
        return [
            Member(tracked, tensor, rule)
            for tracked_group, tensors, rule in zip(self.tracked_groups, self.tensor_groups, rules, strict=False)
            for tracked, tensor in zip(tracked_group, tensors, strict=True)
            if rule
        ]

    def get_base_groups(self) -> list[Group]:
        """Return the groups with each schedule's base options, on which all workers of a run agree."""
        rules = starmap(self._converter.convert, enumerate(map(self._get_base_options, self._optimizer.param_groups)))
        return list(map(Group, self._names, rules, strict=False))

    def _get_base_options(self, group: dict[str, Any]) -> dict[str, Any]:
        options = group | {"lr": group.get("initial_lr", group["lr"])}
        if group.get("nesterov"):  # It needs a momentum buffer, even if its momentum is being warmed up from 0.
            options["momentum"] = self._optimizer.defaults["momentum"] or _DEFAULT_NESTEROV_MOMENTUM
        return options

    def get_required_groups(self, existing: Sequence[Group]) -> list[Group] | None:
        """Return the optimized groups that the next step needs, or None if `existing` begins with them."""
        if (case := (existing, self._names, self.rules)) == self._compatible_case:
            return None
        current = list(map(Group, self._names, self.rules, strict=True))
        is_compatible = list(map(_is_compatible, existing, current, strict=False))
        if len(is_compatible) == len(current) and all(is_compatible):
            self._compatible_case = case
            return None
        return [
            existing[i] if i < len(is_compatible) and is_compatible[i] else include_existing_slots(group, existing)
            for i, group in enumerate(self.get_base_groups())
        ]

    def get_step_rules(self, existing: Sequence[Group], *, is_shared: bool) -> list[Rule | None] | None:
        """Return a step's `rule` argument. Only a lone worker knows the session's current rules, and can omit it."""
        if not is_shared and self.rules == [group.rule for group in existing[: len(self.rules)]]:
            return None
        return [*self.rules, *[None] * (len(existing) - len(self.rules))]

    def find_starting_momentum(self, existing: Sequence[Group]) -> list[str]:
        """Return the tensors whose dampened momentum is being turned on. Step 1 is undampened, so counts restart."""
        return [
            name
            for names, rule, (_, old) in zip(self._names, self.rules, existing, strict=False)
            if isinstance(rule, SGD) and isinstance(old, SGD) and rule.dampening and rule.momentum and not old.momentum
            for name in names
        ]

    def find_changing_decay(self, existing: Sequence[Group]) -> list[str]:
        """Return the tensors that move between Adam and AdamW. Torch keeps their state, and the server would not."""
        old_types = {name: type(rule) for names, rule in existing for name in names or ()}
        return [
            member.tracked.name
            for member in self.get_members()
            if {type(member.rule), old_types.get(member.tracked.name)} == {Adam, AdamW}
        ]


def _are_identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second, strict=True))


def _is_compatible(existing: Group, required: Group) -> bool:
    if not existing.rule or not required.rule or type(existing.rule) is not type(required.rule):
        return False
    has_same_names = existing.names == required.names or set(existing.names or ()) == set(required.names or ())
    return has_same_names and set(required.rule.slots) <= set(existing.rule.slots)


def include_existing_slots(group: Group, existing: Sequence[Group]) -> Group:
    """Turn on the options for any state that the group's tensors have. Torch keeps state whose option is off."""
    rule, names = group.rule, set(group.names or ())
    for old_names, old in existing:
        if rule and old and old.SLOTS is rule.SLOTS and names.intersection(old_names or ()):
            options = [old.SLOTS[slot] for slot in old.slots if slot not in rule.slots]
            rule = replace(rule, **{option: getattr(old, option) for option in options if option})
    return Group(group.names, rule)
