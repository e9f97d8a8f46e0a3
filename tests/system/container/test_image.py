"""Every container here has a read-only root file system and no capabilities."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optstep
from tests.support.skips import skip_unless_installed

pytestmark = [skip_unless_installed("docker", "make"), pytest.mark.timeout(1200)]  # The first test waits for the build.

MIB = 2**20
COMPILING_MESSAGE = "compiling kernels"
# Make numba report a CPU without AVX, as on a host much older than the build host.
NO_AVX_ENVIRONMENT = {"NUMBA_ENABLE_AVX": "0"}


def test_image_without_credentials_refuses_to_start(start_container):
    with pytest.raises(RuntimeError, match=r"(?s)exited.*0\.0\.0\.0:50051 is reachable.*--insecure"):
        start_container(network="none")


def test_image_listens_on_all_interfaces_as_non_root_and_becomes_healthy(start_container):
    container = start_container("--insecure", "--data-port=50053", network="none")
    # Each row has a socket's hexadecimal address and port, and its state; 0A is LISTEN.
    rows = map(str.split, container.run_command("sh", "-c", "cat /proc/net/tcp*").splitlines())
    listening = [row[1].split(":") for row in rows if row[3] == "0A"]
    assert sorted((int(host, 16), int(port, 16)) for host, port in listening) == [(0, 50051), (0, 50053)]
    assert container.run_command("stat", "--format=%u", "/proc/1/status") == "10001\n"
    assert COMPILING_MESSAGE not in container.read_log()
    container.wait_for_condition(lambda: container.docker.health == "healthy")


def test_image_killed_and_restarted_on_other_cpu_resumes_bit_identically(start_container, volume, client):
    initial = np.random.default_rng(0).standard_normal(10_001, np.float32)
    rule = optstep.AdamW(lr=0.05)

    def train(session, weights, steps):
        for _ in range(steps):
            weights = session.step(np.sin(weights))
        return weights

    first = start_container("--insecure", volumes={volume: "/data"})
    with first.connect() as remote:
        train(remote.create_session("run", initial, rule), initial, 20)
    first.docker.kill()
    assert first.docker.wait()["StatusCode"] == 137

    second = start_container("--insecure", volumes={volume: "/data"}, env=NO_AVX_ENVIRONMENT)
    assert COMPILING_MESSAGE not in second.read_log()
    with second.connect() as remote:
        session = remote.session("run")
        resumed = train(session, session.pull(), 20)
        assert session.version == 40

    expected, state = initial, None
    for _ in range(40):
        expected, state = client.apply(rule, expected, np.sin(expected), state)
    assert resumed.tobytes() == expected.tobytes()


def test_image_64_mb_shm_transfers_100_mb_tensor(start_container):
    weights = np.arange(25_000_000, dtype=np.float32)
    with start_container("--insecure", shm_size="64m").connect() as remote:
        updated = remote.create_session("large", weights, optstep.SGD(lr=0.5)).step(weights)
    assert np.array_equal(updated, weights / 2)


def test_image_bind_mount_with_owner_uid_stores_sessions(start_container, tmp_path):
    owner = os.getuid() or 4321
    os.chown(tmp_path, owner, -1)
    container = start_container("--insecure", volumes={tmp_path: "/data"}, user=f"{owner}:{owner}")
    with container.connect() as remote:
        assert remote.create_session("run", 1.0, optstep.SGD(lr=0.1)).step(1.0) == 0.9
    assert {path.stat().st_uid for path in tmp_path.rglob("*")} == {owner}
    assert COMPILING_MESSAGE not in container.read_log()


def test_image_memory_limit_exceeded_rejects_calls_and_keeps_running(start_container):
    container = start_container("--insecure", mem_limit="768m", memswap_limit="768m")
    weights, sessions = np.ones(16 * MIB // 4, np.float32), []
    with container.connect() as remote:
        with pytest.raises(optstep.ResourceExhausted):
            remote.create_session("huge", optstep.Normal((2**14, 2**14), dtype="float32"), optstep.Adam())
        with pytest.raises(optstep.ResourceExhausted):
            remote.gradient_step(*[np.zeros(400 * MIB // 4, np.float32)] * 2, 0.1)
        with pytest.raises(optstep.ResourceExhausted, match="--max-memory"):
            for index in range(100):
                sessions.append(remote.create_session(str(index), weights, optstep.Momentum(lr=0.5)))
                sessions[-1].push(weights)
        assert sessions
        # With session memory exhausted, concurrent calls that exceed the transfer budget wait instead of failing.
        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(lambda _: remote.gradient_step(weights, weights, 0.5)[-1] == 0.5, range(16)))
            assert all(pool.map(lambda session: session.step(weights)[-1] == pytest.approx(-0.45), sessions))
    assert container.docker.status == "running"


def test_image_cpu_quota_limits_core_count(start_container):
    container = start_container("--insecure", cpu_period=100_000, cpu_quota=100_000)
    program = "from optstep_server.system.resources import get_core_count; print(get_core_count())"
    assert container.run_command("python", "-c", program) == "1\n"


def test_image_sigterm_drains_and_exits_zero_within_grace_period(start_container, volume):
    container, push_acknowledged = start_container("--insecure", volumes={volume: "/data"}), threading.Event()

    def push_until_unavailable(session):
        acknowledged_count = 0
        with contextlib.suppress(optstep.Unavailable):
            while True:
                session.push(np.ones(100_000))
                acknowledged_count += 1
                push_acknowledged.set()
        return acknowledged_count

    with container.connect(timeout=5) as remote, ThreadPoolExecutor(1) as pool:
        push_future = pool.submit(
            push_until_unavailable, remote.create_session("run", np.zeros(100_000), optstep.SGD(lr=1))
        )
        assert push_acknowledged.wait(60)
        container.docker.stop(timeout=10)
    assert container.docker.wait()["StatusCode"] == 0
    with start_container("--insecure", volumes={volume: "/data"}).connect() as remote:
        assert set(remote.session("run").pull()) == {-push_future.result()}


@skip_unless_installed("openssl")
def test_image_health_check_under_mutual_tls_passes(start_container, deploy_directory):
    certificate, key = deploy_directory / "secrets/server.crt", deploy_directory / "secrets/server.key"
    flags = "--tls-cert=/server.crt", "--tls-key=/server.key", "--tls-client-ca=/server.crt"
    container = start_container(*flags, volumes={certificate: "/server.crt", key: "/server.key"})
    with container.connect(tls=optstep.TLS(certificate, certificate, key, "localhost")) as remote:
        assert remote.gradient_step(1.0, 1.0, 0.1) == 0.9
    check_type, *command = container.docker.attrs["Config"]["Healthcheck"]["Test"]
    assert check_type == "CMD"
    assert "is serving" in container.run_command(*command)
