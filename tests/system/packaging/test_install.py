"""The packages as users install them: in new venvs outside the checkout."""

import os
import subprocess
import sys
import tarfile
import venv

import pytest

import optstep
from tests.support.documents import ROOT
from tests.support.servers import ServerProcess
from tests.support.skips import skip_unless_installed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), skip_unless_installed("git")]

CLIENT_SCRIPT = """
import importlib.resources, importlib.util, sys
import optstep, optstep.aio

assert optstep.__file__.startswith(sys.prefix)
assert (importlib.resources.files("optstep") / "py.typed").is_file()
assert not any(map(importlib.util.find_spec, ["numba", "torch", "optstep_server"]))
with optstep.connect(sys.argv[1]) as client:
    session = client.create_session("run", [1.0], optstep.Momentum(lr=0.1))
    print(session.step([1.0]), session.step([1.0]))
    session.delete()
try:
    optstep.local()
except optstep.Unavailable as error:
    print(error)
"""


@pytest.fixture(scope="module", autouse=True)
def outside_checkout(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        patch.delenv("PYTHONPATH", raising=False)
        yield


def run_command(*command):
    return subprocess.check_output([*map(str, command)], text=True)


@pytest.fixture(scope="module")
def dist_directory(tmp_path_factory):
    """Both sdists, and the wheels that are built from those."""
    directory = tmp_path_factory.mktemp("dist")
    for project in (ROOT, ROOT / "client"):
        run_command(sys.executable, "-m", "build", "--outdir", directory, project)
    return directory


def build_requirement(kind, name, dist_directory):
    if kind == "wheel":
        return dist_directory / f"{name}-{optstep.__version__}-py3-none-any.whl"
    return f"git+{ROOT.as_uri()}" + ("#subdirectory=client" if name == "optstep_client" else "")


def install_in_venv(directory, requirement):
    """Install with this process's pip, and compile only the modules that are imported."""
    venv.create(directory, symlinks=os.name == "posix")
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
    run_command(*pip, "install", "--quiet", "--no-compile", requirement)
    return directory / "bin"


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_command_runs_demo_and_serves_client_only_package(kind, dist_directory, tmp_path):
    command = install_in_venv(tmp_path / "full", build_requirement(kind, "optstep", dist_directory)) / "optstep"
    python = install_in_venv(tmp_path / "client", build_requirement(kind, "optstep_client", dist_directory)) / "python"
    assert optstep.__version__ in run_command(command, "--version")
    assert "6,908" in run_command(command, "demo")
    with ServerProcess(command=[command], data_dir=tmp_path / "data") as server:
        steps, error_message = run_command(python, "-c", CLIENT_SCRIPT, server.address).splitlines()
        assert server.stop() == 0
    assert steps == "[0.9] [0.71]"
    assert "install the optstep package" in error_message


def test_sdists_exclude_venvs_and_secrets(dist_directory):
    names = []
    for path in dist_directory.glob("*.tar.gz"):
        with tarfile.open(path) as archive:
            names += archive.getnames()
    assert sum(name.endswith("/optstep/__init__.py") for name in names) == 2
    assert not [name for name in names if any(part in name for part in (".venv", "node_modules", "secrets/"))]
