"""Tensors that exceed gRPC's and protobuf's message limits, and memory over many steps."""

import numpy as np
import psutil
import pytest

import optstep
from optstep import SGD, Adam


def assert_round_trip(client, session_id, element_count):
    # A prime period exposes any chunk that is written at the wrong offset.
    period = np.arange(100_003, dtype=np.float32)
    tensor = np.resize(period, element_count)
    session = client.create_session(session_id, tensor, SGD(0.25), durable=False)

    def is_stepped(result):
        blocks = np.split(result, range(len(period), element_count, len(period)))
        return result.shape == (element_count,) and all(
            (block == period[: len(block)] * 0.75).all() for block in blocks
        )

    assert is_stepped(session.step(tensor))
    del tensor
    assert is_stepped(session.pull())


def test_tensor_over_grpc_default_limit_round_trips(client, session_id):
    assert_round_trip(client, session_id, 1_100_000)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_tensor_over_protobuf_limit_round_trips(start_server):
    with start_server().connect() as client:
        assert_round_trip(client, "large", 550_000_000)


@pytest.mark.slow
def test_memory_after_many_steps_is_constant_in_client_and_server(start_server):
    server = start_server()
    processes, gradients = [psutil.Process(), psutil.Process(server.process.pid)], np.ones(35_000, np.float32)

    def measure_rss_after_steps(step_count):
        for step in range(step_count):
            session.step(gradients, lr=1 / (1 + session.version))
            if step % 20 == 0:
                with pytest.raises(optstep.InvalidArgument):
                    session.step(gradients * np.nan)
        return np.array([process.memory_info().rss for process in processes])

    with server.connect() as client:
        session = client.create_session("run", gradients, Adam())
        baseline = measure_rss_after_steps(200)
        growth = measure_rss_after_steps(2000) - baseline
    # Keeping every request or reply would take 280 MB, and keeping only those of the rejected steps 14 MB.
    assert (growth < 10e6).all(), growth
