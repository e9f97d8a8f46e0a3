"""Conversion of a `torch.optim` optimizer's options and sparse gradients to the server's."""

import inspect
from collections.abc import Mapping
from dataclasses import fields
from operator import is_, itemgetter
from typing import Any

import torch
from torch import optim

from optstep import rules
from optstep.errors import InvalidArgument, quote
from optstep.tensors.layout import Array
from optstep.tensors.types import Rows
from optstep.torch.tensor_conversion import to_array

RULES: dict[type[optim.Optimizer], type[rules.Rule]] = {
    optim.SGD: rules.SGD,
    optim.Adam: rules.Adam,
    optim.AdamW: rules.AdamW,
    optim.SparseAdam: rules.SparseAdam,
    optim.RMSprop: rules.RMSprop,
    optim.Adagrad: rules.Adagrad,
}
# These choose among torch's kernels, and do not change the result.
_KERNEL_OPTIONS = {"foreach", "fused", "capturable"}
_DECOUPLED = "decoupled_weight_decay"


class RuleConverter:
    """Makes rules from the parameter groups of one optimizer."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        optimizer_type = type(optimizer)
        base = next((each for each in optimizer_type.__mro__ if each in RULES), None)
        if base is None or inspect.unwrap(optimizer_type.step) is not inspect.unwrap(base.step):
            supported = ", ".join(each.__name__ for each in RULES)
            cause = f"it replaces the step of {base.__name__}" if base else f"it has torch.optim's {supported}"
            raise InvalidArgument(f"the server cannot run {optimizer_type.__name__}: {cause}", "UNSUPPORTED_OPTIMIZER")
        self._rule_type = RULES[base]
        options = inspect.signature(base).parameters.keys() - _KERNEL_OPTIONS - {"params"}
        supported_options = options & {field.name for field in fields(self._rule_type)}
        self._unsupported_options = sorted(options - supported_options)
        # Torch reads this option from the constructor's arguments, whatever a group says.
        self._fixed = {name: optimizer.defaults[name] for name in supported_options & {"initial_accumulator_value"}}
        # AdamW has no such argument, but its step reads the option from each group.
        self._option_names = sorted(supported_options | ({_DECOUPLED} if base is optim.AdamW else set()))
        self._get_options = itemgetter(*self._option_names)
        self._cache: dict[int, tuple[tuple[Any, ...], rules.Rule]] = {}

    def convert(self, index: int, group: Mapping[str, Any]) -> rules.Rule:
        """Return the rule for the options that group `index` has now."""
        for name in self._unsupported_options:
            if group.get(name):
                raise InvalidArgument(f"the server cannot honour {name}={group[name]}", "UNSUPPORTED_OPTION")
        values = self._get_options(group)
        cached_values, rule = self._cache.get(index, ((), None))
        if rule is None or not all(map(is_, values, cached_values, strict=True)):
            rule = self._create_rule(dict(zip(self._option_names, values, strict=True)) | self._fixed)
            if _is_immutable(values):
                self._cache[index] = values, rule
        return rule

    def _create_rule(self, options: dict[str, Any]) -> rules.Rule:
        if self._rule_type is rules.AdamW and not options.pop(_DECOUPLED):
            return rules.Adam(**options)
        if options.get("nesterov") and not options["momentum"]:  # A scheduler may warm momentum up from 0.
            options["nesterov"] = False
        return self._rule_type(**options)


def _is_immutable(value: object) -> bool:
    """Schedulers change a tensor lr in place."""
    return all(map(_is_immutable, value)) if isinstance(value, tuple) else isinstance(value, int | float)


def convert_sparse_gradient(name: str, gradient: torch.Tensor, rule: rules.Rule) -> Rows | Array:
    """Return `Rows` where torch changes only the rows touched, and otherwise the equivalent dense gradient."""
    has_whole_rows = gradient.is_sparse and gradient.sparse_dim() == 1
    if isinstance(rule, rules.SparseAdam) and not has_whole_rows:
        raise InvalidArgument(f"SparseAdam needs whole rows, but gradient {quote(name)} is sparse in another way")
    if not isinstance(rule, rules.SGD | rules.Adagrad | rules.SparseAdam):
        raise InvalidArgument(
            f"gradient {quote(name)} is sparse, which {type(rule).__name__} does not take; use SparseAdam, Adagrad "
            "or SGD"
        )
    if not has_whole_rows or (isinstance(rule, rules.SGD) and rule.momentum):  # Momentum moves earlier steps' rows.
        return to_array(gradient)
    return Rows(to_array(gradient._indices()[0]), to_array(gradient._values()))
