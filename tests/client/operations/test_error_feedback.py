"""Error feedback when steps of one handle overlap, or end with an unknown outcome."""

import contextlib

import numpy as np
import pytest

import optstep
from tests.support.polling import wait_until
from tests.support.proxy import REPLY, Proxy
from tests.support.quantization import INT4, SHAPE, generate_arrays, quantize, sum_sent_gradients
from tests.support.worker_group import get_results, run_in_thread

assert_equal = np.testing.assert_array_equal


def can_read(session):
    with contextlib.suppress(optstep.Unavailable):
        return bool(session.info())
    return False


@pytest.fixture
def session(client, session_id):
    return client.create_session(session_id, np.zeros(SHAPE, np.float32), optstep.SGD(1))


@pytest.mark.parametrize("retries", [False, True])
def test_step_with_unknown_outcome_never_sends_residual_twice(server, session, retries):
    gradients = generate_arrays(3)
    with Proxy(server.address) as proxy, optstep.connect(proxy.address, timeout=1) as proxied:
        handle = proxied.session(session.id)
        handle.step(gradients[0], **INT4)
        proxy.drop(REPLY, then_refuse=True)
        with pytest.raises(optstep.Error) as raised:
            handle.step(gradients[1], **INT4)
        assert raised.value.may_have_applied
        proxy.refusing = False
        wait_until(lambda: can_read(handle))
        if retries:
            raised.value.retry()
        handle.step(gradients[2], **INT4)
    without_residual = sum_sent_gradients(gradients[:2]) - quantize(gradients[2], "int4")
    assert_equal(session.pull(), sum_sent_gradients(gradients) if retries else without_residual)


def test_submitted_steps_each_take_the_residual_of_the_previous_one(session):
    gradients = generate_arrays(6)
    get_results([session.submit(gradient, **INT4) for gradient in gradients])
    assert_equal(session.pull(), sum_sent_gradients(gradients))


def test_concurrent_steps_on_one_handle_lose_no_residual(session):
    gradients = generate_arrays(24)
    get_results([run_in_thread(session.step, gradient, **INT4) for gradient in gradients])
    for _ in range(6):  # Each push of zeros sends all but a fourteenth of the residual.
        result = session.step(0 * gradients[0], **INT4)
    np.testing.assert_allclose(result, -gradients.sum(axis=0), atol=1e-3)
