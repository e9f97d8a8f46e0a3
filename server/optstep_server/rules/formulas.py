"""Each rule's arithmetic, written once, for one element.

An update function takes a weight `w`, its gradient `g`, three state values in the order of the rule's `SLOTS` (unused
ones are `a`, `b` and `c`), and coefficients `k`. It returns the new weight and the three new state values.

The coefficients are computed in Python from the rule's options and the tensor's step count `t`. Journals store them,
so their order and meaning are part of the storage format.

A literal number would turn float32 arithmetic into float64, so every constant is passed in `k`. See docs/rules.md.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from optstep import rules
from optstep_server.rules.jit.compiler import inlined

type UpdateResult = tuple[Any, Any, Any, Any]


@inlined
def update_identity(w: Any, g: Any, a: Any, b: Any, c: Any, k: Any) -> UpdateResult:
    return w, a, b, c


@inlined
def update_momentum(w: Any, g: Any, v: Any, b: Any, c: Any, k: Any) -> UpdateResult:
    lr, gamma, nesterov = k[:3]
    v = gamma * v + lr * g
    return w - (gamma * v + lr * g if nesterov else v), v, b, c


@inlined
def update_sgd(w: Any, g: Any, buffer: Any, b: Any, c: Any, k: Any) -> UpdateResult:
    lr, gamma, gradient_factor, nesterov, decay = k[:5]
    g = g + decay * w
    new_buffer = gamma * buffer + gradient_factor * g
    return w - lr * (g + gamma * new_buffer if nesterov else new_buffer), new_buffer if gamma else buffer, b, c


@inlined
def update_delayed_nesterov(w: Any, g: Any, buffer: Any, gradient_sum: Any, c: Any, k: Any) -> UpdateResult:
    lr, gamma, inverse_period, ends_period, zero = k[:5]
    gradient_sum = gradient_sum + g
    buffer = gamma * buffer + inverse_period * gradient_sum if ends_period else buffer
    w = w - lr * (inverse_period * g + (gamma * buffer if ends_period else zero))
    return w, buffer, zero if ends_period else gradient_sum, c


@inlined
def update_adam(w: Any, g: Any, m: Any, v: Any, max_v: Any, k: Any) -> UpdateResult:
    step_size, one_minus_beta1, beta2, one_minus_beta2, bias_correction, eps, decay, weight_factor, amsgrad = k[:9]
    g = g + decay * w
    m = m + one_minus_beta1 * (g - m)
    v = beta2 * v + one_minus_beta2 * g * g
    new_max_v = v if v > max_v else max_v
    w = weight_factor * w - step_size * m / (np.sqrt(new_max_v if amsgrad else v) * bias_correction + eps)
    return w, m, v, new_max_v if amsgrad else max_v


@inlined
def update_rmsprop(w: Any, g: Any, v: Any, buffer: Any, mean: Any, k: Any) -> UpdateResult:
    lr, alpha, one_minus_alpha, eps, decay, gamma, centered = k[:7]
    g = g + decay * w
    v = alpha * v + one_minus_alpha * g * g
    mean = mean + one_minus_alpha * (g - mean) if centered else mean
    new_buffer = gamma * buffer + g / (np.sqrt(v - centered * mean * mean) + eps)
    return w - lr * new_buffer, v, new_buffer if gamma else buffer, mean


@inlined
def update_adagrad(w: Any, g: Any, square_sum: Any, b: Any, c: Any, k: Any) -> UpdateResult:
    lr, eps, decay = k[:3]
    g = g + decay * w
    square_sum = square_sum + g * g
    return w - lr * g / (np.sqrt(square_sum) + eps), square_sum, b, c


@inlined
def update_yogi(w: Any, g: Any, m: Any, v: Any, c: Any, k: Any) -> UpdateResult:
    lr, beta1, one_minus_beta1, one_minus_beta2, eps = k[:5]
    m = beta1 * m + one_minus_beta1 * g
    v = v - one_minus_beta2 * (g * g) * np.sign(v - g * g)
    return w - lr * m / (np.sqrt(v) + eps), m, v, c


@inlined
def update_lion(w: Any, g: Any, m: Any, b: Any, c: Any, k: Any) -> UpdateResult:
    lr, beta1, one_minus_beta1, beta2, one_minus_beta2, decay = k[:6]
    return w - lr * (np.sign(beta1 * m + one_minus_beta1 * g) + decay * w), beta2 * m + one_minus_beta2 * g, b, c


@inlined
def update_ftrl(w: Any, g: Any, n: Any, z: Any, c: Any, k: Any) -> UpdateResult:
    inverse_lr, l1, damping = k[:3]
    square_sum = n + g * g
    linear = z + (g - (np.sqrt(square_sum) - np.sqrt(n)) * inverse_lr * w)
    excess = (l1 if linear > l1 else -l1 if linear < -l1 else linear) - linear
    new_w = excess / (np.sqrt(square_sum) * inverse_lr + damping) if excess else excess
    return new_w if inverse_lr else w, square_sum if inverse_lr else n, linear if inverse_lr else z, c


@inlined
def update_average(w: Any, g: Any, a: Any, b: Any, c: Any, k: Any) -> UpdateResult:
    return g, a, b, c


@inlined
def update_weighted_sum(w: Any, g: Any, a: Any, b: Any, c: Any, k: Any) -> UpdateResult:
    sum_factor, weight, max_gradient, infinity = k[:4]
    return sum_factor * w + weight * g if abs(g) <= max_gradient else infinity, a, b, c


@dataclass(frozen=True)
class WeightedSum:
    """The internal rule with which `GradientAccumulator` adds a push to its sums."""

    weight: float = 1.0

    # The square of a larger gradient can overflow float32 in the round's step, and that would fail every worker.
    MAX_GRADIENT: ClassVar = 1e18
    SLOTS: ClassVar[dict[str, str | None]] = {}
    slots: ClassVar[tuple[str, ...]] = ()


def _compute_sgd_coefficients(rule: rules.SGD, t: int) -> tuple[float, ...]:
    gradient_factor = 1 - rule.dampening if t > 1 and rule.momentum else 1
    return rule.lr, rule.momentum, gradient_factor, rule.nesterov, rule.weight_decay


def _compute_adam_coefficients(rule: rules.Adam | rules.AdamW, t: int) -> tuple[float, ...]:
    beta1, beta2 = rule.betas
    bias1, bias2 = (1 - beta1**t, 1 - beta2**t) if getattr(rule, "bias_correction", True) else (1, 1)
    decoupled = getattr(rule, "decoupled_weight_decay", True)
    decay, weight_factor = (0, 1 - rule.lr * rule.weight_decay) if decoupled else (rule.weight_decay, 1)
    step_size, bias_correction = rule.lr / bias1, 1 / math.sqrt(bias2)
    return step_size, 1 - beta1, beta2, 1 - beta2, bias_correction, rule.eps, decay, weight_factor, rule.amsgrad


def _compute_sparse_adam_coefficients(rule: rules.SparseAdam, t: int) -> tuple[float, ...]:
    beta1, beta2 = rule.betas
    return rule.lr * math.sqrt(1 - beta2**t) / (1 - beta1**t), 1 - beta1, beta2, 1 - beta2, 1, rule.eps, 0, 1, False


def _compute_ftrl_coefficients(rule: rules.Ftrl, _: int) -> tuple[float, ...]:
    inverse_lr = 1 / rule.lr if rule.lr else 0
    return inverse_lr, rule.l1, rule.beta * inverse_lr + 2 * rule.l2


class Formula(NamedTuple):
    """A rule's update function, and the function that computes its `k` from the rule and the step count."""

    update: Callable[..., UpdateResult]
    compute_coefficients: Callable[[Any, int], tuple[float, ...]]


