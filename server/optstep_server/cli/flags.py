"""Command-line options, their environment variables, and their value types."""

import ast
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from optstep.errors import InvalidArgument, quote
from optstep.options import Options
from optstep.protocol.address import normalize_address, split_addresses
from optstep.protocol.credentials import normalize_token

FILE = click.Path(dir_okay=False, path_type=Path)
_SIZE_PATTERN = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?b?)|b?)", re.IGNORECASE | re.ASCII)


def environment_option[F: Callable[..., Any]](
    flag: str, help: str, *, fallback_variables: Sequence[str] = (), **options: Any
) -> Callable[[F], F]:
    """Declare an option that defaults to its OPTSTEP_* variable, then to the first set one of `fallback_variables`."""
    variable = "OPTSTEP_" + flag.removeprefix("--").replace("-", "_").upper()
    options.setdefault("show_default", "default" in options)
    return click.option(flag, envvar=[variable, *fallback_variables], show_envvar=True, help=help, **options)


def credential_file_option[F: Callable[..., Any]](flag: str, help: str) -> Callable[[F], F]:
    """Declare an option that names a token, certificate or key file."""
    return environment_option(flag, help, type=FILE, callback=_reject_empty_path)


def _reject_empty_path(_: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """click treats an empty variable as unset, so a failed shell substitution would disable the credential."""
    assert parameter.envvar
    if path == Path() or (path is None and os.environ.get(parameter.envvar[0]) == ""):
        raise click.UsageError(
            f"{parameter.opts[0] if path else parameter.envvar[0]} is empty: name a file, or omit it"
        )
    return path


class _ParsedType(click.ParamType):  # type: ignore[type-arg]  # It is generic only in newer versions of click.
    """A parameter type whose `parse` function converts text, and raises ValueError if it is invalid."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parse_size(text: str) -> int:
    """Return a number of bytes. As in Docker, the suffixes M and MiB are binary. MB is decimal."""
    if match := _SIZE_PATTERN.fullmatch(text.strip()):
        number, prefix, unit = (part.lower() for part in match.groups(""))
        nbytes = float(number) * (1000 if unit == "b" else 1024) ** " kmgt".index(prefix or " ")
        if 1 <= nbytes < 2**63:
            return int(nbytes)
    raise ValueError(f"{quote(text)} is not a size above 0, such as 512M or 4GiB")


def _parse_data_port(text: str) -> int | None:
    if (text := text.strip()).lower() == "off":
        return None
    if not (text.isascii() and text.isdigit() and int(text) <= 65535):
        raise ValueError(f'{quote(text)} is neither a port from 0 to 65535 nor "off"')
    return int(text)


def _create_seconds_type(minimum: float) -> _ParsedType:
    def parse(text: str) -> float:
        try:
            seconds = float(text.strip().removesuffix("s"))
        except ValueError:
            seconds = math.nan
        if not minimum <= seconds <= 1e9:
            raise ValueError(f"{quote(text)} is not a number of seconds from {minimum:g} to 1e9")
        return seconds

    return _ParsedType("seconds", parse)


def create_options_type(base_class: type[Options], example: str) -> _ParsedType:
    """Return a type for a subclass of `base_class` in Python constructor syntax. The text is parsed, never executed."""
    classes_by_name = {
        name.lower(): cls for name, cls in Options.KINDS.items() if issubclass(cls, base_class) and cls != base_class
    }

    def parse(text: str) -> Any:
        try:
            node = ast.parse(text.strip(), mode="eval").body
            call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
            args = [ast.literal_eval(argument) for argument in call.args]
            keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        except SyntaxError, ValueError, TypeError:
            raise ValueError(
                f"{quote(text)} is not a constructor call with literal arguments, such as {example}"
            ) from None
        if (name := ast.unparse(call.func)).lower() not in classes_by_name:
            raise ValueError(
                f"{quote(name)} is not one of {', '.join(cls.__name__ for cls in classes_by_name.values())}"
            )
        try:
            return classes_by_name[name.lower()](*args, **keywords)
        except TypeError as error:
            raise ValueError(str(error).replace(".__init__()", "")) from None

    return _ParsedType(base_class.__name__, parse)


ADDRESS = _ParsedType("address", normalize_address)
ADDRESSES = _ParsedType("address", lambda text: tuple(map(normalize_address, split_addresses(text))))
DATA_PORT = _ParsedType("port", _parse_data_port)
SIZE = _ParsedType("size", _parse_size)
SECONDS, SECONDS_OR_ZERO = _create_seconds_type(0.001), _create_seconds_type(0)
COUNT = click.IntRange(min=1)


def read_token(file: Path | None) -> str | None:
    """Return the token in `file`, or else in OPTSTEP_TOKEN. No flag takes one: other users can read command lines."""
    source = "OPTSTEP_TOKEN" if file is None else f"the token file {quote(file, 500)}"
    try:
        token = os.environ.get("OPTSTEP_TOKEN") if file is None else file.read_text(encoding="utf-8-sig")
        return None if token is None else normalize_token(token)
    except OSError as error:
        raise InvalidArgument(f"cannot read {source}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgument(f"cannot read {source}: save it as UTF-8 text") from None
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot use {source}: {error}") from None
