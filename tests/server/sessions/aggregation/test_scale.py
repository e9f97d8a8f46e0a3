"""Sync rounds with many workers: responsiveness, memory and backpressure."""

import asyncio

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import optstep
from optstep import Sync
from tests.support.worker_group import UNIT_SGD, WorkerGroup

MIB = 2**20


async def wait_for_pushes(session, push_count):
    while (await session.info()).round_pushes < push_count:  # noqa: ASYNC110
        await asyncio.sleep(0.01)


@pytest.mark.slow
def test_round_of_256_workers_completes_and_health_checks_succeed_meanwhile(server, session_id):
    async def train():
        async with (
            optstep.aio.connect(server.address) as client,
            grpc.aio.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        ):
            session = await client.create_session(session_id, np.zeros(256), UNIT_SGD, aggregation=Sync(256))
            workers = await asyncio.gather(*(client.session(session_id, worker=str(i)) for i in range(256)))
            for count in (1, 2, 3):
                *early, last = (worker.step(grad) for worker, grad in zip(workers, 256 * np.eye(256), strict=True))
                waiting = asyncio.gather(*early)
                await wait_for_pushes(session, 255)
                health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
                assert health.status == health_pb2.HealthCheckResponse.SERVING
                assert session.description.waiting_for == ("255",)
                np.testing.assert_array_equal([await last, *await waiting], -count)

    asyncio.run(train())


@pytest.mark.slow
def test_server_memory_with_more_waiting_workers_holds_no_push_or_reply_for_each(start_server):
    """The transfer budget fits one push, so the round fills only if each waiting push releases its reservation."""
    server = start_server("--transfer-budget", 70 * MIB, env={"MALLOC_PERTURB_": "0"})
    process, grad = psutil.Process(server.process.pid), np.ones(8 * MIB, np.float32)

    async def measure_peak_rss(client, count):
        session = await client.create_session("run", 0 * grad, UNIT_SGD, aggregation=Sync(count))

        async def run_worker(index):
            worker = await client.session("run", worker=str(index))
            await wait_for_pushes(session, index)
            params = await worker.step(grad)
            return params[0], params[-1]

        peak, workers = 0, asyncio.gather(*map(run_worker, range(count)))
        while not workers.done():
            peak = max(peak, process.memory_info().rss)
            await asyncio.wait([workers], timeout=0.005)
        assert workers.result() == [(-1, -1)] * count
        await session.delete()
        return peak

    async def measure_rss_growth():
        async with optstep.aio.connect(server.address) as client:
            baseline_rss = await measure_peak_rss(client, 2)
            return await measure_peak_rss(client, 14) - baseline_rss

    assert asyncio.run(measure_rss_growth()) / 12 < grad.nbytes / 4


def test_uploads_beyond_the_transfer_budget_are_queued(serve):
    client = serve(None, transfer_budget=3 * MIB).client
    group = WorkerGroup(client, "run", Sync(12), np.zeros(MIB // 8), names="abcdefghijkl")
    for count in (1, 2):
        np.testing.assert_allclose(group.run_round([np.ones(MIB // 8)] * 12), -count)
