"""Two Ray Train workers, on the example's model."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from examples import ray_train
from optstep_server.ray import launch
from tests.support.documents import ROOT
from tests.support.polling import wait_until
from tests.system.ray.nodes import HOSTS, find_servers, list_log_files

STEPS = 300


def get_state_bytes(model):
    return {name: tensor.numpy().tobytes() for name, tensor in model.state_dict().items()}


def get_shard_version(shards, shard_index):
    """Query a single shard, which can respond while the other is down."""
    with replace(shards, addresses=[shards.addresses[shard_index]]).connect() as client:
        infos = client.list_sessions(allow_partial=True)
    return next((info.version for info in infos if info.session_id == "interrupted"), 0)


def test_training_server_and_actor_killed_is_bit_identical(root, data_dir):
    with launch(2, data_dir) as shards, ThreadPoolExecutor(1) as pool:
        assert sorted(address.partition(":")[0] for address in shards.addresses) == list(HOSTS)
        expected = get_state_bytes(ray_train.train(shards, "baseline", STEPS))

        initial_servers = find_servers()
        training_future = pool.submit(ray_train.train, shards, "interrupted", STEPS)
        first, second = (initial_servers[address] for address in shards.addresses)
        for step, process, live_shard_index in ((20, first, 1), (100, second.parent(), 0)):
            wait_until(
                lambda step=step, live_shard_index=live_shard_index: (
                    training_future.done() or get_shard_version(shards, live_shard_index) >= step
                )
            )
            process.kill()
            assert step <= get_shard_version(shards, live_shard_index) < STEPS

        assert get_state_bytes(training_future.result()) == expected != get_state_bytes(ray_train.create_model())
        assert get_shard_version(shards, 0) == get_shard_version(shards, 1) == STEPS
        assert find_servers().keys() == initial_servers.keys()
        assert not first.is_running()
        assert not second.is_running()
    assert not any(shards._credentials.token.encode() in log.read_bytes() for log in list_log_files(root))


def test_ray_train_example_exceeds_90_percent_accuracy(data_dir):
    output = subprocess.check_output([sys.executable, ROOT / "examples/ray_train.py", data_dir], text=True)
    assert float(re.search(r"held-out digits: (.*)%", output)[1]) > 90
