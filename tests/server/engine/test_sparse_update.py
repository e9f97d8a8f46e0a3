"""Steps and reads of selected rows of a table. tests/server/rules compares their arithmetic with torch's."""

import tracemalloc

import ml_dtypes
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import optstep
from optstep import SGD, Adagrad, AdamW, Average, Group, Normal, Rows

TABLE = np.arange(8.0).reshape(4, 2)


@pytest.fixture
def session(client, session_id):
    return client.create_session(session_id, {"table": TABLE, "bias": 1.0}, SGD(0.5))


def test_sparse_step_returns_rows_in_request_order(session):
    indices = np.array([2, 0, 2])
    result = session.step({"table": Rows(indices, np.ones((3, 2))), "bias": 1.0})
    assert result["table"].values.tolist() == [[3, 4], [-0.5, 0.5], [3, 4]]
    assert (result["table"].indices.tolist(), result["bias"]) == ([2, 0, 2], 0.5)
    assert not np.shares_memory(result["table"].indices, indices)
    assert session.pull()["table"].tolist() == [[-0.5, 0.5], [2, 3], [3, 4], [6, 7]]


def test_sparse_step_with_duplicate_indices_sums_rows_first(client, session_id):
    session = client.create_session(session_id, np.ones(2), Adagrad(0.1))
    assert_allclose(session.step(Rows([0, 0], [1.0, 1.0])).values, [0.9, 0.9])
    assert session.state()["sum"].tolist() == [4, 0]


@pytest.mark.parametrize("indices", [[3, 0, 3], [], 2, [[0, 1], [1, 3]], np.uint8([1]), range(4)], ids=repr)
def test_row_indices_of_any_shape_match_numpy_indexing(session, indices):
    expected = TABLE[np.array(indices, int)]
    assert_array_equal(session.pull(rows={"table": indices})["table"], expected, strict=True)
    assert_array_equal(session.step({"table": Rows(indices, expected * 0)})["table"].values, expected, strict=True)


def test_pull_with_rows_and_names_returns_both(session):
    assert_equal(session.pull("bias", rows={"table": [1]}), {"bias": 1.0, "table": [[2, 3]]})


def test_sparse_step_with_out_writes_rows(session):
    out = {"table": np.zeros((1, 2))}
    session.step({"table": Rows([3], [[2, 2]])}, out=out)
    assert out["table"].tolist() == [[5, 6]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(3,), (3, 0), (3, 2, 2)], ids=str)
def test_sparse_steps_in_any_dtype_and_rank_accumulate(client, session_id, dtype, shape):
    table = np.ones(shape, dtype)
    session = client.create_session(session_id, [np.ones(1, np.float16), table], SGD(2**-12), durable=False)
    for _ in range(16):
        _, rows = session.step([None, Rows([1], table[:1])])
    table[1] = 1 - 2**-8
    assert_array_equal(rows.values, table[1:2], strict=True)
    assert_array_equal(session.pull(rows={1: [2, 1]})[1], table[[2, 1]], strict=True)


def test_sparse_and_dense_steps_interleaved_all_apply(session):
    for _ in range(3):
        session.push({"table": np.ones((4, 2))})
        session.push({"table": Rows([0], [[1, 1]])})
    assert_array_equal(session.pull()["table"], TABLE - [[3], [1.5], [1.5], [1.5]])


def test_clip_norm_with_sparse_and_dense_gradients_uses_joint_norm(session):
    result = session.step({"table": Rows([0, 0], [[1, 0], [2, 0]]), "bias": 4.0}, clip_norm=1)
    assert_allclose([*result["table"].values[0], result["bias"]], [-0.3, 1, 0.6], rtol=1e-6)


def test_apply_with_rows_returns_whole_table(client):
    table, state = client.apply(Adagrad(0.5), TABLE, Rows([1], [[3, -3]]))
    table, state = client.apply(Adagrad(0.5), table, Rows([1], [[4, 0]]), state)
    assert_allclose(table, [[0, 1], [1.1, 3.5], [4, 5], [6, 7]])
    assert (state["step"], state["sum"].tolist()) == (2, [[0, 0], [25, 9], [0, 0], [0, 0]])


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 4], 'row 4 is out of range for "table", which has 4 rows'),
        ([-1, 0], "row -1 is out of range"),
        ([0.0, 1.0], "must hold integers"),
        ([True, False], "must hold integers"),
        (np.array([0, 2**64 - 1], np.uint64), "out of range"),
    ],
)
def test_invalid_row_indices_are_rejected(session, indices, message):
    with pytest.raises(optstep.InvalidArgument, match=message):
        session.step({"bias": 1.0, "table": Rows(indices, np.ones((2, 2)))})
    with pytest.raises(optstep.InvalidArgument, match=message):
        session.pull(rows={"table": indices})
    assert_equal(session.pull(), {"table": TABLE, "bias": 1.0})


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"table": Rows([0], np.ones((2, 2)))}, r"shape \(2, 2\), .* need \(1, 2\)"),
        ({"table": Rows([0], [1.0, 1.0])}, r"need \(1, 2\)"),
        ({"table": Rows([0, 0], np.full((2, 2), 1e308))}, 'would leave parameter "table"'),
        ({"table": Rows([0], None)}, "is None"),
        ({"bias": Rows([0], [1.0])}, "is a scalar, so it has no rows"),
    ],
)
def test_invalid_row_values_are_rejected(session, grads, message):
    with pytest.raises(optstep.InvalidArgument, match=message):
        session.step(grads)


@pytest.mark.parametrize(
    ("rule", "message"), [(AdamW(), "weight_decay"), (SGD(weight_decay=0.1), "weight_decay"), (Average(), "sent whole")]
)
def test_sparse_step_with_dense_only_rule_is_rejected(client, session_id, rule, message):
    rows = Rows([0], [[1, 1]])
    with pytest.raises(optstep.InvalidArgument, match=message):
        client.create_session(session_id, TABLE, rule).step(rows)
    with pytest.raises(optstep.InvalidArgument, match=message):
        client.apply(rule, TABLE, rows)


def test_weight_decay_override_rejects_rows_only_in_its_group(client, session_id):
    session = client.create_session(session_id, {"t": TABLE, "w": 1.0}, [Group("t", SGD()), Group("w", SGD())])
    grads, weight_decay_rule = {"t": Rows([0], [[1, 1]]), "w": 0.0}, SGD(1, weight_decay=0.5)
    with pytest.raises(optstep.InvalidArgument, match="weight_decay"):
        session.step(grads, rule=weight_decay_rule)
    assert session.step(grads, rule=[None, weight_decay_rule])["w"] == 0.5


def test_sparse_step_on_large_table_allocates_only_for_rows(client, server, session_id):
    process, indices = psutil.Process(server.process.pid), np.arange(64) * 15_000
    tracemalloc.start()
    try:
        session = client.create_session(session_id, Normal((1_000_000, 32), std=0), SGD(0.5), durable=False)
        initial_rss = process.memory_info().rss
        for _ in range(4):
            session.push(Rows(indices, np.ones((64, 32), np.float32)))
        assert (session.pull(rows=indices) == -2).all()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    table_bytes = session.description.size_bytes
    assert peak < table_bytes / 50
    assert process.memory_info().rss - initial_rss < table_bytes / 8
