"""The step that a Sync or Buffered round computes, and the pushes that it refuses."""

import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optstep
from optstep import Buffered, Rows, Sync
from tests.support.documents import ROOT
from tests.support.worker_group import UNIT_SGD, WorkerGroup, get_results

FLOWER_CASES = [json.loads(line) for line in (ROOT / "tests/data/rounds.jsonl").read_text().splitlines()]


@pytest.fixture(params=[Sync, Buffered], ids=lambda mode: mode.__name__)
def mode(request):
    return request.param


def push_in_order(group, pushes):
    """Send one push for each worker, in order. Each is a dict of arguments for `step`. Return the replies."""
    is_sync = isinstance(group.observer.description.settings.aggregation, Sync)
    for worker in group:
        worker.pull()
    *others, (last, final) = zip(group, pushes, strict=True)
    early = [group.start_push(worker.step, **push) if is_sync else worker.step(**push) for worker, push in others]
    reply = last.step(**final)
    return [*(get_results(early) if is_sync else early), reply]


@pytest.mark.parametrize("case", FLOWER_CASES, ids=lambda case: case["rule"])
def test_round_with_weighted_pushes_matches_flower(create_worker_group, mode, case):
    group = create_worker_group(mode(3), case["params"], getattr(optstep, case["rule"])(**case["options"]), names="abc")
    for grads, weights, expected in zip(case["grads"], case["weights"], case["expected"], strict=True):
        *_, params = push_in_order(group, [{"grads": g, "weight": w} for g, w in zip(grads, weights, strict=True)])
        np.testing.assert_allclose(params, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_sync_with_unequal_batches_equals_one_process_on_the_joined_batch(create_worker_group, clip_norm):
    rng = np.random.default_rng(0)
    x, y, w = rng.normal(size=(50, 6)), rng.normal(size=50), rng.normal(size=6)
    batches = [slice(0, 3), slice(3, 40), slice(40, 50)]

    def compute_gradient(w, batch=slice(None)):
        return x[batch].T @ (x[batch] @ w - y[batch]) / len(y[batch])

    group = create_worker_group(Sync(3), w, optstep.Adam(lr=0.1), names="abc", clip_norm=clip_norm)
    server_weights, m, v = [w] * 3, 0, 0
    for t in range(1, 11):
        server_weights = group.run_round(list(map(compute_gradient, server_weights, batches, strict=True)), [3, 37, 10])
        g = compute_gradient(w)
        g *= min(1, (clip_norm or np.inf) / (np.linalg.norm(g) + 1e-6))
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w = w - 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        np.testing.assert_allclose(server_weights[0], w, rtol=0, atol=1e-12)
        np.testing.assert_array_equal(server_weights, [server_weights[0]] * 3)


SHAPES = {"stat": (3,), "table": (5, 2), "count": (), "odd": (3,), "empty": (0, 2), "bias": (), "matrix": (4, 3)}
DTYPES = dict.fromkeys(SHAPES, np.float64) | {"count": np.int64, "odd": np.float32}
GROUPS = [(["stat"], optstep.Average()), (None, optstep.Momentum(lr=1, momentum=0.5))]
GRADIENT_FORMATS = st.fixed_dictionaries(
    {},
    optional={name: st.just("dense") for name in SHAPES}
    | {name: st.sampled_from(["dense", "rows"]) for name in ("table", "matrix")},
).filter(bool)
ALL_DENSE = st.just(dict.fromkeys(SHAPES, "dense"))


class Oracle:
    """The expected result of rounds under `GROUPS`, in dense NumPy arrays."""

    def __init__(self, params):
        self.params = {name: np.array(value, np.float64) for name, value in params.items()}
        self.velocity = {name: np.zeros(shape) for name, shape in SHAPES.items()}

    def close_round(self, pushes):
        for name, shape in SHAPES.items():
            sent = [(push["grads"][name], push["weight"]) for push in pushes if name in push["grads"]]
            total, touched = np.zeros(shape), np.zeros(shape, bool)
            for grad, weight in sent:
                selection, values = (grad.indices, grad.values) if isinstance(grad, Rows) else (..., grad)
                np.add.at(total, selection, weight * np.float64(values))
                touched[selection] = True
            if name == "stat" and sent:
                self.params[name] = total / sum(weight for _, weight in sent)
                continue
            velocity = 0.5 * self.velocity[name] + total / sum(push["weight"] for push in pushes)
            self.velocity[name] = np.where(touched, velocity, self.velocity[name])
            self.params[name] = self.params[name] - touched * velocity
        for push in pushes:
            self.params |= push["stored"]


def generate_push(rng, formats):
    push = {"grads": {}, "stored": {}, "weight": rng.uniform(0.1, 50)}
    for name, gradient_format in formats.items():
        if name == "count":
            push["stored"][name] = rng.integers(1000)
        elif gradient_format == "rows":
            indices = rng.integers(SHAPES[name][0], size=rng.integers(5))
            push["grads"][name] = Rows(indices, rng.normal(size=(len(indices), *SHAPES[name][1:])))
        else:
            push["grads"][name] = rng.normal(size=SHAPES[name]).astype(DTYPES[name])
    return push


@settings(max_examples=15)
@given(st.lists(st.lists(GRADIENT_FORMATS | ALL_DENSE, min_size=4, max_size=4), min_size=2, max_size=3))
def test_round_with_subsets_rows_averaged_and_stored_tensors_matches_numpy(client, session_id, mode, rounds):
    client.delete_session(session_id, missing_ok=True)
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=shape).astype(DTYPES[name]) for name, shape in SHAPES.items()}
    group, oracle = WorkerGroup(client, session_id, mode(4), params, GROUPS, "abcd", durable=False), Oracle(params)

    def assert_matches(name, actual, selection=...):
        tolerance = 1e-5 if DTYPES[name] == np.float32 else 1e-12
        np.testing.assert_allclose(actual, oracle.params[name][selection], rtol=0, atol=tolerance, err_msg=name)

    for formats in rounds:
        pushes = [generate_push(rng, each) for each in formats]
        replies = push_in_order(group, pushes)
        oracle.close_round(pushes)
        for name, value in group.observer.pull().items():
            assert_matches(name, value)
        for push, reply in list(zip(pushes, replies, strict=True))[0 if mode is Sync else -1 :]:
            assert reply.keys() == push["grads"].keys()
            for name, value in reply.items():
                assert_matches(name, *((value.values, value.indices) if isinstance(value, Rows) else (value,)))


