"""`optstep sessions export --all` and `import --all`: a directory with one export for each session."""

import hashlib
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click

from optstep import Client
from optstep.errors import Error, InvalidArgument, NotFound, Unavailable
from optstep.files import archive
from optstep.files.model_files import quote_path
from optstep_server.cli.terminal import escape_name, show_transfer_progress


def get_export_name(session_id: str) -> str:
    """Return a file name that is valid on any system. Its hash separates IDs that differ only in case or symbols."""
    readable_part = re.sub(r"[^A-Za-z0-9_-]", "_", session_id[:64]).lstrip("-")
    return f"{readable_part}_{hashlib.sha256(session_id.encode()).hexdigest()[:16]}.safetensors"


def _run_each(verb: str, actions: Mapping[str, Callable[[], str]]) -> None:
    """Run the action for each name, and print its result. A failure fails the command only after all have run."""
    failure_count = 0
    for name, action in actions.items():
        try:
            click.echo(action())
        except Error as error:
            if isinstance(error, Unavailable) and error.reason == Unavailable.default_reason:
                raise  # Each remaining action would wait for its own timeout.
            failure_count += 1
            click.echo(f"Cannot {verb} {escape_name(name)}: {error}", err=True)
    if failure_count:
        raise click.ClickException(f"could not {verb} {failure_count:,} of {len(actions):,} sessions")
    click.echo(f"Finished {len(actions):,} session{'s' * (len(actions) != 1)}")


def export_all_sessions(client: Client, directory: Path, *, weights_only: bool) -> None:
    def export_session(session_id: str) -> str:
        path = directory / get_export_name(session_id)
        try:
            with show_transfer_progress("Exporting") as progress:
                client.session(session_id).export(path, weights_only=weights_only, progress=progress)
        except NotFound as error:
            if error.reason not in (NotFound.default_reason, "SESSION_REPLACED"):
                raise
            return f"Skipped {escape_name(session_id)}, which has just been deleted"
        return f"Exported {escape_name(session_id)} to {escape_name(str(path))}"

    session_ids = [info.session_id for info in client.list_sessions()]
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgument(f"cannot use the directory {quote_path(directory)}: {error.strerror}") from None
    _run_each("export", {session_id: partial(export_session, session_id) for session_id in session_ids})


def import_all_sessions(client: Client, directory: Path, options: Mapping[str, Any]) -> None:
    def import_session(path: Path) -> str:
        try:
            with archive.read(path) as reader:
                record = reader.record
        except OSError as error:
            raise InvalidArgument(f"cannot read {quote_path(path)}: {error.strerror}") from None
        if record is None:
            raise InvalidArgument("it is a plain model, which names no session")
        with show_transfer_progress("Importing") as progress:
            client.import_session(record["session_id"], path, progress=progress, **options)
        return f"Imported {escape_name(record['session_id'])} from {escape_name(str(path))}"

    if not (paths := sorted(directory.glob("*.safetensors"))):
        raise InvalidArgument(f"{quote_path(directory)} is not a directory that holds .safetensors files")
    _run_each("import", {str(path): partial(import_session, path) for path in paths})
