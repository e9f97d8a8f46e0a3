"""An acknowledged Buffered push stays in the buffer until a step uses it."""

import numpy as np
import pytest

import optstep
from optstep.tensors.layout import EMPTY_TENSORS
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.engine.gradient_accumulator import GradientAccumulator
from optstep_server.sessions.recovery import recover_state
from optstep_server.storage.session_files import SessionFiles

BUFFERED = optstep.Buffered(2, staleness_exponent=0)


@pytest.fixture(params=["keep_pushes", "state"])
def blocked_session(request, dedicated_server):
    """A float16 weight with a full buffer of -40,000 and 0. Its step would give 50,000 - mean, which overflows."""
    session = dedicated_server.client.create_session(
        "a", np.float16(0), optstep.Momentum(1, momentum=0.5), aggregation=BUFFERED
    )
    session.push(-40_000.0)
    if request.param == "state":
        session.assign(None, {"velocity": -100_000.0})
    else:
        master = {"slot": "master", "values": [50_000]}
        dedicated_server.stub.Assign(pb.AssignRequest(session_id="a", state=[master], keep_pushes=True))
    session.push(0.0)
    assert (session.counted, session.info().round_pushes, session.steps) == (True, 2, 0)
    return session


@pytest.mark.parametrize("interruption", ["none", "killed", "stopped", "imported"])
def test_buffer_whose_step_overflows_keeps_its_pushes_for_a_later_step(
    dedicated_server, blocked_session, interruption, tmp_path
):
    session = blocked_session
    if interruption == "imported":
        session.export(tmp_path / "export")
        session = dedicated_server.client.import_session("b", tmp_path / "export")
    elif interruption != "none":
        dedicated_server.restart(killed=interruption == "killed")
    session.push(10_000.0)
    assert (session.state()["master"], session.info().round_pushes, session.steps) == (60_000, 0, 1)


def test_buffer_whose_step_overflows_steps_after_the_state_is_repaired(blocked_session):
    blocked_session.assign(None, {"velocity": 100_000.0 if blocked_session.pull() else 0.0})
    blocked_session.push(0.0)
    assert (blocked_session.state()["master"], blocked_session.info().round_pushes) == (20_000, 1)


def test_buffer_whose_step_has_no_memory_acknowledges_and_keeps_the_push(dedicated_server, monkeypatch):
    def fail_allocation(_):
        raise MemoryError

    session = dedicated_server.client.create_session("a", 0.0, optstep.SGD(1), aggregation=BUFFERED)
    session.push(1.0)
    with monkeypatch.context() as patch:
        patch.setattr(GradientAccumulator, "build_step_request", fail_allocation)
        assert session.step(3.0) == 0
    assert (session.step(100.0), session.info().round_pushes) == (-2, 1)


def test_journal_with_a_format_1_drop_record_replays(dedicated_server):
    session = dedicated_server.client.create_session("a", 0.0, optstep.SGD(1), aggregation=BUFFERED)
    session.push(100.0)
    with dedicated_server.stopped():
        recover_state(files := SessionFiles(dedicated_server.get_session_directory("a")))
        files.journal.append({"kind": "drop"}, EMPTY_TENSORS)
        files.journal.sync(0)
    session.push(1.0)
    assert session.step(3.0) == -2
