"""The options of one step: its rules, per-step overrides, clipping and gradient scaling."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from optstep import validation
from optstep.errors import InvalidArgument, format_names
from optstep.rules import Rule
from optstep_server.engine.execution_plan import ExecutionPlan
from optstep_server.engine.tensor_update import CoefficientGetter
from optstep_server.rules.formulas import compute_coefficients


def compute_clip_factor(norm: float, max_norm: float) -> float:
    """Return the factor of torch's `clip_grad_norm_`. If `norm` overflowed, NaN makes the kernel reject the step."""
    if math.isnan(norm):
        return 1.0
    return min(max_norm / (norm + 1e-6), 1.0) if math.isfinite(norm) else math.nan


class StepOptions(NamedTuple):
    """Each group's rule, and the factors by which gradients are multiplied before and after clipping.

    On a shard, `squared_norm` is that of the gradients on all shards.
    """

    rules: tuple[Any, ...]
    clip_norm: float | None = None
    pre_clip_scale: float = 1.0
    post_clip_scale: float = 1.0
    squared_norm: float | None = None

    def resolve_coefficients(self, compute_squared_norm: Callable[[], float]) -> CoefficientGetter:
        """Return the function that computes coefficient rows. `compute_squared_norm` is called only to clip."""
        factor = self.pre_clip_scale * self.post_clip_scale
        if self.clip_norm is not None:
            squared_norm = compute_squared_norm() if self.squared_norm is None else self.squared_norm
            factor *= compute_clip_factor(math.sqrt(squared_norm) * self.pre_clip_scale, self.clip_norm)
        rules = self.rules
        return lambda group_index, step_count: compute_coefficients(rules[group_index], step_count, factor)

    def check(self, plan: ExecutionPlan) -> None:
        """Raise InvalidArgument if row indices have no gradient, or if their rule does not support sparse gradients."""
        if names := [access.tensor.name for access in plan.sparse if not access.has_gradient]:
            raise InvalidArgument(f"there are row indices for {format_names(names)}, but no gradient")
        for tensor, _, _ in plan.sparse:
            validation.check_sparse_rule(tensor.name, self.rules[tensor.group_index])

    def to_json(self) -> dict[str, Any]:
        return {"rules": [rule and rule.to_json() for rule in self.rules], "clip_norm": self.clip_norm}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> StepOptions:
        return cls(tuple(rule and Rule.from_json(rule) for rule in values["rules"]), values["clip_norm"])


class JournaledCoefficients(NamedTuple):
    """The coefficient rows that a journal record stores. Replay uses them instead of `StepOptions`."""

    rows: Mapping[tuple[int, int], Sequence[float]]

    def resolve_coefficients(self, _: object) -> CoefficientGetter:
        return lambda group_index, step_count: self.rows[group_index, step_count]


class RuleOverride:
    """Rule options that one step overrides. They are validated after merging, because some depend on others."""

    def __init__(self, rule_name: str, options: Mapping[str, Any]) -> None:
        self.rule_name, self._options = rule_name, options
        # A step is checked several times, and one override can apply to many groups.
        self._merged_rules: dict[Rule, Rule] = {}

    def merge_into(self, rule: Rule | None) -> Rule:
        if rule is None or type(rule).__name__ != self.rule_name:
            raise InvalidArgument(
                f"a step can change a rule's options, but not {type(rule).__name__ if rule else 'no rule'} into "
                f"{self.rule_name}; assign new groups to do that",
                "RULE_MISMATCH",
            )
        if merged := self._merged_rules.get(rule):
            return merged
        merged = type(rule)(**{**rule.__dict__, **self._options})
        if missing := [merged.SLOTS[slot] for slot in merged.slots if slot not in rule.slots]:
            raise InvalidArgument(
                f"{missing[0]} needs state that the session does not keep; assign new groups that enable it",
                "RULE_MISMATCH",
            )
        self._merged_rules[rule] = merged
        return merged


def resolve_step_rules(
    rules: tuple[Any, ...], overrides: Sequence[RuleOverride | None], lr: float | None
) -> tuple[Any, ...]:
    """Return the groups' `rules` with one step's `overrides` and `lr` applied. One override can cover all groups."""
    if overrides:
        if len(overrides) == 1 and len(rules) != 1:
            overrides = [overrides[0] if hasattr(rule, "lr") else None for rule in rules]
        if len(overrides) != len(rules):
            raise InvalidArgument(f"the step has {len(overrides)} rules, but the session has {len(rules)} groups")
        rules = tuple(
            override.merge_into(rule) if override else rule for rule, override in zip(rules, overrides, strict=True)
        )
    if lr is not None:
        rules = tuple(dataclasses.replace(rule, lr=lr) if hasattr(rule, "lr") else rule for rule in rules)
    return rules
