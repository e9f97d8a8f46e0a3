"""The gradient of an outer step: the weights as last loaded minus the local ones."""

from collections.abc import Iterable

import numpy as np

from optstep.aggregation import Async, Buffered
from optstep.errors import InvalidArgument, format_names, quote
from optstep.rules import SGD
from optstep.tensors.layout import FLOATS, Array, get_state_dtype
from optstep.tensors.parallel_copy import are_bitwise_equal
from optstep.torch.model_synchronizer import ModelSynchronizer
from optstep.torch.session_setup import get_rules_by_name
from optstep.torch.tracked_tensor import TrackedTensor

DILOCO = SGD(lr=0.7, momentum=0.9, nesterov=True)
# Where no worker waits, changes arrive late, and momentum on top of that delay diverges.
UNSYNCHRONIZED = SGD(lr=1.0)


def check_no_added_tensors(synchronizer: ModelSynchronizer) -> None:
    synchronizer.model.refresh()
    if added := [name for name, tracked in synchronizer.model.tensors.items() if not tracked.has_baseline]:
        raise InvalidArgument(
            f"the model has gained {format_names(added)} since it joined {synchronizer}. Call "
            "publish() to add them, or pull() if another worker has",
            "UNKNOWN_NAME",
        )


def compute_outer_gradients(synchronizer: ModelSynchronizer, parameters: Iterable[TrackedTensor]) -> dict[str, Array]:
    """Return a new array for each of these parameters that is trainable or has changed."""
    gradients: dict[str, Array] = {}
    rules = get_rules_by_name(synchronizer.groups)
    for tracked in parameters:
        start, current = tracked.baseline, tracked.read()
        assert start is not None
        # Even a zero gradient would let the outer rule's weight decay move a frozen tensor.
        if not (tracked.tensor.requires_grad and tracked.name in rules) and are_bitwise_equal(start, current):
            continue
        if tracked.name not in rules or current.dtype not in FLOATS:
            raise InvalidArgument(
                f"{quote(tracked.name)} has changed, but the session only stores it. Call publish() to give "
                "everyone these weights, or pull() to drop the change",
                "NOT_OPTIMIZED",
            )
        gradients[tracked.name] = np.asarray(np.subtract(start, current, dtype=get_state_dtype(current.dtype)))
    return gradients


def discount_stale_gradients(synchronizer: ModelSynchronizer, gradients: Iterable[Array]) -> None:
    """If the rule is `UNSYNCHRONIZED`, scale in place so that, with the server's factor, it is 1 / (1 + staleness).

    Each of n workers repeats a correction that the others have made since, so only 1/n of it is stable.
    """
    aggregation = synchronizer.aggregation
    if (
        isinstance(aggregation, Async | Buffered)
        and aggregation.staleness_exponent < 1
        and synchronizer.groups[0].rule == UNSYNCHRONIZED
    ):
        staleness = synchronizer.session.info().version - synchronizer.version
        for gradient in gradients:
            gradient *= (1 + staleness) ** (aggregation.staleness_exponent - 1)
