"""`optstep health`."""

import click
from click.core import ParameterSource

from optstep_server.cli.connection import Connection, to_connect_address, with_connection
from optstep_server.cli.flags import ADDRESS, environment_option


@click.command(short_help="Exit with 0 if the server is serving, and 1 if not.")
@with_connection
@environment_option("--health-listen", "Check this plaintext health address, unless --address is given.", type=ADDRESS)
def health(connection: Connection, health_listen: str | None) -> None:
    """Run the standard gRPC health check. Exit with 0 if the server is serving, and 1 if not.

    In the server's own environment it needs no flags. If OPTSTEP_HEALTH_LISTEN is set, it needs no certificate
    either, even with mutual TLS.
    """
    if health_listen and click.get_current_context().get_parameter_source("address") != ParameterSource.COMMANDLINE:
        connection = Connection((to_connect_address(health_listen),), connection.connect_timeout)
    connection.check_health()
    click.echo(f"{connection.address} is serving")
