"""Starting and stopping the shards, and the handle that reaches them."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import ray

import optstep
from optstep.errors import InvalidArgument, Unavailable, quote
from optstep.options import make_integer_validator, optional, validate_positive
from optstep.protocol.address import StrPath
from optstep.protocol.credentials import TLS
from optstep_server.ray import node
from optstep_server.ray.actor import RUNTIME_ENV, Shard
from optstep_server.ray.credentials import ClientCredentials, Credentials
from optstep_server.ray.placement import Cluster, pinned, place

# Ray ends an actor that nothing refers to. Keeping them here leaves the handle plain data, which may be dropped.
_ACTORS: dict[str, list[Any]] = {}


@dataclass(frozen=True)
class Shards:
    """Running servers. Pass this to tasks and workers. Its pickle holds the token, but not the servers' key.

    Attributes:
        name: Shard K's actor is called NAME-K.
        addresses: Each shard's "HOST:PORT", which it keeps across restarts.
    """

    name: str
    addresses: tuple[str, ...]
    _pass: ClientCredentials = field(repr=False)

    def connect(self, *, timeout: float | None = None) -> optstep.Client:
        """A new client of all the shards. `timeout` is as for `optstep.connect`."""
        with self._pass.tls() as tls:
            return optstep.connect(self.addresses, token=self._pass.token, tls=tls, timeout=timeout)

    def connect_aio(self, *, timeout: float | None = None) -> optstep.aio.Client:
        """The same, for asyncio."""
        with self._pass.tls() as tls:
            return optstep.aio.connect(self.addresses, token=self._pass.token, tls=tls, timeout=timeout)

    def stop(self, *, timeout: float = 60.0) -> None:
        """Stop the servers, and keep their data. They get `timeout` seconds to write their snapshots."""
        if self.name not in _ACTORS:
            raise InvalidArgument("only the process that launched the shards can stop them")
        timeout = validate_positive("timeout", timeout)
        actors, _ACTORS[self.name] = _ACTORS[self.name], []
        if actors and ray.is_initialized():
            ray.wait([actor.stop.remote() for actor in actors], num_returns=len(actors), timeout=timeout)
            for actor in actors:
                ray.kill(actor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def launch(
    shards: int,
    data_dir: StrPath,
    *,
    must_exist: bool = False,
    labels: Mapping[str, str] | None = None,
    port: int | None = None,
    token: str | None = None,
    tls: TLS | None = None,
    flags: Sequence[str] = (),
    timeout: float = 600.0,
) -> Shards:
    """Start servers on the Ray cluster, and return once all of them answer. They end with this process.

    Args:
        shards: How many servers.
        data_dir: An absolute path on the nodes. Shards that are there already start on the nodes that have them.
        must_exist: Refuse to make new shards if no node knows of `data_dir`.
        labels: A Ray label selector for the nodes to use.
        port: Shard K listens on `port` + K. By default each takes a free port.
        token: The servers' bearer token. By default a random one.
        tls: The servers' certificate and key, with the authority and name that clients expect. By default new ones.
        flags: More flags for `optstep serve`, such as ["--max-memory=8G"].
        timeout: Seconds for the whole launch.
    """
    shards = make_integer_validator(1, 1001)("shards", shards)
    port = optional(make_integer_validator(1, 65_537 - shards))("port", port)
    timeout = validate_positive("timeout", timeout)
    if not isinstance(data_dir, str | os.PathLike) or not (root := Path(data_dir)).is_absolute():
        raise InvalidArgument(f"data_dir must be an absolute path, which every node looks up, not {quote(data_dir)}")
    if isinstance(flags, str) or not all(isinstance(flag, str) for flag in flags):
        raise InvalidArgument('flags must be a list of strings, such as ["--max-memory=8G"]')
    if not isinstance(labels, Mapping | None):
        raise InvalidArgument(f'labels must be a dict, such as {{"disk": "ssd"}}, not {quote(labels)}')
    credentials = Credentials.make(token, tls)
    if not ray.is_initialized():
        raise Unavailable("launch() needs a Ray cluster: call ray.init() first", "START_FAILED")

    cluster = Cluster(timeout)
    hosts = place(cluster, root, shards, labels or {}, must_exist)
    if port is None:
        addresses = cluster.run(node.free_address, [(host, host, shard, shards) for shard, host in enumerate(hosts)])
    else:
        addresses = [node.address_of(host, port + shard) for shard, host in enumerate(hosts)]
    handle = Shards(f"optstep-{secrets.token_hex(4)}", tuple(addresses), credentials.client)
    actors = _ACTORS[handle.name] = []
    try:
        for shard, (host, address) in enumerate(zip(hosts, addresses, strict=True)):
            options = {"name": f"{handle.name}-{shard}", "max_restarts": -1, "max_task_retries": -1, **pinned(host)}
            actor = ray.remote(Shard).options(runtime_env=RUNTIME_ENV, **options)
            actors.append(actor.remote(node.folder_of(root, shard), address, credentials, list(flags)))
        for shard, actor in enumerate(actors):
            cluster.get(actor.ready.remote(), f"starting shard {shard} at {addresses[shard]}")
        # A firewall, or a certificate for another name, is better met here than in a worker.
        with handle.connect(timeout=10) as client:
            client.list_sessions()
    except BaseException:
        handle.stop(timeout=10)
        raise
    return handle
