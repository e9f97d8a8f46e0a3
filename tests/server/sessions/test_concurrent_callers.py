"""Many callers on one session."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optstep
from optstep import SGD


def get_uniform_value(tensors):
    [value] = {bound for tensor in tensors.values() for bound in (tensor.min(), tensor.max())}
    return value


@pytest.mark.parametrize(("size", "steps"), [(100, 100), (600_000, 5)], ids=["one message", "many chunks"])
def test_steps_from_eight_clients_are_atomic_and_never_lost(client, server, session_id, size, steps):
    zeros = {"a": np.zeros(size, np.float32), "b": np.zeros(7)}
    grads = {name: tensor - 1 for name, tensor in zeros.items()}
    session = client.create_session(session_id, zeros, SGD(1), durable=False)

    def run_steps(_):
        with server.connect() as worker_client:
            handle = worker_client.session(session_id)
            return [(get_uniform_value(handle.step(grads)), handle.version) for _ in range(steps)]

    with ThreadPoolExecutor(8) as pool:
        runs = [pool.submit(run_steps, i) for i in range(8)]
        while not all(run.done() for run in runs):
            assert get_uniform_value(session.pull()) == session.version
    assert sorted(seen for run in runs for seen in run.result()) == [(n, n) for n in range(1, 8 * steps + 1)]
    assert get_uniform_value(session.pull()) == session.version == 8 * steps


def test_handle_shared_by_threads_applies_each_step_once(client, session_id):
    session = client.create_session(session_id, 0.0, SGD(1))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: (session.step(-1.0), client.gradient_step(i, 1, 1)), range(200)))
    assert sorted(stepped for stepped, _ in results) == list(range(1, 201))
    assert [stateless for _, stateless in results] == list(range(-1, 199))


def test_handle_shared_by_tasks_applies_each_step_once(server, session_id):
    async def main():
        async with optstep.aio.connect(server.address) as client:
            session = await client.create_session(session_id, 0.0, SGD(1))
            return await asyncio.gather(*(session.step(-1.0) for _ in range(50)))

    assert sorted(asyncio.run(main())) == list(range(1, 51))


def test_momentum_step_racing_to_create_shares_one_velocity(client, session_id):
    def step(_):
        return client.momentum_step(0.0, 1.0, lr=1, momentum=0.5, session_id=session_id)[1]

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(step, range(8))) == [2 - 0.5**n for n in range(8)]


def test_create_session_called_concurrently_creates_once(client, session_id):
    with ThreadPoolExecutor(8) as pool:
        handles = list(pool.map(lambda i: client.create_session(session_id, i, SGD(), exist_ok=True), range(8)))
    [winner] = [i for i, handle in enumerate(handles) if handle.created]
    assert {handle.pull() for handle in handles} == {winner}
