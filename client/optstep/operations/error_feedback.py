"""Error feedback: what quantization drops from a gradient is added to the next gradient of the same tensor."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from optstep.tensors.batch import Batch
from optstep.tensors.layout import FLOAT32, GRADIENT, Array, Layout

# From this magnitude on, rounding up to a quantization level could overflow float32.
_MAX_QUANTIZED_MAGNITUDE = 2.0**127


def _estimate_clip_factor(gradients: Iterable[Array], max_norm: float) -> np.float64:
    """Return the factor that clips the global L2 norm of `gradients` to `max_norm`, or 1 if that norm is not finite."""
    if max_norm == math.inf:
        return np.float64(1)
    flat_gradients = (gradient.reshape(-1) for gradient in gradients)
    norm = math.sqrt(sum(np.einsum("i,i->", flat, flat, dtype=np.float64) for flat in flat_gradients))
    return np.float64(max_norm / norm if max_norm < norm < math.inf else 1)


class ErrorFeedback:
    """A handle's residuals, by tensor name.

    A push takes its tensors' residuals out, and puts residuals back only once its outcome is known. So neither a
    concurrent push nor an abandoned one can send a residual twice.

    Residuals are stored as they are after clipping: multiplied by the clip factor of the push that left them, and then
    divided by that of the push that sends them. So the rounding error of a gradient spike is clipped with the spike.
    """

    def __init__(self, assigned_version: int) -> None:
        self._assigned_version = assigned_version
        self._residuals: dict[str, Array] = {}

    def record_assignment(self, assigned_version: int, names: Collection[str] | None = None) -> None:
        """Drop the residuals of replaced weights, if `assigned_version` is new. None for `names` means all tensors."""
        if assigned_version > self._assigned_version:
            self._assigned_version = assigned_version
            # Pushes in flight keep the old dict, so their residuals are dropped too.
            kept_names = () if names is None else self._residuals.keys() - names
            self._residuals = {name: array for name, array in list(self._residuals.items()) if name in kept_names}

    def begin_push(self, batch: Batch, names: Collection[str], max_norm: float) -> CorrectedPush:
        """Add the residuals of the tensors `names` to copies of their gradients in `batch`.

        `max_norm` is the norm that the server clips the gradients to, or infinity.
        """
        return CorrectedPush(self._residuals, batch, names, max_norm)


class CorrectedPush:
    """The residuals of one push in flight.

    Attributes:
        batch: The tensors to send. Quantization overwrites each corrected gradient with its new residual.
        quantized_names: The tensors to quantize. A gradient with a NaN, an infinity or a value close to overflow is
            sent as it is, so that the server accepts it or names that value. Its residual waits for the next push.
    """

    def __init__(self, residuals: dict[str, Array], batch: Batch, names: Collection[str], max_norm: float) -> None:
        self._residuals = residuals
        self._previous: dict[str, Array] = {}
        self._next: dict[str, Array] = {}
        specs, arrays = list(batch.layout.entries), list(batch.arrays)
        indices = {name: batch.layout.index[GRADIENT, name] for name in names}
        with np.errstate(all="ignore"):
            gradients = {name: arrays[index].astype(FLOAT32) for name, index in indices.items()}
            self._clip_factor = _estimate_clip_factor(gradients.values(), max_norm)
            for name, corrected in gradients.items():
                if (residual := residuals.pop(name, None)) is not None:
                    corrected += residual if self._clip_factor == 1 else residual / self._clip_factor
                if corrected.min() > -_MAX_QUANTIZED_MAGNITUDE and corrected.max() < _MAX_QUANTIZED_MAGNITUDE:
                    arrays[indices[name]] = self._next[name] = corrected
                    specs[indices[name]] = specs[indices[name]]._replace(dtype=FLOAT32)
                    if residual is not None:
                        self._previous[name] = residual
                elif residual is not None:
                    self._store_residual(name, residual)
        self.quantized_names = list(self._next)
        self.batch = Batch(Layout.from_specs(specs), arrays, batch.needs_conversion)

    def settle(self, *, was_counted: bool) -> None:
        """Keep the push's rounding errors if it `was_counted`, and otherwise restore the earlier residuals."""
        residuals, self._next, self._previous = self._next if was_counted else self._previous, {}, {}
        for name, residual in residuals.items():
            if was_counted and self._clip_factor != 1:
                np.multiply(residual, self._clip_factor, out=residual)
            self._store_residual(name, residual)

    def _store_residual(self, name: str, residual: Array) -> None:
        while self._residuals.setdefault(name, residual) is not residual:
            residual += self._residuals.pop(name, 0)  # A concurrent push has settled first.
