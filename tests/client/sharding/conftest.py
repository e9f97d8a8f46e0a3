import contextlib

import pytest

import optstep
from tests.support.servers import ServerProcess
from tests.support.shards import ThreadCluster


@pytest.fixture(scope="package")
def shards(tmp_path_factory):
    """One set of three servers. A test that stops one starts it again."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(ServerProcess(data_dir=tmp_path_factory.mktemp("shard"))) for _ in range(3)]
        yield servers
        assert not any("Traceback" in server.log() for server in servers)


@pytest.fixture
def addresses(shards):
    return [server.address for server in shards]


@pytest.fixture
def cluster_client(addresses):
    with optstep.connect(addresses) as client:
        yield client
        for info in client.list_sessions():
            client.delete_session(info.session_id)


@pytest.fixture
def start_cluster(tmp_path_factory):
    """Starts a `ThreadCluster` of the test's own, which may damage it."""
    with contextlib.ExitStack() as stack:
        yield lambda server_count=3, **options: stack.enter_context(
            ThreadCluster(tmp_path_factory.mktemp("cluster"), server_count, **options)
        )


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()
