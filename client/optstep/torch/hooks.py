"""The adapter's dependencies on how torch calls an optimizer."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from optstep.errors import Error

_DISABLED = "_stepped_remotely"


def exclude_from_compilation[F: Callable[..., Any]](function: F) -> F:
    """Keep `torch.compile` from tracing into the client. It would unwrap a function that it is given directly."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return,no-untyped-call]


def refuse_copy() -> NoReturn:
    raise TypeError("this optimizer's state is on the server, so it cannot be copied or pickled; use state_dict()")


def disable_local_use(optimizer: Optimizer) -> None:
    """Make this optimizer refuse to step or be copied. Another optimizer that shares its hooks can still step."""
    vars(optimizer).update({_DISABLED: True, "__getstate__": refuse_copy})
    optimizer.register_step_pre_hook(_refuse_step)


def _refuse_step(optimizer: Optimizer, *_: object) -> None:
    if _DISABLED in vars(optimizer):
        raise Error("this optimizer's state is on the server; step the RemoteOptimizer that wraps it", "WRAPPED")


def is_read_by_grad_scaler() -> bool:
    """Return whether the property that calls this function is being read by torch's `GradScaler`.

    `GradScaler` reads `_step_supports_amp_scaling` to decide whether to call `step` after an overflow. Lightning reads
    the same attribute to decide whether it may unscale and clip gradients itself, which it always may.
    """
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith("torch."))
