"""Idempotency: a change is applied once, however often it is sent."""

import asyncio
import inspect
import threading
import time
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import optstep
from optstep.protocol import status
from optstep.rpc.endpoint import Endpoint
from optstep.rpc.retry import RetryPolicy
from optstep.transport import blocking_driver
from optstep.v1 import optimizer_pb2 as pb
from tests.support.proxy import REPLY, REQUEST, Proxy

parametrize_lost_direction = pytest.mark.parametrize("direction", [REQUEST, REPLY])


@pytest.fixture
def proxy(server):
    with Proxy(server.address) as started_proxy:
        yield started_proxy


@pytest.fixture(params=[optstep, optstep.aio], ids=["sync", "asyncio"])
def parametrized_client(request, proxy):
    """A client behind the proxy, and a function that awaits a call's result if it is a coroutine."""
    with asyncio.Runner() as runner:

        def get_result(result):
            return runner.run(result) if inspect.iscoroutine(result) else result

        client = connect_through(proxy, request.param)
        yield client, get_result
        get_result(client.close())


def connect_through(proxy, api=optstep):
    """Return a client whose calls pass their deadline as soon as `proxy` refuses connections, at any machine load."""
    retry_policy = RetryPolicy(clock=lambda: time.monotonic() + 1000 * proxy.refusing)
    return api.Client(Endpoint(proxy.address, None, None, None, insecure=False), retry_policy=retry_policy)


def get_unavailable_error(proxy, call):
    """Return the error of `call`, which `proxy` refuses, and make `proxy` accept connections again."""
    with pytest.raises(optstep.Unavailable) as failure:
        call()
    proxy.refusing = False
    return failure.value


def drop_and_get_error(proxy, direction, call):
    proxy.drop(direction, then_refuse=True)
    return get_unavailable_error(proxy, call)


@parametrize_lost_direction
def test_change_with_lost_message_applies_once(parametrized_client, proxy, session_id, direction):
    client, get_result = parametrized_client

    def call_with_loss(call, *args, **options):
        proxy.drop(direction)
        return get_result(call(*args, **options))

    session = call_with_loss(client.create_session, session_id, np.ones((2, 1)), optstep.Momentum(0.1))
    assert session.created
    assert call_with_loss(session.step, np.ones((2, 1))).tolist() == [[0.9], [0.9]]
    assert call_with_loss(session.step, optstep.Rows([1], [[1.0]])).values.item() == pytest.approx(0.71)
    call_with_loss(session.assign, np.zeros((2, 1)), expected_version=2)
    call_with_loss(session.assign, np.zeros((2, 1)), groups=optstep.Adam())
    assert get_result(session.info()).version == 4
    call_with_loss(session.delete)
    assert call_with_loss(client.momentum_step, 1.0, 1.0, lr=0.1, session_id=session_id) == (0.9, 0.1)
    assert call_with_loss(client.momentum_step, 0.9, 1.0, lr=0.1, session_id=session_id) == pytest.approx((0.71, 0.19))
    assert proxy.dropped[direction] == 8


@parametrize_lost_direction
def test_step_past_deadline_may_have_applied_and_retry_applies_it_once(
    parametrized_client, proxy, session_id, direction
):
    client, get_result = parametrized_client
    session = get_result(client.create_session(session_id, 1.0, optstep.SGD(0.1)))
    error = drop_and_get_error(proxy, direction, lambda: get_result(session.step(1.0)))
    assert error.may_have_applied and "retry()" in str(error)
    assert get_result(error.retry()) == get_result(error.retry()) == 0.9
    assert get_result(session.info()).version == 1


def test_unsent_change_or_read_past_deadline_has_not_applied(parametrized_client, proxy, session_id):
    client, get_result = parametrized_client
    proxy.refusing = True
    error = get_unavailable_error(proxy, lambda: get_result(client.create_session(session_id, 1.0, optstep.SGD())))
    assert not error.may_have_applied
    session = get_result(error.retry())
    assert not drop_and_get_error(proxy, REPLY, lambda: get_result(session.pull())).may_have_applied


def test_step_during_server_restart_succeeds(dedicated_server):
    session = dedicated_server.client.create_session("a", 1.0, optstep.SGD(0.1))
    dedicated_server.kill()
    (restart_timer := threading.Timer(0.2, dedicated_server.start)).start()
    assert session.step(1.0) == 0.9
    restart_timer.join()


def test_retry_after_later_step_returns_current_values_or_conflict(client, proxy, session_id):
    with connect_through(proxy) as proxied_client:
        session = proxied_client.create_session(session_id, 0.0, optstep.SGD(1))
        error = drop_and_get_error(proxy, REPLY, lambda: session.step(-1.0))
        client.session(session_id).push(-10.0)
        assert error.retry() == 11
        session.delete()
        error = drop_and_get_error(proxy, REPLY, lambda: proxied_client.momentum_step(1.0, 1.0, session_id=session_id))
        client.momentum_step(1.0, 1.0, session_id=session_id)
        with pytest.raises(optstep.Conflict) as conflict:
            error.retry()
    assert (conflict.value.reason, conflict.value.may_have_applied) == ("RESULT_SUPERSEDED", True)
    assert client.session(session_id).version == 2