def test_tensor_in_no_push_keeps_its_weights_and_momentum(create_worker_group, mode):
    group = create_worker_group(mode(2), {"x": 1.0, "y": 1.0}, optstep.Momentum(lr=0.1))
    push_in_order(group, [{"grads": {"x": 1.0, "y": 1.0}}] * 2)
    push_in_order(group, [{"grads": {"x": 1.0}}] * 2)
    assert group.observer.pull() == pytest.approx({"x": 0.71, "y": 0.9})
    assert group.observer.state()["step"] == {"x": 2, "y": 1}


def test_round_with_threaded_and_chunked_tensors_is_exact(create_worker_group, mode):
    rng = np.random.default_rng(0)
    grads = [[rng.integers(100, size=size).astype(np.float32) for size in (700_001, 3, 600_000)] for _ in "ab"]
    group = create_worker_group(mode(2), [np.zeros_like(grad) for grad in grads[0]])
    for count in (1, 2):
        *_, params = push_in_order(group, [{"grads": grads[0]}, {"grads": grads[1], "weight": 3}])
        for actual, first, second in zip(params, *grads, strict=True):
            np.testing.assert_array_equal(actual, -count * (first + 3 * second) / 4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_round_in_half_precision_sums_and_steps_in_float32(create_worker_group, mode, dtype):
    group = create_worker_group(mode(2), np.ones(3, dtype), optstep.SGD(lr=1e-4))
    for _ in range(5):
        # The weighted sum is beyond float16's range, and each step is too small to change a half-precision 1.
        *_, params = push_in_order(group, [{"grads": np.full(3, g, dtype), "weight": 1e6} for g in (0.5, 1.5)])
    assert params.dtype == dtype
    np.testing.assert_allclose(group.observer.state()["master"], 0.9995, rtol=1e-6)


def test_round_with_clip_norm_clips_the_mean_and_excludes_averaged_tensors(create_worker_group, mode):
    params = {"w": np.zeros(1), "table": np.zeros((2, 1)), "variance": 1.0}
    group = create_worker_group(mode(2), params, [(["variance"], optstep.Average()), (None, UNIT_SGD)], clip_norm=1)
    first, second = {"w": [6.0], "variance": 100.0}, {"table": Rows([1], [[8.0]]), "variance": 300.0}
    push_in_order(group, [{"grads": first}, {"grads": second}])
    pulled = group.observer.pull()
    assert [*pulled["w"], *pulled["table"].flat, pulled["variance"]] == pytest.approx([-0.6, 0, -0.8, 200])


def test_options_of_the_first_push_apply_to_that_round_only(create_worker_group, mode):
    group = create_worker_group(mode(2))
    assert push_in_order(group, [{"grads": 1.0, "lr": 0.5}, {"grads": 3.0, "lr": 9, "follow_round": True}])[-1] == -1
    assert push_in_order(group, [{"grads": 1.0}, {"grads": 3.0, "lr": 1}])[-1] == -3


VALID_GRADS = {"w": np.ones(2), "table": Rows([0], [[1.0]]), "half": np.float16(1)}
INVALID_PUSHES = {
    "NaN": ({"grads": VALID_GRADS | {"w": [1, np.nan]}}, '"w" holds NaN'),
    "NaN in the last tensor": ({"grads": VALID_GRADS | {"half": np.float16("nan")}}, '"half" holds NaN'),
    "infinite rows": ({"grads": VALID_GRADS | {"table": Rows([0], [[np.inf]])}}, '"table" holds infinity'),
    "a gradient whose square overflows": ({"grads": VALID_GRADS | {"w": [1, 1e30]}}, "too large"),
    "a step past float16": ({"grads": VALID_GRADS | {"half": np.float32(1e7)}}, "range of float16"),
    "a row out of range": ({"grads": VALID_GRADS | {"table": Rows([2], [[1.0]])}}, "row 2"),
    "a wrong shape": ({"grads": VALID_GRADS | {"w": np.ones(3)}}, "shape"),
    "a negative weight": ({"grads": VALID_GRADS, "weight": -1}, "weight"),
    "a NaN weight": ({"grads": VALID_GRADS, "weight": np.nan}, "weight"),
    "a huge weight": ({"grads": VALID_GRADS, "weight": 1e300}, "weight"),
    "a tiny weight": ({"grads": VALID_GRADS, "weight": 1e-300}, "weight"),
    "another lr": ({"grads": VALID_GRADS, "lr": 0.5}, "lr=0.5"),
    "another clip_norm": ({"grads": VALID_GRADS, "clip_norm": 2}, "clip_norm=2"),
}


@pytest.mark.parametrize(("push", "message_pattern"), INVALID_PUSHES.values(), ids=INVALID_PUSHES)
def test_invalid_push_affects_only_its_sender(create_worker_group, mode, push, message_pattern):
    a, b = group = create_worker_group(mode(2), {"w": np.zeros(2), "table": np.zeros((2, 1)), "half": np.float16(0)})
    waiting = [group.start_push(a.step, VALID_GRADS)] if mode is Sync else a.push(VALID_GRADS) or []
    with pytest.raises(optstep.InvalidArgument, match=message_pattern) as failure:
        b.step(**push)
    assert not failure.value.may_have_applied
    assert (group.get_push_count(), group.get_version()) == (1, 0)

    for params in [b.step(VALID_GRADS), *get_results(waiting)]:
        assert [*params["w"], *params["table"].values.flat, params["half"]] == [-1] * 4


def test_refused_first_push_does_not_set_the_round_options(create_worker_group, mode):
    a, _ = group = create_worker_group(mode(2), np.float32(0))
    for push in ({"grads": np.nan, "lr": 0.5}, {"grads": 1e10, "lr": 1e30}):
        with pytest.raises(optstep.InvalidArgument):
            a.step(**push)
    assert push_in_order(group, [{"grads": 1.0}] * 2)[-1] == -1


def test_sparse_push_in_a_round_with_weight_decay_is_refused(create_worker_group, mode):
    a, b = group = create_worker_group(mode(2), {"table": np.ones((2, 1))})
    push = {"grads": {"table": np.zeros((2, 1))}, "rule": optstep.SGD(lr=1, weight_decay=0.5)}
    group.start_push(a.step, **push) if mode is Sync else a.step(**push)
    with pytest.raises(optstep.InvalidArgument, match="weight_decay"):
        b.step({"table": Rows([0], [[1.0]])}, follow_round=True)
