"""`LocalSGD.step` when its background exchange fails, is interrupted, or outlives the client."""

import itertools
from functools import partial

import pytest
import torch

import optstep
from optstep import SGD, Async, Sync
from optstep.torch import LocalSGD
from tests.client.torch.test_streaming import build_scalars, descend, get_values
from tests.support.interrupts import interrupt_at
from tests.support.polling import wait_until
from tests.support.proxy import REPLY, REQUEST, Proxy


@pytest.fixture
def join(client, session_id):
    defaults = {"outer": SGD(1), "durable": False, "sync_interval": 2, "overlap_steps": 2}
    return partial(LocalSGD, client=client, session_id=session_id, **defaults)


def test_step_with_nan_raises_when_merge_is_due_and_pull_recovers(join):
    outer = join(model := build_scalars(1), aggregation=Async())
    for _ in range(3):
        descend(model, outer, torch.nan)
    for _ in range(2):
        with pytest.raises(optstep.InvalidArgument, match='"0"'):
            outer.step()
    outer.pull()
    descend(model, outer)
    outer.leave()
    assert (get_values(model), outer.steps) == ([0.875], 1)


def test_retry_after_round_timeout_sends_the_same_fragment_again(join, client, session_id):
    outer = join(model := build_scalars(), aggregation=Sync(2, timeout=0.05), fragments=2, overlap_steps=1)
    descend(model, outer)
    with pytest.raises(optstep.DeadlineExceeded, match="round timed out") as raised:
        descend(model, outer)
    client.session(session_id, worker="absent").leave()
    raised.value.retry()
    raised.value.retry()  # The step is complete, so this does nothing.
    outer.leave()
    assert (list(outer.session.pull().values()), outer.steps) == ([0.75, 0.75], 2)


@pytest.mark.slow
@pytest.mark.parametrize("direction", [REQUEST, REPLY])
def test_step_after_connection_loss_applies_fragment_once(join, server, direction):
    with Proxy(server.address) as proxy, optstep.connect(proxy.address, timeout=2) as client:
        outer = join(model := build_scalars(1), client=client, aggregation=Async(), sync_interval=9, overlap_steps=1)
        proxy.drop(direction, then_refuse=True)
        for _ in range(9):
            descend(model, outer)
        with pytest.raises((optstep.Unavailable, optstep.DeadlineExceeded)):
            descend(model, outer)
        proxy.refusing = False

        def try_step():
            try:
                outer.step()
            except optstep.Unavailable, optstep.DeadlineExceeded:
                return False
            return True

        wait_until(try_step)
        assert (outer.session.pull()["0"], outer.steps, get_values(model)) == (-0.125, 1, [-0.1875])


def test_close_with_fragment_in_flight_returns_and_next_merge_raises(join, server):
    with server.connect() as client:
        outer = join(model := build_scalars(1), client=client, aggregation=Sync(2), overlap_steps=1)
        for _ in range(2):
            descend(model, outer)
        wait_until(lambda: outer.session.info().round_pushes)
    with pytest.raises(optstep.Error, match="closed"):
        outer.step()
    assert get_values(model) == [0.75]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_step_after_ctrl_c_at_any_point_merges_and_sends_once(join):
    """Each call merges one fragment and sends the other. The expected values are computed in Python floats."""
    outer = join(model := build_scalars(), outer=SGD(0.5), aggregation=Sync(1), fragments=2, overlap_steps=1)
    local, shared = [1.0, 1.0], [1.0, 1.0]
    for point in itertools.count():
        for parameter in model:
            parameter.data -= 0.125
        local = [value - 0.125 for value in local]
        merged, sent = (point - 1) % 2, point % 2
        if point:
            local[merged] = (local[merged] + shared[merged]) / 2
        shared[sent] = (shared[sent] + local[sent]) / 2
        reached = interrupt_at(outer.step, point)
        if outer.state_dict()["streaming"]["inner_steps"] == point:
            outer.step()
        assert list(outer.state_dict()["weights"].values()) == pytest.approx(shared)
        assert get_values(model) == pytest.approx(local)
        if not reached:
            break
    assert point > 50
