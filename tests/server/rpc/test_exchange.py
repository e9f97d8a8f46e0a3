"""The Exchange stream through the generated stub."""

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from optstep import Momentum
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.tensor_pb2 import Tensor
from tests.support import wire

# Odd sizes in mixed dtypes leave tensors unaligned.
TENSOR_TYPES = {
    "a": ("float16", (3,)),
    "b": ("float64", (5, 2)),
    "c": ("float32", (0, 3)),
    "d": ("bfloat16", ()),
    "e": ("float32", (9,)),
}
CHUNK_BOUNDARIES = st.lists(st.integers(0, 260), max_size=8)
ELEMENT_COUNT = 50_000


def generate_tensors(seed):
    random = np.random.default_rng(seed)
    return [
        wire.encode_tensor(name, random.normal(size=shape).astype(dtype))
        for name, (dtype, shape) in TENSOR_TYPES.items()
    ]


@pytest.fixture
def stream(stub):
    with wire.Stream(stub) as stream:
        yield stream


@pytest.fixture
def session(client, session_id):
    return client.create_session(session_id, {"w": np.ones(ELEMENT_COUNT)}, Momentum(0.5, momentum=0.5))


def build_step_request(session, value, **fields):
    return pb.StepRequest(
        session_id=session.id, gradients=[wire.encode_tensor("w", np.full(ELEMENT_COUNT, value))], **fields
    )


def assert_unchanged(session):
    """Assert that the weights and velocity are unchanged, by checking that the next step equals a first step."""
    assert_array_equal(session.step({"w": np.ones(ELEMENT_COUNT)})["w"], np.full(ELEMENT_COUNT, 0.5))
    assert session.version == 1


def assert_rejected(stream, message):
    with pytest.raises(grpc.RpcError) as caught:
        stream.finish()
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in caught.value.details()


@settings(max_examples=30)
@given(boundaries=CHUNK_BOUNDARIES)
def test_stateless_call_any_chunk_boundaries_matches_unary(stub, stream, boundaries):
    tensors = {"parameters": generate_tensors(0), "gradients": generate_tensors(1)}
    for request in (
        pb.GradientStepRequest(**tensors, lr=0.1),
        pb.MomentumStepRequest(**tensors, velocities=generate_tensors(2), decimals=2),
        pb.ApplyRequest(**tensors, rule={"adam": {}}, clip_norm=1),
    ):
        assert stream.call(request, boundaries) == wire.call_unary(stub, request)


@pytest.mark.parametrize("early_reply", [False, True])
def test_step_any_chunk_boundaries_matches_unary(stub, stream, client, session_id, early_reply):
    unary_session_id, random = session_id + "-unary", np.random.default_rng(0)

    def call_both_transports(request_class, boundaries, **fields):
        streamed = stream.call(request_class(session_id=session_id, **fields), boundaries)
        assert wire.get_tensors(streamed) == wire.get_tensors(
            wire.call_unary(stub, request_class(session_id=unary_session_id, **fields))
        )
        return streamed

    call_both_transports(pb.CreateSessionRequest, [1, 50], parameters=generate_tensors(0), rule={"adamw": {"lr": 0.1}})
    for seed, boundaries in enumerate([range(130), *random.integers(0, 130, (25, 4))]):
        gradients = generate_tensors(seed)[:: -1 if seed % 2 else 1]
        fetched = [gradients.pop().name] if seed % 3 == 0 else []
        reply = call_both_transports(
            pb.StepRequest, boundaries, gradients=gradients, fetch=fetched, early_reply=early_reply
        )
        assert (reply.outcome.version, len(reply.parameters)) == (seed + 1, len(TENSOR_TYPES))
    assert len(call_both_transports(pb.PullRequest, [], include_state=True).state) == 3 * len(TENSOR_TYPES) + 2
    client.delete_session(unary_session_id)


def test_early_reply_starts_before_upload_completes_or_commits(stream, session):
    chunks = stream.begin(build_step_request(session, 1.0, early_reply=True), [ELEMENT_COUNT * 4 + 3])
    assert (stream.read(), stream.reply_start_count) == (None, 1)
    assert (session.pull()["w"] == 1).all()
    assert_array_equal(wire.decode_array(stream.finish(chunks).parameters[0]), np.full(ELEMENT_COUNT, 0.5))
    assert stream.reply_start_count == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("first_chunk_bytes", [2**20 + 64, 3 * 2**20])
def test_early_reply_large_first_chunk_starts_before_upload_completes(
    stream, client, session_id, dtype, first_chunk_bytes
):
    size = 2**21
    client.create_session(session_id, {"w": np.ones(size, np.float32)}, Momentum(0.5))
    gradient = wire.encode_tensor("w", np.ones(size, dtype))
    chunks = stream.begin(
        pb.StepRequest(session_id=session_id, gradients=[gradient], early_reply=True), [first_chunk_bytes]
    )
    assert (stream.read(), stream.reply_start_count) == (None, 1)
    assert_array_equal(wire.decode_array(stream.finish(chunks).parameters[0]), np.full(size, 0.5))


