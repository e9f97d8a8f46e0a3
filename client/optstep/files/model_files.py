"""Reading an export, or a model from a safetensors file, an index JSON or a directory."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from optstep.errors import InvalidArgument, format_names, quote
from optstep.files import archive
from optstep.model_spec import ModelSpec
from optstep.protocol.address import StrPath
from optstep.settings import Settings
from optstep.tensors.layout import Array, Key

_MAX_PATH_LENGTH = 500  # In messages.
_INDEX_PATTERN = "*.safetensors.index*.json"  # A variant's is like model.safetensors.index.fp16.json.
_SHARD_NAME = re.compile(r"(.+)[-_](\d{5,})-of-(\d{5,})(?:\.\w+)?\.safetensors|(model)-(\d+)-of-(\d+)\.safetensors")
_CONVERSION_HINT = "convert it to safetensors"
_TORCH_CONVERSION_HINT = "load it with torch.load, and write its state_dict with safetensors.torch.save_file"
# The first bytes of files that are often mistaken for safetensors.
_SIGNATURES = {
    rb"version https://git-lfs": 'a Git LFS pointer, in place of the file itself; run "git lfs pull" to download that',
    rb"PK\x03\x04.{26}[^/]*\.npy": f"a NumPy .npz archive; {_CONVERSION_HINT}",
    rb"PK\x03\x04": f"a zip archive, such as the pickle checkpoint that torch.save writes; {_TORCH_CONVERSION_HINT}",
    rb"\x80[\x02-\x05][^\0]": f"a Python pickle, such as an old torch.save checkpoint; {_TORCH_CONVERSION_HINT}",
    rb"\x93NUMPY": f"a NumPy .npy array; {_CONVERSION_HINT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model; {_CONVERSION_HINT}",
    rb"GGUF": f"a GGUF model; {_CONVERSION_HINT}",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d|.{257}ustar": "a compressed file or a tar archive; extract it",
    rb"(?i:\s*<(!doctype html|html))": "an HTML page, such as a failed download leaves; download the file again",
    rb"\Z": "empty",
}


@dataclass(frozen=True)
class Checkpoint:
    """The contents of an export or a model.

    Attributes:
        record: An export's record. Empty for a model.
        settings: An export's settings. For a model, the defaults with its `model_spec`.
        names: The parameters' names, in order.
        arrays: Parameters, state and buffered sums, in the dtypes that a session stores.
    """

    record: dict[str, Any]
    settings: Settings
    names: list[str]
    arrays: dict[Key, Array]


def quote_path(path: StrPath) -> str:
    return quote(path, _MAX_PATH_LENGTH)


def read_checkpoint(path: StrPath, *, allow_model: bool = True) -> Checkpoint:
    """Read all tensors at `path`. Without `allow_model`, refuse anything but an export before reading them."""
    try:
        source = _find_model(Path(path)) if Path(path).is_dir() else Path(path)
        if source.suffix.lower() == ".json" and not _has_safetensors_prefix(_read_prefix(source)):
            files = _find_shards(source)
        else:
            _check_file_type(source)
            with archive.read(source) as reader:
                if record := reader.record:
                    if record.get("storage", {}).get("parent"):
                        raise InvalidArgument(
                            f"{quote_path(source)} is an incremental snapshot, which holds only part of a session",
                            "PARTIAL_MODEL",
                        )
                    settings = Settings.from_json(record["settings"])
                    reader.map_if_large()
                    return Checkpoint(record, settings, record["names"], dict(reader.arrays()))
            _check_not_shard(source)
            files = [source]
        if not allow_model:
            raise InvalidArgument(
                f"{quote_path(path)} is a plain model with no optimizer in it, so it needs a rule, such as --rule Adam "
                "on the command line or optstep.Adam() in Python"
            )
        return _read_model(files)
    except OSError as error:
        raise InvalidArgument(f"cannot read {quote_path(error.filename or path)}: {error.strerror or error}") from None


def _read_model(files: Iterable[Path]) -> Checkpoint:
    arrays: dict[Key, Array] = {}
    dtypes: dict[str, str] = {}
    for file in files:
        with archive.read(file) as reader:
            reader.map_if_large()
            arrays.update(reader.arrays())
            dtypes |= reader.get_model_dtypes()
    return Checkpoint({}, Settings(model_spec=ModelSpec(dtypes).to_json()), sorted(name for _, name in arrays), arrays)


def _read_prefix(path: Path) -> bytes:
    archive.check_regular_file(path)
    with path.open("rb") as file:
        return file.read(512)


def _has_safetensors_prefix(prefix: bytes) -> bool:
    """A safetensors file starts with the size of its header as a little-endian uint64, and then a JSON object."""
    return prefix[8:9] == b"{" and prefix[4:8].count(0) >= 3


def _check_signature(path: Path, prefix: bytes) -> None:
    for signature, description in _SIGNATURES.items():
        if re.match(signature, prefix, re.DOTALL):
            raise InvalidArgument(f"{quote_path(path)} is {description}", "BAD_FILE_TYPE")


def _check_file_type(path: Path) -> None:
    """Refuse a file of another type. A safetensors file that is only damaged passes."""
    if not _has_safetensors_prefix(prefix := _read_prefix(path)):
        _check_signature(path, prefix)
        if any(prefix[4:8]):
            raise InvalidArgument(
                f"{quote_path(path)} is not a safetensors file; it starts with {prefix[:16]!r}", "BAD_FILE_TYPE"
            )


def _list_files(directory: Path, pattern: str) -> list[Path]:
    return sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))


def _find_model(directory: Path) -> Path:
    """Return the directory's one index, or its one safetensors file that no index lists."""
    indexes = _list_files(directory, _INDEX_PATTERN)
    listed = {name for index in indexes for name in _read_weight_map(index).values()}
    files = [file for file in _list_files(directory, "*.safetensors") if file.name not in listed]
    unindexed_shards = [file for file in files if _get_index_name(file)]
    candidates = indexes + [file for file in files if file not in unindexed_shards] + unindexed_shards[:1]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        names = [candidate.name for candidate in candidates]
        raise InvalidArgument(
            f"{quote_path(directory)} holds several models: {format_names(names)}; pass the path of one"
        )
    names = sorted(path.name for path in directory.iterdir())
    pickles = [name for name in names if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]
    contents = (
        f"{format_names(pickles)} may be a torch.save pickle: {_TORCH_CONVERSION_HINT}"
        if pickles
        else f"it holds {format_names(names)}"
    )
    raise InvalidArgument(
        f"{quote_path(directory)} holds no .safetensors file or index; {contents if names else 'it is empty'}"
    )


