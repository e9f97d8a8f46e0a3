"""Sparse rows, and initializers for tensors that the server fills."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from optstep.errors import InvalidArgument, quote
from optstep.options import Options, Validator, make_integer_validator, validate_non_negative, validate_number
from optstep.tensors.layout import (
    FLOATS,
    Dtype,
    Shape,
)


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a tensor: `values[i]` belongs to row `indices[i]`.

    As a gradient, repeated rows are summed, and only the named rows and their state change. The step then returns
    `Rows` with the same indices and the new values.

    Args:
        indices: Integer indices into the tensor's first axis, of any shape.
        values: The rows, of shape `indices.shape + tensor.shape[1:]`.
    """

    indices: Any
    values: Any


def _validate_shape(name: str, value: Any) -> Shape:
    return tuple(make_integer_validator(0)(name, size) for size in (value if np.iterable(value) else [value]))


def _validate_float_dtype(name: str, value: Any) -> Dtype:
    try:
        return FLOATS[FLOATS.index(np.dtype(value))]
    except TypeError, ValueError:
        raise InvalidArgument(f"{name} must be float64, float32, float16 or bfloat16, not {quote(value)}") from None


@dataclass(frozen=True)
class Initializer(Options):
    """A parameter that the server generates, so that it never has to fit in the client's memory.

    Args:
        shape: The tensor's shape.
        seed: The seed of the random sequence.
        dtype: float64, float32, float16 or bfloat16.
        skip: How many values at the start of the sequence to skip.
    """

    shape: Shape
    _: KW_ONLY
    seed: int = 0
    dtype: DTypeLike = np.float32
    skip: int = 0

    CHECKS: ClassVar[Mapping[str, Validator]] = {
        **dict.fromkeys(("mean", "low", "high"), validate_number),
        "std": validate_non_negative,
        "shape": _validate_shape,
        "seed": make_integer_validator(0, 2**64),
        "skip": make_integer_validator(0),
        "dtype": _validate_float_dtype,
    }


@dataclass(frozen=True, kw_only=True)
class Normal(Initializer):
    """A parameter that the server fills with normally distributed values.

    Args:
        shape: The tensor's shape.
        seed: The seed of the random sequence.
        dtype: float64, float32, float16 or bfloat16.
        skip: How many values at the start of the sequence to skip.
        mean: The mean.
        std: The standard deviation. 0 fills the tensor with `mean`.
    """

    mean: float = 0.0
    std: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Uniform(Initializer):
    """A parameter that the server fills with uniformly distributed values.

    Args:
        shape: The tensor's shape.
        seed: The seed of the random sequence.
        dtype: float64, float32, float16 or bfloat16.
        skip: How many values at the start of the sequence to skip.
        low: The lower bound.
        high: The upper bound.
    """

    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise InvalidArgument(f"low ({self.low}) must not be above high ({self.high})")
