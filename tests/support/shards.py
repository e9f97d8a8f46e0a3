"""A server set on threads of the test's process, and faults at each message of a client's protocol."""

import contextlib
import threading
from collections import Counter
from typing import NamedTuple

import optstep
from optstep.rpc.retry import attach_retry
from optstep.v1.shard_pb2 import CoordinateRequest
from tests.support.server_thread import ServerThread

CLIENT_KILLED = "CLIENT_KILLED"


class ThreadCluster(contextlib.ExitStack):
    """`server_count` servers with data directories under `directory`, or scratch servers if that is None."""

    def __init__(self, directory, server_count, **options):
        super().__init__()
        self.servers = [
            self.enter_context(ServerThread(directory and directory / f"server-{index}", **options))
            for index in range(server_count)
        ]
        self.addresses = [server.address for server in self.servers]
        self.client = self.connect()

    def connect(self, **options):
        return self.enter_context(optstep.connect(self.addresses, **options))

    def get_shard_server(self, session_id, shard_index):
        """Return the server that has this shard of the session."""
        (server,) = [
            server
            for server in self.servers
            if (session := server.registry.sessions.get(session_id))
            and session.state.settings.shard.index == shard_index
        ]
        return server


class ProtocolPoint(NamedTuple):
    """A moment in a client's call: before or after the `occurrence`-th request of a type to one server."""

    server_index: int
    request_type: str
    occurrence: int
    moment: str


class FaultInjector:
    """Calls a function at each `ProtocolPoint` of `client`, which is a blocking client."""

    def __init__(self, client):
        self._lock = threading.Lock()
        self.lease_scale = 0.05  # With the full lease, each client that is killed with the lock would cost a second.
        self.arm(None)
        for server_index, link in enumerate(client._driver._connections):
            link.run_call = self._wrap_link(server_index, link.run_call)

    def arm(self, on_point):
        """Revive the client, restart the counts, and call `on_point(point)` from now on, unless it is None."""
        self._on_point, self._counts, self.points, self._is_killed = on_point, Counter(), [], False

    def disarm(self):
        """Inject no further fault, unless the client is killed. Return whether it is alive."""
        with self._lock:
            if not self._is_killed:
                self._on_point = None
            return not self._is_killed

    def kill_client(self):
        """Make every further request fail unsent, so that the servers see what they would after a SIGKILL."""
        self._is_killed = True

    def _pass_point(self, point, call, finish):
        with self._lock:
            if self._on_point and not self._is_killed:
                self.points.append(point)
                self._on_point(point)
            if self._is_killed:
                raise attach_retry(optstep.Error("the client was killed", CLIENT_KILLED), call, finish)

    def _wrap_link(self, server_index, run_call):
        def run_call_with_faults(call, finish):
            key = server_index, call.request.DESCRIPTOR.name.removesuffix("Request")
            self._counts[key] += 1
            occurrence = self._counts[key]
            if self._on_point and isinstance(call.request, CoordinateRequest):
                call.request.lease *= self.lease_scale
            self._pass_point(ProtocolPoint(*key, occurrence, "before"), call, finish)
            result = yield from run_call(call, finish)
            self._pass_point(ProtocolPoint(*key, occurrence, "after"), call, finish)
            return result

        return run_call_with_faults
