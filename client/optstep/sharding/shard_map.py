"""The shard map: which rows of which tensors each shard holds. Every shard stores a copy."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from optstep.errors import InvalidArgument
from optstep.settings import Group, Settings, ShardInfo
from optstep.tensors.layout import DTYPES, PARAMETER, TensorSpec

# A smaller session is placed on one server, and a smaller tensor on one shard.
_MIN_SHARDED_SESSION_BYTES, _MIN_SHARDED_TENSOR_BYTES = 256 * 1024, 16 * 1024


class RowRange(NamedTuple):
    """Rows `start` to `stop` of a tensor, which are on shard `shard`. A scalar counts as one row."""

    shard: int
    start: int
    stop: int


def _get_row_count(spec: TensorSpec) -> int:
    return spec.shape[0] if spec.shape else 1


def _partition(specs: Sequence[TensorSpec], server_count: int) -> dict[str, tuple[RowRange, ...]]:
    """Divide the concatenation of `specs` into `server_count` ranges of nearly equal size, at row boundaries."""
    bytes_per_shard, start = sum(spec.nbytes for spec in specs) / server_count, 0
    partition: dict[str, tuple[RowRange, ...]] = {}
    for spec in specs:
        row_count = _get_row_count(spec)
        if spec.nbytes < _MIN_SHARDED_TENSOR_BYTES:
            partition[spec.name] = (
                RowRange(min(int((start + spec.nbytes / 2) / bytes_per_shard), server_count - 1), 0, row_count),
            )
        else:
            boundaries = [
                min(max(round((i * bytes_per_shard - start) * row_count / spec.nbytes), 0), row_count)
                for i in range(server_count + 1)
            ]
            partition[spec.name] = tuple(
                RowRange(i, boundaries[i], boundaries[i + 1])
                for i in range(server_count)
                if boundaries[i] < boundaries[i + 1]
            )
        start += spec.nbytes
    used_shards = sorted({row_range.shard for row_ranges in partition.values() for row_range in row_ranges})
    return {
        name: tuple(row_range._replace(shard=used_shards.index(row_range.shard)) for row_range in partition[name])
        for name in partition
    }


@dataclass(frozen=True, eq=False)
class ShardMap:
    """The partition of one session's tensors among its shards.

    Attributes:
        parameters: Each whole tensor, by name.
        row_ranges: The row ranges of each tensor, in order.
        shard_count: The number of shards.
        structure: The session's `Settings.structure`. On a shard, that field holds this map instead.
        creator: The ID of the attempt that created the session, which distinguishes its shards from any other's.
    """

    parameters: dict[str, TensorSpec]
    row_ranges: dict[str, tuple[RowRange, ...]]
    shard_count: int
    structure: str
    creator: str

    @classmethod
    def create(cls, specs: Sequence[TensorSpec], server_count: int, structure: str, creator: str) -> ShardMap | None:
        """Partition `specs` evenly over up to `server_count` servers. Return None if one server should hold them all.

        `structure` and `creator` become the attributes of those names.
        """
        if sum(spec.nbytes for spec in specs) < _MIN_SHARDED_SESSION_BYTES:
            return None
        row_ranges = _partition(specs, server_count)
        shard_count = 1 + max(row_range.shard for tensor_ranges in row_ranges.values() for row_range in tensor_ranges)
        return (
            cls({spec.name: spec for spec in specs}, row_ranges, shard_count, structure, creator)
            if shard_count > 1
            else None
        )

    def with_tensors(self, specs: Sequence[TensorSpec], structure: str) -> ShardMap:
        """Return a copy with `structure` and with any new tensors of `specs`, partitioned evenly among themselves."""
        new_specs = [spec for spec in specs if spec.name not in self.parameters]
        row_ranges = _partition(new_specs, self.shard_count) if sum(spec.nbytes for spec in new_specs) else {}
        return replace(
            self,
            parameters=self.parameters | {spec.name: spec for spec in new_specs},
            row_ranges=self.row_ranges
            | {spec.name: (RowRange(0, 0, _get_row_count(spec)),) for spec in new_specs}
            | row_ranges,
            structure=structure,
        )

    @cached_property
    def shard_bytes(self) -> list[int]:
        """The size of each shard's parameters."""
        sizes = [0] * self.shard_count
        for name, spec in self.parameters.items():
            for shard, start, stop in self.row_ranges[name]:
                sizes[shard] += spec.nbytes * (stop - start) // (_get_row_count(spec) or 1)
        return sizes

    def has_tensor(self, shard: int, name: str) -> bool:
        """Return whether shard `shard` has any rows of the tensor `name`."""
        return any(row_range.shard == shard for row_range in self.row_ranges.get(name, ()))

    def get_shard_groups(self, shard: int, groups: Sequence[Group]) -> tuple[Group, ...]:
        """Return `groups` with only the tensors of `shard`. Empty ones stay, so all shards accept the same options."""
        return tuple(
            Group([name for name in names or () if self.has_tensor(shard, name)], rule) for names, rule in groups
        )

    def to_json(self, shard: int) -> str:
        """Return the `Settings.structure` of shard `shard`."""
        tensors = [(name, spec.dtype.name, spec.shape, self.row_ranges[name]) for name, spec in self.parameters.items()]
        fields = {"shards": self.shard_count, "structure": self.structure, "creator": self.creator}
        # `ShardInfo.from_structure` depends on the order of the first three keys.
        return json.dumps({"shard": shard, "format": 1, **fields, "tensors": tensors})

    @classmethod
    def from_settings(cls, settings: Settings) -> ShardMap | None:
        """Return the map in `settings`, or None for an unsharded session."""
        if (shard := settings.shard) is None:
            return None
        if ShardInfo.from_structure(settings.structure) != shard:
            raise InvalidArgument(f"the session is {shard}, but its structure holds no such shard map", "FOREIGN_SHARD")
        record = json.loads(settings.structure)
        tensors = record["tensors"]
        return cls(
            {name: TensorSpec(PARAMETER, name, DTYPES[dtype], tuple(shape)) for name, dtype, shape, _ in tensors},
            {name: tuple(RowRange(*row_range) for row_range in row_ranges) for name, _, _, row_ranges in tensors},
            record["shards"],
            record["structure"],
            record["creator"],
        )
