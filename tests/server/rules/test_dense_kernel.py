"""The dense kernel's memory access: tiles, alignment, threads and non-temporal stores."""

import numpy as np
import pytest

import optstep
from optstep_server.rules.jit.memory_intrinsics import MAX_CACHED_ELEMENTS

LARGE_SIZE = MAX_CACHED_ELEMENTS + 1001


def test_kernel_with_omitted_state_reads_zeros(client):
    params, velocity = client.momentum_step(np.zeros(600), np.zeros(600))
    assert not params.any() and not velocity.any()


def test_parallel_non_temporal_step_with_unaligned_tensors_is_exact(client, session_id):
    # With odd sizes, the large tensor's slots and reply are not aligned to cache lines.
    params = [np.ones(3, np.float32), np.arange(5_000_003, dtype=np.float32)]
    session = client.create_session(session_id, params, optstep.Momentum(0.5, momentum=0.5), durable=False)
    for clip_norm, factor in ((None, 0.5), (1e30, -0.25)):  # Clipping disables incremental computation.
        for result, initial in zip(session.step(params, clip_norm=clip_norm), params, strict=True):
            np.testing.assert_array_equal(result, initial * np.float32(factor))


def test_incremental_step_with_stored_tensors_updates_all(client, session_id):
    weights = np.arange(900_001, dtype=np.float32)
    params = {"mask": np.zeros(700_001, bool), "small": np.ones(3), "w": weights}
    session = client.create_session(session_id, params, optstep.SGD(0.5), durable=False)
    result = session.step({"mask": None, "small": np.ones(3), "w": weights}, stored={"mask": ~params["mask"]})
    assert result["mask"].all() and (result["small"] == 0.5).all()
    np.testing.assert_array_equal(result["w"], weights / 2)
    assert session.state("step") == {"step": {"mask": None, "small": 1, "w": 1}}


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(np.float64, marks=pytest.mark.slow), np.float32, pytest.param(np.float16, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    "rule",
    [
        optstep.Momentum(nesterov=True),
        optstep.SGD(),
        optstep.SGD(momentum=0.9),
        optstep.AdamW(),
        optstep.Adam(amsgrad=True),
        optstep.RMSprop(centered=True),
        optstep.Adagrad(),
        optstep.Yogi(),
        optstep.Lion(),
        optstep.DelayedNesterov(period=2),
        optstep.Ftrl(),
    ],
    ids=lambda rule: "-".join([type(rule).__name__, *rule.slots]),
)
def test_large_tensor_with_any_rule_matches_small_tensor_bitwise(client, session_id, rule, dtype):
    initial, *gradients = np.random.default_rng(0).normal(size=(3, 997)).astype(dtype)
    results = []
    for size in (997, LARGE_SIZE):
        session = client.create_session(session_id, {"w": np.resize(initial, size)}, rule, durable=False)
        replies = [session.step({"w": np.resize(gradient, size)})["w"] for gradient in gradients]
        state = session.state()
        results.append([*replies, session.pull()["w"], *(state[slot]["w"] for slot in rule.slots)])
        session.delete()
    for small, large in zip(*results, strict=True):
        assert np.array_equal(large, np.resize(small, LARGE_SIZE))


@pytest.mark.parametrize("size", [1001, LARGE_SIZE])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30], ids=["NaN", "infinite", "its square overflows"])
def test_step_with_invalid_element_at_any_index_is_rejected(client, session_id, size, value):
    session = client.create_session(session_id, np.ones(size, np.float32), optstep.Adam(), durable=False)
    for index in (0, 15, 520, size - 1):
        gradient = np.ones(size, np.float32)
        gradient[index] = value
        with pytest.raises(optstep.InvalidArgument, match=r"NaN|infinit"):
            session.step(gradient)
    assert session.version == 0 and (session.pull() == 1).all()


@pytest.mark.parametrize("aggregation", [optstep.Sync(1), optstep.Buffered(1)], ids=["Sync", "Buffered"])
def test_large_round_with_unaligned_sums_is_exact(client, session_id, aggregation):
    params = [np.ones(3, np.float32), np.arange(LARGE_SIZE, dtype=np.float32), np.arange(2000.0)]
    session = client.create_session(session_id, params, optstep.SGD(0.25), aggregation=aggregation, durable=False)
    for factor in (0.75, 0.5):
        for result, initial in zip(session.step(params), params, strict=True):
            np.testing.assert_array_equal(result, initial * factor)
