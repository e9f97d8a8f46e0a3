"""Unary calls through the generated stub."""

import math

import grpc
import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict
from grpc_status import rpc_status

from optstep import SGD, Momentum
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.tensor_pb2 import Tensor
from tests.support import wire


def call_with_json(stub, method, **fields):
    return MessageToDict(wire.call_unary(stub, ParseDict(fields, getattr(pb, f"{method}Request")())))


def build_tensor(*values, **fields):
    return {"values": list(values), **fields}


def get_rpc_error(send):
    with pytest.raises(grpc.RpcError) as caught:
        send()
    return caught.value


def test_gradient_step_with_values_returns_values(stub):
    reply = call_with_json(
        stub, "GradientStep", parameters=[build_tensor(2, -1)], gradients=[build_tensor(4, -2)], lr=0.1
    )
    assert reply == {"parameters": [build_tensor(1.6, -0.8, name="0", dtype="DTYPE_FLOAT64", shape=["2"])]}


def test_momentum_step_unset_options_use_defaults_and_zero_does_not(stub):
    fields = {
        "parameters": [build_tensor(1)],
        "gradients": [build_tensor(0.1)],
        "velocities": [build_tensor(0.1)],
        "decimals": 3,
    }
    for options, expected in [({}, [0.909, 0.091]), ({"lr": 0}, [0.91, 0.09]), ({"momentum": 0}, [0.999, 0.001])]:
        reply = call_with_json(stub, "MomentumStep", **fields, **options)
        assert reply["parameters"][0]["values"] + reply["velocities"][0]["values"] == expected


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_gradient_step_with_data_returns_data(stub, dtype):
    w = np.arange(6).reshape(2, 3).astype(dtype)
    request = pb.GradientStepRequest(
        parameters=[wire.encode_tensor("w", w)], gradients=[wire.encode_tensor("w", w)], lr=0.5
    )
    assert list(stub.GradientStep(request).parameters) == [wire.encode_tensor("w", (w / 2).astype(dtype))]


def test_momentum_step_creates_session_only_with_create_if_missing(stub, session_id):
    fields = {"parameters": [build_tensor(1)], "gradients": [build_tensor(1)], "session_id": session_id, "decimals": 6}
    assert get_rpc_error(lambda: call_with_json(stub, "MomentumStep", **fields)).code() == grpc.StatusCode.NOT_FOUND
    call_with_json(stub, "MomentumStep", **fields, create_if_missing=True)
    reply = call_with_json(stub, "MomentumStep", **fields)
    assert (reply["velocities"][0]["values"], reply["outcome"]["version"]) == ([0.019], "2")


def test_session_methods_accept_and_return_values(stub, client, session_id):
    table = build_tensor(1, 2, 3, 4, name="t", shape=[2, 2])
    call_with_json(stub, "CreateSession", session_id=session_id, parameters=[table], rule={"sgd": {"lr": 0.5}})
    rows = [build_tensor(1, name="t")]
    reply = call_with_json(stub, "Step", session_id=session_id, rows=rows, gradients=[build_tensor(2, 2, name="t")])
    assert reply["parameters"][0]["values"] == [2, 3]
    assert call_with_json(stub, "Pull", session_id=session_id, as_values=True)["parameters"][0]["values"] == [
        1,
        2,
        2,
        3,
    ]
    assert client.session(session_id).pull()["t"].tolist() == [[1, 2], [2, 3]]
    call_with_json(stub, "DeleteSession", session_id=session_id)
    assert (
        get_rpc_error(lambda: call_with_json(stub, "GetSession", session_id=session_id)).code()
        == grpc.StatusCode.NOT_FOUND
    )


def test_step_with_duplicate_id_applies_once(stub, client, session_id):
    client.create_session(session_id, 1.0, SGD(0.1))
    for repeated in (None, True):
        reply = call_with_json(
            stub, "Step", session_id=session_id, gradients=[build_tensor(1)], guard={"step_id": "once"}
        )
        outcome = reply["outcome"]
        assert (reply["parameters"][0]["values"], outcome["version"], outcome.get("repeated")) == ([0.9], "1", repeated)


