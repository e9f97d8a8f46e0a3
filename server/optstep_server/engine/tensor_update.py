"""The interface between `PendingUpdate` and the ways of accessing stored tensors: dense and row-sparse."""

from collections.abc import Callable, Sequence
from typing import Protocol

from optstep import validation
from optstep.errors import InvalidArgument, quote
from optstep.tensors.layout import FLOATS, GRADIENT, PackedTensors
from optstep_server.engine.schema import Tensor
from optstep_server.rules.formulas import WeightedSum

# Returns the coefficient row for a group index and a step count.
type CoefficientGetter = Callable[[int, int], Sequence[float]]


class TensorUpdate(Protocol):
    """One request's change to some tensors of a store. The methods are called in the order listed."""

    def squared_norm(self) -> float:
        """Return this update's contribution to the squared gradient norm. Only called if the step is clipped."""

    def advance(self, get_coefficients: CoefficientGetter, element_count: int, reply_shift: int) -> None:
        """Optionally do part of `prepare` early, given that the plan's first `element_count` elements have arrived."""

    def prepare(self, get_coefficients: CoefficientGetter) -> None:
        """Compute and validate the new values without changing the store's current ones. Raises InvalidArgument."""

    def get_measured_squared_norm(self) -> float:
        """Return `squared_norm` as `prepare` has measured it in its own pass, to float32 precision, if asked to."""

    def write_reply(self) -> None:
        """Complete this update's part of the reply."""

    def commit(self) -> None:
        """Make the prepared values current. This must not fail, because the journal already has the change."""


def build_non_finite_error(tensor: Tensor, request: PackedTensors) -> InvalidArgument:
    """Return the error for an invalid result in `tensor`. With clipping, any gradient in `request` can be the cause."""
    pairs = zip(request.layout.entries, request.views(), strict=True)
    for entry, values in sorted(pairs, key=lambda pair: pair[0].name != tensor.name):
        if entry.dtype in FLOATS and (entry.name == tensor.name or entry.role == GRADIENT):
            try:
                validation.check_finite(entry, values)
            except InvalidArgument as error:
                return error
    if isinstance(tensor.rule, WeightedSum):
        message = (
            f"gradient {quote(tensor.name)} is too large to join a round: the maximum magnitude is "
            f"{WeightedSum.MAX_GRADIENT:g}"
        )
    else:
        message = (
            f"the change would leave parameter {quote(tensor.name)} or its state NaN, infinite or beyond "
            f"±{tensor.weight_limit:g}, the range of {tensor.dtype}"
        )
    return InvalidArgument(message, "NOT_FINITE")
