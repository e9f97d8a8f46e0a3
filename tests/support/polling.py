"""Waiting for a condition that another thread or process makes true."""

import time


def wait_until(condition, timeout=120):
    """Return the first true result of `condition()`."""
    deadline, interval = time.monotonic() + timeout, 0.001
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(interval := min(2 * interval, 0.02))
    return result


def wait_for_transport(client, transport):
    """Make small calls until one uses `transport`. On a loaded machine, the first can precede the direct connection."""
    wait_until(lambda: client.gradient_step(1.0, 1.0, 0.5) and client.transport == transport, timeout=30)
