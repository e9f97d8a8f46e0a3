"""Parameters that the server initializes from a seed."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import optstep
from optstep import SGD, Normal, Uniform


@pytest.fixture
def initialize(client, session_id):
    def create_and_pull(params):
        client.delete_session(session_id, missing_ok=True)
        return client.create_session(session_id, params, SGD(), durable=False).pull()

    return create_and_pull


def test_normal_with_mean_and_std_has_expected_quantiles(initialize):
    table = initialize(Normal((20_000, 30), mean=3, std=0.5))
    assert (table.shape, table.dtype) == ((20_000, 30), np.float32)
    assert np.quantile(table, [0.02275, 0.15866, 0.5, 0.84134, 0.97725]) == pytest.approx([2, 2.5, 3, 3.5, 4], abs=0.01)
    assert len(np.unique(table, axis=0)) == len(table)


def test_uniform_with_bounds_has_expected_quantiles(initialize):
    values = initialize(Uniform(200_000, low=-2, high=6, dtype=np.float64))
    assert -2 <= values.min() <= values.max() < 6
    assert np.quantile(values, np.linspace(0, 1, 9)) == pytest.approx(np.arange(-2, 7), abs=0.05)
    assert len(np.unique(values)) == len(values)


@pytest.mark.parametrize("initializer_class", [Normal, Uniform])
def test_initializer_with_same_seed_repeats_values(initialize, initializer_class):
    first = initialize(initializer_class(40_000, seed=2**64 - 1))
    assert_array_equal(initialize(initializer_class(40_000, seed=2**64 - 1)), first)
    assert abs(np.corrcoef(first, initialize(initializer_class(40_000, seed=1)))[0, 1]) < 0.03


@pytest.mark.parametrize("initializer_class", [Normal, Uniform])
def test_initializer_with_skip_equals_slice_of_larger_table(initialize, initializer_class):
    tables = initialize(
        [initializer_class(600_000), initializer_class(10, skip=3), initializer_class(550_000, skip=20_001)]
    )
    assert_array_equal(tables[1], tables[0][3:13])
    assert_array_equal(tables[2], tables[0][20_001:570_001])


def test_initializer_beside_uploaded_tensors_fills_any_shape(initialize):
    params = initialize({"scalar": Normal((), mean=2, std=0), "w": np.ones(2), "none": Uniform((0, 3))})
    assert {name: value.tolist() for name, value in params.items()} == {"scalar": 2, "w": [1, 1], "none": []}


@pytest.mark.parametrize("half_dtype", [np.float16, ml_dtypes.bfloat16])
def test_initializer_in_half_precision_sets_equal_master_weights(client, session_id, half_dtype):
    params, state = client.create_session(session_id, Normal(100, dtype=half_dtype), SGD()).checkpoint()
    assert params.dtype == half_dtype
    assert_array_equal(state["master"], params.astype(np.float32))


def test_initializer_beyond_dtype_range_is_rejected(initialize):
    with pytest.raises(optstep.InvalidArgument, match='"t" gives values too large for float16'):
        initialize({"t": Normal(100, std=1e6, dtype=np.float16)})


def test_initializer_beyond_memory_limit_is_rejected(initialize):
    with pytest.raises(optstep.ResourceExhausted, match="--max-memory"):
        initialize(Normal((10**12, 32)))


def test_apply_with_initializer_is_rejected(client):
    with pytest.raises(optstep.InvalidArgument, match="cannot be given as Normal"):
        client.apply(SGD(), Normal(2), [1.0, 1.0])
