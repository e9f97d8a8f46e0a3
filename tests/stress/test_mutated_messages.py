"""Fuzzing: valid requests with mutated fields or bytes. Each must be applied or refused atomically."""

import contextlib
import math
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import optstep
from optstep.protocol import codec, framing, status
from optstep.tensors.layout import DTYPES
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from optstep.v1.tensor_pb2 import Dtype
from tests.support.quantization import encode_blocks
from tests.support.servers import ServerProcess

SERVICE = pb.DESCRIPTOR.services_by_name["OptimizerService"]
REQUEST_FIELD_NAMES = {
    field.message_type: field.name for field in pb.ExchangeRequest.DESCRIPTOR.oneofs_by_name["request"].fields
}
ITEM_SIZES = {Dtype.Value(f"DTYPE_{name.upper()}"): dtype.itemsize for name, dtype in DTYPES.items()}
BOUNDS_CHECKED_COMMAND = [sys.executable, Path(__file__).with_name("bounds_checked_server.py")]
REFUSAL_CODES = {"INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "ABORTED", "RESOURCE_EXHAUSTED"}
PARAMS = {
    "w": np.ones((4, 3), np.float32),
    "half": np.ones((4, 3), bfloat16),
    "wide": np.ones((2, 1500)),
    "mean": np.ones(3, np.float16),
    "scalar": np.array(1.0),
    "empty": np.ones((0, 3)),
    "count": np.arange(3, dtype=np.int8),
}
GROUPS = [optstep.Group(["mean"], optstep.Average()), optstep.Group(None, optstep.Adam(amsgrad=True))]
STRINGS = [
    *PARAMS,
    "",
    "0",
    "direct",
    "buffered",
    "momentum",
    "step",
    "master",
    "exp_avg",
    "max_exp_avg_sq",
    "velocity",
]
STRINGS += ["round.sum", "round.indices", "round.rows", "gradient", "*", "{}", "[", "\0", "é" * 2000]
INTEGERS = [0, 0, 1, 1, 2, 3, 4, 5, 12, 64, 1500, -1, 2**31 - 1, -(2**31), 2**32, 2**53, 2**55, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 3.0, 1e-320, 1e-300, 1e30, 1e300, 1.7e308, math.inf, math.nan]


def build_tensor(name, array=None, slot=""):
    array = np.asarray(PARAMS[name] if array is None else array)
    dtype = f"DTYPE_{array.dtype.name.upper()}"
    return {"name": name, "dtype": dtype, "shape": array.shape, "data": array.tobytes(), "slot": slot}


def build_valid_requests(open_round):
    dense = [build_tensor(name) for name in PARAMS if name != "count"]
    sparse = {
        "gradients": [build_tensor("half", np.ones((2, 3)))],
        "rows": [build_tensor("half", np.array([3, 3], np.uint8))],
    }
    state = [
        build_tensor("w", slot="exp_avg"),
        build_tensor("w", 3, "step"),
        build_tensor("half", PARAMS["w"], "master"),
    ]
    adam, pair = {"adam": {"lr": 0.1, "betas": [0.9, 0.99]}}, {"parameters": dense[:2], "gradients": dense[:2]}
    all_tensors, worker = [*dense, build_tensor("count")], {"name": "me", "token": "mine"}
    groups = [{"names": ["mean"], "rule": {"average": {}}}, {"names": [*PARAMS.keys() - {"mean"}], "rule": adam}]
    groups[1]["names"].sort()
    table = {"tensor": {"name": "table", "dtype": "DTYPE_FLOAT16", "shape": [5, 2]}, "normal": {"std": 1}}
    return [
        pb.GradientStepRequest(parameters=[{"values": [1, 2]}], gradients=[{"values": [3, 4]}], lr=0.1),
        pb.MomentumStepRequest(**pair, velocities=dense[:1], lr=0.1, momentum=0.5, decimals=2),
        pb.MomentumStepRequest(**pair, session_id="momentum", create_if_missing=True),
        pb.ApplyRequest(parameters=all_tensors, gradients=dense, state=state, groups=groups, clip_norm=1),
        pb.ApplyRequest(parameters=dense, **sparse, rule={"adagrad": {"initial_accumulator_value": 0.1}}),
        pb.CreateSessionRequest(session_id="new", parameters=all_tensors, state=state, rule=adam, initializers=[table]),
        pb.CreateSessionRequest(
            session_id="new",
            parameters=open_round.parameters,
            state=[each for each in open_round.state if each.slot.startswith("round.")],
            settings=open_round.session.settings,
            round=open_round.round,
        ),
        *[
            pb.StepRequest(session_id=session_id, worker=worker, follow_round=True, **fields)
            for session_id in ("direct", "buffered")
            for fields in (
                {"gradients": dense, "parameters": [build_tensor("count")], "lr": 0.1, "clip_norm": 1, "weight": 2},
                {
                    "gradients": dense[:3],
                    "early_reply": True,
                    "fetch": ["count"],
                    "rules": [adam],
                    "bfloat16_reply": True,
                },
                sparse,
                {
                    "gradients": [build_tensor(name, encode_blocks(PARAMS[name], "int4")) for name in ("w", "half")],
                    "gradient_quantization": "QUANTIZATION_INT4",
                    "quantized_reply": {"quantization": "QUANTIZATION_INT8", "reference_ids": {"w": 0, "half": 1}},
                },
            )
        ],
        pb.PullRequest(
            session_id="direct", names=["w", "count"], rows=[build_tensor("wide", [1, 0])], include_state=True
        ),
        pb.PullRequest(session_id="buffered", include_state=True, export=True, as_values=True),
        pb.AssignRequest(session_id="direct", parameters=all_tensors, state=state, guard={"mark": bytes(16)}),
        pb.AssignRequest(session_id="direct", parameters=dense[:1], state=state, groups=groups),
        pb.GetSessionRequest(session_id="direct", history=True),
        pb.ListSessionsRequest(page_size=1, page_token="YQ=="),
        pb.DeleteSessionRequest(session_id="momentum"),
        pb.JoinSessionRequest(session_id="buffered", worker=worker),
        pb.LeaveSessionRequest(session_id="buffered", worker=worker),
    ]


def choose(random, options):
    return options[random.integers(len(options))]


def generate_edge_value(random, field):
    by_type = {
        Field.TYPE_STRING: STRINGS,
        Field.TYPE_BYTES: [b"", b"\xff" * 8, random.bytes(48)],
        Field.TYPE_DOUBLE: FLOATS,
        Field.TYPE_BOOL: [False, True],
        Field.TYPE_ENUM: range(16),
    }
    return choose(random, by_type.get(field.type, INTEGERS))


def mutate_field(random, message):
    """Change one field somewhere in the message, most often one that is set."""
    present = [field for field, _ in message.ListFields()]
    if not (fields := present if present and random.random() < 0.7 else list(message.DESCRIPTOR.fields)):
        return
    field = choose(random, fields)
    value, draw = getattr(message, field.name), random.random()
    with contextlib.suppress(ValueError):  # The field's type cannot hold the number.
        if draw < 0.08:
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            key, item = (generate_edge_value(random, each) for each in field.message_type.fields)
            value[key] = item
        elif not field.is_repeated:
            mutate_field(random, value) if field.message_type else setattr(
                message, field.name, generate_edge_value(random, field)
            )
        elif value and draw < 0.16:
            del value[random.integers(len(value))]
        elif field.message_type:
            if not value or draw < 0.3:
                value.add(**build_tensor(choose(random, list(PARAMS))) if field.message_type.name == "Tensor" else {})
            mutate_field(random, choose(random, value))
        elif value and draw < 0.7:
            value[random.integers(len(value))] = generate_edge_value(random, field)
        else:
            value.insert(random.integers(len(value) + 1), generate_edge_value(random, field))


def get_tensors(message):
    lists = [value for field, value in message.ListFields() if field.number <= 4]
    return [each for listed in lists for each in listed]


def resize_tensor_data(random, request):
    """Give each tensor as many bytes as it declares, so that the request passes the size check."""
    for each in get_tensors(request):
        size = math.prod(each.shape) * ITEM_SIZES.get(each.dtype, 8)
        if 0 <= size < 100_000 and size != len(each.data) and not each.values:
            each.data = choose(random, [bytes(size), b"\x01" * size, random.bytes(size)])


def mutate_bytes(random, data):
    # Most of a message is elements. The fields that describe them are near its ends.
    index = int(
        choose(random, [random.integers(len(data) + 1), random.integers(80), max(len(data) - random.integers(80), 0)])
    )
    return data[:index] + random.bytes(random.integers(3)) + data[index + choose(random, [0, 1, 1, 2, len(data)]) :]


def encode_as_stream(random, request):
    request, data = type(request).FromString(request.SerializeToString()), b""
    for each in get_tensors(request):
        data += each.data or np.array(each.values).tobytes()
        each.shape.extend([len(each.values)] if each.values and not each.shape else [])
        each.ClearField("data"), each.ClearField("values")
    offsets = sorted({0, len(data), *random.integers(len(data) + 1, size=3).tolist()})
    messages = [
        pb.ExchangeRequest(chunk=data[start:end]) for start, end in zip(offsets, offsets[1:] or [0], strict=False)
    ]
    getattr(messages[0], REQUEST_FIELD_NAMES[request.DESCRIPTOR]).CopyFrom(request)
    return [message.SerializeToString() for message in messages]


class Target:
    def __init__(self, server, client, channel):
        self.server, self.client, self.channel = server, client, channel
        self.stub = OptimizerServiceStub(channel)
        self.reset()
        export = pb.PullRequest(session_id="buffered", include_state=True, export=True)
        self.requests = build_valid_requests(self.stub.Pull(export))

    def reset(self):
        client = self.client
        for each in self.stub.ListSessions(pb.ListSessionsRequest()).sessions:
            self.stub.DeleteSession(pb.DeleteSessionRequest(session_id=each.session_id))
        client.delete_session("momentum", missing_ok=True)
        client.create_session("direct", PARAMS, GROUPS)
        buffered = client.create_session("buffered", PARAMS, GROUPS, aggregation=optstep.Buffered(2))
        buffered.push({"w": PARAMS["w"], "half": optstep.Rows([1], np.ones((1, 3)))})
        pair = {name: PARAMS[name] for name in ("w", "half")}
        client.momentum_step(pair, pair, session_id="momentum")
        self.before = self.read_sessions()

    def read_sessions(self):
        """Use the stub, since the client cannot parse a mutated `structure`, which the server does not validate."""
        stub = self.stub
        listed = stub.ListSessions(pb.ListSessionsRequest()).sessions
        pulls = [pb.PullRequest(session_id=each.session_id, include_state=True, export=True) for each in listed]
        responses = {
            pull.session_id: stub.Pull(pull) for pull in pulls if pull.session_id in ("direct", "buffered", "momentum")
        }
        for response in responses.values():
            response.session.ClearField("workers")  # Their liveness changes with time.
        return responses

    def send(self, request, data):
        """Return the error that refused the request, if any. `data` is its bytes or, for the stream, its messages."""
        self.response_count = 0
        try:
            if isinstance(data, list):
                replies = self.channel.stream_stream(framing.EXCHANGE_METHOD)(iter(data), timeout=60)
                for reply in replies:
                    self.response_count += bool(pb.ExchangeResponse.FromString(reply).WhichOneof("done"))
            else:
                method = request.DESCRIPTOR.name.removesuffix("Request")
                self.channel.unary_unary(f"/{SERVICE.full_name}/{method}")(data, timeout=60)
                self.response_count = 1
        except grpc.RpcError as failure:
            error = status.from_status(failure, sent=True)
            assert failure.code().name in REFUSAL_CODES or error.reason == "VERSION_REGRESSED", self.server.log()[
                -3000:
            ]
            assert not error.may_have_applied
            return error
        return None

    def send_and_check(self, request, data):
        error, after = self.send(request, data), self.read_sessions()
        before, changed = self.before, after != self.before
        if changed or (isinstance(request, pb.CreateSessionRequest) and self.response_count):
            self.reset()
        # A mutated stream can be a valid call followed by an invalid one.
        if error and not self.response_count:
            assert not changed, error
        for name in after.keys() & before.keys():
            old, new = before[name], after[name]
            if (old.outcome, old.round) == (new.outcome, new.round):
                assert old == new, "a session changed, but its version did not"
            for entry, each in codec.iter_tensor_specs(codec.extract_tensors(new)):
                if entry.role in ("master", "exp_avg", "velocity"):
                    assert np.isfinite(codec.decode_elements(entry, each)).all()
        return error


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    limits = "--max-memory=200MB", "--transfer-budget=50MB", "--log-level=error"
    with (
        ServerProcess(*limits, data_dir=tmp_path_factory.mktemp("mutated"), command=BOUNDS_CHECKED_COMMAND) as server,
        server.connect() as client,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield Target(server, client, channel)
        assert server.stop() == 0
        assert not server.log()


def test_requests_before_mutation_are_accepted(target):
    for request in target.requests:
        assert target.send_and_check(request, request.SerializeToString()) is None
        assert target.send_and_check(request, encode_as_stream(np.random.default_rng(0), request)) is None


@settings(max_examples=250)
@given(seed=st.integers(0, 2**32))
def test_request_with_mutated_fields_is_applied_or_refused_atomically(target, seed):
    random = np.random.default_rng(seed)
    request = choose(random, target.requests)
    request = type(request).FromString(request.SerializeToString())
    for _ in range(choose(random, [1, 1, 2, 4])):
        mutate_field(random, request)
    if random.random() < 0.8:
        resize_tensor_data(random, request)
    target.send_and_check(
        request, request.SerializeToString() if random.random() < 0.5 else encode_as_stream(random, request)
    )


@settings(max_examples=120)
@given(seed=st.integers(0, 2**32))
def test_request_with_mutated_bytes_is_applied_or_refused_atomically(target, seed):
    random = np.random.default_rng(seed)
    request = choose(random, target.requests)
    if random.random() < 0.5:
        target.send_and_check(request, mutate_bytes(random, request.SerializeToString()))
        return
    messages = encode_as_stream(random, request)
    index = choose(random, [0, random.integers(len(messages))])
    messages[index : index + 1] = choose(
        random, [[], [messages[index]] * 2, *[[mutate_bytes(random, messages[index])]] * 4]
    )
    target.send_and_check(request, messages)


@pytest.mark.parametrize("shape", [(0, 2**55), (2**55, 0), (0,) * 32], ids=str)
def test_pull_with_empty_row_indices_of_a_huge_shape_succeeds_or_is_refused(target, shape):
    request = pb.PullRequest(session_id="direct", rows=[{"name": "wide", "shape": shape}])
    error = target.send_and_check(request, request.SerializeToString())
    assert error is None or error.reason == "BAD_SHAPE"
