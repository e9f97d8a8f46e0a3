"""Inputs at the limits: deep nesting, integers beyond int64, and lazy torch views."""

import functools
import json

import numpy as np
import pytest
import torch

import optstep
from optstep import SGD, Rows
from optstep.v1 import optimizer_pb2 as pb
from tests.support import wire

WRAPPERS = {"dict": lambda inner: {"a": inner}, "list": lambda inner: [inner], "tuple": lambda inner: (inner,)}


def nest(leaf, wrap, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), leaf)


def create_cycle(container, *keys):
    for key in keys:
        container[key] = container
    return container


@pytest.mark.parametrize("kind", WRAPPERS)
def test_nesting_at_depth_limit_is_stepped(client, session_id, kind):
    client.create_session(session_id, nest(np.ones(1), WRAPPERS[kind], 100), SGD(0.25))
    session = client.session(session_id)
    session.push(nest(np.ones(1), WRAPPERS[kind], 100))
    assert session.pull() == nest(np.array([0.75]), WRAPPERS[kind], 100)


TOO_DEEP = {
    **{
        f"{kind}_{depth}": functools.partial(nest, np.ones(1), wrap, depth)
        for kind, wrap in WRAPPERS.items()
        for depth in (101, 5000)
    },
    "numbers_65": functools.partial(nest, 1.0, WRAPPERS["list"], 65),
    "numbers_5000": functools.partial(nest, 1.0, WRAPPERS["list"], 5000),
    "dict_cycle": lambda: create_cycle({}, "a", "b"),
    "list_cycle": lambda: create_cycle([None, None], 0, 1),
}


@pytest.mark.parametrize("case", TOO_DEEP)
def test_nesting_past_depth_limit_is_invalid_argument(client, session_id, case):
    value, session = TOO_DEEP[case](), client.create_session(session_id, np.ones(1), SGD())
    for call in (
        lambda: client.create_session(f"{session_id}-deep", value, SGD()),
        lambda: client.gradient_step(value, value, 0.1),
        lambda: client.apply(SGD(), np.ones(1), np.ones(1), {"velocity": value}),
        lambda: session.step(value),
        lambda: session.assign(value),
        lambda: session.pull(rows={"0": value}),
    ):
        with pytest.raises(optstep.InvalidArgument, match=r"nested more than (100|64) levels deep"):
            call()
    assert session.info().version == 0


@pytest.mark.parametrize("depth", [101, 400])
def test_session_with_too_deep_recorded_structure_opens_flat(client, stub, session_id, depth):
    name = ".".join("a" * depth)
    request = pb.CreateSessionRequest(session_id=session_id, parameters=[wire.encode_tensor(name, np.ones(1))])
    request.rule.sgd.lr = 0.1
    request.settings.structure = json.dumps(nest("array", lambda inner: ["dict", ["a"], [inner]], depth))
    wire.call_unary(stub, request)
    assert client.session(session_id).pull() == {name: np.ones(1)}


@pytest.mark.parametrize(
    ("indices", "reported"),
    [
        (np.array([3, 2**64 - 1], np.uint64), 2**64 - 1),
        (np.array([2**63], ">u8"), 2**63),
        (np.array([2**64], object), 2**64),
        ([2**64 - 1], 2**64 - 1),
        ([2**64 - 1, 3], 2**64 - 1),
        ([[3], [2**70 + 1]], 2**70 + 1),
        ([3, -(2**63) - 1], -(2**63) - 1),
        ([np.uint64(10), 3], 10),
    ],
    ids=str,
)
def test_row_index_out_of_range_is_reported_with_its_value(client, session_id, indices, reported):
    session = client.create_session(session_id, {"table": np.ones((10, 2))}, SGD())
    for call in (
        lambda: session.pull(rows={"table": indices}),
        lambda: session.step({"table": Rows(indices, np.ones((*np.shape(indices), 2)))}),
    ):
        with pytest.raises(optstep.InvalidArgument, match=f'^row {reported} is out of range for "table"') as raised:
            call()
        assert raised.value.reason == "ROW_OUT_OF_RANGE"


def test_step_count_beyond_int64_is_reported_with_its_value(client):
    with pytest.raises(optstep.InvalidArgument, match=f"is {2**64 - 1}, which does not fit int64"):
        client.apply(SGD(), 1.0, 1.0, {"step": np.uint64(2**64 - 1)})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_torch_negative_view_reads_as_negated_values(client, dtype, requires_grad):
    view = torch._neg_view(torch.tensor([1.0, -2.0], dtype=dtype, requires_grad=requires_grad))
    assert view.is_neg()
    assert client.gradient_step(view, view, 0.5).tolist() == [-0.5, 1.0]


def test_torch_conjugate_view_reads_as_conjugated_values(client):
    conjugate = torch.tensor([1 + 2j, 3 - 4j]).conj()
    assert client.gradient_step(conjugate.real, conjugate.imag, 0.5).tolist() == [2.0, 1.0]
    with pytest.raises(optstep.InvalidArgument, match="has elements of type complex64"):
        client.gradient_step(conjugate, conjugate, 0.5)