def test_retry_of_applied_step_after_regrouping_returns_current_values(client, proxy, session_id):
    with connect_through(proxy) as proxied_client:
        session = proxied_client.create_session(session_id, 0.0, optstep.SGD(1))
        error = drop_and_get_error(proxy, REPLY, lambda: session.step(-1.0, rule=optstep.SGD(2)))
        client.session(session_id).assign(None, groups=optstep.Adam())
        assert error.may_have_applied
        assert (error.retry(), session.version) == (2, 2)


def test_step_repeated_with_expected_version_raises_conflict(client, session_id):
    client.create_session(session_id, 1.0, optstep.SGD(0.1)).step(1.0, expected_version=0)
    with pytest.raises(optstep.Conflict) as conflict:
        client.session(session_id).step(1.0, expected_version=0)
    assert (conflict.value.reason, conflict.value.metadata) == ("VERSION_MISMATCH", {"version": "1"})
    assert client.session(session_id).pull() == 0.9


def test_handle_of_recreated_session_raises_not_found(client, proxy, session_id):
    with connect_through(proxy) as proxied_client:
        old_session = proxied_client.create_session(session_id, 1.0, optstep.SGD(0.1))
        errors = [
            drop_and_get_error(proxy, REPLY, call) for call in (lambda: old_session.step(1.0), old_session.delete)
        ]
        new_session = client.create_session(session_id, 5.0, optstep.SGD(0.1))
        calls = [
            old_session.pull,
            old_session.info,
            old_session.delete,
            lambda: old_session.step(1.0),
            lambda: old_session.assign(1.0),
        ]
        for call in [*calls, *(error.retry for error in errors)]:
            with pytest.raises(optstep.NotFound) as not_found:
                call()
            assert not_found.value.reason == "SESSION_REPLACED"
    assert (new_session.pull(), new_session.version) == (5, 0)


def test_momentum_step_after_session_deleted_raises_not_found(client, server, session_id):
    with server.connect() as first:
        first.momentum_step(1.0, 1.0, session_id=session_id)
        client.delete_session(session_id)
        for _ in range(2):  # While the session is gone, and once another client has started it again.
            with pytest.raises(optstep.NotFound):
                first.momentum_step(1.0, 1.0, session_id=session_id)
            client.momentum_step(1.0, 1.0, session_id=session_id)


def test_generated_stub_with_step_id_is_deduplicated(client, stub, session_id):
    client.create_session(session_id, 1.0, optstep.SGD(0.1))

    def step(**guard):
        outcome = stub.Step(pb.StepRequest(session_id=session_id, gradients=[{"values": [1]}], guard=guard)).outcome
        return outcome.version, outcome.step_version, outcome.repeated

    assert [step(step_id="x"), step(step_id="x")] == [(1, 1, False), (1, 1, True)]
    assert [step(step_id="y"), step(step_id="x")] == [(2, 2, False), (2, 1, True)]
    assert [step(), step()] == [(3, 3, False), (4, 4, False)]


@pytest.mark.parametrize("restart", [False, True])
def test_retry_outside_deduplication_window_raises_conflict(dedicated_server, restart):
    idle_session = dedicated_server.client.create_session("a", 0.0, optstep.SGD(1))
    dedicated_server.registry.context.deduplication_window = 8
    first = pb.StepRequest(session_id="a", gradients=[{"values": [-1]}], guard={"step_id": "first"})
    dedicated_server.stub.Step(first)
    with Proxy(dedicated_server.address) as proxy, connect_through(proxy) as proxied_client:
        handle, busy_session = proxied_client.session("a"), dedicated_server.client.session("a")
        error = drop_and_get_error(proxy, REPLY, lambda: handle.step(-1.0))
        for _ in range(20):
            busy_session.push(-1.0)
        if restart:
            dedicated_server.restart(killed=False)
        with pytest.raises(optstep.Conflict) as conflict:
            error.retry()
    assert (conflict.value.reason, conflict.value.may_have_applied) == ("RETRY_WINDOW_PASSED", True)
    with pytest.raises(grpc.RpcError) as failure:
        dedicated_server.stub.Step(first, wait_for_ready=True)
    assert status.from_status(failure.value, sent=True).reason == "RETRY_WINDOW_PASSED"
    # An idle handle has no earlier attempt that may have applied, so its new step is accepted.
    assert idle_session.version == 0
    assert idle_session.step(-1.0) == 23


def test_cluster_retry_outside_deduplication_window_is_not_applied_again(client, dedicated_server, monkeypatch):
    """The routed call must not resend what its subcall, which knows of the earlier attempt, would not."""
    session = dedicated_server.client.create_session("window", 0.0, optstep.SGD(1))
    dedicated_server.registry.context.deduplication_window = 8

    def evict_step_id(_backoff):
        for _ in range(20):
            session.push(-1.0)

    with Proxy(dedicated_server.address) as proxy, optstep.connect([proxy.address, client.address]) as cluster:
        handle = cluster.session("window")
        monkeypatch.setattr(blocking_driver, "time", SimpleNamespace(sleep=evict_step_id))
        proxy.drop(REPLY)
        with pytest.raises(optstep.Conflict) as conflict:
            handle.step(-1.0)
    assert (conflict.value.reason, conflict.value.may_have_applied) == ("RETRY_WINDOW_PASSED", True)
    assert session.pull() % 20 == 1
