"""Shard placement: find each shard's candidate nodes, and let Ray choose among them."""

import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from optstep.errors import Conflict, DataLoss, DeadlineExceeded, Error, InvalidArgument, NotFound, Unavailable, quote
from optstep_server.ray import node

_MIN_RESOURCE_AMOUNT = 0.001


def build_node_options(host: str) -> dict[str, Any]:
    """Return the Ray options that schedule a task or actor on `host`.

    They use the address, since a node that rejoins has a new ID. They request no CPU: queued tasks could acquire it
    while a shard is down, and then hold it while waiting for that shard, which would deadlock.
    """
    return {"num_cpus": 0, "resources": {f"node:{host}": _MIN_RESOURCE_AMOUNT}, "scheduling_strategy": "DEFAULT"}


class Cluster:
    """The live nodes, and the deadline of a launch."""

    def __init__(self, timeout: float) -> None:
        self.hosts: dict[str, str] = {
            node_info["NodeID"]: node_info["NodeManagerAddress"] for node_info in ray.nodes() if node_info["Alive"]
        }
        self._timeout, self._deadline = timeout, time.monotonic() + timeout

    def get_result(self, result: Any, description: str) -> Any:
        """Wait for a Ray result until the deadline. Convert failures to optstep errors prefixed with `description`."""
        try:
            return ray.get(result, timeout=max(self._deadline - time.monotonic(), 0))
        except GetTimeoutError:
            raise DeadlineExceeded(f"{description}: timed out after {self._timeout:g} s") from None
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, Error):
                raise type(cause)(f"{description}: {cause}", cause.reason) from None
            raise Unavailable(f"{description}: {cause}", "START_FAILED") from error

    def run_on_hosts[T](self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> list[T]:
        """Run `function` concurrently for each of `calls`, which is a tuple of a host followed by the arguments."""
        task = ray.remote(function)
        results = [(task.options(**build_node_options(host)).remote(*args), host) for host, *args in calls]
        return [self.get_result(result, f"on the node {host}") for result, host in results]

    def choose_hosts(self, candidate_hosts: list[list[str]], labels: Mapping[str, str]) -> list[str]:
        """Have Ray choose one host from each list, spreading the choices across nodes."""
        node_id_lists = [
            ",".join(node_id for node_id, host in self.hosts.items() if host in hosts) for hosts in candidate_hosts
        ]
        selectors = [{"ray.io/node-id": f"in({node_ids})", **labels} for node_ids in node_id_lists]
        group = placement_group(
            [{"CPU": _MIN_RESOURCE_AMOUNT} for _ in selectors], "SPREAD", bundle_label_selector=selectors
        )
        try:
            self.get_result(group.ready(), f"finding nodes with a free CPU and the labels {dict(labels)}")
            bundle_node_ids = placement_group_table(group)["bundles_to_node_id"]
        finally:
            remove_placement_group(group)
        return [self.hosts[bundle_node_ids[index]] for index in range(len(selectors))]


def place_shards(
    cluster: Cluster, data_dir: Path, shard_count: int, labels: Mapping[str, str], must_exist: bool
) -> list[str]:
    """Return the host of each shard, and create the shard directories on a first launch."""
    all_hosts = sorted(set(cluster.hosts.values()))
    inventories = dict(
        zip(all_hosts, cluster.run_on_hosts(node.read_inventory, [(host, data_dir) for host in all_hosts]), strict=True)
    )
    directories = [node.get_shard_directory(data_dir, shard_index) for shard_index in range(shard_count)]
    stored_counts = {count for inventory in inventories.values() for count in inventory.shard_counts}
    if stored_counts - {shard_count}:
        raise InvalidArgument(
            f"{quote(data_dir, 500)} was launched with shards={min(stored_counts - {shard_count})}, "
            f"not {shard_count}: to change the number, export the sessions and import them into another data_dir"
        )
    if must_exist and not stored_counts:
        raise NotFound(f"no node has shards in {quote(data_dir, 500)} (checked {', '.join(all_hosts)})")
    candidate_hosts = [
        _find_shard_hosts(directory, inventories) if stored_counts else all_hosts for directory in directories
    ]
    is_placement_fixed = stored_counts and all(len(candidates) == 1 for candidates in candidate_hosts)
    hosts = (
        [host for (host,) in candidate_hosts] if is_placement_fixed else cluster.choose_hosts(candidate_hosts, labels)
    )
    if not stored_counts:
        # Check every host before writing any marker file, since a partially created set of shards cannot be launched.
        cluster.run_on_hosts(node.check_writable, [(host, data_dir) for host in set(hosts)])
        cluster.run_on_hosts(
            node.write_marker,
            [(host, directory, shard_count) for host, directory in zip(hosts, directories, strict=True)],
        )
    cluster.run_on_hosts(node.write_marker_if_writable, [(host, data_dir, shard_count) for host in all_hosts])
    return hosts


def _find_shard_hosts(directory: Path, inventories: Mapping[str, node.NodeInventory]) -> list[str]:
    marker_times = {
        host: inventory.marker_times[directory]
        for host, inventory in inventories.items()
        if directory in inventory.marker_times
    }
    if not marker_times:
        raise DataLoss(
            f"no node has {quote(directory, 500)} (checked {', '.join(inventories)}): restart its node, or restore the "
            "directory on any node",
            "SHARD_MISSING",
        )
    if len(set(marker_times.values())) > 1:
        raise Conflict(
            f"there are separate copies of {quote(directory, 500)} on {', '.join(marker_times)}: keep only the newest"
        )
    return list(marker_times)
