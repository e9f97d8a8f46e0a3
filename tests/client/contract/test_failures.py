"""Typed errors, deadlines and closed clients."""

import pickle
import signal
import socket

import numpy as np
import pytest

import optstep
from optstep import SGD


def test_error_from_invalid_call_is_typed_picklable_and_not_applied(client):
    with pytest.raises(
        ValueError, match=r'gradient "w" has shape \(1,\), but the parameter has shape \(2,\)'
    ) as caught:
        client.gradient_step({"w": [1.0, 2.0]}, {"w": [1.0]}, 0.1)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (type(error), error.reason, error.may_have_applied) == (optstep.InvalidArgument, "SHAPE_MISMATCH", False)
    assert client.gradient_step(1.0, 1.0, 0.5) == 0.5


def test_large_request_rejected_early_raises_its_own_error(client):
    for _ in range(5):
        with pytest.raises(optstep.InvalidArgument, match="has shape"):
            client.gradient_step(np.ones(1_000_000), np.ones(999_999), 0.1)


def test_step_with_many_unknown_names_lists_five_and_a_count(client, session_id):
    session = client.create_session(session_id, {"w": 1.0}, SGD())
    with pytest.raises(optstep.InvalidArgument, match=r'"layer0\.weight", .* and 1,995 more'):
        session.step({f"layer{i}.weight": 1.0 for i in range(2000)})


def test_error_message_with_control_characters_in_names_is_printable(client):
    with pytest.raises(optstep.InvalidArgument) as caught:
        client.gradient_step({"w": 1.0}, {f"é\x1b[2J\n{i}" + "重" * 900: 1.0 for i in range(9)}, 0.1)
    assert caught.value.reason == "UNKNOWN_NAME"
    assert "é" in str(caught.value)
    assert str(caught.value).isprintable()


def test_call_to_unreachable_server_raises_unavailable(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        client = connect(f"127.0.0.1:{unused.getsockname()[1]}", timeout=0.2)
        with pytest.raises(optstep.Unavailable, match=r"cannot reach 127\.0\.0\.1") as caught:
            client.momentum_step(1.0, 1.0, session_id="run")
    client.close()
    assert not caught.value.may_have_applied


def test_call_to_stopped_server_raises_deadline_exceeded(connect, server, session_id, monkeypatch):
    client = connect(server.address)
    session = client.create_session(session_id, 1.0, SGD(0.1))
    with monkeypatch.context() as patch:
        patch.setattr("optstep.rpc.call.DEFAULT_TIMEOUT", 0.2)
        server.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(optstep.DeadlineExceeded) as caught:
                session.step(1.0)
        finally:
            server.process.send_signal(signal.SIGCONT)
    assert caught.value.may_have_applied
    assert session.pull() in (1.0, 0.9)
    client.close()


def test_call_on_closed_client_raises(connect, server, session_id):
    client = connect(server.address)
    session = client.create_session(session_id, 1.0, SGD())
    client.close()
    client.close()
    for call in (client.list_sessions, session.pull):
        with pytest.raises(optstep.Error, match="the client is closed"):
            call()
