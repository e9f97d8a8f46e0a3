"""`optstep servers`."""

import click

from optstep_server.cli.connection import Connection, with_connection


@click.group()
def servers() -> None:
    """Manage the set of servers among which sessions are sharded."""


@servers.command()
@click.option(
    "--allow-removal",
    is_flag=True,
    help="Permit removing or replacing a server. Sessions with data on it can then no longer be opened.",
)
@with_connection
def update(connection: Connection, allow_removal: bool) -> None:
    """Make the servers at --address one set, after adding, replacing or removing a server. No session moves."""
    with connection.create_client() as client:
        client.update_servers(allow_removal=allow_removal)
        click.echo(f"The server set is {client.address}")
