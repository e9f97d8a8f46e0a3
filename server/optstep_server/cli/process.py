"""The server process: logging, process-wide settings, signals and exit."""

import asyncio
import contextlib
import faulthandler
import gc
import logging
import os
import resource
import signal
import sys
import threading
from typing import TYPE_CHECKING

import click
from pythonjsonlogger.json import JsonFormatter

from optstep.system.allocator import raise_mmap_threshold
from optstep.version import __version__
from optstep_server.cli.terminal import escape_name
from optstep_server.config import Config
from optstep_server.system.allocator import keep_freed_memory

if TYPE_CHECKING:
    from optstep_server.server import Server

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_MAX_OPEN_FILES = 65_536


def run_server(config: Config, *, log_level: str, stop_on_eof: bool) -> None:
    """Serve until SIGINT or SIGTERM, or with `stop_on_eof`, until standard input is closed."""
    _configure_logging(log_level)
    faulthandler.enable()  # A crash in native code would otherwise print nothing.
    # During startup, exit immediately: there are no calls to drain, and recovery is safe to interrupt. As PID 1 in a
    # container, the process would ignore these signals without a handler, and the compiler would swallow an exception.
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: os._exit(0))
    if stop_on_eof:
        threading.Thread(target=_stop_at_eof, daemon=True).start()
    # These imports are deferred because they are slow, and no other command needs them.
    import prometheus_client

    from optstep_server.rules.jit.process import log_compilation, select_portable_target

    select_portable_target()
    with log_compilation():
        from optstep_server.server import Server

    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    _raise_open_file_limit()
    raise_mmap_threshold()
    try:
        asyncio.run(_serve(Server, config))
    except BrokenPipeError as error:  # click would exit with no message.
        raise click.ClickException(f"cannot write to standard output: {error.strerror}") from error


def _configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    renamed_fields = {"levelname": "level", "exc_info": "traceback"}
    handler.setFormatter(JsonFormatter("%(levelname)s %(message)s", rename_fields=renamed_fields, timestamp="time"))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, logging.getLevelNamesMapping()[level.upper()]))
    logging.getLogger("optstep_server").setLevel(level.upper())
    logging.captureWarnings(True)


def _raise_open_file_limit() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MAX_OPEN_FILES), hard_limit))


def _stop_at_eof() -> None:
    with contextlib.suppress(OSError):
        while os.read(sys.stdin.fileno(), 4096):
            pass
    os.kill(os.getpid(), signal.SIGTERM)


async def _serve(server_class: type[Server], config: Config) -> None:
    server = server_class(config)
    await server.start()
    keep_freed_memory()  # After recovery, so that its temporary buffers are returned to the kernel.
    loop, stop_requested = asyncio.get_running_loop(), asyncio.Event()
    for signal_number in _STOP_SIGNALS:
        loop.add_signal_handler(signal_number, stop_requested.set)
    # Objects created during startup are permanent, so exclude them from later garbage collections.
    gc.collect()
    gc.freeze()
    _report_startup(server)
    await stop_requested.wait()
    log.info("server stopping", extra={"open_calls": server.service.open_call_count})
    await server.stop()
    log.info("server stopped")
    for signal_number in _STOP_SIGNALS:  # A late signal must not turn a clean exit into a failure.
        loop.remove_signal_handler(signal_number)
        signal.signal(signal_number, signal.SIG_IGN)


def _report_startup(server: Server) -> None:
    config, session_count = server.config, server.registry.stored_session_count
    log.info(
        "server started",
        extra={
            "version": __version__,
            "address": server.address,
            "data_port": server.service.direct_listener.port,
            "data_dir": config.data_dir,
            "sessions": session_count,
            "security": config.access.summary,
            "health_address": server.health_address,
            "metrics_address": server.metrics_address,
            **vars(config.limits),
        },
    )
    lines = [f"optstep is listening on {server.address} ({config.access.summary})"]
    if config.data_dir:
        lines.append(f"Sessions are kept in {escape_name(str(config.data_dir))} ({session_count:,} found)")
    else:
        lines.append("Sessions are not kept: they end with this server (--scratch)")
    if server.metrics_address:
        lines.append(f"Metrics are at http://{server.metrics_address}/metrics")
    click.echo("\n".join(lines))
