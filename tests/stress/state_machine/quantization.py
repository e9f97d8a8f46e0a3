"""The documented behavior of int8 and int4: each worker's residual, and the references that replies can have."""

import itertools

import numpy as np

from tests.support.quantization import MAX_LEVELS, quantize

MIN_QUANTIZED_ELEMENTS = 4096


def select_quantized(encoding, gradients, tensors):
    """Return the names of the `gradients` whose tensors, in the model, are transferred in `encoding`."""
    return [
        name
        for name, gradient in gradients.items()
        if encoding in MAX_LEVELS
        and isinstance(gradient, np.ndarray)
        and gradient.size >= MIN_QUANTIZED_ELEMENTS
        and gradient.shape == tensors[name].weights.shape
        and tensors[name].dtype != np.float64
    ]


class ErrorFeedback:
    """The residuals of one handle."""

    def __init__(self):
        self._residuals, self._assigned_version = {}, 0

    def begin_push(self, push, assigned_version, max_norm):
        """Set what `push` sends. The handle must have seen `assigned_version`."""
        if assigned_version > self._assigned_version:
            self._residuals, self._assigned_version = {}, assigned_version
        gradients = {name: push.gradients[name].astype(np.float32) for name in push.quantized_uploads}
        norm = np.sqrt(sum((gradient.astype(float) ** 2).sum() for gradient in gradients.values()))
        clip_factor = np.float64(max_norm / norm if max_norm < norm < np.inf else 1)
        for name, gradient in gradients.items():
            corrected = (gradient + self._residuals.get(name, 0) / clip_factor).astype(np.float32)
            parts = np.split(corrected, push.shard_starts)
            push.sent[name] = np.concatenate([quantize(part, push.upload) for part in parts])
            push.residuals[name] = ((corrected - push.sent[name]) * clip_factor).astype(np.float32)
        return any(name in self._residuals for name in push.quantized_uploads)

    def end_push(self, push, *, is_counted, is_unknown):
        if is_counted:
            self._residuals |= push.residuals
        elif is_unknown:
            self._residuals = {name: each for name, each in self._residuals.items() if name not in push.residuals}


class References:
    """The references of one session that replies have shown."""

    def __init__(self):
        self._references = {}

    def check_reply(self, name, push, actual, weights):
        """Each shard has its own blocks and references."""
        parts = zip(np.split(actual, push.shard_starts), np.split(weights, push.shard_starts), strict=True)
        for index, (actual_part, weights_part) in enumerate(parts):
            self._check_part((name, index), push.download, actual_part, weights_part)

    def _check_part(self, name, encoding, actual, weights):
        """`actual` must be the exact `weights`, a known reference plus its delta, or a reference at these weights."""
        assert actual.dtype == weights.dtype, name
        exact, values = weights.astype(np.float32), actual.astype(np.float32)
        known = self._references.setdefault((name, encoding), [])
        if weights.dtype == np.float32:
            candidates = itertools.chain(
                [exact],
                (reference for reference, target in known if np.array_equal(target, exact)),
                (reference + quantize(exact - reference, encoding) for reference, _ in reversed(known)),
            )
            assert any(np.array_equal(candidate, values) for candidate in candidates), name
        else:  # The reply is a rounded reference, so only its error can be bounded.
            max_change = max((abs(exact - reference).max() for reference, _ in known), default=0)
            assert abs(values - exact).max() <= 2 * max_change / MAX_LEVELS[encoding], name
        known.append((values, exact))
