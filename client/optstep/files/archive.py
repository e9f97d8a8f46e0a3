"""A session as one safetensors file: an export, and also the server's snapshot.

Parameters are stored under their own names, and state under "optstep/SLOT/NAME". The metadata holds a JSON record
under "optstep", and checksums of that record and of all tensors. The safetensors library only validates headers here,
because it can write a file only from tensors that are entirely in memory.
"""

import errno
import json
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypedDict

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from optstep.errors import DataLoss, InvalidArgument, ResourceExhausted, quote
from optstep.system.fsync import sync_descriptor
from optstep.system.mapped_files import MIN_MAPPED_BYTES, map_file
from optstep.tensors.layout import DTYPES, FLOAT32, PARAMETER, Array, Dtype, Key, Shape, TensorSpec, get_dtype_name

type ChunkCallback = Callable[[BinaryIO, int], None]
type Allocator = Callable[[Key, int], Array | None]

FORMAT = 2
# Tensors are hashed and written in parts of this size.
CHUNK_BYTES = 2**20
_READ_BYTES, _READ_THREAD_COUNT = 2**24, 4
# A snapshot's deduplication table. Its step IDs are valid only in that session, so an import omits it.
DEDUPLICATION_KEY = ("ledger", "")
TEMPORARY_PREFIX = ".partial-"
# safetensors neither writes nor reads a larger header.
MAX_HEADER_BYTES = 100_000_000
_STATE_PREFIX = "optstep/"
_RECORD, _RECORD_CHECKSUM, _CHECKSUM = "optstep", "optstep.record_checksum", "optstep.checksum"
# Loaders such as accelerate's refuse a file whose metadata lacks this.
_LOADER_METADATA = {"format": "pt"}
# The name of each safetensors dtype, as torch spells it.
_DTYPE_NAMES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_DTYPE_CODES = {name: code for code, name in _DTYPE_NAMES.items()}


class SessionRecord(TypedDict):
    """The keys that the JSON records of exports and snapshots have in common. They are part of the file format."""

    session_id: str
    version: int
    steps: int
    names: list[str]  # The parameters, in order.
    settings: dict[str, Any]
    round: str  # The open `Buffered` round as JSON, or empty.
    velocity_only: bool


def check_reserved_names(names: Iterable[str]) -> None:
    """Reject tensor names that would collide with an archive's own entries."""
    for name in names:
        if name.startswith(_STATE_PREFIX) or name == "__metadata__":
            raise InvalidArgument(f"the tensor name {quote(name)} is reserved for exported files", "RESERVED_NAME")


def estimate_header_size(entries: Iterable[TensorSpec], record_text: str) -> int:
    """Return an upper bound on the header size of an archive with these tensors and this JSON record."""
    # The header is JSON too, so the record is escaped a second time. 20 digits hold any offset.
    fixed_bytes, entry_bytes = 512, len(':{"dtype":"BOOL","shape":,"data_offsets":[,]},') + 2 * 20
    tensors = [(_get_stored_name(role, name), shape) for role, name, _, shape in entries]
    return fixed_bytes + len(json.dumps([record_text, tensors], separators=(",", ":"))) + entry_bytes * len(tensors)


def check_header_size(entries: Iterable[TensorSpec], record_text: str, *, reserved_bytes: int = 0) -> None:
    """Reject a session whose snapshot or export could exceed `MAX_HEADER_BYTES`.

    Args:
        entries: Every tensor that the archive can hold: parameters, state, step counts and buffered sums.
        record_text: The archive's record, as JSON.
        reserved_bytes: The most that later changes can add to the header without another check.
    """
    if (size := estimate_header_size(entries, record_text) + reserved_bytes) > MAX_HEADER_BYTES:
        raise ResourceExhausted(
            f"the session's tensor names, shapes, settings and workers could need a safetensors header of {size:,} "
            f"bytes, above that format's limit of {MAX_HEADER_BYTES:,} bytes, so the session could not be snapshotted "
            "or exported; use fewer tensors or shorter names",
            "HEADER_TOO_LARGE",
        )


