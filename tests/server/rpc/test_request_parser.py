"""The cache of tensor descriptors, compared with protobuf's own parser."""

from hypothesis import given
from hypothesis import strategies as st

from optstep.protocol import codec, framing
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.tensor_pb2 import Tensor, Tensors
from optstep_server.rpc.transport.connection import split_message
from optstep_server.rpc.transport.request_parser import RequestHeaderParser

CACHED_STEP = pb.StepRequest(gradients=[Tensor(name=f"layer.{i}.weight", shape=[i]) for i in range(60)])
STEP_PARTS = [
    CACHED_STEP,
    pb.StepRequest(session_id="a"),
    pb.StepRequest(lr=2),
    pb.StepRequest(parameters=[Tensor(name="b")]),
]
OTHER_FIELDS = [{"chunk": b"x"}, {"wait_for_room": True}, {"pull": {}}, {"step": {"rows": [{"name": "c"}]}}]


def encode_step(parts):
    """Concatenated messages parse as one merged message."""
    content = b"".join(part.SerializeToString() for part in parts)
    return framing.encode_field_header(pb.ExchangeRequest.STEP_FIELD_NUMBER, len(content)) + content


FIELD_LISTS = st.lists(
    st.sampled_from([pb.ExchangeRequest(**values).SerializeToString() for values in OTHER_FIELDS]), max_size=2
)


@given(
    before=FIELD_LISTS,
    starts_with_cached_step=st.booleans(),
    parts=st.lists(st.sampled_from(STEP_PARTS), max_size=3),
    after=FIELD_LISTS,
)
def test_header_parser_any_field_order_matches_protobuf(before, starts_with_cached_step, parts, after):
    parser = RequestHeaderParser()
    parser.parse(split_message(encode_step([CACHED_STEP])))
    data = b"".join([*before, encode_step([CACHED_STEP] * starts_with_cached_step + parts), *after])
    expected, header = pb.ExchangeRequest.FromString(data), parser.parse(split_message(data))

    assert (header.request_name, bytes(header.frame.chunk_prefix)) == (expected.WhichOneof("request"), expected.chunk)
    assert Tensors.FromString(header.encoded_layout) == codec.extract_tensors(getattr(expected, header.request_name))
    for message in (expected, header.message):
        message.ClearField("chunk")
        if header.request_name == "step":
            message.step.ClearField("gradients")
    assert header.message == expected
