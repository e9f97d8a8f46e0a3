"""`optstep sessions`."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from optstep.aggregation import Aggregation
from optstep.errors import NotFound
from optstep.rules import Rule
from optstep.settings import CONFIGURABLE_SETTINGS, SessionInfo
from optstep_server.cli import backup, formatting
from optstep_server.cli.connection import Connection, with_connection
from optstep_server.cli.flags import COUNT, FILE, SECONDS, create_options_type
from optstep_server.cli.terminal import create_console, escape_name, print_warnings, show_transfer_progress

_session_id_argument = click.argument("session_id", metavar="ID")
_optional_id_argument = click.argument("session_id", metavar="ID", required=False)
_model_path_argument = click.argument(
    "path", metavar="PATH", type=click.Path(exists=True, path_type=Path), required=False
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def _format_contents(info: SessionInfo) -> str:
    return f"{info.tensor_count:,} tensor{'s' * (info.tensor_count != 1)}, {formatting.format_size(info.size_bytes)}"


def _check_arguments(all_directory: Path | None, **arguments: Any) -> None:
    """Require either every one of the positional `arguments` or --all."""
    if all_directory is not None and any(value is not None for value in arguments.values()):
        raise click.UsageError(f"--all cannot be combined with {' or '.join(arguments)}")
    for name, value in arguments.items():
        if all_directory is None and value is None:
            raise click.UsageError(f"Missing argument '{name}'.")


def _all_option[F: Callable[..., Any]](help: str) -> Callable[[F], F]:
    directory_type = click.Path(file_okay=False, path_type=Path)
    return click.option("--all", "all_directory", type=directory_type, metavar="DIRECTORY", help=help)


@click.group()
def sessions() -> None:
    """List, show, configure, delete, export, import, restore and recover sessions."""


@sessions.command("list")
@click.option("--allow-partial", is_flag=True, help="List these servers even if they are not the whole server set.")
@_json_option
@with_connection
def list_sessions(connection: Connection, allow_partial: bool, as_json: bool) -> None:
    """List every session, in order of ID."""
    with connection.create_client() as client:
        session_infos = client.list_sessions(allow_partial=allow_partial)
    if as_json:
        _print_json([formatting.to_json(info, brief=True) for info in session_infos])
    else:
        create_console().print(formatting.build_session_table(session_infos))


@sessions.command()
@_session_id_argument
@_json_option
@with_connection
def show(connection: Connection, session_id: str, as_json: bool) -> None:
    """Describe a session and its tensors."""
    with connection.create_client() as client:
        info = client.session(session_id).description
    if as_json:
        _print_json(formatting.to_json(info))
    else:
        create_console().print(formatting.build_summary_table(info), "", formatting.build_tensor_table(info))


@sessions.command(short_help="Change a live session's aggregation, ttl or clipping.")
@_session_id_argument
@click.option(
    "--aggregation",
    type=create_options_type(Aggregation, "Sync(workers=4)"),
    help="Such as 'Sync(workers=4)' or 'Elastic(min_workers=2, grace=30)'.",
)
@click.option("--ttl", type=SECONDS, help="Delete the session after this time with no step or pull.")
@click.option("--clip-norm", type=float, metavar="NORM", help="Clip each step's gradients to this L2 norm.")
@click.option("--clip-push-norm", type=float, metavar="NORM", help="Clip each push's gradients to this L2 norm.")
@click.option(
    "--unset",
    type=click.Choice([name.replace("_", "-") for name in CONFIGURABLE_SETTINGS]),
    multiple=True,
    help="Remove a setting. This can be repeated.",
)
@with_connection
def configure(connection: Connection, session_id: str, unset: tuple[str, ...], **options: Any) -> None:
    """Change settings of a session while its workers run. Those that are not given stay as they are."""
    changes = {name: value for name, value in options.items() if value is not None}
    for flag in dict.fromkeys(unset):
        if (name := flag.replace("-", "_")) in changes:
            raise click.UsageError(f"--{flag} cannot be combined with --unset {flag}")
        changes[name] = None
    if not changes:
        raise click.UsageError("give --aggregation, --ttl, --clip-norm, --clip-push-norm or --unset")
    with connection.create_client() as client:
        session = client.session(session_id)
        session.configure(**changes)
    create_console().print(formatting.build_summary_table(session.description))


@sessions.command()
@click.argument("session_ids", metavar="ID...", nargs=-1, required=True)
@click.option("--missing-ok", is_flag=True, help="Ignore an ID that has no session.")
@click.option(
    "--force", is_flag=True, help="Delete whatever these servers have under the ID, including orphaned shards."
)
@_json_option
@with_connection
def delete(connection: Connection, session_ids: tuple[str, ...], missing_ok: bool, force: bool, as_json: bool) -> None:
    """Permanently delete sessions and their files."""
    deleted: list[str] = []
    with connection.create_client() as client, contextlib.ExitStack() as exit_stack:
        if as_json:  # Print the deleted IDs even if a later deletion fails.
            exit_stack.callback(_print_json, {"deleted": deleted})
        for session_id in dict.fromkeys(session_ids):
            try:
                client.delete_session(session_id, force=force)
            except NotFound:
                if not missing_ok:
                    raise
            else:
                deleted.append(session_id)
                if not as_json:
                    click.echo(f"Deleted {escape_name(session_id)}")


@sessions.command(short_help="Write a session to a safetensors file.")
@_optional_id_argument
@click.argument("file", metavar="FILE", type=FILE, required=False)
@_all_option("Instead of ID and FILE: write every session to a file in this directory.")
@click.option("--weights-only", is_flag=True, help="Write only the model's tensors, for other libraries to load.")
@with_connection
def export(connection: Connection, session_id: str, file: Path, all_directory: Path | None, weights_only: bool) -> None:
    """Write a session's parameters, state and settings to one safetensors FILE, all from the same version."""
    _check_arguments(all_directory, ID=session_id, FILE=file)
    if all_directory is not None:
        with connection.create_client() as client, print_warnings():
            backup.export_all_sessions(client, all_directory, weights_only=weights_only)
        return
    if str(file) == "-":
        raise click.UsageError("FILE must be a path; exporting to standard output is not supported")
    with connection.create_client() as client, print_warnings(), show_transfer_progress("Exporting") as progress:
        session = client.session(session_id)
        session.export(file, weights_only=weights_only, progress=progress)
    contents = (
        f"weights only, {formatting.format_size(file.stat().st_size)}"
        if weights_only
        else _format_contents(session.description)
    )
    click.echo(f"Exported {escape_name(session_id)} to {escape_name(str(file))} ({contents})")


