"""`decimals` against Python's `round`."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import optstep


def round_on_server(client, values, decimals):
    return client.momentum_step(values, None, decimals=decimals)[0]


def assert_matches_python(client, values, decimals):
    expected = [round(value, decimals).hex() for value in values]
    assert [value.hex() for value in round_on_server(client, values, decimals).tolist()] == expected


@given(st.lists(st.floats(-1e300, 1e300) | st.floats(-1000, 1000), min_size=1), st.integers(-25, 25))
@example([0.5, 1.5, 2.5, -0.5, -0.4], 0)
@example([2.675, 1.005, 0.125, 0.375, 0.285], 2)
@example([25.0, 35.0, -25.0, 4.0], -1)
@example([5e-324, 1.5e-310, 1.0], 310)
@example([1.5, -1e300], 2**31 - 1)
@example([1.5, -1e300], -(2**31))
def test_decimals_with_any_value_matches_python(client, values, decimals):
    assert_matches_python(client, values, decimals)


@pytest.mark.parametrize("decimals", [-22, -9, -3, -1, 0, 1, 2, 3, 7, 15, 22, 23])
def test_decimals_at_and_near_ties_matches_python(client, decimals):
    integers = [*range(-200, 200), *(int(2**power) for power in np.random.default_rng(0).uniform(40, 57, 400))]
    ties = np.array([float(f"{integer}.5e{-decimals}") for integer in integers])
    values = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_matches_python(client, values.tolist(), decimals)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, "bfloat16"])
def test_decimals_in_narrow_dtype_gives_nearest_value(client, dtype):
    values = np.random.default_rng(0).normal(size=500).astype(dtype)
    expected = np.array([round(float(value), 2) for value in values]).astype(dtype)
    np.testing.assert_array_equal(round_on_server(client, values, 2), expected, strict=True)


def test_decimals_near_dtype_maximum_does_not_overflow(client):
    assert round_on_server(client, np.float16(65_504), -3) == 65_504
    assert round_on_server(client, 1.7e308, -308) == 1.7e308


@pytest.mark.parametrize("decimals", [1.5, "3", True, 2**31])
def test_decimals_not_int32_is_rejected(client, decimals):
    with pytest.raises(optstep.InvalidArgument, match="decimals must be a whole number"):
        round_on_server(client, 1.0, decimals)
