"""Frozen dataclasses of options, which validate and normalize their own fields."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, cast

import numpy as np

from optstep.errors import InvalidArgument, quote

type Validator = Callable[[str, Any], Any]


def validate_number(name: str, value: Any) -> float:
    """Return `value` as a finite float. NumPy, JAX and torch scalars are accepted, because schedules return them."""
    if type(value) is not float:
        try:
            if isinstance(value, str | bytes | bool):
                raise TypeError
            value = float(value)
        except TypeError, ValueError, OverflowError:
            raise InvalidArgument(f"{name} must be a number, not {None if value is None else quote(value)}") from None
    if not math.isfinite(value):
        raise InvalidArgument(f"{name} must be finite, not {value}")
    return float(value)


def make_range_validator(requirement: str, predicate: Callable[[float], bool]) -> Validator:
    def validate(name: str, value: Any) -> float:
        if not predicate(number := validate_number(name, value)):
            raise InvalidArgument(f"{name} must be {requirement}, not {number}")
        return number

    return validate


validate_non_negative = make_range_validator("at least 0", lambda value: value >= 0)
validate_positive = make_range_validator("above 0", lambda value: value > 0)
validate_decay_rate = make_range_validator("in [0, 1)", lambda value: 0 <= value < 1)
validate_fraction = make_range_validator("in [0, 1]", lambda value: 0 <= value <= 1)


def make_integer_validator(minimum: int, exclusive_maximum: int = 2**63) -> Validator:
    def validate(name: str, value: Any) -> int:
        is_integer = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
        if not is_integer or not minimum <= int(value) < exclusive_maximum:
            raise InvalidArgument(
                f"{name} must be a whole number from {minimum} to {exclusive_maximum - 1}, not {value!r}"
            )
        return int(value)

    return validate


def optional(validate: Validator) -> Validator:
    """Return a validator that also accepts None."""
    return lambda name, value: None if value is None else validate(name, value)


def validate_bool(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise InvalidArgument(f"{name} must be True or False, not {quote(value)}")
    return bool(value)


def validate_string(name: str, value: Any) -> str:
    """Return `value` if it is a non-empty string that can be encoded as UTF-8."""
    try:
        if value.encode():
            return str(value)
    except AttributeError, UnicodeError:
        pass
    raise InvalidArgument(f"{name} must be non-empty Unicode text, not {value!a:.120}")


@dataclasses.dataclass(frozen=True)
class Options:
    """Base class of dataclasses that validate each field with the entry of the same name in `CHECKS`."""

    CHECKS: ClassVar[Mapping[str, Validator]] = {}
    KINDS: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        Options.KINDS.setdefault(cls.__name__, cls)

    def __post_init__(self) -> None:
        values = self.__dict__
        for name, value in values.items():
            values[name] = self.CHECKS[name](name, value)

    def to_json(self) -> dict[str, Any]:
        """Return a JSON-serializable dict of the fields, with the class name under "kind"."""
        return {"kind": type(self).__name__, **self.__dict__}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """Return the instance of a subclass that `to_json` serialized as `values`."""
        fields = dict(values)
        name = fields.pop("kind")
        if not issubclass(subclass := cls.KINDS.get(name, object), cls):
            raise InvalidArgument(f"there is no {cls.__name__.lower()} called {quote(name)}")
        try:
            return cast(Self, subclass(**fields))
        except TypeError as error:
            raise InvalidArgument(str(error)) from None
