"""A simulated disk under a directory. It records each fsync, to compute what can survive power loss."""

import errno
import functools
import os
import stat
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np

SECTOR_BYTES = 512


class SyncEvent(NamedTuple):
    phase: str
    kind: str
    inode: int
    content: bytes | dict  # A file's bytes, or a directory's inodes by name.


class DiskSnapshot(NamedTuple):
    sync_count: int  # The number of completed fsyncs.
    cached: dict  # Each inode's content, as a reader would have seen it.


def _classify_path(path, root):
    if path.name.startswith("journal"):
        return "journal"
    if path.is_file():  # The other files have temporary names while they are synced.
        content = path.read_bytes()
        return "manifest" if content.startswith(b'{"format"') else "mark" if len(content) == 24 else "snapshot"
    if path.parent.name == "sessions":
        return "new session" if path.name.startswith(".") else "session"
    return "parent" if path == root else path.name


class SimulatedDisk:
    """Replaces fsync and fdatasync on everything under `root`.

    Attributes:
        before_sync: Called with the kind of file or directory before its fsync. It may block, or raise OSError.
        phase: A label for the syncs from now on.
    """

    def __init__(self, root, monkeypatch):
        self.root, self.phase, self.syncs = root, "", []
        self.before_sync = lambda kind: None
        self._lock = threading.RLock()
        self._descriptors = {}  # By inode. Kept open, so that no inode number is reused.
        self._lost_offsets = {}  # By inode: offsets that a failed fsync marked as clean, unwritten.
        self._pwritev = os.pwritev
        monkeypatch.setattr(os, "pwritev", self._write)
        for name in ("fsync", "fdatasync"):
            monkeypatch.setattr(os, name, functools.partial(self._sync, getattr(os, name)))

    def close(self):
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def fail_syncs(self, kind, times=1, error=errno.EIO):
        """Make the next `times` fsyncs of this kind fail with `error`."""
        remaining = iter(range(times))

        def fail_sync(syncing):
            if syncing == kind and next(remaining, None) is not None:
                raise OSError(error, os.strerror(error))

        self.before_sync = fail_sync

    def block_syncs(self, blocked_kind):
        """Keep syncs of this kind from starting until the event that this returns is set."""
        syncs_allowed = threading.Event()
        self.before_sync = lambda kind: kind == blocked_kind and syncs_allowed.wait(120)
        return syncs_allowed

    def block_journal_syncs(self):
        return self.block_syncs("journal")

    def _open_inode(self, path, directory_descriptor=None):
        descriptor = os.open(path, os.O_RDONLY, dir_fd=directory_descriptor)
        if self._descriptors.setdefault(inode := os.fstat(descriptor).st_ino, descriptor) != descriptor:
            os.close(descriptor)
        return inode

    def _read(self, inode):
        descriptor = self._descriptors[inode]
        if not stat.S_ISDIR((status := os.fstat(descriptor)).st_mode):
            return os.pread(descriptor, status.st_size, 0)
        while True:
            try:
                return {name: self._open_inode(name, descriptor) for name in os.listdir(descriptor)}  # noqa: PTH208
            except FileNotFoundError:
                if not os.fstat(descriptor).st_nlink:
                    return {}

    def _write(self, descriptor, parts, offset):
        written = self._pwritev(descriptor, parts, offset)
        with self._lock:
            if lost_offsets := self._lost_offsets.get(os.fstat(descriptor).st_ino):
                lost_offsets -= set(range(offset, offset + written))
        return written

    def _sync(self, original_sync, descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        if not path.is_relative_to(self.root):
            return original_sync(descriptor)
        kind = _classify_path(path, self.root)
        with self._lock:
            content = self._read(inode := self._open_inode(path))
            old = self._get_synced_contents(len(self.syncs)).get(inode, b"")
        try:
            self.before_sync(kind)
        except OSError:
            if kind == "journal":
                self._lost_offsets[inode] = {
                    offset for offset in range(len(content)) if content[offset : offset + 1] != old[offset : offset + 1]
                }
            raise
        with self._lock:
            if lost_offsets := self._lost_offsets.get(inode):
                old = old.ljust(len(content), b"\0")
                content = bytes(old[offset] if offset in lost_offsets else byte for offset, byte in enumerate(content))
            self.syncs.append(SyncEvent(self.phase, kind, inode, content))
        return None

    def _get_synced_contents(self, count, omitted_sync=None):
        return {sync.inode: sync.content for sync in self.syncs[:count] if sync[:2] != omitted_sync}

    def take_snapshot(self):
        with self._lock:
            cached, unread = {}, {self._open_inode(self.root), *self._descriptors}
            while unread:
                cached[inode] = self._read(inode := unread.pop())
                unread = self._descriptors.keys() - cached.keys()
            return DiskSnapshot(len(self.syncs), cached)

    def write_after_power_loss(
        self, disk_snapshot, target, *, survival_probabilities=(0, 0), seed=0, omitted_sync=None
    ):
        """Write to `target` what survives of `root` after power loss at `disk_snapshot`. Return the data directory.

        Args:
            survival_probabilities: For an unsynced directory entry, and for an unsynced sector or file length.
            omitted_sync: The (phase, kind) of syncs to treat as if the server had not made them.
        """
        random, synced = np.random.default_rng(seed), self._get_synced_contents(disk_snapshot.sync_count, omitted_sync)

        def write_inode(inode, path):
            new = disk_snapshot.cached[inode]
            old = synced.get(inode, type(new)())
            if isinstance(new, dict):
                path.mkdir()
                for name in sorted(old.keys() | new.keys()):
                    if entry := (new if random.random() < survival_probabilities[0] else old).get(name):
                        write_inode(entry, path / name)
                return
            length = len(new if random.random() < survival_probabilities[1] else old)
            old, new = old.ljust(length, b"\0"), new + old[len(new) :]
            starts = range(0, length, SECTOR_BYTES)
            sectors = [
                (new if random.random() < survival_probabilities[1] else old)[offset : offset + SECTOR_BYTES]
                for offset in starts
            ]
            path.write_bytes(b"".join(sectors)[:length])

        write_inode(self._open_inode(self.root), target)
        return target / "data"
