"""Results have the same nesting as the arguments."""

from collections import OrderedDict, UserDict, defaultdict, namedtuple

import numpy as np
import pytest

import optstep
from optstep import SGD, Adam, Group

Layer = namedtuple("Layer", "weight bias")
Empty = namedtuple("Empty", "")

# Each takes the value of every element.
NESTINGS = {
    "number": lambda x: x,
    "numpy scalar": np.float32,
    "0-d array": np.array,
    "list": lambda x: [np.full(2, x), np.full((), x)],
    "list of one": lambda x: [np.full(1, x)],
    "tuple": lambda x: (np.full(2, x), x),
    "flax": lambda x: {"params": {"Dense_0": {"kernel": np.full((2, 2), x), "bias": np.full(2, x)}, "scale": x}},
    "stax": lambda x: [(np.full((2, 2), x), np.full(2, x)), (), [], (np.full(2, x),)],
    "empty dict": lambda x: {"w": np.full(2, x), "dropout": {}},
    "int keys": lambda x: {3: np.full(2, x), 0: {1: x}},
    "tuple keys": lambda x: {("dense", "kernel"): np.full(2, x), ("dense", 0): x},
    "odd keys": lambda x: {"a.b": x, "mlp/~/linear": x, "重み \n": x},
    "empty tensors": lambda x: {"a": np.full((0, 3), x), "b": np.full(2, x), "c": np.full(0, x, np.float32)},
}
# Containers that only their creator's process has.
CUSTOM_CONTAINERS = {
    "namedtuples": lambda x: [Layer(np.full(2, x), np.full(1, x)), Empty()],
    "namedtuple of numbers": lambda x: Layer(x, x),
    "namedtuples of numbers": lambda x: [Layer(x, x), Layer(x, x)],
    "OrderedDict": lambda x: OrderedDict(z=np.full(2, x), a=np.full(2, x)),
    "Mapping": lambda x: UserDict(layer=UserDict(w=np.full(2, x))),
}


