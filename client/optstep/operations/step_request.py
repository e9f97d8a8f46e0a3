"""Converting the arguments of `step` and `push` to a request's options and tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from optstep.metrics import validate_metrics
from optstep.options import validate_non_negative, validate_positive
from optstep.protocol import codec
from optstep.rpc.shared_memory import SharedArrays
from optstep.rules import Rule
from optstep.tensors.batch import Batch, FlattenedArgument, build_batch
from optstep.tensors.cache import cache_per_instance
from optstep.tensors.conversion import convert_numbers
from optstep.tensors.layout import PARAMETER, Layout, TensorSpec
from optstep.tensors.pytree import TreeSpec
from optstep.v1 import optimizer_pb2 as pb

StepRules = Rule | Sequence[Rule | None] | None


def build_step_request(
    lr: float | None, rule: StepRules, weight: float, clip_norm: float | None, metrics: Mapping[str, Any] | None
) -> pb.StepRequest:
    """Validate the options that apply to one step, and return a request that has them."""
    request = pb.StepRequest()
    if lr is not None:
        request.lr = validate_non_negative("lr", lr)
    if rule is not None:
        request.rules.extend(map(codec.encode_rule, rule if isinstance(rule, Sequence) else [rule]))
    if clip_norm is not None:
        request.clip_norm = validate_positive("clip_norm", clip_norm)
    if (weight := validate_non_negative("weight", weight)) != 1:
        request.weight = weight
    if metrics is not None:
        request.metrics.update(validate_metrics(metrics))
    return request


def flatten_new_values(values: Any, like: TreeSpec | None, specs: Mapping[str, TensorSpec]) -> FlattenedArgument:
    """Flatten new values for a session's tensors. Python numbers have no dtype, so they get the one in `specs`."""
    argument = FlattenedArgument.from_value(PARAMETER, values, like)
    for i, (name, leaf) in enumerate(argument.items()):
        if isinstance(leaf, int | float | list | tuple) and name in specs:
            argument.leaves[i] = convert_numbers(leaf, specs[name])
    return argument


def build_step_batch(
    gradients: FlattenedArgument, stored: FlattenedArgument | None, shared: SharedArrays | None
) -> tuple[Batch, SharedArrays | None]:
    """Return the step's tensors, and `shared` if the server can read the gradients directly from it."""
    arguments = [] if stored is None else [stored]
    if shared:
        unshared = shared.get_other_leaves(gradients, shared.gradients)
        if unshared is not None and all(leaf is None for leaf in unshared.values()):
            prefix = build_batch(*arguments)
            if prefix.layout.nbytes <= shared.stored_capacity:
                layout = _concatenate_layouts(shared.layout, prefix.layout) if arguments else shared.layout
                return Batch(layout, [*prefix.arrays, *shared.gradients]), shared
    return build_batch(*arguments, gradients), None


@cache_per_instance
def _concatenate_layouts(gradients: Layout, prefix: Layout) -> Layout:
    return Layout.from_specs(prefix.entries + gradients.entries)
