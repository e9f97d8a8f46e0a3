"""A push is added to its round while it arrives. Whatever happens meanwhile, the round's mean is right."""

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import optstep
from optstep.v1 import optimizer_pb2 as pb
from tests.support import wire
from tests.support.polling import wait_until
from tests.support.server_thread import ServerThread

ELEMENT_COUNT = 50_000
GRADIENT = np.arange(ELEMENT_COUNT, dtype=float)


@pytest.fixture(scope="module")
def thread_server():
    with ServerThread(None) as server:
        yield server


@pytest.fixture
def session(thread_server):
    parameters = {"w": np.zeros(ELEMENT_COUNT)}
    aggregation = optstep.Buffered(2, staleness_exponent=1)
    yield (created := thread_server.client.create_session("s", parameters, optstep.SGD(1), aggregation=aggregation))
    created.delete()


@pytest.fixture
def stream(thread_server):
    with wire.Stream(thread_server.stub) as raw_stream:
        yield raw_stream


@pytest.fixture
def get_early_count(thread_server, session):
    """Returns how many elements have been added early, or None if no push is being added."""

    def get_count():
        early_sums = thread_server.registry.get_session(session.id).state.accumulator._early_sums
        return early_sums and early_sums[0].computed_element_count

    return get_count


@pytest.fixture
def begin_push(stream, session, get_early_count):
    """Sends the first half of a push, waits until it has been added, and returns the other chunks."""

    def begin(gradient, boundaries=(), **fields):
        request = pb.StepRequest(session_id=session.id, gradients=[wire.encode_tensor("w", gradient)], **fields)
        chunks = stream.begin(request, [4 * ELEMENT_COUNT, *boundaries])
        wait_until(lambda: get_early_count() == ELEMENT_COUNT // 2)
        return chunks

    return begin


def push_gradient(session, gradient):
    session.push({"w": gradient}, base_version=session.info().version)


def test_push_uninterrupted_continues_its_early_sums(stream, session, begin_push):
    push_gradient(session, GRADIENT)
    reply = stream.finish(begin_push(5 * GRADIENT, weight=3))
    assert_array_equal(wire.decode_array(reply.parameters[0]), -4 * GRADIENT)


def test_push_overtaken_by_another_is_added_again(stream, session, begin_push):
    chunks = begin_push(GRADIENT, [6 * ELEMENT_COUNT])
    push_gradient(session, 3 * GRADIENT)
    assert_array_equal(wire.decode_array(stream.finish(chunks).parameters[0]), -2 * GRADIENT)


def test_push_stale_is_added_again_with_its_discount(stream, session, begin_push):
    for _ in range(3):
        push_gradient(session, 0 * GRADIENT)
    reply = stream.finish(begin_push(4 * GRADIENT, base_version=0))
    assert_array_equal(wire.decode_array(reply.parameters[0]), -GRADIENT)


def test_push_abandoned_leaves_no_trace(stream, session, begin_push, get_early_count):
    push_gradient(session, GRADIENT)
    begin_push(100 * GRADIENT)
    stream.responses.cancel()
    wait_until(lambda: get_early_count() is None)
    push_gradient(session, GRADIENT)
    assert_array_equal(session.pull()["w"], -GRADIENT)


@pytest.mark.parametrize("is_completed", [False, True])
def test_push_with_nan_affects_no_later_round(stream, session, begin_push, get_early_count, is_completed):
    push_gradient(session, GRADIENT)
    gradient = GRADIENT.copy()
    gradient[ELEMENT_COUNT // 2 + 10] = np.nan
    next_chunk, *last_chunks = begin_push(gradient, [6 * ELEMENT_COUNT])
    stream.send(next_chunk)
    wait_until(lambda: get_early_count() is None)
    if is_completed:
        with pytest.raises(grpc.RpcError, match="NaN"):
            stream.finish(last_chunks)
    stream.responses.cancel()
    session.assign({"w": 0 * GRADIENT})  # Empties the buffer, so that the next push starts from either half of it.
    for _ in range(4):
        push_gradient(session, GRADIENT)
    assert_array_equal(session.pull()["w"], -2 * GRADIENT)
