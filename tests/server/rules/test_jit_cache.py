"""The on-disk cache of compiled kernels."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from optstep_server import rules
from optstep_server.rules.jit import cache
from tests.support.servers import build_environment

IMPORT_KERNELS = """
import numba
from numba.core import caching
def get_settings():
    return {name: value for name, value in vars(numba.config).items() if name.isupper()}, dict(vars(caching))
expected = get_settings()
import optstep_server.rules.dense_kernel, optstep_server.rules.sparse_kernel
assert get_settings() == expected
"""


def test_source_digest_after_edit_of_any_file_changes(tmp_path):
    directory = shutil.copytree(Path(rules.__file__).parent, tmp_path / "rules", ignore=shutil.ignore_patterns("*.pyc"))
    digests = [cache.hash_sources(directory)]
    assert cache.CACHE_DIRECTORY.name == f"kernels-{digests[0]}"
    paths = [*directory.glob("*.py"), *directory.glob("jit/*.py")]
    assert {"formulas.py", "memory_intrinsics.py"} <= {path.name for path in paths}
    for path in paths:
        path.write_bytes(path.read_bytes() + b"\n")
        digests.append(cache.hash_sources(directory))
    assert len(set(digests)) == len(paths) + 1


@pytest.mark.slow
def test_kernel_import_leaves_numba_settings_unchanged():
    subprocess.run([sys.executable, "-c", IMPORT_KERNELS], check=True, env=build_environment())


@pytest.mark.slow
def test_kernel_import_with_filled_cache_does_not_import_scipy(server):
    script = "import sys, optstep_server.server; assert not {'numba.np.arraymath', 'scipy.linalg'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True, env=build_environment())


@pytest.mark.slow
def test_unwritable_cache_compiles_and_starts_server(start_server, tmp_path):
    (tmp_path / "file").touch()
    server = start_server(env={"NUMBA_CACHE_DIR": str(tmp_path / "file/cache"), "NUMBA_OPT": "0"})  # Compiles faster.
    with server.connect() as client:
        assert client.momentum_step(1.0, 0.1, 0.1, decimals=3) == (0.909, 0.091)
    assert "compiling kernels" in server.log()
    assert server.log().count("kernels cannot be cached") == 1


def truncate_to_zero(content):
    return b""


def truncate_to_half(content):
    return content[: len(content) // 2]


def flip_middle_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.slow
def test_cache_with_corrupt_files_is_recompiled_and_repaired(server, start_server, tmp_path):
    """The shared server has filled the cache that this copies."""
    shutil.copytree(cache.CACHE_DIRECTORY, tmp_path / cache.CACHE_DIRECTORY.name)
    corruptions = {
        "memory_intrinsics.stream_bytes-*.nbi": truncate_to_zero,
        "sparse_kernel._add_rows-*.nbi": flip_middle_bit,
        "dense_kernel.commit_jobs-*.nbc": truncate_to_zero,
        "dense_kernel.assign_coefficient_rows-*.nbc": flip_middle_bit,
        "sparse_kernel._find_unique_indices-*.nbc": truncate_to_half,
    }
    for pattern, corrupt in corruptions.items():
        paths = list(tmp_path.rglob(pattern))
        assert paths
        for path in paths:
            path.write_bytes(corrupt(path.read_bytes()))

    for expected_count in (len(corruptions), 0):
        restarted_server = start_server(env={"NUMBA_CACHE_DIR": str(tmp_path)})
        with restarted_server.connect() as client:
            assert client.momentum_step(1.0, 0.1, 0.1, decimals=3) == (0.909, 0.091)
        assert len(set(re.findall(r'corrupt kernel cache file ([^"]+)', restarted_server.log()))) == expected_count
        assert ("compiling kernels" in restarted_server.log()) == bool(expected_count)


def test_cache_data_file_of_another_key_is_miss(tmp_path):
    cache_file = cache.ChecksummedCacheFile(str(tmp_path), "kernel", source_stamp=0)
    cache_file.save("sgd", "code of sgd")
    cache_file.save("adam", "code of adam")
    shutil.copy(tmp_path / "kernel.1.nbc", tmp_path / "kernel.2.nbc")
    assert (cache_file.load("sgd"), cache_file.load("adam")) == ("code of sgd", None)
