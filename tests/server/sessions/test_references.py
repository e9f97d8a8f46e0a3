"""Quantized transfers on the server: the protocol, references that workers share, and their memory."""

import grpc
import numpy as np
import pytest

import optstep
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.tensor_pb2 import QUANTIZATION_INT4, QUANTIZATION_INT8
from optstep_server.limits import MIB
from tests.support import wire
from tests.support.quantization import INT4, SHAPE, decode_blocks, encode_blocks, generate_arrays, quantize
from tests.support.worker_group import get_results, run_in_thread

ZEROS = np.zeros(SHAPE, np.float32)
assert_equal = np.testing.assert_array_equal


def send_step(stub, session_id, blocks, held_id=0, code=QUANTIZATION_INT4, **fields):
    request = pb.StepRequest(
        session_id=session_id,
        gradients=[wire.encode_tensor("0", blocks)],
        **{"gradient_quantization": code, "quantized_reply": {"quantization": code, "reference_ids": {"0": held_id}}}
        | fields,
    )
    response = wire.call_unary(stub, request)
    return wire.decode_array(response.parameters[0]), response.reference_ids.get("0")


@pytest.mark.parametrize(("encoding", "code"), [("int8", QUANTIZATION_INT8), ("int4", QUANTIZATION_INT4)])
def test_unary_step_with_generated_stubs_follows_specification(client, stub, session_id, encoding, code):
    session, (first, second) = client.create_session(session_id, ZEROS, optstep.SGD(1)), generate_arrays(2)
    reference, first_id = send_step(stub, session_id, encode_blocks(first, encoding), 0, code)
    assert_equal(reference, -quantize(first, encoding), strict=True)
    arguments = stub, session_id, encode_blocks(second, encoding)
    delta, second_id = send_step(*arguments, first_id, code, guard={"step_id": "second"})
    assert_equal(weights := session.pull(), reference - quantize(second, encoding))
    assert_equal(delta, encode_blocks(weights - reference, encoding), strict=True)
    # A retry gets the same reference, whichever one it holds.
    new_reference = reference + decode_blocks(delta, SHAPE)
    for held_id, expected in ((first_id, delta), (second_id, encode_blocks(ZEROS, encoding)), (5, new_reference)):
        reply, reference_id = send_step(*arguments, held_id, code, guard={"step_id": "second"})
        assert_equal(reply, expected, strict=True)
        assert reference_id == second_id


BLOCKS = encode_blocks(ZEROS + 1, "int4")
MALFORMED_STEPS = {
    "missing block": (BLOCKS[:-1], {}, "needs \\(53, 66\\)"),
    "other format": (encode_blocks(ZEROS, "int8"), {}, "needs \\(53, 66\\)"),
    "flat": (BLOCKS.ravel(), {}, "needs \\(53, 66\\)"),
    "NaN scale": (np.full_like(BLOCKS, 0xFF), {}, "nan"),
    "overflow": (np.full_like(BLOCKS, 0x7F), {}, "inf"),
    "no format": (BLOCKS, {"gradient_quantization": 0}, "is uint8"),
    "unknown format": (BLOCKS, {"gradient_quantization": 9}, "gradient_quantization must be"),
    "no reply format": (BLOCKS, {"quantized_reply": {}}, "quantized_reply.quantization must be"),
    "two reply formats": (BLOCKS, {"bfloat16_reply": True}, "cannot be combined"),
    "rows": (BLOCKS, {"rows": [wire.encode_tensor("0", np.arange(53))]}, "row indices"),
}


@pytest.mark.parametrize(("blocks", "fields", "message"), MALFORMED_STEPS.values(), ids=MALFORMED_STEPS)
def test_malformed_encoding_in_open_round_affects_only_its_sender(
    create_worker_group, stub, session_id, blocks, fields, message
):
    group, gradients = create_worker_group(optstep.Sync(2), ZEROS), generate_arrays(2)
    first, second = group
    pending = group.start_push(first.step, gradients[0], **INT4)
    worker = second._operations._worker
    with pytest.raises(grpc.RpcError, match=f"(?i){message}") as raised:
        send_step(stub, session_id, blocks, worker=worker, **fields)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert_equal(second.step(gradients[1], **INT4), get_results([pending])[0])
    assert_equal(group.observer.pull(), -(quantize(gradients[0], "int4") + quantize(gradients[1], "int4")) / 2)


def test_sparse_reply_does_not_change_reference(client, stub, session_id):
    session, gradients = client.create_session(session_id, ZEROS, optstep.SGD(1)), generate_arrays(2)
    reference = session.step(gradients[0], download="int4")
    rows = [wire.encode_tensor("0", np.arange(SHAPE[0])[::-1])]
    reply, reference_id = send_step(stub, session_id, gradients[1], rows=rows)
    assert reference_id is None
    assert_equal(reply[::-1], weights := session.pull())
    assert_equal(session.step(ZEROS, download="int4"), reference + quantize(weights - reference, "int4"))


