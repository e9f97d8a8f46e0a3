"""Sharded sessions that 0.1.0 stored open whole. `make_fixture.py` wrote them."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import optstep
from tests.support.shards import ThreadCluster

ONES = np.ones(70_000, np.float32)


@pytest.fixture
def cluster(tmp_path):
    with tarfile.open(Path(__file__).with_name("fixtures") / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with ThreadCluster(tmp_path, 2) as started:
        yield started


def summarize(tensors):
    return {name: np.unique(array).item() for name, array in tensors.items()}


def test_released_sessions_open_whole_and_continue_after_a_restart(cluster):
    for session_id in ("plain", "sync"):
        session = cluster.client.session(session_id)
        assert (session.version, session.steps, summarize(session.pull())) == (2, 2, {"w": -2.5, "b": -2.5})
        assert summarize(session.state()["velocity"]) == {"w": 1.5, "b": 1.5}
        assert summarize(session.step({"w": ONES, "b": 1.0})) == {"w": -4.25, "b": -4.25}
    for server in cluster.servers:
        server.restart()
    assert summarize(cluster.client.session("plain").step({"w": ONES})) == {"w": -6.125}
    assert cluster.client.create_session("unsharded", 0.0, optstep.SGD(1), exist_ok=True).pull() == 7


def test_released_session_with_a_partial_step_is_reported_until_accepted(cluster):
    with pytest.raises(optstep.DataLoss, match="accept_partial") as failure:
        cluster.client.session("partial")
    assert failure.value.reason == "SHARDS_DIVERGED"
    session = cluster.client.session("partial", accept_partial=True)
    assert summarize(session.step({"w": ONES, "b": 1.0})) == {"w": -4.25, "b": -4.25}
