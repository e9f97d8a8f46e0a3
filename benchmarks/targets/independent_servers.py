"""The baseline for atomic commit: the same rows as each shard would hold, in a session of its own on each server.

The servers are stepped concurrently with one request each, so nothing makes a step atomic across them.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

import optstep
from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from benchmarks.harness.workloads import Array
from benchmarks.targets import embedding, service
from optstep.sharding.shard_map import ShardMap
from optstep.tensors.layout import PARAMETER, TensorSpec

serve = service.Server


def connect(config: ProcessConfig) -> list[optstep.Client]:
    return [service.connect(replace(each, other_shards=())) for each in (config, *config.other_shards)]


class _ServerGroup(StepRunner):
    def create_sessions(self, parameters: list[Any], rule: Any) -> None:
        settings = {"durable": False} | self.job.options.get("session", {})
        pairs = zip(self.connection, parameters, strict=True)
        self._sessions = [client.create_session(self.job.name, each, rule, **settings) for client, each in pairs]
        self._pool = ThreadPoolExecutor(len(self._sessions))

    def step_sessions(self, grads: list[Any]) -> list[Any]:
        pairs = list(zip(self._sessions, grads, strict=True))
        futures = [self._pool.submit(session.step, each) for session, each in pairs[1:]]
        return [self._sessions[0].step(grads[0]), *(future.result() for future in futures)]

    def close(self) -> None:
        self._pool.shutdown()
        for session in self._sessions:
            session.delete()


class Step(_ServerGroup):
    """The gradients are split, and the results joined, outside the timing."""

    def open(self) -> None:
        parameters = self.job.create_parameters()
        specs = [TensorSpec(PARAMETER, str(index), each.dtype, each.shape) for index, each in enumerate(parameters)]
        shard_map = ShardMap.create(specs, len(self.connection), "", "")
        assert shard_map
        self._row_ranges = shard_map.row_ranges
        self.create_sessions(self._split_tensors(parameters), getattr(optstep, self.job.rule)())
        self._grads = self._split_tensors(self.job.create_gradients())

    def _split_tensors(self, tensors: list[Array]) -> list[dict[str, Array]]:
        parts: list[dict[str, Array]] = [{} for _ in self.connection]
        for name, row_ranges in self._row_ranges.items():
            for shard, start, stop in row_ranges:
                parts[shard][name] = tensors[int(name)][start:stop]
        return parts

    def step(self) -> Any:
        return self.step_sessions(self._grads)

    def get_parameters(self) -> Any:
        return [np.concatenate([part[name] for part in self.last_result if name in part]) for name in self._row_ranges]


class RowStep(_ServerGroup, embedding.RowStepRunner):
    def create_table(self) -> None:
        self._rows_per_server = -(-self.job.options["rows"] // len(self.connection))
        table = optstep.Normal((self._rows_per_server, embedding.WIDTH), mean=embedding.INITIAL_VALUE, std=0)
        self.create_sessions([table] * len(self.connection), optstep.Adagrad())

    def step_rows(self, indices: Array, grads: Array) -> Any:
        servers, local_indices = np.divmod(indices, self._rows_per_server)
        selections = [np.flatnonzero(servers == server) for server in range(len(self.connection))]
        replies = self.step_sessions([optstep.Rows(local_indices[each], grads[each]) for each in selections])
        rows = np.empty_like(grads)
        for selection, reply in zip(selections, replies, strict=True):
            rows[selection] = reply.values
        return rows
