"""Too slow for the default run: pytest tests/stress/soak_idle.py"""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil

import optstep
from tests.support import raw_calls

# gRPC's default server ends a connection at its fourth excess ping, and clients ping every 6 s.
IDLE_SECONDS = 130


def test_idle_client_and_waiting_worker_keep_their_connections(start_server):
    server = start_server()

    def get_peer_addresses():
        return {each.raddr for each in psutil.Process(server.process.pid).net_connections() if each.raddr}

    with server.connect() as idle, server.connect() as waiter, ThreadPoolExecutor() as pool:
        late = idle.create_session("barrier", 1.0, optstep.SGD(0.5), aggregation=optstep.Sync(2))
        waiting = pool.submit(waiter.session("barrier").step, 1.0)
        before = get_peer_addresses()
        time.sleep(IDLE_SECONDS)
        # A disconnected client would have reconnected silently, from another port.
        after = get_peer_addresses()
        with raw_calls.connect(server.address) as channel:
            assert raw_calls.check_health(channel) == raw_calls.SERVING
        assert late.step(1.0) == waiting.result() == 0.5
    assert len(before) == 2
    assert after == before
