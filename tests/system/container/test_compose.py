import shutil
import subprocess
import sys
import uuid

import pytest

import optstep
from tests.support.documents import find_snippet
from tests.support.polling import wait_for_transport
from tests.support.ports import find_free_ports
from tests.support.skips import skip_unless_installed
from tests.system.container.containers import IMAGE, has_bridge

pytestmark = [skip_unless_installed("docker", "make", "openssl"), pytest.mark.timeout(1200)]

# Override only the image and the ports, so that the test cannot reach a server that is already running.
BRIDGE_NETWORK_OVERRIDE = """
services:
  optstep:
    image: {image}
    ports: !override ["127.0.0.1:{port}:50051", "127.0.0.1:{data_port}:{data_port}"]
    environment: {{OPTSTEP_DATA_PORT: "{data_port}"}}
"""
HOST_NETWORK_OVERRIDE = """
services:
  optstep:
    image: {image}
    ports: !reset []
    network_mode: host
    environment: {{OPTSTEP_LISTEN: "127.0.0.1:{port}", OPTSTEP_DATA_PORT: "{data_port}"}}
"""


@pytest.fixture
def address(engine, deploy_directory):
    """Start the service of deploy/compose.yaml, and yield its address once it is healthy."""
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if subprocess.run([*program, "version"]).returncode:
        pytest.skip("Docker Compose is not installed")
    port, data_port = find_free_ports(2)
    override = BRIDGE_NETWORK_OVERRIDE if has_bridge(engine) else HOST_NETWORK_OVERRIDE
    (deploy_directory / "compose.override.yaml").write_text(
        override.format(image=IMAGE, port=port, data_port=data_port)
    )
    compose = [*program, "--project-name", f"optstep-{uuid.uuid4().hex}"]
    try:
        subprocess.run([*compose, "up", "--detach", "--wait", "--no-build"], cwd=deploy_directory, check=True)
        yield f"localhost:{port}"
    finally:
        subprocess.run([*compose, "down", "--volumes"], cwd=deploy_directory, check=True)


def test_compose_service_accepts_only_valid_token(address, deploy_directory):
    script = find_snippet("docs/container.md", "optstep.connect").replace("localhost:50051", address)
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=deploy_directory.parent, text=True)
        == "[ 1.6 -0.8]\n"
    )
    secrets = deploy_directory / "secrets"
    with optstep.connect(address, token=(secrets / "token").read_text(), tls=secrets / "server.crt") as remote:
        wait_for_transport(remote, "socket")
    for token in (None, "wrong"):
        with (
            optstep.connect(address, token=token, tls=deploy_directory / "secrets/server.crt") as remote,
            pytest.raises(optstep.Unauthenticated),
        ):
            remote.list_sessions()
