"""A model-based test: a seeded sequence of actions runs on a real server and on a NumPy model, which must agree.

    dimensions.py   the features that are crossed, and the coverage that the test requires
    reference.py    the expected behavior of a session, with no I/O
    quantization.py the expected residuals and references of int8 and int4
    transports.py   the ways to send a push
    hosts.py        the ways to run the server and to crash it
    machine.py      the actions, and the invariants that are checked after each
    sharded.py      the same on a server set, with kills during atomic commit
    memory.py       the checks for leaked memory

To add a feature, list its values in `dimensions.py`, choose one in `machine.py`, and model its effect in
`reference.py`. The coverage test then fails until each value has occurred with each value of every other dimension.
To add a transport, add a worker class to `TRANSPORTS`. To add a crash kind, add a function to a host's `CRASH_KINDS`.
The coverage test requires both from then on.
"""

import pytest

pytest.register_assert_rewrite(
    *(
        f"{__name__}.{name}"
        for name in ("hosts", "machine", "memory", "quantization", "reference", "sharded", "transports")
    )
)
