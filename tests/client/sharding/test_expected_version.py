"""The coordinator checks `expected_version` for all shards."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optstep


def step_blocking(addresses, grads, version):
    with optstep.connect(addresses) as client:
        session = client.session("s")
        for _ in range(2):  # A stream requests shared memory on its second call.
            session.pull()
        return session.step(grads, expected_version=version)


def step_asyncio(addresses, grads, version):
    async def run():
        async with optstep.aio.connect(addresses) as client:
            session = await client.session("s")
            for _ in range(2):
                await session.pull()
            return await session.step(grads, expected_version=version)

    return asyncio.run(run())


@pytest.mark.parametrize("step", [step_blocking, step_asyncio])
@pytest.mark.parametrize("size", [40_000, 900_000], ids=["one message", "chunks"])
@pytest.mark.slow
def test_concurrent_steps_with_same_expected_version_apply_exactly_one(serve, tmp_path_factory, step, size):
    unix_server = serve(None)
    with unix_server.stopped():
        unix_server.address = f"unix:{tmp_path_factory.mktemp('s')}/socket"
    servers = [serve(None).address, serve(None).address, unix_server.address]
    with optstep.connect(servers) as client, ThreadPoolExecutor(4) as pool:
        session, total = client.create_session("s", np.zeros(size), optstep.SGD(1), durable=False), 0
        for version in range(5):
            calls = {value: pool.submit(step, servers, np.full(size, value), version) for value in (1.0, 2.0, 4.0, 8.0)}
            (winner,) = [value for value, call in calls.items() if not call.exception()]
            total -= winner
            assert (calls.pop(winner).result() == total).all()
            assert {(call.exception().reason, call.exception().may_have_applied) for call in calls.values()} == {
                ("VERSION_MISMATCH", False)
            }
            assert (session.pull() == total).all() and session.version == version + 1
        session.delete()