def _get_stored_name(role: str, name: str) -> str:
    return name if role == PARAMETER else f"{_STATE_PREFIX}{role}/{name}"


def _parse_stored_name(stored: str) -> Key:
    if not stored.startswith(_STATE_PREFIX):
        return PARAMETER, stored
    role, _, name = stored.removeprefix(_STATE_PREFIX).partition("/")
    return role, name


def _describe_for_checksum(stored: str, dtype: Dtype, shape: Shape) -> bytes:
    return json.dumps([stored, get_dtype_name(dtype), shape]).encode()


def check_regular_file(path: Path) -> None:
    """Reject a pipe or a device, which a read would block on and a write would replace."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")


class ChunkedTensor(NamedTuple):
    """A tensor whose elements are produced while it is written, as arrays that hold them in row-major order."""

    dtype: Dtype
    shape: Shape
    chunks: Iterable[Array]


def _iterate_bytes(tensor: Array | ChunkedTensor) -> Iterator[Array]:
    """Yield the tensor's little-endian, row-major bytes, in parts that fit the CPU cache."""
    dtype = DTYPES[get_dtype_name(tensor.dtype)]
    for chunk in tensor.chunks if isinstance(tensor, ChunkedTensor) else (tensor,):
        data = np.asarray(chunk, dtype, "C").reshape(-1).view(np.uint8)
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]


def _build_header(tensors: Mapping[str, Array | ChunkedTensor], model_dtypes: Mapping[str, str]) -> dict[str, Any]:
    """Return each tensor's entry. Wider dtypes come first in the file, which aligns every tensor."""
    header, offset = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):
        dtype, shape = model_dtypes.get(name) or get_dtype_name(tensor.dtype), tensor.shape
        if dtype not in _DTYPE_CODES:
            raise InvalidArgument(
                f"tensor {quote(name)} has the dtype {quote(dtype)} in the model, which safetensors cannot store; "
                "export without weights_only",
                "BAD_DTYPE",
            )
        offsets = offset, (offset := offset + math.prod(shape) * tensor.dtype.itemsize)
        if dtype == "complex64":
            shape = shape[:-1]
        elif dtype == "float4_e2m1fn_x2" and shape:  # The header counts 4-bit elements.
            shape = *shape[:-1], 2 * shape[-1]
        header[name] = {"dtype": _DTYPE_CODES[dtype], "shape": shape, "data_offsets": offsets}
    return header


