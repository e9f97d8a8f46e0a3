"""The features that the state machine crosses, and which combinations of them must occur."""

import itertools
from collections import Counter

import numpy as np
from ml_dtypes import bfloat16

import optstep
from tests.stress.state_machine.hosts import ProcessHost, ThreadHost
from tests.stress.state_machine.transports import TRANSPORTS

AGGREGATIONS = {
    "none": None,
    "async": optstep.Async(max_staleness=2, staleness_exponent=0.5),
    "sync": optstep.Sync(3),
    # Each push is checked before the next is sent, so every round closes on its grace timer, with two pushes.
    "quorum": optstep.Sync(3, quorum=2, grace=0.001),
    # No worker expires, however far the clock advances. One that leaves takes the same path.
    "elastic": optstep.Elastic(min_workers=2, heartbeat_timeout=1e12, max_staleness=2),
    "buffered": optstep.Buffered(3, max_staleness=2, staleness_exponent=0.5),
}
DTYPES = {"float32": np.float32, "float64": np.float64, "float16": np.float16, "bfloat16": bfloat16}
# A large tensor takes several chunks over TCP, and shared memory over a Unix socket.
SHAPES = {"small": (4, 2), "large": (1100, 250)}
# The main tensor is always large enough to be quantized.
MAIN_SHAPES = SHAPES | {"small": (41, 100)}

# Each scenario fixes one value of each of these.
SCENARIO_DIMENSIONS = {"aggregation": list(AGGREGATIONS), "listener": ["tcp", "unix"], "size": list(SHAPES)}
# A server process restarts slowly, so it runs each aggregation once, with this listener and size.
PROCESS_SCENARIOS = {
    "none": ("tcp", "large"),
    "async": ("unix", "large"),
    "sync": ("tcp", "small"),
    "quorum": ("unix", "small"),
    "elastic": ("unix", "small"),
    "buffered": ("tcp", "small"),
}
# Each push chooses one value of each of these.
PUSH_DIMENSIONS = {
    "transport": list(TRANSPORTS),
    "gradients": ["all", "subset", "sparse"],
    "upload": [None, "bfloat16", "int4"],
    "download": [None, "bfloat16", "int8"],
    "lr": [None, 0.02],
    "clip_norm": [None, 2.0],
    "weight": [1, 3],
    "stored": [False, True],
    "metrics": [False, True],
}
# The tensors of a push determine these.
TENSOR_DIMENSIONS = {"dtype": list(DTYPES)}

INVALID_PUSHES = ["nan", "shape", "name", "row", "version"]
CONCURRENT_ACTIONS = ["push", "assign", "regroup", "restore", "configure"]

_COMMON_EVENTS = [
    *(f"refused: {defect}" for defect in INVALID_PUSHES),
    *(f"{action} during an upload" for action in CONCURRENT_ACTIONS),
    "superseded",
    "error feedback",
    "quantized delta",
    "retry",
    "retry after a restart",
    "cancelled upload",
    "session clip_norm",
    "clip_push_norm",
    "configure",
    "added tensor",
    "changed rule",
    "restore",
    "import",
    "weights-only restore",
    "expired",
    "server checkpoint",
    "lost journal",
    "restored backup",
    "restart from a delta",
    *ThreadHost.CRASH_KINDS,
    *(f"{kind} during a push" for kind in ProcessHost.CRASH_KINDS),
]
_ROUND_EVENTS = [
    "OPTIONS_DISAGREE",
    *(f"{event} in an open round" for event in ("assign", "restore", "import", "crash", "configure")),
]
# The events that must occur under each aggregation.
REQUIRED_EVENTS = {
    "none": [*_COMMON_EVENTS, "early reply"],
    "async": [*_COMMON_EVENTS, "early reply", "stale", "TOO_STALE"],
    "sync": [*_COMMON_EVENTS, *_ROUND_EVENTS, "ttl exceeded while waiting"],
    "quorum": [*_COMMON_EVENTS, *_ROUND_EVENTS],
    "elastic": [*_COMMON_EVENTS, *_ROUND_EVENTS, "stale", "round closed by a departure"],
    "buffered": [*_COMMON_EVENTS, *_ROUND_EVENTS, "stale", "TOO_STALE", "ROUND_OPEN", "CHECKPOINT_MISMATCH"],
}
_IMPOSSIBLE_PAIRS = {
    frozenset({("transport", name), feature})
    for name, worker_class in TRANSPORTS.items()
    for feature in worker_class.UNSUPPORTED_FEATURES
}


def _get_pairs(features):
    return [frozenset(pair) for pair in itertools.combinations(features, 2) if pair[0][0] != pair[1][0]]


class Coverage(Counter):
    """How often each pair of features has occurred. A feature is a tuple (dimension, value)."""

    def record(self, features):
        self.update(_get_pairs(features))

    def find_missing_pairs(self):
        dimensions = SCENARIO_DIMENSIONS | PUSH_DIMENSIONS | TENSOR_DIMENSIONS
        required = _get_pairs([(name, value) for name, values in dimensions.items() for value in values])
        for aggregation, events in REQUIRED_EVENTS.items():
            required += [frozenset({("aggregation", aggregation), ("event", event)}) for event in events]
        return [dict(pair) for pair in required if not self[pair] and pair not in _IMPOSSIBLE_PAIRS]
