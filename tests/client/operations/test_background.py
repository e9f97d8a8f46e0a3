"""Steps that run while the caller computes."""

import asyncio

import numpy as np
import pytest

import optstep

EXPECTED = [-1, -3, -6, -10, -15]


def test_submit_runs_steps_in_order_on_copied_gradients(client, session_id):
    session = client.create_session(session_id, np.zeros(300_000), optstep.SGD(1), durable=False)
    gradient, futures = np.empty(300_000), []
    for value in range(1, 6):
        gradient[:] = value
        futures.append(session.submit(gradient))
    gradient[:] = np.nan
    assert [np.unique(future.result()).item() for future in futures] == EXPECTED
    with pytest.raises(optstep.InvalidArgument, match="NaN"):
        session.submit(gradient).result()


def test_submit_with_open_round_returns_immediately(client, session_id):
    first = client.create_session(session_id, 0.0, optstep.SGD(1), aggregation=optstep.Sync(2))
    waiting = first.submit(1.0)
    assert not waiting.done()
    assert client.session(session_id).step(3.0) == waiting.result() == -2


def test_asyncio_submit_runs_tasks_in_order(server, session_id):
    async def train():
        async with optstep.aio.connect(server.address) as client:
            session = await client.create_session(session_id, np.zeros(3), optstep.SGD(1))
            gradient, tasks = np.empty(3), []
            for value in range(1, 6):
                gradient[:] = value
                tasks.append(session.submit(gradient))
            return [result[0] for result in await asyncio.gather(*tasks)]

    assert asyncio.run(train()) == EXPECTED
