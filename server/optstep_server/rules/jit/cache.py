"""The on-disk cache of compiled kernels. It can be read-only, as in the container image.

It applies only to this package's functions: other numba users in the process keep their own cache settings.
"""

import contextlib
import hashlib
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching
from numba.core.runtime import rtsys

_log = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def hash_sources(directory: Path) -> str:
    """Return a digest of numba's version, and of the name and content of every Python file under `directory`."""
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(directory.rglob("*.py")):
        digest.update(path.relative_to(directory).as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


# numba detects an edit only in the file that defines the cached function, not in the files of its callees.
SOURCE_DIGEST = hash_sources(Path(__file__).parents[1])
CACHE_DIRECTORY = Path(numba.config.CACHE_DIR or platformdirs.user_cache_path("optstep"), f"kernels-{SOURCE_DIGEST}")


class _CacheLocator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """Selects CACHE_DIRECTORY. Unlike numba's locators, it does not require the directory to be writable."""

    @classmethod
    def from_function(cls, function: Any, source_path: str) -> _CacheLocator:
        return cls(function, source_path)

    def get_cache_path(self) -> str:
        return str(CACHE_DIRECTORY)


class ChecksummedCacheFile(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Makes a corrupt index or data file a cache miss, so that its kernels are recompiled and the file is rewritten.

    numba writes without fsync and reads without validation, so it would raise on a truncated file and execute
    corrupt machine code. Each file ends with a checksum here, which `pickle` ignores as trailing bytes.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        # Concurrent or interrupted writers can leave an index entry that names the data file of another key.
        saved_key, data = super().load(key) or (None, None)
        return data if saved_key == key else None

    def _load_index(self) -> Any:
        return super()._load_index() if _verify_checksum(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _verify_checksum(self._data_path(name)) else None

    @contextlib.contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        yield (buffer := io.BytesIO())
        content = buffer.getvalue()
        with super()._open_for_write(path) as file:
            file.write(content + hashlib.sha256(content).digest())


def _verify_checksum(path: str) -> bool:
    """Return whether the file exists and ends with the checksum of its other bytes."""
    try:
        content = Path(path).read_bytes()
    except FileNotFoundError:
        return False
    if hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]:
        return True
    _log.warning("ignoring the corrupt kernel cache file %s", path)
    return False


class _CacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_CacheLocator,)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """The cache of one function, identified by its qualified name. An I/O error is logged and treated as a miss."""

    _impl_class = _CacheImpl
    _has_logged_error = False

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = ChecksummedCacheFile(self.cache_path, self._impl.filename_base, SOURCE_DIGEST)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Load a kernel without first importing numba's compiler passes and SciPy, which take a second.

        Cached code needs only numba's runtime. On a miss, the compiler imports the rest itself. A kernel that
        calls a NumPy function such as `sum` or `searchsorted` would import SciPy anyway, so kernels use loops.
        """
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)
        return None

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # numba would add a pickle of the function's closure, which differs between runs.
        return signature, codegen.magic_tuple()

    @contextlib.contextmanager
    def _guard_against_spurious_io_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not KernelCache._has_logged_error:
                KernelCache._has_logged_error = True
                _log.warning("kernels cannot be cached, so each start compiles them (set NUMBA_CACHE_DIR): %s", error)
