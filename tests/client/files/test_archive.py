import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optstep
from optstep.files import archive
from optstep.tensors.layout import DTYPES, TensorSpec

names = st.text(max_size=40) | st.text('"\\\x00\n\x7fé😀', max_size=200)
shapes = st.lists(st.integers(0, 3), max_size=6) | st.just([0, 2**40])
tensors = st.dictionaries(
    st.tuples(st.sampled_from(["parameter", "exp_avg_sq"]), names), st.tuples(st.sampled_from([*DTYPES]), shapes)
)


@settings(max_examples=50)
@given(tensors=tensors, text=names)
def test_estimate_header_size_any_names_is_at_least_the_written_size(tmp_path, tensors, text):
    arrays = {key: np.zeros(shape, DTYPES[dtype]) for key, (dtype, shape) in tensors.items()}
    record = {"names": [name for _, name in arrays], "structure": text}
    archive.write(path := tmp_path / "archive", record, arrays)
    entries = [TensorSpec(*key, array.dtype, array.shape) for key, array in arrays.items()]
    written_size = int.from_bytes(path.read_bytes()[:8], "little")
    estimate = archive.estimate_header_size(entries, json.dumps(record))
    assert written_size <= estimate <= 3 * written_size + 512


def test_check_header_size_above_the_limit_names_the_limit():
    entries = [TensorSpec("parameter", "w", DTYPES["float32"], (2,))]
    archive.check_header_size(entries, "{}", reserved_bytes=99_999_000)
    with pytest.raises(optstep.ResourceExhausted, match="limit of 100,000,000 bytes") as caught:
        archive.check_header_size(entries, json.dumps('"' * 250), reserved_bytes=99_999_000)
    assert caught.value.reason == "HEADER_TOO_LARGE"
