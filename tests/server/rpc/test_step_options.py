"""An option that a step's rule leaves unset keeps the session's value."""

import grpc
import pytest

from optstep import SGD, Adam, Buffered, Group
from optstep.v1 import optimizer_pb2 as pb


def send_step(stub, session_id, *rules, names=("0",)):
    gradients = [{"name": name, "values": [1]} for name in names]
    reply = stub.Step(pb.StepRequest(session_id=session_id, gradients=gradients, rules=rules))
    return [tensor.values[0] for tensor in reply.parameters]


@pytest.mark.parametrize("aggregation", [None, Buffered(1)], ids=repr)
@pytest.mark.parametrize(
    ("rule", "override", "expected"),
    [
        (SGD(0.5, weight_decay=0.1), {"sgd": {"weight_decay": 0}}, 9.5),
        (SGD(0.5, weight_decay=0.1), {"sgd": {}}, 9),
        (SGD(0.5, maximize=True), {"sgd": {"lr": 1}}, 11),
        (SGD(0.5, maximize=True), {"sgd": {"maximize": False}}, 9.5),
        (SGD(0.5, momentum=0.5), {"sgd": {"nesterov": True}}, 9.25),
        (Adam(1, betas=(0.5, 0.75), eps=0), {"adam": {"bias_correction": False}}, 9),
        (Adam(1, eps=0, bias_correction=False), {"adam": {"betas": [0.75, 0.75]}}, 9.5),
    ],
)
def test_step_rule_with_unset_options_keeps_session_values(
    client, stub, session_id, aggregation, rule, override, expected
):
    client.create_session(session_id, 10.0, rule, aggregation=aggregation)
    assert send_step(stub, session_id, override) == pytest.approx([expected])


def test_step_rule_for_all_groups_keeps_each_groups_values(client, stub, session_id):
    groups = [Group(["a"], SGD(1, weight_decay=1)), Group(["b"], SGD(2, weight_decay=1))]
    client.create_session(session_id, {"a": 10.0, "b": 10.0}, groups)
    assert send_step(stub, session_id, {"sgd": {"weight_decay": 0}}, names="ab") == [9, 8]


@pytest.mark.parametrize(("options", "message"), [({"dampening": 0.5}, "nesterov needs"), ({"lr": -1}, "lr must be")])
def test_step_rule_that_is_invalid_once_merged_is_rejected(client, stub, session_id, options, message):
    session = client.create_session(session_id, 10.0, SGD(0.5, momentum=0.5, nesterov=True))
    with pytest.raises(grpc.RpcError, match=message):
        send_step(stub, session_id, {"sgd": options})
    assert session.pull() == 10


def test_python_step_rule_replaces_every_option(client, session_id):
    session = client.create_session(session_id, 10.0, SGD(0.5, weight_decay=0.1, maximize=True))
    assert session.step(1.0, rule=SGD()) == 9.99
