"""Conversion of users' tensors, and ownership of the results' memory."""

import gc

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import optstep
from optstep import SGD, Momentum

PLAIN = np.arange(12, dtype=np.float32).reshape(3, 4)


class ThirdPartyArray:
    """An array of another library, as JAX's arrays and Keras's variables are."""

    dtype = "float32"

    def __array__(self, dtype=None, copy=None):
        return np.broadcast_to(PLAIN, PLAIN.shape)


FORMS = {
    "Fortran order": np.asfortranarray(PLAIN),
    "strided": np.repeat(PLAIN, 2, axis=1)[:, ::2],
    "reversed": PLAIN[::-1].copy()[::-1],
    "read-only": np.frombuffer(PLAIN.tobytes(), np.float32).reshape(3, 4),
    "unaligned": np.frombuffer(b"x" + PLAIN.tobytes(), np.float32, offset=1).reshape(3, 4),
    "big-endian": PLAIN.astype(">f4"),
    "unmasked": np.ma.array(PLAIN),
    "foreign": ThirdPartyArray(),
    "torch": torch.tensor(PLAIN.T.copy()).T,
    "torch parameter": torch.nn.Parameter(torch.tensor(PLAIN)),
}


@pytest.mark.parametrize("array", FORMS.values(), ids=FORMS)
def test_step_with_any_array_form_matches_plain_array(client, session_id, array):
    session = client.create_session(session_id, [array], SGD(0.25), durable=False)
    for count in (1, 2):  # The second call finds what the first has cached.
        assert_array_equal(client.gradient_step(array, array, 0.25), PLAIN * 0.75, strict=True)
        assert_array_equal(session.step([array])[0], PLAIN * (1 - 0.25 * count), strict=True)


def test_create_session_with_torch_state_dict_keeps_dtypes(client, session_id):
    model = torch.nn.BatchNorm1d(2).bfloat16()
    params = client.create_session(session_id, model.state_dict(), SGD()).pull()
    assert_array_equal(params["weight"], np.ones(2, ml_dtypes.bfloat16), strict=True)
    assert_array_equal(params["num_batches_tracked"], np.array(0), strict=True)


@pytest.mark.parametrize("value", [3, np.int8(3), [3], [np.int64(3)], range(3, 4), [3 * 2**70]], ids=repr)
def test_gradient_step_with_integers_returns_float64(client, value):
    assert_array_equal(client.gradient_step(value, value, 0.5), np.array(value, float) / 2, strict=True)


@pytest.mark.parametrize("lr", [np.float32(0.5), np.array(0.5), torch.tensor(0.5)], ids=repr)
def test_gradient_step_with_numpy_or_torch_scalar_lr_succeeds(client, lr):
    assert client.gradient_step(1.0, 1.0, lr) == 0.5


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([[1.0, 2.0], [3.0]], "ragged"),
        ([1.0, [2.0]], "ragged"),
        ([1.0, None], "has None"),
        (["1.0", "2.0"], "has text"),
        ("12", "has text"),
        ([1j, 2j], "complex128"),
        ({1.0, 2.0}, "type set"),
        ((x for x in (1.0, 2.0)), "type generator"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), "masked"),
        (torch.ones(2).to_sparse(), r"optstep\.Rows"),
        ([10**400, 1], "too large"),
        (np.array([True, False]), "bool"),
        ([1.0, np.nan], r"NaN at index \(1,\)"),
        ([-np.inf, 1.0], r"infinity at index \(0,\)"),
        (1.0, r"shape \(\), but the parameter has shape \(2,\)"),
        ([[1.0, 2.0]], r"shape \(1, 2\), but the parameter has shape \(2,\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_gradient_step_with_invalid_tensor_is_rejected_by_name(client, value, cause):
    with pytest.raises(optstep.InvalidArgument, match=f'gradient "w" .*{cause}'):
        client.gradient_step({"w": [1.0, 2.0]}, {"w": value}, 0.1)


@pytest.mark.parametrize("size", [3, 100_000], ids=["small", "recycled"])
def test_results_of_all_calls_are_writable_and_unaliased(client, session_id, size):
    w, g = np.ones(size), np.ones(size)
    session = client.create_session(session_id, w, Momentum(), durable=False)
    results = []
    for _ in range(2):
        results += [client.gradient_step(w, g, 0), *client.momentum_step(w, g), session.step(g), session.pull()]
        results += [session.state()["velocity"], client.apply(SGD(), w, None)[0]]
    for i, result in enumerate(results):
        result[:] = -i
    assert all((result == -i).all() for i, result in enumerate(results))
    assert (w == 1).all()
    assert (g == 1).all()


VIEW_FACTORIES = {
    "slice": lambda array: array[5:9],
    "reshaped view": lambda array: array.reshape(2, -1).T[3],
    "memoryview": memoryview,
    "torch": torch.from_numpy,
    "dlpack": np.from_dlpack,
}


@pytest.mark.parametrize("create_view", VIEW_FACTORIES.values(), ids=VIEW_FACTORIES)
def test_reply_buffer_with_live_view_is_not_reused(client, create_view):
    ones = np.ones(100_000)
    view = create_view(client.gradient_step({"a": ones, "b": ones}, {"b": ones}, 0.5)["b"])
    gc.collect(0)
    for _ in range(3):
        client.gradient_step({"a": ones, "b": ones}, {"b": ones}, 7)
    assert (np.asarray(view) == 0.5).all()