def _read_weight_map(index: Path) -> dict[str, str]:
    """Return the file name of each tensor that the index lists."""
    _check_signature(index, _read_prefix(index))
    try:
        contents = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"the index {quote_path(index)} is not valid JSON: {error}") from None
    weight_map = contents.get("weight_map") if isinstance(contents, dict) else None
    if not weight_map or not isinstance(weight_map, dict):
        raise InvalidArgument(
            f'{quote_path(index)} is JSON with no tensors in a "weight_map", so it is not the index of a sharded '
            "checkpoint; pass the model's directory",
            "BAD_FILE_TYPE",
        )
    for name, file_name in weight_map.items():
        # Windows paths have both kinds of separator, and drives. Symbolic links are followed, as the Hub's cache needs.
        relative = PureWindowsPath(file_name) if isinstance(file_name, str) and file_name.isprintable() else None
        if relative is None or not relative.parts or relative.anchor or ".." in relative.parts:
            raise InvalidArgument(
                f"the index {quote_path(index)} puts tensor {quote(name)} in {quote(file_name)}, which is not the name "
                "of a file inside the index's directory"
            )
    return weight_map


def _find_shards(index: Path) -> list[Path]:
    """Return the files that the index lists, after checking that each holds exactly the tensors listed for it."""
    names_by_file: dict[str, set[str]] = {}
    for name, file_name in _read_weight_map(index).items():
        names_by_file.setdefault(file_name, set()).add(name)
    if missing := [file_name for file_name in names_by_file if not (index.parent / file_name).exists()]:
        raise InvalidArgument(f"the index {quote_path(index)} lists files that are missing: {format_names(missing)}")
    for file_name, expected in names_by_file.items():
        _check_file_type(shard := index.parent / file_name)
        with archive.read(shard) as reader:
            actual = set(reader.get_names())
        if actual != expected:
            difference = "lacks" if expected - actual else "also holds"
            raise InvalidArgument(
                f"{quote(file_name)} disagrees with the index {quote_path(index)}: it {difference} "
                f"{format_names(sorted(expected - actual or actual - expected))}"
            )
    return [index.parent / file_name for file_name in names_by_file]


def _get_index_name(file: Path) -> str | None:
    """Return the conventional name of the file's index, if its own name says that it is one of several shards."""
    if not (match := _SHARD_NAME.fullmatch(file.name)):
        return None
    stem, number, count = filter(None, match.groups())
    return None if int(number) == int(count) == 1 else f"{stem.removesuffix('.safetensors')}.safetensors.index.json"


def _check_not_shard(file: Path) -> None:
    problem = f"{quote_path(file)} is one file of a sharded checkpoint, and holds only part of the model"
    for index in _list_files(file.parent, _INDEX_PATTERN):
        file_names: set[str] = set()
        with suppress(InvalidArgument, OSError):  # The index may be another model's.
            file_names.update(_read_weight_map(index).values())
        if file.name in file_names and len(file_names) > 1:
            raise InvalidArgument(f"{problem}; pass its index, {quote_path(index)}", "PARTIAL_MODEL")
    if index_name := _get_index_name(file):
        raise InvalidArgument(f"{problem}; its index, {quote(index_name)}, is missing or omits it", "PARTIAL_MODEL")
