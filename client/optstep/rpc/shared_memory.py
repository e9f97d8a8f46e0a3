"""Memory regions that the client shares with a server on the same host."""

import mmap
import operator
import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optstep.system.memory_map import ALIGNMENT, AddressSpace, create_memory_file
from optstep.tensors.batch import Batch, FlattenedArgument
from optstep.tensors.cache import cache_per_instance
from optstep.tensors.layout import GRADIENT, PARAMETER, Array, Layout, PackedTensors, TensorSpec
from optstep.tensors.parallel_copy import copy_arrays
from optstep.tensors.pytree import TreeSpec

# Below this size, chunks are as fast as shared memory.
MIN_SHARED_BYTES = 48 * 1024
# Below this size, a copy is faster than swapping pages with mremap.
MIN_PAGE_SWAP_BYTES = 2**22
_SOCKET_TIMEOUT = 10.0


def receive_file_descriptor(path: str, ticket: str) -> int | None:
    """Exchange `ticket` for a region's file descriptor, on the Unix socket at `path`. Return None on failure."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.settimeout(_SOCKET_TIMEOUT)
            connection.connect(path)
            connection.sendall(ticket.encode())
            descriptors = socket.recv_fds(connection, 1, 1)[1]
        except OSError:
            return None
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors[0] if descriptors else None


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


class Placement(NamedTuple):
    """The offsets of a request and its reply in a region, and the client's view of the reply's buffer."""

    request_offset: int
    reply_offset: int
    reply_buffer: Array


class StagingRegion:
    """A region for at least `size` bytes. A call's arrays are copied into it, and its results out of it."""

    def __init__(self, size: int) -> None:
        self.size = _round_up(size + size // 8 + mmap.PAGESIZE, mmap.PAGESIZE)
        self._memory = np.empty(0, np.uint8)
        self._views: tuple[Layout | None, list[Array]] = None, []

    def attach(self, descriptor: int) -> None:
        """Map the memory file `descriptor`."""
        self._memory = np.frombuffer(mmap.mmap(descriptor, self.size), np.uint8)

    def write_request(self, batch: Batch) -> Placement:
        """Copy `batch` to the start of the region. The remainder is the reply's buffer."""
        layout = batch.layout
        if self._views[0] is not layout:
            self._views = layout, PackedTensors(layout, self._memory).views()
        copy_arrays(self._views[1], batch.arrays, layout.nbytes)
        start = _round_up(layout.nbytes, 64)
        return Placement(0, start, self._memory[start:])


class SharedArrays:
    """A session's gradients and parameters, as arrays that the server reads and writes directly.

    The region holds the request, then a double buffer for replies. `parameters` are views of the front buffer, and the
    server writes to the back buffer. The two swap pages only after a step has succeeded, so nothing is copied, and a
    failed step leaves the arrays unchanged. Tensors with no rule precede the gradients, and follow the parameters.

    Args:
        optimized_specs: The tensors that have a rule.
        stored_bytes: The total size of the other tensors.
    """

    def __init__(self, optimized_specs: Sequence[TensorSpec], stored_bytes: int) -> None:
        # Sorting by descending item size keeps every tensor aligned.
        specs = sorted(optimized_specs, key=lambda spec: -spec.dtype.itemsize)
        self.layout = Layout.from_specs(spec._replace(role=GRADIENT) for spec in specs)
        self.names = [spec.name for spec in specs]
        self.structure = TreeSpec.from_names(self.names)
        self.is_in_use = False
        # The stream that the region is attached to, while it is idle. Both are freed with this object.
        self.idle_streams: list[Any] = []
        self._parameter_specs = tuple(spec._replace(role=PARAMETER) for spec in specs)
        alignment = ALIGNMENT if self.layout.nbytes >= MIN_PAGE_SWAP_BYTES else mmap.PAGESIZE
        self.stored_capacity, self._buffer_bytes = (
            _round_up(stored_bytes, 64),
            _round_up(self.layout.nbytes + stored_bytes + 1, alignment),
        )
        self._front_address = _round_up(self.stored_capacity + self.layout.nbytes, alignment)
        self.size = self._front_address + 2 * self._buffer_bytes
        # After the request come the front buffer, the back buffer, and an unmapped range for swapping them.
        self._space = AddressSpace(self.size + self._buffer_bytes)
        self._back_address, self._unmapped_address = self._front_address + self._buffer_bytes, self.size
        self._front_offset, self._back_offset = self._front_address, self._back_address
        self.gradients = PackedTensors(self.layout, self._space.memory[self.stored_capacity :]).views()
        self.packed_parameters = PackedTensors(
            self.layout, self._space.memory[self._front_address :][: self.layout.nbytes]
        )
        self.parameters = self.packed_parameters.views()
        self._checked_layout: Layout | None = None

    def attach(self, descriptor: int) -> None:
        """Move the arrays into the memory file `descriptor`. They keep their addresses and values."""
        front_address, buffer_bytes, space = self._front_address, self._buffer_bytes, self._space
        with mmap.mmap(descriptor, self.size) as region:
            region[: front_address + buffer_bytes] = space.memory[: front_address + buffer_bytes].data
        self._back_address, self._unmapped_address = front_address + buffer_bytes, self.size
        self._front_offset, self._back_offset = front_address, self._back_address
        space.map(0, self.size, descriptor, 0)

    def detach(self) -> None:
        """Move the arrays to private memory, since the server may still read the gradients of a cancelled step."""
        with create_memory_file(self.size) as file:
            self.attach(file.fileno())

    @cache_per_instance
    def _get_leaf_indices(self, tree_spec: TreeSpec) -> tuple[list[int], dict[str, int]]:
        """Return the indices of these tensors among the leaves of `tree_spec`, and those of the others by name."""
        other_indices = {name: i for i, name in enumerate(tree_spec.names)}
        return [other_indices.pop(name) for name in self.names if name in other_indices], other_indices

    def get_other_leaves(self, argument: FlattenedArgument, shared_arrays: Sequence[Array]) -> dict[str, Any] | None:
        """Return the other leaves of `argument` by name, or None unless it has `shared_arrays` under their names."""
        if argument.leaves is shared_arrays and argument.structure is self.structure:
            return {}
        shared_indices, other_indices = self._get_leaf_indices(argument.structure)
        if len(shared_indices) < len(shared_arrays) or not all(
            map(operator.is_, map(argument.leaves.__getitem__, shared_indices), shared_arrays, strict=True)
        ):
            return None
        return {name: argument.leaves[i] for name, i in other_indices.items()}

    def write_request(self, batch: Batch) -> Placement:
        """Copy the stored tensors of `batch` into the region. Its last arrays must be `gradients`."""
        memory, stored_count = self._space.memory, len(batch.arrays) - len(self.gradients)
        start = self.stored_capacity - batch.layout.offsets[stored_count]
        for array, (shape, dtype, offset) in zip(batch.arrays[:stored_count], batch.layout.placements, strict=False):
            np.ndarray(shape, dtype, memory, start + offset)[...] = array
        return Placement(start, self._back_offset, memory[self._back_address : self._back_address + self._buffer_bytes])

    def to_contiguous_batch(self, batch: Batch) -> Batch:
        """Return the bytes of `batch` as one array, which is faster to split into chunks than many tensors are."""
        start, size = self.write_request(batch).request_offset, batch.layout.nbytes
        return Batch.from_arrays({(GRADIENT, ""): self._space.memory[start : start + size]})

    def publish_parameters(self, reply: PackedTensors, *, placed: bool) -> bool:
        """Set `parameters` to the first tensors of `reply`. Return False if those are not exactly the parameters.

        `placed` is whether `reply` is in the back buffer.
        """
        if (
            reply.layout is not self._checked_layout
            and reply.layout.entries[: len(self._parameter_specs)] != self._parameter_specs
        ):
            return False
        self._checked_layout = reply.layout
        space, front_address, size = self._space, self._front_address, self.layout.nbytes
        if (
            placed
            and size >= MIN_PAGE_SWAP_BYTES
            and space.move(front_address, self._unmapped_address, self._buffer_bytes)
            and space.move(self._back_address, front_address, self._buffer_bytes)
        ):
            self._back_address, self._unmapped_address = self._unmapped_address, self._back_address
            self._front_offset, self._back_offset = self._back_offset, self._front_offset
        else:
            copy_arrays([space.memory[front_address : front_address + size]], [reply.buffer[:size]], size)
        return True


Region = StagingRegion | SharedArrays


class SharedMemoryChannel:
    """The region of one stream: one `SharedArrays`, or else a `StagingRegion`.

    The server passes its file descriptor on the socket at `socket_path`. With None, no region is requested.
    """

    def __init__(self, socket_path: str | None) -> None:
        self._socket_path = socket_path
        self._staging: StagingRegion | None = None
        self.is_attached = False
        self._min_rejected_size = 0  # The smallest size that the server rejected, or 0.
        self._had_miss = False

    def get_attached_region(self, arrays: SharedArrays | None, nbytes: int) -> Region | None:
        """Return the stream's region, if it can serve a call of `nbytes` that has these shared `arrays`."""
        if not self.is_attached or nbytes < MIN_SHARED_BYTES:
            return None
        return arrays or (self._staging if self._staging and nbytes + 64 <= self._staging.size else None)

    def get_region_to_request(self, arrays: SharedArrays | None, nbytes: int) -> Region | None:
        """Return a region to request from the server before a call of `nbytes` that has these shared `arrays`."""
        if self._socket_path is None or nbytes < MIN_SHARED_BYTES or self.get_attached_region(arrays, nbytes):
            return None
        # A new region costs page faults, so staging is requested only for the second call that could use it.
        had_miss, self._had_miss = self._had_miss, True
        region = arrays or (StagingRegion(nbytes) if had_miss else None)
        return None if region and 0 < self._min_rejected_size <= region.size else region

    def attach_region(self, region: Region, ticket: str) -> None:
        """Attach `region` to the memory that `ticket` grants. An empty `ticket` is a rejection. This blocks briefly."""
        assert self._socket_path
        self._staging, self.is_attached, self._had_miss = None, False, False
        if not ticket or (descriptor := receive_file_descriptor(self._socket_path, ticket)) is None:
            self._min_rejected_size = 1 if ticket else region.size
            return
        try:
            region.attach(descriptor)
        finally:
            os.close(descriptor)
        self._staging, self.is_attached = region if isinstance(region, StagingRegion) else None, True
