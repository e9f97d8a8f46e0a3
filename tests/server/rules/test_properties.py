"""One table of rules, crossed with the properties that all must have. A new rule needs a row here."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import optstep
from optstep import Rows

RULES = [
    optstep.Momentum(0.1),
    optstep.Momentum(0.1, nesterov=True),
    optstep.SGD(0.1),
    optstep.SGD(0.1, momentum=0.5, dampening=0.2),
    optstep.DelayedNesterov(0.3, momentum=0.5, period=2),
    optstep.Adam(0.1),
    optstep.Adam(0.1, amsgrad=True),
    optstep.AdamW(0.1, weight_decay=0),
    optstep.SparseAdam(0.1),
    optstep.RMSprop(0.05),
    optstep.RMSprop(0.05, centered=True),
    optstep.RMSprop(0.01, momentum=0.5, centered=True),
    optstep.Adagrad(0.5, lr_decay=0.01, initial_accumulator_value=0.3),
    optstep.Yogi(0.1),
    optstep.Lion(0.02),
    optstep.Ftrl(0.5, l1=0.01),
]


def generate_array(*shape, dtype=np.float64):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


@pytest.fixture(params=RULES, ids=lambda rule: "-".join([type(rule).__name__, *rule.slots]))
def rule(request):
    return request.param


@pytest.fixture
def create_session(client, session_id, rule):
    return lambda params: client.create_session(session_id, params, rule, durable=False)


def test_rule_table_lists_every_exported_rule():
    rule_classes = {
        rule_class for rule_class in vars(optstep).values() if getattr(rule_class, "__base__", None) is optstep.Rule
    }
    assert rule_classes - set(map(type, RULES)) == {optstep.Average}


def test_rule_on_quadratic_converges_to_minimum(create_session):
    w, minimum = np.zeros(3), np.array([0.5, -0.4, 0.3])
    session = create_session(w)
    for _ in range(60):
        w = session.step(w - minimum)
    assert np.abs(w - minimum).max() < 0.15


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_apply_and_session_with_same_gradients_match_bitwise(client, create_session, rule, dtype):
    params, state = generate_array(2100, dtype=dtype), None
    session = create_session(params)
    for grads in generate_array(3, 2100, dtype=dtype):
        session.push(grads)
        params, state = client.apply(rule, params, grads, state)
    assert_equal(session.checkpoint(), (params, state))
    assert state.keys() - {"master"} == {"step", *rule.slots}
    assert (params.dtype, state["step"]) == (dtype, 3)


def test_half_precision_step_equals_rounded_float32_step(create_session):
    half_dtypes = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
    values = np.round(generate_array(4, 100) * 16) / 16  # Every dtype holds these exactly.
    session = create_session(
        {name: values[0].astype(dtype) for name, dtype in {"full": np.float32, **half_dtypes}.items()}
    )
    for grads in values[1:]:
        result = session.step(dict.fromkeys(["full", *half_dtypes], grads))
    for name, dtype in half_dtypes.items():
        assert_array_equal(result[name], result["full"].astype(dtype), strict=True)
        assert_array_equal(session.state()["master"][name], result["full"], strict=True)


def test_step_with_split_tensor_matches_whole_tensor(create_session):
    def split_array(array):
        return {"whole": array, "parts": np.split(array, [0, 1, 8, 2057, 4105])}

    session = create_session(split_array(generate_array(5000, dtype=np.float32)))
    for grads in generate_array(2, 5000, dtype=np.float32):
        result = session.step(split_array(grads))
    assert_array_equal(np.concatenate(result["parts"]), result["whole"])


def test_sparse_step_with_every_row_matches_dense_step(create_session):
    order = [3, 0, 2, 1]
    session = create_session(dict.fromkeys(["dense", "rows"], generate_array(4, 5)))
    for grads in generate_array(3, 4, 5):
        session.push({"dense": grads, "rows": Rows(order, grads[order])})
    params, state = session.checkpoint()
    for tensors in (params, *state.values()):
        assert_array_equal(tensors["rows"], tensors["dense"])


def test_step_without_gradient_keeps_weights_and_state(create_session):
    session = create_session({"idle": generate_array(3), "table": generate_array(3, 2)})
    session.push({"idle": generate_array(3), "table": generate_array(3, 2)})

    def get_untouched_values():
        params, state = session.checkpoint()
        return state.pop("step")["idle"], [
            (tensors["idle"], tensors["table"][::2]) for tensors in (params, *state.values())
        ]

    before = get_untouched_values()
    session.push({"table": Rows([1], [[1.0, 1.0]])})
    assert_equal(get_untouched_values(), before)


def test_first_step_with_zero_lr_keeps_weights(create_session):
    assert_array_equal(create_session(generate_array(9)).step(np.ones(9), lr=0), generate_array(9))


def test_step_with_zero_weights_and_gradient_in_float16_gives_zero(create_session):
    zeros = np.zeros(9, np.float16)
    assert_array_equal(create_session(zeros).step(zeros), zeros)


@pytest.mark.parametrize("invalid_value", [np.nan, -np.inf])
def test_step_with_one_non_finite_element_changes_no_tensor(create_session, invalid_value):
    params = {"a": generate_array(3), "table": generate_array(3, 2), "z": generate_array(3000)}
    session = create_session(params)
    session.push(params)
    before = session.checkpoint()
    for name, grads in {
        "z": np.append(generate_array(2999), invalid_value),
        "table": Rows([0, 2], [[1, 1], [1, invalid_value]]),
    }.items():
        with pytest.raises(optstep.InvalidArgument, match=f'gradient "{name}" holds'):
            session.step({**params, "table": Rows([1], [[1, 1]]), name: grads})
    assert_equal(session.checkpoint(), before)
    assert session.version == 1


def test_step_with_overflowing_result_is_rejected(create_session):
    session = create_session({"w": np.full(2, 3e38, np.float32)})
    with pytest.raises(optstep.InvalidArgument, match='would leave parameter "w"'):
        session.step({"w": np.full(2, -3e38)}, lr=3e38)