FORMULAS: dict[type, Formula] = {
    rules.Momentum: Formula(update_momentum, lambda r, t: (r.lr, r.momentum, r.nesterov)),
    rules.SGD: Formula(update_sgd, _compute_sgd_coefficients),
    rules.DelayedNesterov: Formula(
        update_delayed_nesterov, lambda r, t: (r.lr, r.momentum, 1 / r.period, t % r.period == 0, 0)
    ),
    rules.Adam: Formula(update_adam, _compute_adam_coefficients),
    rules.AdamW: Formula(update_adam, _compute_adam_coefficients),
    rules.SparseAdam: Formula(update_adam, _compute_sparse_adam_coefficients),
    rules.RMSprop: Formula(
        update_rmsprop, lambda r, t: (r.lr, r.alpha, 1 - r.alpha, r.eps, r.weight_decay, r.momentum, r.centered)
    ),
    rules.Adagrad: Formula(update_adagrad, lambda r, t: (r.lr / (1 + (t - 1) * r.lr_decay), r.eps, r.weight_decay)),
    rules.Yogi: Formula(update_yogi, lambda r, t: (r.lr, r.betas[0], 1 - r.betas[0], 1 - r.betas[1], r.eps)),
    rules.Lion: Formula(
        update_lion, lambda r, t: (r.lr, r.betas[0], 1 - r.betas[0], r.betas[1], 1 - r.betas[1], r.weight_decay)
    ),
    rules.Ftrl: Formula(update_ftrl, _compute_ftrl_coefficients),
    rules.Average: Formula(update_average, lambda r, t: ()),
    WeightedSum: Formula(update_weighted_sum, lambda r, t: (t > 1, r.weight, r.MAX_GRADIENT, math.inf)),
}

COEFFICIENT_COUNT = 10  # The gradient's scale factor, then up to nine values of `k`.


def compute_coefficients(rule: Any, step_count: int, scale: float) -> tuple[float, ...]:
    """Return the coefficient row for a tensor's step number `step_count`, with its gradient multiplied by `scale`."""
    if isinstance(rule, rules.Average):
        scale = 1.0
    coefficients = FORMULAS[type(rule)].compute_coefficients(rule, step_count)
    row = (-scale if getattr(rule, "maximize", False) else scale, *coefficients)
    assert len(row) <= COEFFICIENT_COUNT, f"{type(rule).__name__} has too many coefficients"
    return row + (0.0,) * (COEFFICIENT_COUNT - len(row))
