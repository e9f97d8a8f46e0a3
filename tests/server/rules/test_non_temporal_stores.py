"""Large steps use non-temporal stores. A server that uses them for every step must give bitwise equal results."""

import sys

import ml_dtypes
import numpy as np
import pytest

import optstep
from optstep import Group, Rows
from tests.support.servers import ServerProcess

NON_TEMPORAL_SERVER = """
from optstep_server.cli import main
from optstep_server.engine import dense_update
assert dense_update.MAX_CACHED_ELEMENTS
dense_update.MAX_CACHED_ELEMENTS = 0
main()
"""
pytestmark = pytest.mark.slow

DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
RULES = [
    optstep.Momentum(),
    optstep.SGD(0.1),
    optstep.Adam(amsgrad=True),
    optstep.AdamW(),
    optstep.RMSprop(centered=True),
    optstep.Adagrad(initial_accumulator_value=0.1),
    optstep.Yogi(),
    optstep.Lion(),
    optstep.DelayedNesterov(period=2),
    optstep.Ftrl(),
    optstep.Average(),
]
AGGREGATIONS = [None, optstep.Sync(1), optstep.Buffered(2), optstep.Async()]


@pytest.fixture(scope="module")
def non_temporal_client():
    with (
        ServerProcess(command=[sys.executable, "-c", NON_TEMPORAL_SERVER]) as server,
        server.connect(timeout=20) as client,
    ):
        yield client


def to_bytes(value):
    """Replace each array in a nested result by its dtype, shape and bytes."""
    if isinstance(value, Rows):
        return to_bytes([value.indices, value.values])
    if isinstance(value, dict):
        return {key: to_bytes(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_bytes(item) for item in value]
    return None if value is None else ((array := np.asarray(value)).dtype, array.shape, array.tobytes())


def run_operations(client, session_id, seed):
    random = np.random.default_rng(seed)
    sizes = random.choice([0, 1, 3, 16, 33, 512, 1000, 1537, 4096], 6).tolist() + [300_007] * (seed % 5 == 0)
    specs = {f"t{i}": (size, DTYPES[random.integers(4)]) for i, size in enumerate(sizes)}
    groups = [Group([name], RULES[random.integers(len(RULES))]) for name in specs]

    def generate_tensors():
        return {name: random.normal(size=size).astype(dtype) for name, (size, dtype) in specs.items()}

    session = client.create_session(
        session_id,
        {"mask": np.ones(77, bool), **generate_tensors(), "table": np.ones((99, 5), np.float32)},
        [*groups, Group(["table"], optstep.Adagrad()), Group(["mask"], None)],
        aggregation=AGGREGATIONS[seed % 4],
        durable=False,
    )
    results = [session.step(generate_tensors()), session.step(generate_tensors(), stored={"mask": np.zeros(77, bool)})]
    results += [session.step(generate_tensors(), upload="bfloat16", download="bfloat16")]
    results += [session.step(generate_tensors() | {"table": Rows([7, 2, 7], np.ones((3, 5)))}), session.checkpoint()]
    session.assign(generate_tensors(), results[-1][1])
    results += [
        session.step(generate_tensors(), clip_norm=1),
        session.step(generate_tensors(), clip_norm=1),
        session.checkpoint(),
    ]
    session.delete()
    results += [client.momentum_step(generate_tensors(), generate_tensors(), session_id=session_id) for _ in range(2)]
    client.delete_session(session_id)
    return to_bytes([*results, client.momentum_step(generate_tensors(), generate_tensors())])


@pytest.mark.parametrize("seed", range(40))
def test_non_temporal_stores_in_any_operation_match_normal_stores(client, non_temporal_client, session_id, seed):
    assert run_operations(non_temporal_client, session_id, seed) == run_operations(client, session_id, seed)
