"""The options of rules, aggregations and initializers: their checks, and their agreement with the proto."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch
from google.protobuf.descriptor import FieldDescriptor

import optstep
from optstep import SGD, Adam, Momentum, Normal, Uniform
from optstep.v1 import optimizer_pb2, rule_pb2, session_pb2, tensor_pb2
from tests.support.documents import ROOT

PROTO = ROOT / "proto/optstep/v1"
WIRE_TYPES = {
    float: FieldDescriptor.TYPE_DOUBLE,
    float | None: FieldDescriptor.TYPE_DOUBLE,
    tuple[float, float]: FieldDescriptor.TYPE_DOUBLE,
    bool: FieldDescriptor.TYPE_BOOL,
    int: FieldDescriptor.TYPE_INT64,
    int | None: FieldDescriptor.TYPE_INT64,
}


def parse_documented_defaults(message):
    source = (PROTO / Path(message.file.name).name).read_text()
    body = re.search(rf"^message {message.name} {{(.*?)}}$", source, re.DOTALL | re.MULTILINE)[1]
    pairs = re.findall(r"Default (.+)\.\n.* (\w+) = \d+;", body)
    return {name: eval(text, {"true": True, "false": False}) for text, name in pairs}


@pytest.mark.parametrize(
    ("base_class", "proto_message"), [(optstep.Rule, rule_pb2.Rule), (optstep.Aggregation, session_pb2.Aggregation)]
)
def test_option_dataclasses_match_the_proto(base_class, proto_message):
    messages = {field.message_type.name: field.message_type for field in proto_message.DESCRIPTOR.fields}
    subclasses = {
        name: option_class
        for name, option_class in vars(optstep).items()
        if getattr(option_class, "__base__", None) is base_class
    }
    assert messages.keys() == subclasses.keys()
    for name, message in messages.items():
        fields = dataclasses.fields(subclasses[name])
        assert {f.name: f.type for f in message.fields} == {f.name: WIRE_TYPES[f.type] for f in fields}
        assert all(f.has_presence or f.name == "betas" for f in message.fields)
        defaults = {f.name: f.default for f in fields if f.default not in (None, dataclasses.MISSING)}
        assert parse_documented_defaults(message) == defaults


def test_proto_messages_reserve_fields_1_to_4_for_tensors():
    methods = optimizer_pb2.DESCRIPTOR.services_by_name["OptimizerService"].methods
    names = {1: {"parameters"}, 2: {"gradients"}, 3: {"state", "velocities"}, 4: {"rows"}}
    for method in (method for method in methods if method.name != "Exchange"):
        for field in (*method.input_type.fields, *method.output_type.fields):
            is_tensor = field.message_type is tensor_pb2.Tensor.DESCRIPTOR
            assert is_tensor == (field.number <= 4), field.full_name
            assert not is_tensor or field.name in names[field.number], field.full_name


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "SparseAdam", "RMSprop", "Adagrad"])
def test_rule_defaults_match_torch(name):
    torch_defaults = {
        key: each.default for key, each in inspect.signature(getattr(torch.optim, name)).parameters.items()
    }
    for key in ("params", "foreach", "fused", "capturable", "differentiable"):
        torch_defaults.pop(key, None)
    differences = {"SGD": {"lr": 0.01}, "Adam": {"bias_correction": True}}.get(name, {})
    assert dataclasses.asdict(getattr(optstep, name)()) == torch_defaults | differences


@pytest.mark.parametrize(
    ("option_class", "options", "message"),
    [
        (Momentum, {"lr": -0.1}, "lr must be at least 0, not -0.1"),
        (Momentum, {"lr": float("nan")}, "lr must be finite"),
        (Momentum, {"lr": "0.1"}, "lr must be a number"),
        (Momentum, {"lr": None}, "lr must be a number"),
        (Momentum, {"momentum": 1}, r"momentum must be in \[0, 1\), not 1"),
        (Momentum, {"momentum": -0.1}, r"momentum must be in \[0, 1\)"),
        (Momentum, {"nesterov": "no"}, "nesterov must be True or False"),
        (SGD, {"nesterov": True}, "nesterov needs momentum"),
        (Adam, {"betas": 0.9}, "betas must be a pair"),
        (Adam, {"betas": (0.9, 1.0)}, r"betas\[1\] must be in"),
        (Normal, {"shape": (-1, 2)}, "shape must be a whole number"),
        (Normal, {"shape": 2, "std": -1}, "std must be at least 0"),
        (Normal, {"shape": 2, "dtype": int}, "dtype must be float64"),
        (Uniform, {"shape": 2, "low": 2}, "must not be above high"),
    ],
)
def test_invalid_option_is_rejected_by_name(option_class, options, message):
    with pytest.raises(optstep.InvalidArgument, match=message):
        option_class(**options)
