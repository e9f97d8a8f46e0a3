"""Steps with int8 and int4: error feedback on uploads, and downloads as deltas."""

import ml_dtypes
import numpy as np
import pytest

import optstep
from tests.support.proxy import REPLY, REQUEST, Proxy
from tests.support.quantization import INT4, SHAPE, generate_arrays, quantize, sum_sent_gradients

assert_equal = np.testing.assert_array_equal


@pytest.fixture
def session(client, session_id):
    return client.create_session(session_id, np.zeros(SHAPE, np.float32), optstep.SGD(1))


@pytest.mark.parametrize("encoding", ["int8", "int4"])
def test_step_quantized_both_ways_matches_oracle_and_pull_is_exact(session, encoding):
    gradients, out, reference = generate_arrays(5), np.empty(SHAPE, np.float32), None
    for count, gradient in enumerate(gradients, 1):
        result = session.step(gradient, upload=encoding, download=encoding, out=out if count % 2 else None)
        weights = sum_sent_gradients(gradients[:count], encoding)
        reference = weights if reference is None else reference + quantize(weights - reference, encoding)
        assert_equal(result, reference, strict=True)
        assert_equal(session.pull(), weights)
        result[...] = np.nan  # The result is not the reference.
    assert_equal(gradients, generate_arrays(5))


def test_push_gradient_below_quantization_step_is_eventually_applied(session):
    gradient = np.full(SHAPE, 0.01, np.float32)
    gradient.ravel()[::128] = 1
    for _ in range(50):
        session.push(gradient, upload="int4")
    np.testing.assert_allclose(session.pull(), -50 * gradient, atol=0.08)


def test_step_small_stored_averaged_sparse_and_float64_tensors_are_exact(client, session_id):
    large, small = generate_arrays(), generate_arrays(shape=(4095,))
    params = {"small": small, "mean": large, "table": large, "double": large.astype(float), "frozen": large}
    params["counts"] = np.arange(5000)
    rules = [(["small", "table", "double"], optstep.SGD(1)), (["mean"], optstep.Average()), (["frozen"], None)]
    session = client.create_session(session_id, params, rules)
    rows = np.arange(SHAPE[0])[::-1]
    for count in (1, 2, 3):
        gradients = {"small": small / 4, "mean": large * count, "table": optstep.Rows(rows, large[rows] / 4)}
        gradients |= {"double": params["double"] / 4, "frozen": None, "counts": None}
        result = session.step(gradients, stored={"frozen": large / count, "counts": np.arange(5000) * count}, **INT4)
        exact = session.pull()
        assert_equal(result.pop("table").values, exact["table"][rows])
        for name, array in result.items():
            assert_equal(array, exact[name], strict=True)
        for name in ("small", "table", "double"):
            np.testing.assert_allclose(exact[name], params[name] * (1 - count / 4), rtol=1e-6)
        assert_equal(exact["mean"], large * count)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_step_half_precision_parameters_keep_their_dtype(client, session_id, dtype):
    session = client.create_session(session_id, np.zeros(SHAPE, dtype), optstep.SGD(1))
    first, second = generate_arrays(2).astype(dtype)
    reference = session.step(first, **INT4).astype(np.float32)
    result, weights = session.step(second, **INT4), sum_sent_gradients(np.float32([first, second]))
    assert_equal(session.state("master")["master"], weights)
    expected = reference + quantize(weights.astype(dtype).astype(np.float32) - reference, "int4")
    assert_equal(result, expected.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("upload", "download"), [("bfloat16", "int4"), ("int8", "bfloat16"), (None, "int8"), ("int8", "int4")]
)
def test_step_with_different_encoding_in_each_direction_is_close(session, upload, download):
    for gradient in (gradients := generate_arrays(3)):
        result = session.step(gradient, upload=upload, download=download)
    np.testing.assert_allclose(session.pull(), -gradients.sum(axis=0), atol=0.05)
    assert 0 < abs(result - session.pull()).max() < 0.4


@pytest.mark.parametrize("failure", ["nan", "infinity", "shape", "version"])
def test_refused_step_leaves_residual_unchanged(session, failure):
    gradients = generate_arrays(3)
    session.step(gradients[0], **INT4)
    refused = gradients[2].T.copy() if failure == "shape" else gradients[2].copy()
    refused[3, 3] = {"nan": np.nan, "infinity": np.inf}.get(failure, 1)
    with pytest.raises(optstep.Error) as raised:
        session.step(refused, expected_version=7 if failure == "version" else None, **INT4)
    assert raised.value.reason == {"shape": "SHAPE_MISMATCH", "version": "VERSION_MISMATCH"}.get(failure, "NOT_FINITE")
    session.step(gradients[1], **INT4)
    assert_equal(session.pull(), sum_sent_gradients(gradients[:2]))


@pytest.mark.parametrize("encoding", ["int8", "int4"])
@pytest.mark.parametrize(("value", "value_name"), [(np.inf, "infinity"), (-np.inf, "infinity"), (np.nan, "NaN")])
def test_step_non_finite_gradient_error_names_value_and_index(session, encoding, value, value_name):
    gradient = generate_arrays()
    gradient[3, 5] = value
    with pytest.raises(optstep.InvalidArgument, match=rf"{value_name} at index \(3, 5\)"):
        session.step(gradient, upload=encoding)


