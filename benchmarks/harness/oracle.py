"""Expected results: an independent float64 implementation of each rule with its default options."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.harness.workloads import Array, Job, generate_values

LR, MOMENTUM = 0.01, 0.9
_SAMPLE_COUNT = 256

# With a constant gradient g, the update of most rules depends only on g and the step number t.
_UPDATES: dict[str, Callable[[Array, int], Array]] = {
    "Momentum": lambda g, t: LR * g * (1 - MOMENTUM**t) / (1 - MOMENTUM),
    "SGD": lambda g, t: LR * g,
    "Adam": lambda g, t: 1e-3 * g / (abs(g) + 1e-8),
    "AdamW": lambda g, t: 1e-3 * g / (abs(g) + 1e-8),
    "SparseAdam": lambda g, t: 1e-3 * g / (abs(g) + 1e-8 / (1 - 0.999**t) ** 0.5),
    "RMSprop": lambda g, t: LR * g / (abs(g) * (1 - 0.99**t) ** 0.5 + 1e-8),
    "Adagrad": lambda g, t: LR * g / (abs(g) * t**0.5 + 1e-10),
    "Yogi": lambda g, t: LR * g * (1 - 0.9**t) / (abs(g) * (0.01 * min(t, 100)) ** 0.5 + 1e-3),
    "Lion": lambda g, t: 1e-4 * np.sign(g),
    # With no regularization, FTRL is Adagrad from zero.
    "Ftrl": lambda g, t: 1e-3 * g / np.sqrt(0.1 + t * g * g),
}
RULES = tuple(_UPDATES)


class WrongResultError(AssertionError):
    """A target computed an incorrect result, so its measurements are invalid."""


def _iter_weights(rule: str, weights: Array, gradient: Array) -> Iterator[Array]:
    for t in itertools.count(1):
        yield weights
        if rule == "AdamW":
            weights = weights * (1 - 1e-3 * 0.01)
        if rule == "Ftrl" and t == 1:
            weights = weights * (1 - np.sqrt(0.1 / (0.1 + gradient**2)))
        weights = weights - _UPDATES[rule](gradient, t)


def compute_expected_weights(rule: str, weights: Array, gradient: Array, step_count: int) -> Array:
    """Return the weights after `step_count` steps with a constant gradient."""
    return next(itertools.islice(_iter_weights(rule, weights.astype(float), gradient.astype(float)), step_count, None))


def require(condition: object, message: str) -> None:
    if not condition:
        raise WrongResultError(message)


def assert_close(
    actual: Array, initial: Array, expected: Array, step_count: int, rounding_error: float = 0.0, drift: float = 0.0
) -> None:
    """Tolerate float32 rounding at each step, and a relative `rounding_error` in both input and output."""
    tolerance = (1e-6 + step_count * 2**-22 + 2 * rounding_error) * (abs(initial) + abs(expected) + 0.01) + drift
    mismatches = ~(abs(actual - expected) <= tolerance)
    require(
        not mismatches.any(),
        f"after {step_count} steps, expected {expected[mismatches][:3]}, got {actual[mismatches][:3]}",
    )


def check_parameters(
    tensors: Sequence[Any], job: Job, step_count: int, rounding_error: float = 0.0, absolute_error: float = 0.0
) -> None:
    """Raise unless `tensors` are the job's parameters after `step_count` steps on the workers' mean gradient."""
    require([tuple(tensor.shape) for tensor in tensors] == job.shapes, "the tensors have the wrong shapes")
    offsets = job.offsets
    indices = np.linspace(0, offsets[-1] - 1, _SAMPLE_COUNT).astype(int)
    tensor_indices = np.searchsorted(offsets, indices, "right") - 1
    actual = np.array(
        [float(tensors[i].reshape(-1)[index - offsets[i]]) for i, index in zip(tensor_indices, indices, strict=True)]
    )
    gradient = np.mean([generate_values(1 + rank, indices) for rank in range(job.worker_count)], axis=0, dtype=float)
    initial = generate_values(0, indices)
    # At step 100, Yogi's second moment reaches g². Rounding then makes it oscillate by 1%, and the update by 0.5%.
    drift = 0.0051 * LR * max(step_count - 100, 0) if job.rule == "Yogi" else 0.0
    assert_close(
        actual,
        initial,
        compute_expected_weights(job.rule, initial, gradient, step_count),
        step_count,
        rounding_error,
        drift + absolute_error,
    )