def to_comparable(tree):
    """Return a form in which == also compares types, dtypes and order."""
    if hasattr(tree, "items"):
        return type(tree), [(key, to_comparable(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), [to_comparable(value) for value in tree]
    return type(tree), np.asarray(tree).dtype, np.shape(tree), np.asarray(tree).tolist()


@pytest.mark.parametrize("nest", (NESTINGS | CUSTOM_CONTAINERS).values(), ids=NESTINGS | CUSTOM_CONTAINERS)
def test_results_of_all_calls_keep_the_nesting(client, session_id, nest):
    assert to_comparable(client.gradient_step(nest(2.0), nest(1.0), 0.5)) == to_comparable(nest(1.5))
    assert to_comparable(client.momentum_step(nest(2.0), nest(1.0), nest(1.0), lr=0.5, momentum=0.25)) == to_comparable(
        (nest(1.25), nest(0.75))
    )
    rule = optstep.Momentum(0.5, momentum=0.5)
    params, state = client.apply(rule, nest(2.0), nest(1.0))
    assert to_comparable(client.apply(rule, params, nest(1.0), state)[0]) == to_comparable(nest(0.75))

    session = client.create_session(session_id, nest(2.0), rule)
    assert to_comparable(session.step(nest(1.0))) == to_comparable(session.pull()) == to_comparable(nest(1.5))
    session.assign(*session.checkpoint())
    assert to_comparable(session.state()["velocity"]) == to_comparable(nest(0.5))


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_session_opened_by_another_handle_keeps_the_nesting(client, session_id, nest):
    client.create_session(session_id, nest(2.0), SGD(), durable=False)
    assert to_comparable(client.session(session_id).pull()) == to_comparable(nest(2.0))


def test_namedtuple_fields_become_tensor_names(client, session_id):
    client.create_session(session_id, Layer(1.0, 1.0), [Group("bias", SGD(0.5)), Group(None, SGD(0.25))])
    other = client.session(session_id)
    assert other.step((1.0, 1.0)) == (0.75, 0.5)
    assert other.step({"bias": 1.0}) == {"bias": 0.0}
    assert other.pull().weight == 0.75


def test_mapping_that_cannot_be_rebuilt_is_returned_as_dict(client):
    assert to_comparable(client.gradient_step(defaultdict(list, w=2.0), {"w": 1.0}, 0.5)) == to_comparable({"w": 1.5})


def test_gradients_as_lists_are_matched_by_name(client):
    params = {"a": np.zeros(2), "b": [np.zeros(2), np.zeros(1)]}
    result = client.gradient_step(params, {"b": [[1, 2], [3]], "a": (4, 5)}, 1)
    assert to_comparable(result) == to_comparable(
        {"a": np.array([-4.0, -5]), "b": [np.array([-1.0, -2]), np.array([-3.0])]}
    )


def test_nested_list_of_numbers_is_one_tensor(client):
    result = client.gradient_step([[1, 2], [3, np.float32(4)]], [np.ones(2), np.ones(2)], 1)
    assert to_comparable(result) == to_comparable(np.array([[0.0, 1], [2, 3]]))
    assert to_comparable(client.gradient_step([], [], 1)) == to_comparable(np.array([]))


def test_step_with_none_subtree_leaves_it_unchanged(client, session_id):
    params = {"frozen": {"w": 1.0, "b": [np.ones(1)]}, "head": 1.0}
    session = client.create_session(session_id, params, SGD(0.5))
    assert to_comparable(session.step({"frozen": None, "head": 1.0})) == to_comparable({**params, "head": 0.5})


def test_group_with_path_prefix_selects_its_tensors(client):
    params = {"head": {"w": 1.0, "b": 1.0}, "header": 1.0, 0: 1.0}
    groups = [Group("head", SGD(0.5)), ([0], SGD(1)), Group(None, SGD(0.25))]
    assert client.apply(groups, params, params)[0] == {"head": {"w": 0.5, "b": 0.5}, "header": 0.75, 0: 0.0}
    assert client.apply(Group(None, SGD(0.5)), 1.0, 1.0)[0] == 0.5


@pytest.mark.parametrize(
    ("params", "grads", "message"),
    [
        ([np.ones(3), np.ones(3)], np.ones(3), "one gradient tensor is given for 2 parameters"),
        ([np.ones(3), np.ones(3)], [1.0, 1.0, 1.0], "one gradient tensor is given for 2 parameters"),
        ([np.ones(3), np.ones(3)], [np.ones(3)], "1 gradient for 2 parameters"),
        ({"w": 1.0}, {"v": 1.0}, 'no parameter named "v"; the parameters are "w"'),
        ({"a.b": 1.0, "a": {"b": 1.0}}, {}, '"a.b" is given more than once'),
        ({"": 1.0}, {}, "non-empty Unicode text"),
        ({"\ud800": 1.0}, {}, "non-empty Unicode text"),
        (None, 1.0, "the parameters are None"),
    ],
)
def test_gradient_step_with_mismatched_nesting_is_rejected(client, params, grads, message):
    with pytest.raises(optstep.InvalidArgument, match=message):
        client.gradient_step(params, grads, 0.1)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Adam, "pass a rule"),
        ("adam", "pass a rule"),
        ({"fc": Adam()}, "pass a rule"),
        ([Adam(), Adam()], "pass a rule"),
        ([(Adam(), ["fc"])], "pass a rule"),
        (type("Mine", (Adam,), {})(), "must be one of optstep's"),
        ([Group("fc", Adam())], 'no rule is given for "out"'),
        ([Group("conv", Adam())], '"conv", but there is no such parameter'),
        ([Group("fc", Adam()), Group(["fc", "out"], SGD())], '"fc" more than once'),
    ],
)
def test_create_session_with_invalid_groups_is_rejected(client, session_id, rule, message):
    with pytest.raises(optstep.InvalidArgument, match=message):
        client.create_session(session_id, {"fc": 1.0, "out": 1.0}, rule)
