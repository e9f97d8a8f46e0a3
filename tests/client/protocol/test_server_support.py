"""A server of version 0.1.0 skips newer fields, so the client must not send them."""

import numpy as np
import pytest

import optstep
from tests.support.server_thread import ServerThread


@pytest.fixture(scope="module")
def old_client():
    with pytest.MonkeyPatch.context() as patch, ServerThread(None) as server:
        patch.setattr("optstep_server.rpc.transport.stream.__version__", "0.1.0")
        yield server.client


@pytest.fixture
def session(old_client):
    yield (created := old_client.create_session("s", {"w": np.ones(5000, np.float32)}, optstep.SGD(0.5)))
    created.delete()


def create_session(client, rule=optstep.SGD(), **options):  # noqa: B008
    return client.create_session("new", 1.0, rule, **options)


GRADIENTS = {"w": np.ones(5000, np.float32)}
NEWER_CALLS = {
    "AssignRequest.steps": lambda _, session: session.assign(GRADIENTS, steps=50),
    "AssignRequest.setting_names": lambda _, session: session.configure(ttl=5),
    "StepRequest.metrics": lambda _, session: session.step(GRADIENTS, metrics={"loss": 1}),
    "StepRequest.gradient_quantization": lambda _, session: session.step(GRADIENTS, upload="int8"),
    "ExchangeRequest.list_checkpoints": lambda _, session: session.list_checkpoints(),
    "MomentumStepRequest.ttl": lambda client, _: client.momentum_step(1.0, 1.0, session_id="new", ttl=5),
    "Settings.clip_push_norm": lambda client, _: create_session(client, clip_push_norm=1),
    "Aggregation.elastic": lambda client, _: create_session(client, aggregation=optstep.Elastic()),
    "Rule.delayed_nesterov": lambda client, _: create_session(client, optstep.DelayedNesterov(period=2)),
}


@pytest.mark.parametrize("field", NEWER_CALLS)
def test_call_with_newer_field_is_refused_and_changes_nothing(old_client, session, field):
    with pytest.raises(optstep.Error, match=f"version 0.1.0, which lacks {field}; upgrade") as raised:
        NEWER_CALLS[field](old_client, session)
    assert (raised.value.reason, raised.value.may_have_applied) == ("UNIMPLEMENTED", False)
    assert [(info.session_id, info.version) for info in old_client.list_sessions()] == [("s", 0)]


def test_released_calls_are_sent(old_client, session):
    session.assign({"w": 3 * GRADIENTS["w"]})
    session.pull(rows={"w": [0]})
    assert set(session.step(GRADIENTS, lr=1, upload="bfloat16", download="bfloat16")["w"]) == {2}
    assert old_client.momentum_step(1.0, 0.1, velocity=0.1, decimals=3) == (0.909, 0.091)
