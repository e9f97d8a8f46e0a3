import atexit
import contextlib
import functools
import gc
import signal
import uuid
from pathlib import Path

import grpc
import pytest
from hypothesis import HealthCheck, settings

from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from tests.support.disk import SimulatedDisk
from tests.support.server_thread import ServerThread
from tests.support.servers import ServerProcess
from tests.support.worker_group import WorkerGroup

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the processes that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

SLOW_DIRECTORIES = [Path(__file__).with_name(name) for name in ("system", "stress")]
# The files that take over a minute. They start first, so that no worker is left running one alone at the end.
LONGEST_FILES = [
    "test_image.py",
    "test_keepalive.py",
    "test_state_machine.py",
    "test_recipes.py",
    "test_sizes.py",
    "test_jit_cache.py",
    "test_install.py",
    "test_benchmarks.py",
]


def pytest_configure(config):
    """Collect no garbage until the tests' modules are imported: that would take a third of torch's import time."""
    gc.disable()
    # Hypothesis looks for the references to its generator, and cannot find those from frozen objects.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed an object")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Extension modules would report frozen objects as leaks.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(item.path.is_relative_to(directory) for directory in SLOW_DIRECTORIES):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The server that most tests share, with default settings and a data directory."""
    with ServerProcess(data_dir=tmp_path_factory.mktemp("data")) as shared:
        yield shared
        assert "Traceback" not in shared.log()


@pytest.fixture(scope="session")
def client(server):
    with server.connect() as shared:
        yield shared


@pytest.fixture(scope="session")
def stub(server):
    """The generated stub, as a client in another language would use it."""
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield OptimizerServiceStub(channel)


@pytest.fixture
def session_id(client):
    """An unused ID on the shared server. Its session is deleted after the test."""
    name = uuid.uuid4().hex
    yield name
    client.delete_session(name, missing_ok=True)


@pytest.fixture
def start_server():
    """Starts a `ServerProcess` of the test's own, and kills it afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(ServerProcess(*flags, **options))


@pytest.fixture
def serve():
    """Starts a `ServerThread`, and stops it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda data_dir, **limits: stack.enter_context(ServerThread(data_dir, **limits))


@pytest.fixture
def dedicated_server(serve, tmp_path):
    """A server of the test's own, with a data directory."""
    return serve(tmp_path / "data")


@pytest.fixture
def disk(tmp_path, monkeypatch):
    (root := tmp_path / "disk").mkdir()
    with contextlib.closing(SimulatedDisk(root, monkeypatch)) as simulated_disk:
        yield simulated_disk


@pytest.fixture
def fault_injected_server(disk, serve):
    """A server whose data directory is on `disk`."""
    return serve(disk.root / "data")


@pytest.fixture
def create_worker_group(client, session_id):
    """Creates the test's `WorkerGroup` on the shared server."""
    return functools.partial(WorkerGroup, client, session_id)