def test_sync_workers_get_identical_weights_after_abstaining_or_missing_a_download(create_worker_group):
    group, reference = create_worker_group(optstep.Sync(2), ZEROS), None
    first, second = group
    expected, residuals = ZEROS, [ZEROS, ZEROS]
    for index, (gradient, other_gradient) in enumerate(generate_arrays(6, 2)):
        abstains, downloads = index == 3, index != 1
        options = INT4 if downloads else {"upload": "int4"}
        pending = run_in_thread(second.step, other_gradient, weight=float(not abstains), **options)
        result, other_result = first.step(gradient, **INT4), *get_results([pending])
        sent = []
        for rank, counted_gradient in enumerate([gradient] if abstains else [gradient, other_gradient]):
            sent.append(quantize(corrected := counted_gradient + residuals[rank], "int4"))
            residuals[rank] = corrected - sent[-1]
        assert_equal(weights := group.observer.pull(), expected := expected - sum(sent) / len(sent))
        reference = weights if reference is None else reference + quantize(weights - reference, "int4")
        assert_equal(result, reference)
        assert_equal(other_result, reference if downloads else weights)


@pytest.mark.parametrize(
    "aggregation", [optstep.Async(staleness_exponent=0), optstep.Buffered(2, staleness_exponent=0)]
)
def test_asynchronous_workers_each_get_deltas(create_worker_group, aggregation):
    group, references = create_worker_group(aggregation, ZEROS), {}
    gradients = generate_arrays(4, 2)
    for round_gradients in gradients:
        for worker, gradient in zip(group, round_gradients, strict=True):
            result, weights = worker.step(gradient, **INT4), group.observer.pull()
            reference = references.get(worker)
            assert_equal(result, weights if reference is None else reference + quantize(weights - reference, "int4"))
            references[worker] = result
    scale = 1 if isinstance(aggregation, optstep.Async) else 2
    np.testing.assert_allclose(-scale * group.observer.pull(), gradients.sum(axis=(0, 1)), atol=0.6)


def test_restart_keeps_weights_and_residual_and_sends_full_copy(dedicated_server):
    session, gradients = dedicated_server.client.create_session("a", ZEROS, optstep.SGD(1)), generate_arrays(3)
    expected = residual = ZEROS
    for index, gradient in enumerate(gradients):
        if index == 2:
            dedicated_server.restart()
        result, sent = session.step(gradient, **INT4), quantize(gradient + residual, "int4")
        expected, residual = expected - sent, gradient + residual - sent
    assert_equal(result, expected)


def test_references_use_free_memory_and_yield_to_sessions(serve):
    server = serve(None, max_memory=16 * MIB)
    cache, weights = server.registry.context.reference_cache, np.zeros(MIB // 4, np.float32)
    session = server.client.create_session("a", weights, optstep.SGD(1), aggregation=optstep.Async())
    gradient = np.random.default_rng(0).standard_normal(weights.size, np.float32)
    workers = [server.client.session("a") for _ in range(10)]
    for _ in range(2):
        are_exact = [np.array_equal(worker.step(gradient, download="int4"), session.pull()) for worker in workers]
    memory = server.registry.context.memory
    reference_count = are_exact.count(False)
    assert 0 < reference_count < 10
    assert reference_count * MIB < cache.nbytes <= (memory.limit - memory.used) // 2
    server.client.create_session("b", np.zeros(MIB, np.float32), optstep.SGD(1))
    assert 0 < cache.nbytes <= (memory.limit - memory.used) // 2 < reference_count * MIB
    assert_equal(workers[0].step(gradient, download="int4"), session.pull())
    session.delete()
    assert cache.nbytes == 0


def test_idle_reference_is_freed(serve):
    now = [0.0]
    server = serve(None, context_overrides={"clock": lambda: now[0]})
    session = server.client.create_session("a", ZEROS, optstep.SGD(1), aggregation=optstep.Async())
    session.step(ZEROS, download="int4")
    nbytes, now[0] = server.registry.context.reference_cache.nbytes, 3601
    server.client.session("a").step(ZEROS, download="int4")
    assert server.registry.context.reference_cache.nbytes == nbytes > ZEROS.nbytes


def test_elastic_worker_that_joins_gets_the_reference_of_the_others(client, session_id):
    first = client.create_session(session_id, ZEROS, optstep.SGD(1), aggregation=optstep.Elastic(), worker="a")
    gradients = generate_arrays(4)
    for gradient in gradients[:2]:
        reference = first.step(gradient, **INT4)
    (second := client.session(session_id, worker="b")).join()
    results = get_results(
        [run_in_thread(second.step, gradients[2], **INT4), run_in_thread(first.step, gradients[3], **INT4)]
    )
    for result in results:
        assert_equal(result, reference + quantize(first.pull() - reference, "int4"))


@pytest.mark.parametrize("aggregation", [optstep.Elastic(grace=0.01), optstep.Sync(2, quorum=1, grace=0.01)])
def test_worker_that_keeps_skipping_versions_gets_one_full_copy_then_deltas(client, session_id, aggregation):
    fast = client.create_session(session_id, ZEROS, optstep.SGD(1), aggregation=aggregation, worker="fast")
    slow, shared_reference = client.session(session_id, worker="slow"), None
    for index, gradients in enumerate(generate_arrays(4, 3)):
        for gradient in gradients[: 3 if index else 1]:
            result, weights = fast.step(gradient, **INT4), fast.pull()
            expected = (
                weights if shared_reference is None else shared_reference + quantize(weights - shared_reference, "int4")
            )
            assert_equal(shared_reference := result, expected)
        if index < 2:
            assert_equal(slow_reference := slow.step(ZEROS, **INT4), shared_reference)
        else:
            expected = slow_reference + quantize(weights - slow_reference, "int4")
            assert_equal(slow_reference := slow.step(ZEROS, **INT4), expected)
        assert not slow.counted
