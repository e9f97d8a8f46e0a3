import contextlib
import os
import secrets
import tempfile
import uuid
from pathlib import Path

import pytest
import ray

from tests.support.documents import ROOT
from tests.support.polling import wait_until
from tests.system.ray.nodes import HEAD, HOSTS, SANDBOX_VARIABLE, Node, find_servers


@pytest.fixture(scope="session")
def root():
    """Ray's sockets need a shorter path than pytest's."""
    if SANDBOX_VARIABLE not in os.environ:
        pytest.skip("Ray must run in a network namespace: use `make test-ray`")
    with tempfile.TemporaryDirectory(prefix="ray") as directory:
        yield Path(directory)


@pytest.fixture(scope="session")
def nodes(root):
    (mount := root / "mount").mkdir()
    head_flags = "--head", "--include-dashboard=false", f"--temp-dir={root}"
    cluster_nodes = (
        Node(HOSTS[0], root / "disk-0", mount, *head_flags),
        Node(HOSTS[1], root / "disk-1", mount, f"--address={HEAD}"),
    )
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ADDRESS", HEAD)
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        (root / "tmp").mkdir()
        patch.setenv("TMPDIR", str(root / "tmp"))
        # Ray Train writes its results under HOME. Keep the kernel cache at its original path.
        patch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")))
        patch.setenv("HOME", str(root))
        for node in cluster_nodes:
            node.start()
            stack.callback(node.kill)
        stack.enter_context(ray.init())
        yield cluster_nodes


@pytest.fixture
def data_dir(nodes, root):
    """A path that refers to a different directory on each node. Teardown waits until every server has exited."""
    yield root / "mount" / uuid.uuid4().hex
    wait_until(lambda: not find_servers())
