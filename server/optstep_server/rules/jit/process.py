"""Process-wide numba settings. Only the CLI calls these, before it imports the kernels."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numba
from numba.core import codegen, event

_log = logging.getLogger(__name__)

_X86_64_V3_FEATURES = {"+avx", "+avx2", "+bmi", "+bmi2", "+f16c", "+fma", "+lzcnt", "+movbe", "+xsave"}


def select_portable_target() -> None:
    """With NUMBA_CPU_NAME=generic, select the best instruction set level that the container image has precompiled.

    numba's own "generic" target would also run on any CPU, but would not use wide vector instructions.
    """
    if numba.config.CPU_NAME == "generic":
        features = set(codegen.get_host_cpu_features().split(","))
        if "+sse2" in features:
            numba.config.CPU_NAME = "x86-64-v3" if features >= _X86_64_V3_FEATURES else "x86-64"


class _CompilationListener(event.Listener):  # type: ignore[misc]
    has_logged = False

    def on_start(self, _: Any) -> None:
        if not self.has_logged:
            self.has_logged = True
            _log.info("compiling kernels, which later starts will find in the cache")

    def on_end(self, _: Any) -> None:
        pass


@contextlib.contextmanager
def log_compilation() -> Iterator[None]:
    """Log one message if numba compiles anything inside the block, that is, on a miss in the kernel cache."""
    with event.install_listener("numba:run_pass", _CompilationListener()):
        yield
