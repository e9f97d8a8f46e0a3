"""Ctrl-C at a chosen point of a call."""

import itertools
import sys


def interrupt_at(call, point):
    """Raise KeyboardInterrupt at signal check number `point` of `call`, and return whether it was reached.

    Python checks for signals when a function starts, and when a built-in returns.
    """
    points = itertools.count()

    def interrupt(_frame, event, _argument):
        if event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return next(points) > point
