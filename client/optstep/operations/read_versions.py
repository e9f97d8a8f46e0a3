"""The version at which a session handle last received each tensor, which determines a push's base version."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optstep.aggregation import Aggregation, Buffered, Elastic, Sync
from optstep.tensors.batch import Batch
from optstep.tensors.layout import GRADIENT, PARAMETER, ROWS, Array, Layout
from optstep.v1 import session_pb2

# Row reads are remembered for this many pushes, which allows prefetching, and up to this many indices per table.
_MAX_PUSH_COUNT = 8
_MAX_INDEX_COUNT = 2**22


class PushedNames(NamedTuple):
    """The tensors of one step's layout, by how `ReadVersions` tracks them."""

    dense: frozenset[str] = frozenset()
    sparse: tuple[str, ...] = ()
    stored: tuple[str, ...] = ()

    @classmethod
    def from_layout(cls, layout: Layout, aggregation: Aggregation | None) -> PushedNames:
        # With no aggregation, staleness is not measured, so rows are tracked as their whole table.
        sparse = tuple(entry.name for entry in layout.filter_by_role(ROWS)) if aggregation else ()
        dense = frozenset(entry.name for entry in layout.filter_by_role(GRADIENT)).difference(sparse)
        return cls(dense, sparse, tuple(entry.name for entry in layout.filter_by_role(PARAMETER)))


def _get_row_indices(batch: Batch, names: Iterable[str]) -> dict[str, Array]:
    return {name: batch.arrays[batch.layout.index[ROWS, name]] for name in names}


class _RowRead(NamedTuple):
    indices: Array
    version: int
    push_count: int


class _RowHistory:
    """The recent row reads of one table, oldest first."""

    def __init__(self) -> None:
        self._reads: deque[_RowRead] = deque()
        self._index_count = self._push_count = 0

    def add(self, indices: Array, version: int) -> None:
        self._reads.append(_RowRead(indices.flatten(), version, self._push_count))
        self._index_count += indices.size + 64  # The constant bounds the number of small reads.
        while len(self._reads) > 1 and (
            self._index_count > _MAX_INDEX_COUNT or self._reads[0].push_count < self._push_count - _MAX_PUSH_COUNT
        ):
            self._index_count -= self._reads.popleft().indices.size + 64

    def get_version_for_push(self, indices: Array, default: int) -> int:
        """Return the oldest version among the latest reads of these rows. An unread row has version `default`."""
        self._push_count += 1
        remaining = indices.ravel()
        for read in reversed(list(self._reads)):
            if np.array_equal(remaining, read.indices):
                return read.version
            remaining = remaining[~np.isin(remaining, read.indices)]
            if not remaining.size:
                return read.version
        return default


class ReadVersions:
    """A read refreshes only the tensors, or rows, that it returns.

    Methods take a set of names as a `frozenset` that the caller reuses, so that repeating a step takes constant time.
    """

    def __init__(self, version: int) -> None:
        self._min_version = version  # No tensor is older than this.
        self._latest_read: tuple[frozenset[str], int] = frozenset(), version
        self._earlier_versions: dict[str, int] = {}
        self._sparse_step_versions: dict[str, int] = {}  # The version of each table's last sparse step.
        self._row_histories: dict[str, _RowHistory] = {}

    def record_all(self, version: int) -> None:
        if version > self._min_version:
            self._min_version = version

    def record_tensors(self, names: frozenset[str], version: int) -> None:
        previous_names, previous_version = self._latest_read
        if names is not previous_names:
            for name in previous_names:
                self._earlier_versions[name] = max(self._earlier_versions.get(name, 0), previous_version)
        elif previous_version > version:
            return
        self._latest_read = names, version

    def record_step(
        self,
        outcome: session_pb2.Outcome,
        aggregation: Aggregation | None,
        batch: Batch,
        returned: PushedNames | None,
        fetched: Sequence[str],
    ) -> None:
        """Record a step that sent `batch`. Its reply held `returned` and `fetched`; for a push, nothing."""
        version = outcome.version
        if returned:
            self.record_tensors(returned.dense.union(fetched) if fetched else returned.dense, version)
            if returned.sparse:
                self._record_rows(_get_row_indices(batch, returned.sparse), version, is_step=True)
            elif aggregation and outcome.omitted_version <= self._min_version:
                self.record_all(version)  # The tensors that the reply omitted have not changed since they were read.
        if isinstance(aggregation, Sync | Elastic):
            if not outcome.missed:  # The worker is in lockstep with the others, whenever it fetches the parameters.
                self.record_all(version)
        elif (
            outcome.step_version == version and not isinstance(aggregation, Buffered) and (returned or not aggregation)
        ):
            self.record_own_change(version)

    def record_partial_pull(self, names: list[str], rows: Batch, version: int, aggregation: Aggregation | None) -> None:
        """Record a pull of the tensors `names`, and of the row indices in `rows`."""
        table_names = [entry.name for entry in rows.layout.entries]
        if aggregation:
            self.record_tensors(frozenset(names), version)
            self._record_rows(_get_row_indices(rows, table_names), version, is_step=False)
        else:
            self.record_tensors(frozenset(names + table_names), version)

    def _record_rows(self, rows: Mapping[str, Array], version: int, *, is_step: bool) -> None:
        for name, indices in rows.items():
            self._row_histories.setdefault(name, _RowHistory()).add(indices, version)
            if is_step:
                self._sparse_step_versions[name] = version

    def record_own_change(self, version: int) -> None:
        """Record that this handle made the change to `version`, so tensors that were current before it still are."""
        if self._min_version == version - 1:
            self._min_version = version

    def _get_version(self, name: str) -> int:
        latest_names, latest_version = self._latest_read
        return max(self._min_version, self._earlier_versions.get(name, 0), latest_version * (name in latest_names))

    def get_base_versions(self, pushed: PushedNames, batch: Batch, current_version: int) -> tuple[int, dict[str, int]]:
        """Return the oldest version that a push's gradients were computed from, and each tensor's if that is newer."""
        names, rows = pushed.dense, _get_row_indices(batch, pushed.sparse)
        latest_names, latest_version = self._latest_read
        if not rows and names and (names is latest_names or self._min_version >= current_version):
            return min(max(latest_version, self._min_version), current_version), {}
        versions = {name: self._get_version(name) for name in names}
        for name, indices in rows.items():
            table_version = self._get_version(name)
            default = max(table_version, self._sparse_step_versions.get(name, 0))
            row_version = self._row_histories.setdefault(name, _RowHistory()).get_version_for_push(indices, default)
            versions[name] = max(row_version, table_version)
        oldest = min([current_version, *versions.values()])
        versions |= {name: self._get_version(name) for name in pushed.stored}
        return oldest, {name: version for name, version in versions.items() if version > oldest}
