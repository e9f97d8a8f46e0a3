"""bfloat16 as a wire format."""

import ml_dtypes
import numpy as np
import pytest

import optstep


def round_to_bfloat16(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize("size", [5, 700_001])
@pytest.mark.parametrize("upload", [None, "bfloat16"])
@pytest.mark.parametrize("download", [None, "bfloat16"])
def test_step_with_bfloat16_rounds_only_requested_directions(client, session_id, size, upload, download):
    rng = np.random.default_rng(0)
    w, g = rng.standard_normal((2, size), np.float32)
    session = client.create_session(session_id, {"flag": np.array([True]), "w": w, "double": [1.0]}, optstep.SGD(0.5))
    options = {"upload": upload, "download": download}
    sent = round_to_bfloat16(g) if upload else g
    first = w - np.float32(0.5) * sent
    result = session.step({"w": g, "double": [1 / 3]}, stored={"flag": np.array([False])}, **options)
    assert result["w"].dtype == np.float32
    np.testing.assert_array_equal(result["w"], round_to_bfloat16(first) if download else first)
    assert result["double"].tolist() == [1 - 0.5 / 3]

    second, out = first - np.float32(0.5) * sent, {"w": np.empty_like(w)}
    session.step({"w": g}, out=out, **options)
    np.testing.assert_array_equal(out["w"], round_to_bfloat16(second) if download else second)
    np.testing.assert_array_equal(session.pull()["w"], second)


def test_sparse_step_with_bfloat16_rounds_rows(client, session_id):
    table = np.full((4, 2), 1 / 3, np.float32)
    session = client.create_session(session_id, table, optstep.SGD(1))
    rows = session.step(optstep.Rows([2], table[:1] / 7), upload="bfloat16", download="bfloat16")
    np.testing.assert_array_equal(rows.values, round_to_bfloat16(table[:1] - round_to_bfloat16(table[:1] / 7)))


def test_bfloat16_download_of_max_float32_stays_finite(client, session_id):
    session = client.create_session(session_id, np.array([np.finfo(np.float32).max]), optstep.SGD())
    assert session.step([0], download="bfloat16")[0] == ml_dtypes.finfo(ml_dtypes.bfloat16).max


def test_step_bfloat16_download_of_tensor_added_by_another_handle_returns_float32(client, session_id):
    ones = np.ones(2, np.float32)
    session = client.create_session(session_id, {"a": ones}, optstep.SGD(0.5))
    client.session(session_id).assign({"b": ones}, groups=optstep.SGD(0.5))
    session.pull()  # Updates the handle's base version, but not its description.
    np.testing.assert_array_equal(session.step({"b": ones}, download="bfloat16")["b"], ones / 2, strict=True)


def test_step_with_unknown_encoding_is_rejected(client, session_id):
    session = client.create_session(session_id, [1.0], optstep.SGD())
    with pytest.raises(optstep.InvalidArgument, match='upload must be "bfloat16", "int8", "int4" or None, not "int2"'):
        session.step([1.0], upload="int2")
