"""Update rules: their options, and the state that each keeps. The server implements the arithmetic."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from optstep.errors import InvalidArgument
from optstep.options import (
    Options,
    Validator,
    make_integer_validator,
    validate_bool,
    validate_decay_rate,
    validate_fraction,
    validate_non_negative,
    validate_positive,
)


def _validate_betas(name: str, value: Any) -> tuple[float, float]:
    try:
        first, second = value
    except TypeError, ValueError:
        raise InvalidArgument(f"{name} must be a pair of numbers, not {value!r:.120}") from None
    return validate_decay_rate(f"{name}[0]", first), validate_decay_rate(f"{name}[1]", second)


@dataclass(frozen=True)
class Rule(Options):
    """Base class of the rules. In their equations, θ is a parameter, g its gradient and t its step count."""

    CHECKS: ClassVar[Mapping[str, Validator]] = {
        **dict.fromkeys(("lr", "lr_decay", "eps", "weight_decay", "l1", "l2", "beta"), validate_non_negative),
        **dict.fromkeys(("nesterov", "maximize", "amsgrad", "centered"), validate_bool),
        **dict.fromkeys(("decoupled_weight_decay", "bias_correction"), validate_bool),
        "initial_accumulator_value": validate_non_negative,
        "momentum": validate_decay_rate,
        "dampening": validate_fraction,
        "alpha": validate_fraction,
        "betas": _validate_betas,
        "period": make_integer_validator(1),
    }
    # Each kind of state that the rule can keep, and the option that enables it (None: always kept).
    SLOTS: ClassVar[Mapping[str, str | None]] = {}

    @property
    def slots(self) -> tuple[str, ...]:
        """The state that the rule keeps for each tensor, with these options."""
        return tuple(slot for slot, option in self.SLOTS.items() if option is None or getattr(self, option))


@dataclass(frozen=True)
class Momentum(Rule):
    """Classical momentum (Polyak, 1964), as Keras's `SGD` computes it.

        v = momentum·v + lr·g
        θ = θ − v                       or, with `nesterov`,  θ = θ − (momentum·v + lr·g)

    The learning rate is inside the velocity, so this differs from `SGD` once lr changes. With `nesterov`, θ is the
    look-ahead point, where the next gradient is to be taken.

    Args:
        lr: The learning rate.
        momentum: The momentum factor, in [0, 1).
        nesterov: Uses Nesterov momentum.
    """

    lr: float = 0.01
    _: KW_ONLY
    momentum: float = 0.9
    nesterov: bool = False

    SLOTS: ClassVar = {"velocity": None}

    @classmethod
    def for_curvature(cls, smallest: float, largest: float, nesterov: bool = False) -> Momentum:
        """Return the rule that converges fastest on a quadratic with Hessian eigenvalues in [smallest, largest].

        Its step count is proportional to √κ, where κ = largest / smallest. That of plain descent is proportional to κ.

        Args:
            smallest: The smallest eigenvalue, above 0.
            largest: The largest eigenvalue.
            nesterov: Tunes Nesterov momentum instead of classical momentum.
        """
        smallest, largest = validate_positive("smallest", smallest), validate_positive("largest", largest)
        if smallest > largest:
            raise InvalidArgument(f"smallest ({smallest}) must not be above largest ({largest})")
        if nesterov:
            root = math.sqrt(3 * largest / smallest + 1)
            return cls(4 / (3 * largest + smallest), momentum=(root - 2) / (root + 2), nesterov=True)
        low, high = math.sqrt(smallest), math.sqrt(largest)
        return cls(4 / (high + low) ** 2, momentum=((high - low) / (high + low)) ** 2)


@dataclass(frozen=True)
class SGD(Rule):
    """`torch.optim.SGD`. Plain gradient descent by default.

    g = g + weight_decay·θ
    b = momentum·b + (1 − dampening)·g      (b = g on the first step)
    θ = θ − lr·b                            or, with `nesterov`,  θ = θ − lr·(g + momentum·b)

    Args:
        lr: The learning rate.
        momentum: The momentum factor, in [0, 1).
        dampening: The fraction of each gradient that is left out of the momentum buffer.
        nesterov: Uses Nesterov momentum.
        weight_decay: The weight decay coefficient.
        maximize: Negates the gradients, to maximize the objective.
    """

    lr: float = 0.01
    _: KW_ONLY
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    maximize: bool = False

    SLOTS: ClassVar = {"momentum_buffer": "momentum"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.dampening or not self.momentum):
            raise InvalidArgument("nesterov needs momentum above 0 and no dampening")


@dataclass(frozen=True)
class DelayedNesterov(Rule):
    """Nesterov momentum for asynchronous workers (Liu et al., 2024), which is applied once in every `period` steps.

    a = a + g
    θ = θ − lr·g / period
    if t is a multiple of period:  b = momentum·b + a / period;  θ = θ − lr·momentum·b;  a = 0

    So `period` steps add up to one step of `SGD(nesterov=True)` on the mean of their gradients.

    Args:
        lr: The learning rate.
        momentum: The momentum factor, in [0, 1).
        period: The number of steps between momentum updates. Set it to the number of workers.
    """

    lr: float = 0.7
    _: KW_ONLY
    momentum: float = 0.9
    period: int = 4

    SLOTS: ClassVar = {"momentum_buffer": None, "gradient_sum": None}


@dataclass(frozen=True)
class Adam(Rule):
    """`torch.optim.Adam` (Kingma and Ba, 2015). `bias_correction=False` drops the two (1 − βᵗ), as FedAdam does.

    g = g + weight_decay·θ
    m = β₁·m + (1 − β₁)·g
    v = β₂·v + (1 − β₂)·g²                  (`amsgrad` divides by the largest v so far)
    θ = θ − lr / (1 − β₁ᵗ) · m / (√(v / (1 − β₂ᵗ)) + eps)

    Args:
        lr: The learning rate.
        betas: The decay rates (β₁, β₂), each in [0, 1).
        eps: Added to the denominator for numerical stability.
        weight_decay: The weight decay coefficient.
        amsgrad: Divides by the largest second moment so far (Reddi et al., 2018).
        maximize: Negates the gradients, to maximize the objective.
        decoupled_weight_decay: Applies `weight_decay` to θ directly, as `AdamW` does.
        bias_correction: Divides the moments by (1 − βᵗ).
    """

    lr: float = 0.001
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    maximize: bool = False
    decoupled_weight_decay: bool = False
    bias_correction: bool = True

    SLOTS: ClassVar = {"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": "amsgrad"}


@dataclass(frozen=True)
class AdamW(Rule):
    """`torch.optim.AdamW` (Loshchilov and Hutter, 2019): θ = (1 − lr·weight_decay)·θ, then `Adam` with no decay.

    Args:
        lr: The learning rate.
        betas: The decay rates (β₁, β₂), each in [0, 1).
        eps: Added to the denominator for numerical stability.
        weight_decay: The weight decay coefficient.
        amsgrad: Divides by the largest second moment so far (Reddi et al., 2018).
        maximize: Negates the gradients, to maximize the objective.
    """

    lr: float = 0.001
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    amsgrad: bool = False
    maximize: bool = False

    SLOTS: ClassVar = Adam.SLOTS


@dataclass(frozen=True)
class SparseAdam(Rule):
    """`torch.optim.SparseAdam`. It has `Adam`'s moments, but adds eps before the bias correction.

    θ = θ − lr·√(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + eps)

    Args:
        lr: The learning rate.
        betas: The decay rates (β₁, β₂), each in [0, 1).
        eps: Added to the denominator for numerical stability.
        maximize: Negates the gradients, to maximize the objective.
    """

    lr: float = 0.001
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    maximize: bool = False

    SLOTS: ClassVar = {"exp_avg": None, "exp_avg_sq": None}


@dataclass(frozen=True)
class RMSprop(Rule):
    """`torch.optim.RMSprop`.

    g = g + weight_decay·θ
    v = alpha·v + (1 − alpha)·g²
    a = alpha·a + (1 − alpha)·g             (a = 0 unless `centered`)
    b = momentum·b + g / (√(v − a²) + eps)
    θ = θ − lr·b

    Args:
        lr: The learning rate.
        alpha: The decay rate of the moving averages, in [0, 1].
        eps: Added to the denominator for numerical stability.
        weight_decay: The weight decay coefficient.
        momentum: The momentum factor, in [0, 1).
        centered: Normalizes by the gradient's variance instead of its second moment.
        maximize: Negates the gradients, to maximize the objective.
    """

    lr: float = 0.01
    _: KW_ONLY
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    maximize: bool = False

    SLOTS: ClassVar = {"square_avg": None, "momentum_buffer": "momentum", "grad_avg": "centered"}


@dataclass(frozen=True)
class Adagrad(Rule):
    """`torch.optim.Adagrad` (Duchi, Hazan and Singer, 2011).

    g = g + weight_decay·θ
    s = s + g²
    θ = θ − lr / (1 + (t − 1)·lr_decay) · g / (√s + eps)

    Args:
        lr: The learning rate.
        lr_decay: The rate at which the learning rate decays with the step count.
        weight_decay: The weight decay coefficient.
        initial_accumulator_value: The initial value of the sum of squared gradients.
        eps: Added to the denominator for numerical stability.
        maximize: Negates the gradients, to maximize the objective.
    """

    lr: float = 0.01
    _: KW_ONLY
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    maximize: bool = False

    SLOTS: ClassVar = {"sum": None}


@dataclass(frozen=True)
class Yogi(Rule):
    """Flower's `FedYogi` (Reddi et al., 2021). Unlike `optax.yogi`, it starts at zero and has no bias correction.

    m = β₁·m + (1 − β₁)·g
    v = v − (1 − β₂)·g²·sign(v − g²)
    θ = θ − lr·m / (√v + eps)

    Args:
        lr: The learning rate.
        betas: The decay rates (β₁, β₂), each in [0, 1).
        eps: Added to the denominator for numerical stability.
    """

    lr: float = 0.01
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-3

    SLOTS: ClassVar = {"exp_avg": None, "exp_avg_sq": None}


@dataclass(frozen=True)
class Lion(Rule):
    """`optax.lion` (Chen et al., 2023), but with no weight decay by default.

    θ = θ − lr·(sign(β₁·m + (1 − β₁)·g) + weight_decay·θ)
    m = β₂·m + (1 − β₂)·g

    Args:
        lr: The learning rate.
        betas: The decay rates (β₁, β₂), each in [0, 1).
        weight_decay: The weight decay coefficient.
    """

    lr: float = 1e-4
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0

    SLOTS: ClassVar = {"exp_avg": None}


@dataclass(frozen=True)
class Ftrl(Rule):
    """Keras's `Ftrl` (McMahan et al., 2013). The equations divide by lr, so at lr = 0 a step changes nothing.

    n' = n + g²
    z = z + g − (√n' − √n) / lr · θ
    θ = (clip(z, −l1, l1) − z) / ((√n' + beta) / lr + 2·l2)

    Args:
        lr: The learning rate.
        l1: The strength of L1 regularization.
        l2: The strength of L2 regularization.
        beta: Added to √n' in the per-element learning rate.
        initial_accumulator_value: The initial value of the sum of squared gradients.
    """

    lr: float = 0.001
    _: KW_ONLY
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1

    SLOTS: ClassVar = {"accumulator": None, "linear": None}


@dataclass(frozen=True)
class Average(Rule):
    """For statistics, such as batch norm's, that workers share but do not optimize.

    Send the tensor's value in place of a gradient. It becomes the weighted mean of the values sent in the round.
    Learning rates, clipping and staleness do not apply.
    """