@contextmanager
def replace_file(path: Path, *, private: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that is synced and atomically renamed to `path` if the block succeeds.

    The caller syncs the directory.

    Args:
        private: Only the owner can read the file. Otherwise it keeps its mode or, if it is new, follows the umask.
    """
    check_regular_file(path)
    temporary_path, mode = path.with_name(TEMPORARY_PREFIX + secrets.token_hex(8)), 0o600 if private else 0o666
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if not private and path.exists():
                shutil.copymode(path, temporary_path)
            yield file
            file.flush()
            sync_descriptor(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise


def _write_tensors(
    file: BinaryIO,
    tensors: Mapping[str, Array | ChunkedTensor],
    record_text: str | None,
    model_dtypes: Mapping[str, str],
    on_chunk: ChunkCallback | None,
) -> None:
    digest, metadata = xxhash.xxh3_128((record_text or "").encode()), _LOADER_METADATA
    if record_text is not None:
        # The checksum comes first, at a known offset, because it is overwritten once the tensors have been hashed.
        metadata = {_CHECKSUM: "0" * 32, **metadata, _RECORD: record_text, _RECORD_CHECKSUM: digest.hexdigest()}
    entries = _build_header(tensors, model_dtypes)
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise OSError(errno.EFBIG, f"its header has {len(header):,} bytes, above the limit of {MAX_HEADER_BYTES:,}")
    data_offset = position = file.write(len(header).to_bytes(8, "little") + header)
    for stored in sorted(tensors):
        tensor = tensors[stored]
        digest.update(_describe_for_checksum(stored, tensor.dtype, tensor.shape))
        start, end = entries[stored]["data_offsets"]
        if position != data_offset + start:
            file.seek(data_offset + start)
        for data in _iterate_bytes(tensor):
            digest.update(data.data)
            file.write(data.data)
            if on_chunk:
                on_chunk(file, len(data))
        position = data_offset + end
    if record_text is not None:
        file.seek(8 + header.index(b"0" * 32))
        file.write(digest.hexdigest().encode())


def write(
    path: Path,
    record: Mapping[str, Any],
    arrays: Mapping[Key, Array | ChunkedTensor],
    *,
    private: bool = True,
    on_chunk: ChunkCallback | None = None,
) -> None:
    """Replace `path` as `replace_file` does. If this raises, `path` is as it was.

    Args:
        on_chunk: Called with the file and a byte count after each part of a tensor is written. It may raise.
    """
    tensors = {_get_stored_name(*key): array for key, array in arrays.items()}
    with replace_file(path, private=private) as file:
        _write_tensors(file, tensors, json.dumps({"format": FORMAT, **record}), {}, on_chunk)


def write_weights(path: Path, arrays: Mapping[str, Array], model_dtypes: Mapping[str, str]) -> None:
    """As `write`, for a plain model file with no record. `model_dtypes` is `ModelSpec.dtypes`."""
    with replace_file(path, private=False) as file:
        _write_tensors(file, arrays, None, model_dtypes, None)


class Reader:
    """An open archive, or any other safetensors file, whose `record` is then None. A record is already verified.

    It reads the tensors' bytes itself, because safetensors holds the GIL while it reads and has no NumPy float8.
    """

    def __init__(self, file: BufferedReader, path: Path) -> None:
        self._file, self._path = file, path
        self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        self._data_offset = file.tell()
        self._mapping: Array | None = None
        self._metadata = self._header.pop("__metadata__", None) or {}
        self.record: dict[str, Any] | None = None
        self._record_bytes = self._metadata.get(_RECORD, "").encode()
        if self._metadata.keys() & {_RECORD, _RECORD_CHECKSUM, _CHECKSUM}:
            # The record determines how much memory is reserved, so it is verified before the tensors are read.
            if xxhash.xxh3_128_hexdigest(self._record_bytes) != self._metadata.get(_RECORD_CHECKSUM):
                raise DataLoss(f"{quote(path.name)} is damaged: its record does not match its checksum")
            self.record = record = json.loads(self._record_bytes)
            if record["format"] > FORMAT:
                raise DataLoss(f"{quote(path.name)} was written by a newer optstep; upgrade", "NEWER_FORMAT")

    def map_if_large(self) -> None:
        """Make `arrays` yield read-only views of a large file, which take little resident memory, and not copies."""
        if os.fstat(self._file.fileno()).st_size >= MIN_MAPPED_BYTES:
            self._mapping = map_file(self._file.fileno())

    def get_names(self) -> list[str]:
        return sorted(self._header)

    def get_model_dtypes(self) -> dict[str, str]:
        """Return the `ModelSpec.dtypes` of the tensors that `arrays` yields in another dtype than the file's."""
        dtypes = {name: _DTYPE_NAMES.get(entry["dtype"]) for name, entry in self._header.items()}
        return {name: dtype for name, dtype in dtypes.items() if dtype and dtype not in DTYPES}

    def _read_array(self, stored: str, digest: xxhash.xxh3_128, allocate: Allocator | None) -> Array:
        start, end = self._header[stored]["data_offsets"]
        data = allocate(_parse_stored_name(stored), end - start) if allocate else None
        if self._mapping is not None:
            data = self._mapping[self._data_offset + start : self._data_offset + end]
        elif data is None:
            data = np.empty(end - start, np.uint8)
        array = self._view_bytes(stored, data)
        digest.update(_describe_for_checksum(stored, array.dtype, array.shape))
        chunks = [data] if self._mapping is not None else self._read_chunks(data, self._data_offset + start)
        for chunk in chunks:
            if self.record is not None:
                digest.update(chunk.data)
        return array

    def _read_chunks(self, data: Array, file_offset: int) -> Iterator[Array]:
        """Fill `data` from the file, and yield its parts in order as they are filled.

        A large tensor is read by several threads, because page faults in new memory take as long as the disk does.
        """

        def read_chunk(start: int, file: BufferedReader) -> Array:
            chunk = data[start : start + _READ_BYTES]
            file.seek(file_offset + start)
            if file.readinto(chunk.data) != len(chunk):
                raise DataLoss(f"{quote(self._path.name)} was truncated while it was being read")
            return chunk

        def read_chunk_in_thread(start: int) -> Array:
            with self._path.open("rb") as file:  # If the file has been replaced, the checksum does not match.
                return read_chunk(start, file)

        if len(data) <= _READ_BYTES:
            yield read_chunk(0, self._file)
            return
        with ThreadPoolExecutor(_READ_THREAD_COUNT, "optstep-read") as pool:
            yield from pool.map(read_chunk_in_thread, range(0, len(data), _READ_BYTES))

    def _view_bytes(self, stored: str, data: Array) -> Array:
        entry = self._header[stored]
        shape = entry["shape"]
        try:
            match _DTYPE_NAMES[entry["dtype"]]:
                case "complex64":
                    return data.view(FLOAT32).reshape(*shape, 2)
                case "float4_e2m1fn_x2":  # The header counts 4-bit elements.
                    return data.reshape(*shape[:-1], shape[-1] // 2)
                case dtype:
                    return data.view(DTYPES.get(dtype, np.uint8)).reshape(shape)
        except KeyError, ValueError, OverflowError:
            if self.record is not None:
                raise DataLoss(f"{quote(self._path.name)} is damaged at {quote(stored)}") from None
            raise InvalidArgument(
                f"tensor {quote(stored)} has a dtype ({entry['dtype']}) or shape that is not supported", "BAD_DTYPE"
            ) from None

    def arrays(
        self, *, deduplication_table: bool = False, allocate: Allocator | None = None
    ) -> Iterator[tuple[Key, Array]]:
        """Yield each tensor. The checksum is verified only after the last, so exhaust this before using any.

        Args:
            allocate: Given a tensor's key and size in bytes, returns the buffer to read it into, or None for a new one.
        """
        digest = xxhash.xxh3_128(self._record_bytes)
        for stored in self.get_names():
            array = self._read_array(stored, digest, allocate)
            if self.record is None:
                yield (PARAMETER, stored), array
                continue
            if deduplication_table or _parse_stored_name(stored) != DEDUPLICATION_KEY:
                yield _parse_stored_name(stored), array
        if self.record is not None and digest.hexdigest() != self._metadata.get(_CHECKSUM):
            raise DataLoss(f"{quote(self._path.name)} is damaged: its checksum does not match")


@contextmanager
def read(path: Path) -> Iterator[Reader]:
    """Open a safetensors file. Raises `DataLoss` if its header is damaged."""
    check_regular_file(path)
    path.open("rb").close()  # safetensors reports every failure to open a file as FileNotFoundError.
    try:
        with safe_open(path, "np", backend="pread"):  # Validates the header against the size of the file.
            pass
    except SafetensorError as error:
        raise DataLoss(f"{quote(path.name)} is not a whole safetensors file: {quote(error, 300)}") from None
    with path.open("rb") as file:
        yield Reader(file, path)
