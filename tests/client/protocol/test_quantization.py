"""The block formats, compared with an independent implementation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optstep.protocol.quantization import INT4, INT8
from tests.support import quantization as oracle

QUANTIZERS = {"int8": INT8, "int4": INT4}


@pytest.mark.parametrize("encoding", QUANTIZERS)
@settings(max_examples=60)
@given(size=st.sampled_from([0, 1, 127, 128, 129, 5000, 65_536, 65_537]), exponent=st.integers(-150, 120))
def test_encode_any_size_and_magnitude_matches_specification(encoding, size, exponent):
    values = (np.random.default_rng(size).standard_normal(size) * 2.0**exponent).astype(np.float32)
    values[128:256] = 0
    quantizer, errors, decoded = QUANTIZERS[encoding], values.copy(), np.empty_like(values)
    blocks = quantizer.encode(errors)
    quantizer.decode(blocks, decoded)
    np.testing.assert_array_equal(blocks, oracle.encode_blocks(values, encoding), strict=True)
    np.testing.assert_array_equal(decoded, oracle.quantize(values, encoding))
    np.testing.assert_array_equal(errors, values - decoded)
    assert abs(errors).max(initial=0) <= abs(values).max(initial=0) * 0.505 / oracle.MAX_LEVELS[encoding] + 1e-40


@pytest.mark.parametrize("encoding", QUANTIZERS)
@pytest.mark.parametrize("bits", [0x7F800000, 0xFF800000, 0x7FC00000, 0x7FFFFFFF, 0xFF800001])
def test_encode_non_finite_value_decodes_to_nan_in_its_block_only(encoding, bits):
    values = np.ones(256, np.float32)
    values.view(np.uint32)[200] = bits
    QUANTIZERS[encoding].decode(QUANTIZERS[encoding].encode(values), decoded := np.empty_like(values))
    assert np.isfinite(decoded[:128]).all()
    assert not np.isfinite(decoded[128:]).any()