def test_list_sessions_with_concurrent_deletes_returns_each_session_once(stub, client, session_id):
    names = [f"{session_id}/{suffix}" for suffix in ("A", "a", "a b", "z", "é", "重")]
    for name in names[::-1]:
        client.create_session(name, 1.0, SGD(), durable=False)
    listed, request = [], pb.ListSessionsRequest(page_size=2)
    while True:
        page = stub.ListSessions(request)
        assert len(page.sessions) <= 2
        for name in (info.session_id for info in page.sessions if info.session_id in names):
            listed.append(name)
            client.delete_session(name)
        if not page.next_page_token:
            break
        request.page_token = page.next_page_token
    assert listed == names


@pytest.mark.slow
def test_client_list_sessions_reads_all_pages(serve):
    names = [f"{i:04}" for i in range(1001)]
    client = serve(None).client
    for name in names:
        client.create_session(name, 1.0, SGD())
    assert [info.session_id for info in client.list_sessions()] == names


WEIGHTS = Tensor(name="w", values=[1, 2])
INVALID_GRADIENTS = {
    r"has shape (3,), but the parameter has shape (2,)": [Tensor(name="w", values=[1, 2, 3])],
    r"has shape (), but the parameter has shape (2,)": [Tensor(name="w", values=[1])],
    '"w" has 15 bytes, but float64 of shape (2,) needs 16': [Tensor(name="w", shape=[2], data=bytes(15))],
    '"w" has 17 bytes': [Tensor(name="w", shape=[2], data=bytes(17))],
    '"w" has 0 bytes': [Tensor(name="w", shape=[2])],
    '"w" has 3 values': [Tensor(name="w", shape=[2], values=[1, 2, 3])],
    '"w" has both': [Tensor(name="w", values=[1, 2], data=bytes(16))],
    '"w" has the impossible shape (-2,)': [Tensor(name="w", shape=[-2])],
    '"w" has the impossible shape (4611686018427387904, 4)': [Tensor(name="w", shape=[2**62, 4])],
    '"w" has the unknown dtype 99': [Tensor(name="w", dtype=99, values=[1, 2])],
    '"w" is int32': [Tensor(name="w", dtype="DTYPE_INT32", values=[1, 2])],
    'no parameter named "v"': [WEIGHTS, Tensor(name="v", values=[1, 2])],
    '"w" is given more than once': [WEIGHTS, WEIGHTS],
    '"w" holds NaN at index (1,)': [Tensor(name="w", values=[1, math.nan])],
    '"w" holds infinity at index (0,)': [Tensor(name="w", values=[math.inf, 1])],
    'would leave parameter "w"': [Tensor(name="w", values=[1, 1e308])],
}


@pytest.mark.parametrize(("message", "gradients"), INVALID_GRADIENTS.items(), ids=range(len(INVALID_GRADIENTS)))
def test_step_methods_invalid_gradient_is_rejected_by_name(stub, client, session_id, message, gradients):
    session = client.create_session(session_id, {"w": [1.0, 2.0]}, Momentum(), durable=False)
    tensors = {"parameters": [WEIGHTS], "gradients": gradients}
    for request in (
        pb.GradientStepRequest(**tensors, lr=10),
        pb.MomentumStepRequest(**tensors, lr=10),
        pb.MomentumStepRequest(**tensors, lr=10, session_id=session_id + "-velocity", create_if_missing=True),
        pb.ApplyRequest(**tensors, rule={"sgd": {"lr": 10}}),
        pb.StepRequest(gradients=gradients, lr=10, session_id=session_id),
    ):
        error = get_rpc_error(lambda request=request: wire.call_unary(stub, request))
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert message in error.details()
    assert (session.pull()["w"].tolist(), session.version) == ([1, 2], 0)
    assert session_id + "-velocity" not in [info.session_id for info in client.list_sessions()]


