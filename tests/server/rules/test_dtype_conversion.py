"""Half precision: conversions against NumPy and ml_dtypes, and the float32 master weights."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import optstep
from optstep import SGD, Adam, Average
from optstep_server.rules.dtype_conversion import DTYPE_CODES, F32, convert_elements

BFLOAT16 = ml_dtypes.bfloat16
parametrize_half_dtype = pytest.mark.parametrize("half_dtype", [np.float16, BFLOAT16])


def generate_all_values(half_dtype):
    """Return all 65,536 bit patterns as two arrays: the finite and the non-finite values."""
    values = np.arange(2**16, dtype=np.uint16).view(half_dtype)
    finite = np.isfinite(values.astype(np.float32))
    return values[finite], values[~finite]


def convert_on_server(client, values, dtype):
    """`Average` sets a parameter to its gradient, which leaves only the server's conversions."""
    return client.apply(Average(), np.zeros(values.shape, dtype), values)[0]


def assert_same_bits(actual, expected):
    assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{expected.itemsize}"), strict=True)


@parametrize_half_dtype
@pytest.mark.parametrize("wide_dtype", [np.float32, np.float64])
def test_widening_of_finite_values_is_exact(client, half_dtype, wide_dtype):
    finite, _ = generate_all_values(half_dtype)
    assert_same_bits(convert_on_server(client, finite, wide_dtype), finite.astype(wide_dtype))


@parametrize_half_dtype
def test_session_with_finite_half_values_returns_same_bits(client, session_id, half_dtype):
    finite, _ = generate_all_values(half_dtype)
    assert_same_bits(client.create_session(session_id, finite, SGD(), durable=False).pull(), finite)


@parametrize_half_dtype
def test_widening_of_non_finite_values_keeps_nan_and_infinity(half_dtype):
    _, non_finite = generate_all_values(half_dtype)
    widened = np.zeros(len(non_finite), np.float32)
    convert_elements(non_finite.ctypes.data, DTYPE_CODES[non_finite.dtype], widened.ctypes.data, F32, len(non_finite))
    assert_array_equal(widened, non_finite.astype(np.float32))


@parametrize_half_dtype
def test_narrowing_at_every_boundary_rounds_to_nearest_even(client, half_dtype):
    representable = np.unique(generate_all_values(half_dtype)[0].astype(np.float64))
    ties = ((representable[:-1] + representable[1:]) / 2).astype(np.float32)
    tiny = np.float32([1e-45, -1e-45, 1e-38, -0.0])
    values = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), tiny])
    assert_same_bits(convert_on_server(client, values, half_dtype), values.astype(half_dtype))


@parametrize_half_dtype
def test_small_steps_in_half_precision_accumulate_in_master_weights(client, session_id, half_dtype):
    w = one = np.ones(1, half_dtype)
    session = client.create_session(session_id, one, SGD(0.001), durable=False)
    for _ in range(100):
        session.push(one)
    assert session.pull() == half_dtype(0.9)
    session.delete()
    for _ in range(100):
        w, _ = client.momentum_step(w, one, lr=0.001, momentum=0, session_id=session_id)
    assert w == half_dtype(0.9)


@parametrize_half_dtype
def test_assign_in_half_precision_keeps_only_matching_master_weights(client, session_id, half_dtype):
    session = client.create_session(session_id, np.ones(2, half_dtype), SGD(1e-4))
    weights = session.step(np.ones(2))
    weights[1] = 0.5
    session.assign(weights)
    assert_array_equal(session.state()["master"], np.float32([0.9999, 0.5]), strict=True)


def test_step_beyond_float16_range_is_rejected(client, session_id):
    session = client.create_session(session_id, {"w": np.float16(65_472)}, SGD(1))
    assert session.step({"w": -32.0}) == {"w": 65_504}
    with pytest.raises(optstep.InvalidArgument, match=r'"w" .* ±65504, the range of float16'):
        session.step({"w": -32.0})
    with pytest.raises(optstep.InvalidArgument, match="range of float16"):
        client.gradient_step(np.float16(-65_504), 32.0, 1)
    assert session.pull() == {"w": 65_504}


def test_adam_with_zero_float16_gradient_keeps_weight(client):
    assert client.apply(Adam(0.1), np.float16(1), np.float16(0))[0] == 1