def test_early_reply_concurrent_commit_restarts_reply(stream, session):
    chunks = stream.begin(build_step_request(session, 1.0, early_reply=True), [ELEMENT_COUNT * 4, ELEMENT_COUNT * 6])
    stream.read()
    assert (session.step({"w": np.full(ELEMENT_COUNT, 4.0)})["w"] == -1).all()
    reply = stream.finish(chunks)
    assert (stream.reply_start_count, reply.outcome.version) == (2, 2)
    assert_array_equal(wire.decode_array(reply.parameters[0]), np.full(ELEMENT_COUNT, -2.5))
    assert (session.pull()["w"] == -2.5).all()


def test_early_reply_concurrent_rejected_step_leaves_result_correct(stream, stub, session):
    chunks = stream.begin(build_step_request(session, 1.0, early_reply=True), [ELEMENT_COUNT * 4])
    stream.read()
    non_finite_gradient = wire.encode_tensor("w", np.append(np.full(ELEMENT_COUNT - 1, 9.0), np.nan))
    with pytest.raises(grpc.RpcError):
        stub.Step(pb.StepRequest(session_id=session.id, gradients=[non_finite_gradient]))
    assert_array_equal(wire.decode_array(stream.finish(chunks).parameters[0]), np.full(ELEMENT_COUNT, 0.5))
    assert (session.pull()["w"] == 0.5).all()


def test_step_without_early_reply_sends_reply_once(stream, session):
    chunks = stream.begin(build_step_request(session, 1.0), [ELEMENT_COUNT * 4])
    session.push({"w": np.full(ELEMENT_COUNT, 4.0)})
    assert_array_equal(wire.decode_array(stream.finish(chunks).parameters[0]), np.full(ELEMENT_COUNT, -2.5))
    assert stream.reply_start_count == 1


def test_stream_cancelled_during_upload_changes_nothing(stream, session):
    stream.begin(build_step_request(session, 9.0, early_reply=True), [ELEMENT_COUNT * 8 - 1])
    stream.read()
    stream.responses.cancel()
    assert_unchanged(session)


@pytest.mark.parametrize("interruption", [None, pb.ExchangeRequest(list_sessions={})], ids=["end", "another request"])
def test_chunks_truncated_are_rejected_and_change_nothing(stream, session, interruption):
    stream.begin(build_step_request(session, 9.0), [1000])
    stream.send(interruption)
    assert_rejected(stream, 'stopped within gradient "w", after 1,000 of 400,000 bytes')
    assert_unchanged(session)


@pytest.mark.parametrize("first_chunk_bytes", [0, ELEMENT_COUNT * 4])
def test_chunks_oversized_are_rejected_and_change_nothing(stream, session, first_chunk_bytes):
    [chunk] = stream.begin(build_step_request(session, 9.0), [first_chunk_bytes])
    stream.send(chunk + b"x")
    assert_rejected(stream, "more than the 400,000 bytes")
    assert_unchanged(session)


def test_step_wrong_shape_is_rejected_before_upload(stream, session):
    stream.send(pb.ExchangeRequest(step={"session_id": session.id, "gradients": [Tensor(name="w", shape=[10**12])]}))
    assert_rejected(stream, '"w" has shape (1000000000000,)')


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"bytes", "must hold a request"),
        (pb.ExchangeRequest(gradient_step={"parameters": [Tensor(values=[1])], "lr": 1}), "must come in chunks"),
        (pb.ExchangeRequest(list_sessions={}, chunk=b"x"), "takes no tensors"),
    ],
)
def test_first_message_invalid_is_rejected(stream, message, cause):
    stream.send(message)
    assert_rejected(stream, cause)


def test_step_sharing_descriptor_prefix_is_parsed_completely(stream, client, session_id):
    names = [f"layer.{i}.weight" for i in range(60)]
    session = client.create_session(session_id, dict.fromkeys(names, np.zeros(2)), Momentum(1, momentum=0))
    expected = np.zeros(len(names))
    for count in (50, 50, 60, 50, 49, 50, 50, 0):
        gradients = [wire.encode_tensor(name, np.ones(2)) for name in names[:count]]
        reply = stream.call(pb.StepRequest(session_id=session_id, gradients=gradients, fetch=names[count:][:1]), [])
        assert [tensor.name for tensor in reply.parameters] == names[: count + 1]
        expected[:count] -= 1
        assert_array_equal([array[0] for array in session.pull().values()], expected)