def test_step_gradient_close_to_overflow_is_sent_exactly(session):
    gradient = generate_arrays()
    gradient[3, 5] = 3.4e38
    assert_equal(session.step(gradient, upload="int4"), -gradient)


@pytest.mark.parametrize("setting", ["clip_push_norm", "clip_norm", "step clip_norm"])
def test_step_after_clipped_spike_follows_gradient(client, session_id, setting):
    settings, options = ({}, {"clip_norm": 1}) if setting == "step clip_norm" else ({setting: 1}, {})
    session = client.create_session(session_id, np.zeros(SHAPE, np.float32), optstep.SGD(1), **settings)
    spike, gradient = generate_arrays(2)
    before = session.step(spike * 1e6, upload="int4", **options)
    update = before - session.step(gradient / 100, upload="int4", **options)
    assert np.linalg.norm(update - gradient / 100) < 0.25 * np.linalg.norm(gradient / 100)


def test_push_with_constant_clipping_keeps_error_feedback(client, session_id):
    session = client.create_session(session_id, np.zeros(SHAPE, np.float32), optstep.SGD(1), clip_push_norm=0.1)
    gradient = np.random.default_rng(0).uniform(0, 0.06, SHAPE).astype(np.float32)  # Each rounds to level 0.
    gradient.ravel()[::128] = 1
    for _ in range(50):
        session.push(gradient, upload="int4")
    weights = session.pull()
    np.testing.assert_allclose(weights / weights[0, 0], gradient, atol=0.01)


def test_missed_push_leaves_residual_unchanged(client, session_id):
    session = client.create_session(
        session_id, np.zeros(SHAPE, np.float32), optstep.SGD(1), aggregation=optstep.Sync(1)
    )
    gradients = generate_arrays(3)
    session.step(gradients[0], **INT4)
    session.step(gradients[2], base_version=0, **INT4)
    assert not session.counted
    session.step(gradients[1], **INT4)
    assert_equal(session.pull(), sum_sent_gradients(gradients[:2]))


@pytest.mark.parametrize("direction", [REQUEST, REPLY])
def test_step_with_dropped_message_is_applied_once(connect, server, session, direction):
    gradients = generate_arrays(4)
    with Proxy(server.address) as proxy:
        handle = (client := connect(proxy.address)).session(session.id)
        for count, gradient in enumerate(gradients, 1):
            if count == 3:
                proxy.drop(direction)
            result = handle.step(gradient, **INT4)
        client.close()
    assert proxy.dropped[direction] == 1
    assert_equal(session.pull(), sum_sent_gradients(gradients))
    assert abs(result - session.pull()).max() < 0.4


@pytest.mark.parametrize("is_own_assignment", [False, True])
def test_assignment_drops_residual_and_resets_reference(client, session, is_own_assignment):
    huge, small = generate_arrays(2)
    session.step(huge * 1e6, **INT4)
    (session if is_own_assignment else client.session(session.id)).assign(np.zeros(SHAPE, np.float32))
    session.pull()
    assert_equal(session.step(small, **INT4), -quantize(small, "int4"))


def test_step_on_alternating_tensors_keeps_residual_and_reference_of_each(client, session_id):
    params = dict.fromkeys("ab", np.zeros(SHAPE, np.float32)) | {"count": np.zeros((), int)}
    session, gradients = client.create_session(session_id, params, optstep.SGD(1)), generate_arrays(4)
    results = []
    for name, gradient in zip("abab", gradients, strict=True):
        results.append(session.step({name: gradient}, **INT4)[name])
        session.assign({"count": session.version})
    for index, name in enumerate("ab"):
        assert_equal(weights := session.pull()[name], sum_sent_gradients(gradients[index::2]))
        assert_equal(results[index + 2], results[index] + quantize(weights - results[index], "int4"))


def test_download_after_change_that_would_overflow_is_exact(client, session_id):
    largest = np.full(SHAPE, np.finfo(np.float32).max)
    session = client.create_session(session_id, largest, optstep.SGD(1))
    session.step(0 * largest, download="int4")
    session.push(largest)
    assert_equal(session.step(largest, download="int4"), -largest)


def test_int4_both_ways_takes_seven_times_fewer_bytes_than_float32(connect, server, client, session_id):
    shapes = [(256, 64), (64,), (64, 192), (192,), (64, 256), (256,), (256, 256), (256,), (256, 784), (784,)]
    gradients = [generate_arrays(shape=shape) for shape in shapes]
    client.create_session(session_id, gradients, optstep.SGD(0.1))
    byte_counts = []
    with Proxy(server.address) as proxy:
        session = (proxied := connect(proxy.address)).session(session_id)
        session.step(gradients, **INT4)  # The first download is a full copy.
        for options in ({}, INT4):
            before = dict(proxy.forwarded_bytes)
            for _ in range(4):
                session.step(gradients, **options)
            byte_counts.append(
                {direction: proxy.forwarded_bytes[direction] - before[direction] for direction in before}
            )
        proxied.close()
    for direction in (REQUEST, REPLY):
        assert byte_counts[0][direction] >= 7 * byte_counts[1][direction] > 0
