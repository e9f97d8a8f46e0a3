"""The limits on the `metrics` of a push, which client and server both check."""

from collections.abc import Collection, Mapping
from typing import Any

from optstep.errors import InvalidArgument, quote
from optstep.options import validate_string

MAX_METRIC_COUNT, MAX_METRIC_NAME_LENGTH = 64, 128


def check_metric_count(names: Collection[str]) -> None:
    """Raise if one step cannot have all of `names`."""
    if len(names) > MAX_METRIC_COUNT:
        raise InvalidArgument(
            f"the step's metrics have {len(names):,} names, and the limit is {MAX_METRIC_COUNT} "
            "for all workers of a round together"
        )


def validate_metrics(metrics: Any) -> dict[str, float]:
    """Return `metrics` as floats by name. NaN and infinity are accepted, since a loss can diverge."""
    if not isinstance(metrics, Mapping):
        raise InvalidArgument(f"metrics must be a dict of numbers by name, not {metrics!r:.120}")
    check_metric_count(metrics)
    return {_validate_name(name): _validate_value(name, value) for name, value in metrics.items()}


def _validate_name(name: Any) -> str:
    if len(text := validate_string("a metric's name", name)) > MAX_METRIC_NAME_LENGTH:
        raise InvalidArgument(
            f"metric name {quote(text, 40)} has {len(text):,} characters, and the limit is {MAX_METRIC_NAME_LENGTH}"
        )
    return text


def _validate_value(name: str, value: Any) -> float:
    try:
        # `float` warns for a torch tensor that requires a gradient, as a loss does, and `item` does not.
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except TypeError, ValueError, OverflowError, RuntimeError:
        pass
    raise InvalidArgument(f"metric {quote(name)} must be one number, not {value!r:.120}")
