"""`optstep serve`: converts flags to a validated configuration."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import platformdirs
from click.core import ParameterSource

from optstep_server.cli.flags import (
    ADDRESS,
    COUNT,
    DATA_PORT,
    SECONDS,
    SECONDS_OR_ZERO,
    SIZE,
    credential_file_option,
    environment_option,
    read_token,
)
from optstep_server.cli.process import run_server
from optstep_server.config import DEFAULT_ADDRESS, Config
from optstep_server.limits import Limits
from optstep_server.rpc.authentication import Access


def _limit_option[F: Callable[..., Any]](name: str, value_type: Any, help: str) -> Callable[[F], F]:
    default = getattr(Limits, name, None)  # None if the default depends on the machine's memory.
    metavar = "N" if value_type is COUNT else None
    return environment_option("--" + name.replace("_", "-"), help, type=value_type, default=default, metavar=metavar)


@click.command(short_help="Run the server.")
@environment_option(
    "--listen", "HOST:PORT or unix:PATH. Port 0 selects a free port.", type=ADDRESS, default=DEFAULT_ADDRESS
)
@environment_option(
    "--data-port",
    "The port for direct tensor transfers, on the host of --listen. 0 selects a free port; off keeps them on gRPC.",
    type=DATA_PORT,
    default="0",
    metavar="PORT|off",
)
@environment_option(
    "--data-dir",
    "The directory in which sessions are stored.",
    type=click.Path(file_okay=False, path_type=Path),
    default=platformdirs.user_data_path("optstep"),
)
@environment_option(
    "--scratch", "Keep sessions in memory only, so that they are lost when the server stops.", is_flag=True
)
@environment_option(
    "--checkpoint-interval", "Write a checkpoint of each session that has changed, this often.", type=SECONDS
)
@environment_option(
    "--checkpoint-count",
    "The number of checkpoints to keep of each session.",
    type=COUNT,
    default=Config.checkpoint_count,
    metavar="N",
)
@credential_file_option("--token-file", "Require the bearer token in this file. Or set OPTSTEP_TOKEN.")
@credential_file_option("--tls-cert", "Use TLS, with this PEM certificate chain.")
@credential_file_option("--tls-key", "The certificate's private key, unencrypted.")
@credential_file_option("--tls-client-ca", "Require a client certificate signed by this certificate authority.")
@environment_option(
    "--insecure", "Require no TLS or credential to serve other hosts, or other users of this one.", is_flag=True
)
@_limit_option("max_memory", SIZE, "Memory for sessions, such as 4GiB. Default: 65% of usable memory.")
@_limit_option("transfer_budget", SIZE, "Memory for requests and replies in flight. Default: 25% of usable memory.")
@_limit_option("max_sessions", COUNT, "The maximum number of sessions.")
@_limit_option("max_tensors", COUNT, "The maximum number of tensors in a session or a call.")
@_limit_option("max_rank", COUNT, "The maximum number of axes of a tensor.")
@_limit_option("max_name_length", COUNT, "The maximum length of a session ID, tensor name or worker name.")
@_limit_option("max_streams", COUNT, "The maximum number of open calls and streams.")
@_limit_option("stall_timeout", SECONDS, "Abort a transfer that makes no progress for this long.")
@environment_option(
    "--drain-time", "How long shutdown waits for calls in flight.", type=SECONDS_OR_ZERO, default=Config.drain_time
)
@environment_option(
    "--health-listen", "An additional address that serves only health checks, without TLS.", type=ADDRESS
)
@environment_option("--metrics-listen", "Serve Prometheus metrics over HTTP at this HOST:PORT.", type=ADDRESS)
@environment_option(
    "--log-level",
    "The minimum level to log. Logs are JSON lines on stderr.",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
@environment_option(
    "--stop-on-eof", "Stop when standard input is closed, as it is when the parent process exits.", is_flag=True
)
def serve(**flags: Any) -> None:
    """Run the server until SIGTERM or Ctrl-C. A flag overrides its environment variable.

    With no credential (a token or client certificates) it serves only its own user and root. Beyond loopback it needs
    TLS and a credential. --insecure lifts both restrictions.
    """
    tls_files = flags["tls_cert"], flags["tls_key"], flags["tls_client_ca"]
    limits = {
        field.name: flags[field.name] for field in dataclasses.fields(Limits) if flags.get(field.name) is not None
    }
    config = Config(
        listen=flags["listen"],
        data_dir=_resolve_data_directory(flags["data_dir"], scratch=flags["scratch"]),
        access=Access(read_token(flags["token_file"]), *tls_files, flags["insecure"]),
        limits=Limits(**limits),
        checkpoint_interval=flags["checkpoint_interval"],
        checkpoint_count=flags["checkpoint_count"],
        drain_time=flags["drain_time"],
        health_listen=flags["health_listen"],
        metrics_listen=flags["metrics_listen"],
        data_port=flags["data_port"],
    )
    config.validate()
    run_server(config, log_level=flags["log_level"], stop_on_eof=flags["stop_on_eof"])


def _resolve_data_directory(path: Path, *, scratch: bool) -> Path | None:
    """Return None for --scratch. A --data-dir on the command line overrides OPTSTEP_SCRATCH."""
    get_source = click.get_current_context().get_parameter_source
    if get_source("data_dir") != ParameterSource.COMMANDLINE:
        return None if scratch else path.expanduser().absolute()
    if get_source("scratch") == ParameterSource.COMMANDLINE:
        raise click.UsageError("--scratch cannot be combined with --data-dir")
    return path.expanduser().absolute()