@sessions.command("import", short_help="Create a session from an export or a safetensors model.")
@_optional_id_argument
@_model_path_argument
@_all_option("Instead of ID and PATH: import every export in this directory, under its own ID.")
@click.option(
    "--rule",
    type=create_options_type(Rule, "Adam(lr=0.001, betas=(0.9, 0.99))"),
    help="Such as Adam, or 'SGD(lr=0.1, momentum=0.9)'. Required for a plain model. For an export, it replaces the "
    "rule of the optimized tensors. Their state is kept, unless the rule type changes.",
)
@click.option(
    "--aggregation",
    type=create_options_type(Aggregation, "Sync(workers=4)"),
    help="Such as 'Sync(workers=4)', Elastic, Async or 'Buffered(size=10)'. It overrides the file's.",
)
@click.option(
    "--durable/--no-durable",
    default=None,
    help="Keep the session on disk, or only in memory. By default it is on disk if the server has a data directory.",
)
@with_connection
def import_session(
    connection: Connection,
    session_id: str,
    path: Path,
    all_directory: Path | None,
    rule: Rule | None,
    aggregation: Any,
    durable: bool | None,
) -> None:
    """Create a session from PATH: an export, which it resumes bit for bit, or a model as a safetensors file, a
    directory or an index JSON."""
    _check_arguments(all_directory, ID=session_id, PATH=path)
    options: dict[str, Any] = {"rule": rule, "durable": durable, "aggregation": aggregation}
    if all_directory is not None:
        with connection.create_client() as client:
            backup.import_all_sessions(client, all_directory, options)
        return
    with connection.create_client() as client, show_transfer_progress("Importing") as progress:
        session = client.import_session(session_id, path, progress=progress, **options)
    click.echo(
        f"Imported {escape_name(session_id)} from {escape_name(str(path))} ({_format_contents(session.description)})"
    )


@sessions.command(short_help="Roll a session back to an export, a model or a checkpoint.")
@_session_id_argument
@_model_path_argument
@click.option(
    "--checkpoint", type=COUNT, metavar="N", help="Instead of PATH: the server's checkpoint with this number."
)
@with_connection
def restore(connection: Connection, session_id: str, path: Path | None, checkpoint: int | None) -> None:
    """Roll a session's weights, state and step counts back to PATH, atomically. Its settings are unchanged.

    PATH is an export, or a model as for import. A model resets the state and step counts.
    """
    if (path is None) == (checkpoint is None):
        raise click.UsageError("give either PATH or --checkpoint")
    with connection.create_client() as client:
        session = client.session(session_id)
        if path:
            with show_transfer_progress("Restoring") as progress:
                session.restore(path, progress=progress)
        elif checkpoint:
            session.restore_checkpoint(checkpoint)
    source = escape_name(str(path)) if path else f"checkpoint {checkpoint}"
    click.echo(f"Restored {escape_name(session_id)} from {source} (step {session.steps:,})")


@sessions.command(short_help="List the server's checkpoints of a session.")
@_session_id_argument
@_json_option
@with_connection
def checkpoints(connection: Connection, session_id: str, as_json: bool) -> None:
    """List the checkpoints that a server with --checkpoint-interval has written of a session, oldest first."""
    with connection.create_client() as client:
        infos = client.session(session_id).list_checkpoints()
    if as_json:
        _print_json([vars(info) for info in infos])
    elif infos:
        create_console().print(formatting.build_checkpoint_table(infos))
    else:
        click.echo(f"{escape_name(session_id)} has no checkpoints; the server writes them with --checkpoint-interval")


@sessions.command(short_help="Show what survives of a damaged session, or continue from it.")
@_session_id_argument
@click.option("--accept", is_flag=True, help="Continue from the surviving state, and give up the later changes.")
@_json_option
@with_connection
def recover(connection: Connection, session_id: str, accept: bool, as_json: bool) -> None:
    """Show the latest state that a damaged session's files still hold. Without --accept, nothing is changed."""
    with connection.create_client() as client:
        report = client.recover_session(session_id, accept=accept)
    if as_json:
        _print_json(vars(report))
    else:
        click.echo(formatting.format_recovery_report(report))