INVALID_REQUESTS = [
    (pb.GradientStepRequest(parameters=[WEIGHTS]), "lr is required"),
    (pb.GradientStepRequest(parameters=[WEIGHTS], lr=-1), "lr must be at least 0"),
    (pb.GradientStepRequest(parameters=[WEIGHTS], lr=math.nan), "lr must be finite"),
    (pb.GradientStepRequest(parameters=[WEIGHTS, WEIGHTS], lr=1), 'parameter "w" is given more than once'),
    (pb.GradientStepRequest(parameters=[Tensor(values=[math.nan])], lr=1), 'parameter "0" holds NaN'),
    (pb.MomentumStepRequest(parameters=[WEIGHTS], lr=-1), "lr must be at least 0"),
    (pb.MomentumStepRequest(parameters=[WEIGHTS], momentum=1), "momentum must be in [0, 1)"),
    (pb.MomentumStepRequest(parameters=[WEIGHTS], momentum=-0.5), "momentum must be in [0, 1)"),
    (
        pb.MomentumStepRequest(parameters=[WEIGHTS], velocities=[Tensor(name="w", values=[1])]),
        'velocity "w" has shape ()',
    ),
    (pb.MomentumStepRequest(parameters=[WEIGHTS], session_id=""), "session_id must not be empty"),
    (pb.ApplyRequest(parameters=[WEIGHTS]), 'no rule is given for "w"'),
    (pb.ApplyRequest(parameters=[WEIGHTS], rule={"adam": {"betas": [0.9]}}), "betas must be a pair"),
    (pb.ApplyRequest(parameters=[WEIGHTS], rule={"sgd": {}}, clip_norm=0), "clip_norm must be above 0"),
    (pb.ApplyRequest(parameters=[WEIGHTS], rule={"sgd": {}}, state=[Tensor(slot="gradient")]), "not a kind of state"),
    (pb.ApplyRequest(parameters=[WEIGHTS], rule={"sgd": {}}, rows=[Tensor(name="w", values=[0.5])]), "cannot hold"),
    (pb.ApplyRequest(parameters=[WEIGHTS], rule={"sgd": {}}, rows=[Tensor(name="w", values=[0])]), "but no gradient"),
    (pb.CreateSessionRequest(session_id="x", parameters=[WEIGHTS], settings={"ttl": 0}), "ttl must be above 0"),
    (pb.CreateSessionRequest(session_id="x", initializers=[{}], rule={"sgd": {}}), "has no distribution"),
    (
        pb.CreateSessionRequest(session_id="x", parameters=[WEIGHTS], rule={"sgd": {}}, velocity_only=True),
        "one Momentum",
    ),
    (pb.ListSessionsRequest(page_size=-1), "page_size"),
    (pb.ListSessionsRequest(page_token="?"), "page_token"),
]


@pytest.mark.parametrize(
    ("invalid_request", "message"), INVALID_REQUESTS, ids=[message for _, message in INVALID_REQUESTS]
)
def test_request_invalid_is_rejected_with_cause_and_error_info(stub, invalid_request, message):
    status = rpc_status.from_call(get_rpc_error(lambda: wire.call_unary(stub, invalid_request)))
    assert status.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert message in status.message
    assert [detail.TypeName() for detail in status.details] == ["google.rpc.ErrorInfo"]


def test_pull_reply_over_message_limit_recommends_stream(stub, session_id):
    zeros = {"tensor": {"shape": [9_000_000]}, "normal": {}}
    call_with_json(
        stub,
        "CreateSession",
        session_id=session_id,
        initializers=[zeros],
        rule={"sgd": {}},
        settings={"durable": False},
    )
    error = get_rpc_error(lambda: call_with_json(stub, "Pull", session_id=session_id))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "Exchange stream" in error.details()
