"""A series of numbers as one line of text."""

import math
from collections.abc import Sequence

UNICODE_LEVELS, ASCII_LEVELS = "▁▂▃▄▅▆▇█", "_.-=*#"


def format_sparkline(values: Sequence[float], levels: str = UNICODE_LEVELS) -> str:
    """Return one character per value, scaled to the range of the finite values. NaN and infinity are "!"."""
    # Halving keeps the difference between any two values finite.
    halves = [value / 2 for value in values]
    finite_halves = list(filter(math.isfinite, halves))
    minimum = min(finite_halves, default=0)
    span = (max(finite_halves, default=0) - minimum) or 1
    return "".join(
        levels[round((half - minimum) / span * (len(levels) - 1))] if math.isfinite(half) else "!" for half in halves
    )
