"""Tasks that a launch runs on a node, and the marker files that they use.

DATA_DIR/shards           the number of shards; on every node, so that a launch detects missing shards
DATA_DIR/shard-K/         a server's data directory; on one node, or on a shared file system
DATA_DIR/shard-K/shards   the same number; distinguishes a shard's directory from an empty one
"""

import contextlib
import os
import random
from dataclasses import dataclass
from pathlib import Path

from optstep.errors import DataLoss, Unavailable, quote
from optstep.system.fsync import sync_path
from optstep_server.system.sockets import check_address_available

MARKER_FILE_NAME = "shards"
# Above Ray's worker ports and below the ephemeral range, so that neither takes a port while its server is down.
_PORTS = range(20_000, 32_768)


def get_shard_directory(data_dir: Path, shard_index: int) -> Path:
    return data_dir / f"shard-{shard_index}"


@dataclass(frozen=True)
class NodeInventory:
    """The shard counts in a node's marker files, and the marker file's ctime for each shard directory.

    Nodes that share a directory see the same ctime, whereas a copy has a different one.
    """

    shard_counts: set[int]
    marker_times: dict[Path, int]


def read_inventory(data_dir: Path) -> NodeInventory:
    marker_files = list(data_dir.glob(f"shard-*/{MARKER_FILE_NAME}"))
    shard_counts = {_read_shard_count(marker_file) for marker_file in (*marker_files, *data_dir.glob(MARKER_FILE_NAME))}
    return NodeInventory(
        shard_counts, {marker_file.parent: marker_file.stat().st_ctime_ns for marker_file in marker_files}
    )


def _read_shard_count(marker_file: Path) -> int:
    try:
        return int(marker_file.read_text())
    except ValueError:
        raise DataLoss(f"{quote(marker_file, 500)} is corrupt: it must contain the number of shards") from None


def check_writable(data_dir: Path) -> None:
    data_dir.mkdir(0o700, parents=True, exist_ok=True)
    if not os.access(data_dir, os.W_OK):
        raise Unavailable(f"cannot write to {quote(data_dir, 500)}", "START_FAILED")


def write_marker(directory: Path, shard_count: int) -> None:
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError), (directory / MARKER_FILE_NAME).open("x") as file:
        print(shard_count, file=file)
    for path in (directory / MARKER_FILE_NAME, directory, directory.parent):
        sync_path(path)


def write_marker_if_writable(data_dir: Path, shard_count: int) -> None:
    """Ignore errors, since a node that has no shard may lack the file system."""
    with contextlib.suppress(OSError):
        write_marker(data_dir, shard_count)


def find_free_address(host: str, shard_index: int, shard_count: int) -> str:
    """Return a free address. Shards choose from disjoint sets of ports, so two on one node cannot collide."""
    ports = _PORTS[shard_index::shard_count]
    for port in random.sample(ports, len(ports)):
        with contextlib.suppress(Unavailable):
            check_address_available(address := format_address(host, port))
            return address
    raise Unavailable(
        f"no port from {_PORTS[0]} to {_PORTS[-1]} can be bound: choose others with port=", "START_FAILED"
    )


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
