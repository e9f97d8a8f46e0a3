"""The `optstep` command."""

import os
import sys
from typing import Any, NoReturn

import click

from optstep.errors import Error, Unauthenticated, quote
from optstep.version import __version__
from optstep_server.cli.demo import demo
from optstep_server.cli.health import health
from optstep_server.cli.serve import serve
from optstep_server.cli.servers import servers
from optstep_server.cli.sessions import sessions
from optstep_server.cli.terminal import escape_message
from optstep_server.cli.top import top


def _format_error(error: Exception) -> str:
    if isinstance(error, click.UsageError) and error.ctx:
        return f"{error.format_message().rstrip('.')} (see '{error.ctx.command_path} --help')"
    if isinstance(error, Unauthenticated):
        return f"{error} (see --token-file or OPTSTEP_TOKEN)"
    if isinstance(error, click.ClickException | Error):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{quote(error.filename, 500)}: {error.strerror}" if error.filename else error.strerror
    return f"unexpected {type(error).__name__}: {error}"


class _RootCommand(click.Group):
    """Reports every exception as one line on stderr and a nonzero exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EOFError as error:  # click would report it as Ctrl-C, with no message.
            raise click.ClickException(_format_error(error)) from error

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        # gRPC's core would otherwise log each failed connection to stderr.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        try:
            sys.exit(super().main(*args, **{**kwargs, "standalone_mode": False}))
        except click.exceptions.NoArgsIsHelpError as help_page:
            help_page.show()
            sys.exit(help_page.exit_code)
        except click.Abort:
            sys.exit(130)
        except Exception as error:
            click.echo(f"Error: {escape_message(_format_error(error))}", err=True)
            sys.exit(2 if isinstance(error, click.UsageError) else 1)


@click.group(cls=_RootCommand, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="optstep", message="%(prog)s %(version)s")
def main() -> None:
    """Optimizer steps as a service, and a parameter server."""


for command in (serve, health, sessions, servers, top, demo):
    main.add_command(command)
