"""Kept velocity expires after its ttl."""

import grpc
import pytest

from optstep.v1 import optimizer_pb2 as pb
from tests.support.polling import wait_until


def send_step(server, **fields):
    tensors = {"parameters": [{"values": [5]}], "gradients": [{"values": [1]}]}
    request = pb.MomentumStepRequest(**{"session_id": "a", "create_if_missing": True, "lr": 1, **tensors, **fields})
    return server.stub.MomentumStep(request, wait_for_ready=True)


@pytest.mark.parametrize("earlier_ttls", [[], [None], [1000]], ids=str)
def test_kept_velocity_with_a_ttl_expires(dedicated_server, earlier_ttls):
    for ttl in (*earlier_ttls, 0.05):
        send_step(dedicated_server, ttl=ttl)
    wait_until(lambda: not dedicated_server.client.list_sessions())


def test_kept_velocity_ttl_is_replaced_only_when_set_and_survives_a_kill(dedicated_server):
    for ttl, expected in [(1000, 1000), (None, 1000), (2000, 2000), (None, 2000)]:
        send_step(dedicated_server, ttl=ttl)
        dedicated_server.restart()
        assert dedicated_server.client.session("a").info().settings.ttl == expected


def test_kept_velocity_stores_the_last_parameters(dedicated_server):
    send_step(dedicated_server)
    assert dedicated_server.client.session("a").pull() == {"0": 4}


@pytest.mark.parametrize("fields", [{"ttl": 0}, {"ttl": 1, "session_id": None}], ids=str)
def test_momentum_step_with_an_invalid_ttl_is_refused(dedicated_server, fields):
    with pytest.raises(grpc.RpcError, match=r"ttl (must|needs)"):
        send_step(dedicated_server, **fields)
    assert not dedicated_server.client.list_sessions()
