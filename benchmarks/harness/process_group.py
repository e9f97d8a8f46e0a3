"""Benchmark targets, their processes, and the jobs loaded on them."""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness.actor import Actor, wait_for_all
from benchmarks.harness.actor_process import ObjectReference
from benchmarks.harness.network import Host, Link, LinkEndpoints
from benchmarks.harness.step_runner import ProcessConfig
from benchmarks.harness.workloads import Job

_job_ids = itertools.count()


@dataclass(frozen=True)
class BenchmarkTarget:
    """A system under test: a module of `benchmarks.targets`, and the configuration of its processes."""

    name: str
    module: str
    options: dict[str, Any] = field(default_factory=dict)
    client_count: int = 1
    server_count: int = 1  # More than one requires `link`. Each server gets a separate link.
    link: Link | None = None
    env: dict[str, str] = field(default_factory=dict)
    python: str = sys.executable
    is_peer: bool = False
    warm_up_count: int = 1  # Warm-up ends after this many consecutive batches without a speedup.


class ProcessGroup:
    """A target's processes. They are suspended outside `running`, since some peers busy-wait when idle."""

    def __init__(self, stack: ExitStack, target: BenchmarkTarget, scratch_directory: Path) -> None:
        self.target, self._suspended = target, True
        client_host = Host(stack)
        server_hosts = [Host(stack) if target.link else client_host for _ in range(target.server_count or 1)]
        links = [
            target.link.connect_hosts(stack, client_host, server_host, index) if target.link else LinkEndpoints()
            for index, server_host in enumerate(server_hosts)
        ]

        def create_config(endpoints: LinkEndpoints) -> ProcessConfig:
            directories = [
                Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
                for parent in (scratch_directory, None)
            ]
            return ProcessConfig(
                endpoints.server_ip,
                endpoints.client_ip,
                endpoints.interface,
                *directories,
                target.client_count,
                target.options,
            )

        def spawn_actor(role: str, host: Host) -> Actor:
            actor = Actor(f"the {role} of {target.name}", host.prefix, target.python, target.env)
            stack.callback(actor.close)
            return actor

        self.clients = [spawn_actor("client", client_host) for _ in range(target.client_count)]
        self.servers = [spawn_actor("server", server_host) for server_host in server_hosts[: target.server_count]]
        first_config, *other_configs = configs = [*map(create_config, links)]
        self._pending_starts = [
            actor.create_object("server", self._qualify_name("serve"), process_config)
            for actor, process_config in zip(self.servers, configs, strict=False)
        ]
        for rank, actor in enumerate(self.clients):
            process_config = replace(first_config, rank=rank, other_shards=tuple(other_configs))
            self._pending_starts.append(
                actor.create_object("connection", self._qualify_name("connect"), process_config)
            )

    def _qualify_name(self, name: str) -> str:
        return f"benchmarks.targets.{name if ':' in name else f'{self.target.module}:{name}'}"

    def wait_until_started(self) -> None:
        with self.running():
            wait_for_all(self._pending_starts)

    def _signal_all(self, action: Any) -> None:
        for actor in self.servers + self.clients:
            actor.signal_process_tree(action)

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self._suspended:
            yield
            return
        self._signal_all(psutil.Process.resume)
        self._suspended = False
        try:
            yield
        finally:
            self._signal_all(psutil.Process.suspend)
            self._suspended = True

    def call_server(self, method: str, *args: Any) -> Any:
        with self.running():
            return self.servers[0].call("server", method, *args)()

    def load_case(self, runner: str, job: Job, client_slice: slice | None = None) -> BenchmarkCase:
        """Load `job`, by default on one client per worker. `runner` is "Class" or "module:Class"."""
        return BenchmarkCase(
            self, self._qualify_name(runner), job, self.clients[client_slice or slice(job.worker_count)]
        )


class BenchmarkCase:
    """A job loaded on a process group. As a context manager, it unloads the job on exit."""

    def __init__(self, group: ProcessGroup, runner: str, job: Job, actors: list[Actor]) -> None:
        self.group, self.actors, self.name = group, actors, f"job{next(_job_ids)}"
        with group.running():
            wait_for_all(
                actor.create_object(
                    self.name, runner, ObjectReference("connection"), replace(job, name=self.name, rank=rank)
                )
                for rank, actor in enumerate(actors)
            )

    def call(self, method: str, *args: Any) -> Any:
        """Call `method` on all workers' runners concurrently, and return the first worker's result."""
        with self.group.running():
            return wait_for_all(actor.call(self.name, method, *args) for actor in self.actors)[0]

    def __enter__(self) -> BenchmarkCase:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if not exception_type:
            with self.group.running():
                wait_for_all(actor.close_object(self.name) for actor in self.actors)
