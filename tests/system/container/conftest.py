import contextlib
import shutil
import subprocess

import docker
import pytest

from tests.support.documents import ROOT, find_snippet
from tests.system.container.containers import IMAGE, ServerContainer, has_bridge


@pytest.fixture(scope="session")
def engine():
    """A Docker engine, on which `make image` has built the image."""
    try:
        client = docker.from_env()
    except docker.errors.DockerException as error:
        pytest.skip(f"no Docker engine answers: {error}")
    with contextlib.closing(client):
        network = "default" if has_bridge(client) else "host"
        subprocess.run(["make", "image", f"IMAGE={IMAGE}", f"ARGS=--network={network}"], cwd=ROOT, check=True)
        yield client


@pytest.fixture
def volume(engine):
    created_volume = engine.volumes.create()
    yield created_volume.name
    created_volume.remove()


@pytest.fixture
def start_container(engine, volume):
    """Starts a `ServerContainer`, and removes it before the volume that it may be using."""
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            container = ServerContainer(engine, *flags, **options)
            stack.callback(container.remove)
            return container.start()

        yield start


@pytest.fixture
def deploy_directory(tmp_path):
    """A copy of deploy/, with secrets created by the commands in docs/container.md."""
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy", ignore=shutil.ignore_patterns("secrets"))
    subprocess.run(["sh", "-ec", find_snippet("docs/container.md", "openssl req")], cwd=tmp_path, check=True)
    return tmp_path / "deploy"
