"""One server or several shards, for tests that must hold on both."""

import numpy as np

from tests.support.shards import ThreadCluster
from tests.support.worker_group import WorkerGroup

# A float32 tensor of this many elements is divided among the servers.
SHARDED_SIZE = 2**16


def fill(value):
    return np.full(SHARDED_SIZE, value, np.float32)


def get_value(array):
    """Return the value of every element of `array`."""
    assert array.min() == array.max()
    return float(array[0])


class Deployment(ThreadCluster):
    def __init__(self, directory, server_count):
        super().__init__(directory, server_count, context_overrides={"reconnect_seconds": 1.5})

    def create_group(self, session_id, aggregation, **options):
        """Return workers whose session has one tensor of zeros, on every server."""
        group = WorkerGroup(self.client, session_id, aggregation, fill(0), **options)
        assert all(session_id in server.registry.sessions for server in self.servers)
        return group

    def restart(self, *, killed=True):
        for server in self.servers:
            server.restart(killed=killed)
