"""The metadata that pyproject.toml and client/pyproject.toml declare."""

import re
import tomllib

from tests.support.documents import ROOT

FULL_PROJECT, CLIENT_PROJECT = (
    tomllib.loads((ROOT / directory / "pyproject.toml").read_text())["project"] for directory in (".", "client")
)


def test_projects_shared_metadata_is_consistent():
    assert set(CLIENT_PROJECT["dependencies"]) < set(FULL_PROJECT["dependencies"])
    assert CLIENT_PROJECT["optional-dependencies"].items() <= FULL_PROJECT["optional-dependencies"].items()
    assert CLIENT_PROJECT["requires-python"] == FULL_PROJECT["requires-python"]


def test_kernel_compiler_packages_are_declared_dependencies():
    declared_names = {re.split(r"[^\w-]", requirement)[0] for requirement in FULL_PROJECT["dependencies"]}
    assert {"llvmlite", "numba"} <= declared_names
