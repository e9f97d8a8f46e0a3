"""Minimizing the quadratic ½(w₁² + κ·w₂²) from (1, 1), with every step applied by a server."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from optstep.client import Client
from optstep.rules import SGD, Momentum
from optstep.tensors.layout import Array

KAPPAS = (10, 100, 1000)
START = (1.0, 1.0)
TOLERANCE = 1e-6

# Each method's optimal hyperparameters for curvatures from 1 to κ.
METHODS: dict[str, Callable[[float], SGD | Momentum]] = {
    "plain descent": lambda kappa: SGD(2 / (1 + kappa)),
    "heavy ball": lambda kappa: Momentum.for_curvature(1, kappa),
    "Nesterov": lambda kappa: Momentum.for_curvature(1, kappa, nesterov=True),
}

type Paths = Mapping[str, Mapping[int, Array]]  # By method, then by κ.


def run_descent(client: Client, rule: SGD | Momentum, kappa: float) -> Array:
    """Return the iterates, until the distance to the minimum is at most TOLERANCE times the initial distance."""
    path = [np.array(START)]
    session = client.create_session("quadratic", path[0], rule, durable=False)
    while np.hypot(*path[-1]) > TOLERANCE * np.hypot(*START):
        path.append(session.step(path[-1] * (1, kappa)))
    session.delete()
    return np.array(path)


def count_steps(paths: Mapping[int, Array]) -> list[int]:
    return [len(paths[kappa]) - 1 for kappa in KAPPAS]


def fit_exponent(step_counts: Sequence[int]) -> float:
    """Return the exponent p in `step_counts` ∝ κ^p: the slope on log-log axes."""
    return float(np.polyfit(np.log(KAPPAS), np.log(step_counts), 1)[0])
