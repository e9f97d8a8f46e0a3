"""int8 and int4 on a sharded session, where each shard's rows have blocks and a reference of their own."""

import numpy as np
import pytest

import optstep
from optstep.sharding.shard_map import ShardMap
from tests.support.quantization import INT4, quantize
from tests.support.shards import CLIENT_KILLED, FaultInjector
from tests.support.worker_group import WorkerGroup

SHAPES = {"w": (1001, 77), "v": (5000,), "bias": (10,)}


def generate_gradients(seed):
    return {name: np.random.default_rng(seed).standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def create_zeros():
    return {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}


class Oracle:
    """SGD(1) with int4 both ways, on the row ranges of the session "a" in `cluster`."""

    def __init__(self, cluster):
        self._row_ranges = ShardMap.from_settings(cluster.servers[0].registry.sessions["a"].state.settings).row_ranges
        assert len(self._row_ranges["w"]) == 3
        self.weights, self.reference, self._residuals = create_zeros(), None, {}

    def _quantize(self, name, values):
        parts = [quantize(values[start:stop], "int4") for _, start, stop in self._row_ranges[name]]
        return values if name == "bias" else np.concatenate(parts)

    def step(self, *worker_gradients):
        for name in SHAPES:
            sent = []
            for rank, gradients in enumerate(worker_gradients):
                corrected = gradients[name] + self._residuals.get((rank, name), 0)
                sent.append(self._quantize(name, corrected))
                self._residuals[rank, name] = corrected - sent[-1]
            self.weights[name] = self.weights[name] - sum(sent) / len(sent)
        previous, self.reference = self.reference, dict(self.weights)
        for name in ("w", "v") if previous else ():
            self.reference[name] = previous[name] + self._quantize(name, self.weights[name] - previous[name])


@pytest.mark.parametrize("aggregation", [None, optstep.Async(), optstep.Buffered(1), optstep.Sync(2)], ids=repr)
def test_quantized_steps_on_shards_match_oracle(cluster, aggregation):
    names = "ab" if isinstance(aggregation, optstep.Sync) else "a"
    group, oracle = WorkerGroup(cluster.client, "a", aggregation, create_zeros(), names=names), Oracle(cluster)
    for index in range(3):
        gradients = [generate_gradients(2 * index + rank) for rank in range(len(names))]
        oracle.step(*gradients)
        for result in group.run_round(gradients, **INT4):
            np.testing.assert_equal(result, oracle.reference)
        np.testing.assert_equal(group.observer.pull(), oracle.weights)


def test_quantized_step_that_one_shard_refuses_leaves_every_residual_unchanged(cluster):
    session, oracle = cluster.client.create_session("a", create_zeros(), optstep.SGD(1)), Oracle(cluster)
    refused = generate_gradients(9)
    refused["w"][-1, -1] = np.nan
    for seed in range(2):
        session.push(generate_gradients(seed), upload="int4")
        oracle.step(generate_gradients(seed))
        with pytest.raises(optstep.InvalidArgument, match='"w"'):
            session.step(refused, **INT4)
    np.testing.assert_equal(session.pull(), oracle.weights)


def test_quantized_step_retried_after_failure_at_any_message_is_applied_once(cluster):
    session, oracle = cluster.client.create_session("a", create_zeros(), optstep.SGD(1)), Oracle(cluster)
    injector = FaultInjector(cluster.client)
    injector.arm(lambda _: None)
    session.step(generate_gradients(0), **INT4)
    oracle.step(generate_gradients(0))
    for seed, failing_point in enumerate(list(injector.points), 1):
        injector.arm(lambda point, failing_point=failing_point: point == failing_point and injector.kill_client())
        with pytest.raises(optstep.Error) as raised:
            session.step(generate_gradients(seed), **INT4)
        assert raised.value.reason == CLIENT_KILLED
        injector.arm(None)
        result = raised.value.retry()
        oracle.step(generate_gradients(seed))
        np.testing.assert_equal(session.pull(), oracle.weights)
        np.testing.assert_equal(result, oracle.reference)
