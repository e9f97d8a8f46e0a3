"""Seeded sequences of calls, across features and restarts, against a NumPy model. See `state_machine/__init__.py`."""

import contextlib
import functools
import itertools
import tempfile
import zlib
from pathlib import Path

import pytest

from tests.stress.state_machine.dimensions import PROCESS_SCENARIOS, SCENARIO_DIMENSIONS, Coverage
from tests.stress.state_machine.hosts import HOSTS
from tests.stress.state_machine.machine import StateMachine
from tests.stress.state_machine.memory import assert_buffers_freed
from tests.stress.state_machine.sharded import ShardedStateMachine, ShardHost
from tests.stress.state_machine.transports import Connections

# The host, and then a value of each scenario dimension.
SCENARIOS = [
    *itertools.product(["thread"], *SCENARIO_DIMENSIONS.values()),
    *(("process", aggregation, *values) for aggregation, values in PROCESS_SCENARIOS.items()),
]
ACTION_COUNTS = {("thread", "small"): 160, ("thread", "large"): 30, ("process", "small"): 40, ("process", "large"): 30}
MAX_RUN_COUNT = 4
SHARDED_SCENARIOS = [
    (2, "elastic"),
    (1, "sync"),
    (2, "none"),
    (2, "quorum"),
    (2, "buffered"),
    (3, "async"),
    (3, "sync"),
    (3, "buffered"),
]
SHARDED_ACTION_COUNT = 45


def build_scenario(values):
    return dict(zip(["host", *SCENARIO_DIMENSIONS], values, strict=True))


def run_machine(host, directory, scenario, coverage, repeat_index):
    seed = zlib.crc32(repr(scenario).encode(), repeat_index)
    with Connections(host.server.address) as connections:
        machine = StateMachine(host, connections, directory, scenario, seed, coverage)
        machine.run(ACTION_COUNTS[scenario["host"], scenario["size"]])


@functools.cache
def run_scenario(values, repeat_index):
    """Return the scenario's coverage. It is cached, so that the coverage test runs only scenarios that have not run."""
    scenario, coverage = build_scenario(values), Coverage()
    with tempfile.TemporaryDirectory() as directory:  # pytest's paths are too long for a Unix socket.
        address = f"unix:{directory}/socket" if scenario["listener"] == "unix" else "127.0.0.1:0"
        with (
            HOSTS[scenario["host"]](Path(directory, "data"), address) as host,
            assert_buffers_freed() if scenario["size"] == "large" else contextlib.nullcontext(),
        ):
            run_machine(host, Path(directory), scenario, coverage, repeat_index)
    return coverage


@pytest.mark.parametrize("values", SCENARIOS, ids="-".join)
def test_server_after_random_actions_matches_the_reference_model(values):
    assert run_scenario(values, 0)


def test_scenarios_together_cover_every_required_pair_of_features():
    """A scenario that could cover a missing pair is repeated with another seed, so that seeds need no tuning."""
    coverage = Coverage()
    for repeat_index, values in itertools.product(range(MAX_RUN_COUNT), SCENARIOS):
        scenario = build_scenario(values)
        if repeat_index == 0 or any(pair | scenario == scenario | pair for pair in coverage.find_missing_pairs()):
            coverage.update(run_scenario(values, repeat_index))
    assert not coverage.find_missing_pairs()


@functools.cache
def run_sharded_scenario(shard_count, aggregation):
    """Return the scenario's `kill_points`."""
    scenario = {"aggregation": aggregation, "listener": "tcp", "size": "large"}
    with (
        tempfile.TemporaryDirectory() as directory,
        ShardHost(Path(directory), shard_count) as host,
        Connections(host.addresses) as connections,
    ):
        seed = zlib.crc32(f"{shard_count} {aggregation}".encode())
        machine = ShardedStateMachine(host, connections, Path(directory), scenario, seed, Coverage())
        machine.run(SHARDED_ACTION_COUNT)
    return machine.kill_points


@pytest.mark.parametrize(("shard_count", "aggregation"), SHARDED_SCENARIOS)
def test_shards_after_random_actions_and_kills_match_the_reference_model(shard_count, aggregation):
    assert run_sharded_scenario(shard_count, aggregation)


def test_sharded_scenarios_together_kill_clients_and_servers_in_every_phase():
    """These requests prepare, commit and resolve. `test_shard_faults.py` has every point of every request."""
    kill_points = set().union(*itertools.starmap(run_sharded_scenario, SHARDED_SCENARIOS))
    assert kill_points >= set(itertools.product(["client", "server"], ["Step", "Coordinate", "Resolve"]))
