"""The state machine on a server set, with its clients and servers killed at random points of atomic commit."""

import functools
import itertools
import threading
from types import SimpleNamespace

import numpy as np

import optstep
from optstep.sharding.shard_map import ShardMap
from tests.stress.state_machine import transports
from tests.stress.state_machine.dimensions import SHAPES
from tests.stress.state_machine.hosts import ThreadHost
from tests.stress.state_machine.machine import MAIN_TENSOR, StateMachine
from tests.stress.state_machine.reference import TypedTensor
from tests.support.polling import wait_until
from tests.support.shards import CLIENT_KILLED, FaultInjector, ThreadCluster

# With 16-bit elements, this is just large enough for its session to be sharded.
MAIN_SHAPE = 540, 250
# The transports that use the Python client, which is the only one that shards.
SHARDING_TRANSPORTS = ["blocking", "grpc", "no_reply", "background", "output_arrays", "shared_arrays", "asyncio"]
BARRIER_AGGREGATIONS = "sync", "quorum", "elastic"


class ShardHost(ThreadCluster):
    CRASH_KINDS = ThreadHost.CRASH_KINDS
    ACTION_WEIGHTS = {  # noqa: RUF012
        **dict.fromkeys(["interrupt_upload", "retry", "restart_during_push", "advance_clock"], 0),
        **dict.fromkeys(["restore_checkpoint", "lose_journal", "restore_backup"], 0),  # They need one server.
        "push": 20,
        "kill_during_push": 25,
        "kill_during_assignment": 10,
    }

    def check_idle_server(self):
        """No call has claimed memory. A killed client's tensors stay staged until their session is deleted."""
        for server in self.servers:
            wait_until(lambda server=server: server.server.service.budget.used == 0, timeout=30)
            assert server.registry.sessions or not server.registry.context.memory.used


def read_contents(handle):
    parameters, state = handle.checkpoint()
    tensors = itertools.chain(parameters.values(), *(each.values() for each in state.values()))
    return handle.version, [None if array is None else np.asarray(array).tobytes() for array in tensors]


class ShardedStateMachine(StateMachine):
    """`kill_points` has the (victim, request type) of each fault that has occurred."""

    def __init__(self, host, *arguments):
        super().__init__(host, *arguments)
        self.kill_points = set()

    def generate_tensor(self, name, dtype):
        shape = MAIN_SHAPE if name == MAIN_TENSOR else SHAPES["small"]
        return TypedTensor(self.choose_rule(name), self.generate_values(shape, dtype), dtype)

    def choose_push_features(self, fixed_choices):
        choices = {"transport": self.choose(SHARDING_TRANSPORTS)}
        if self.scenario["aggregation"] in BARRIER_AGGREGATIONS and len(self.host.servers) > 1:
            # A later push finds that a shard has lost the round. Its workers then retry in any order, which would
            # decide the round's options and stored values.
            choices |= {"lr": None, "clip_norm": None, "stored": False}
        return super().choose_push_features(choices | fixed_choices)

    def begin_push(self, model, push, worker):
        settings = self.host.servers[0].registry.sessions[worker.handle.id].state.settings
        if shard_map := ShardMap.from_settings(settings):
            push.shard_starts = [row_range.start for row_range in shard_map.row_ranges[MAIN_TENSOR][1:]]
        super().begin_push(model, push, worker)

    def create(self, _, session_id=None, *, durable=True):
        """A restart of one server would leave a session that is not durable with a missing shard."""
        super().create(_, session_id, durable=True)
        assert all(server.registry.sessions.keys() >= self.sessions.keys() for server in self.host.servers)

    def restart_server(self, crash_kind):
        self.restart_shard(self.choose(self.host.servers), crash_kind)

    def restart_shard(self, server, crash_kind):
        self.host.CRASH_KINDS[crash_kind](server)
        server.start()

    def plan_fault(self, session):
        """Return a fault, whose `run_call` injects it at a random protocol point of a call of its `client`."""
        victim, crash_kind = self.choose(["client", "server"]), self.choose(self.host.CRASH_KINDS)
        if victim == "server":
            self.close_rounds(max_waiting_count=0)
        # A plain step has four points for each shard, and one with a lock or a round has more.
        fault_index = self.random.integers(self.choose([4, 8]) * len(self.host.servers))
        client, observer = self.host.connect(), self.client.session(session.handle.id)
        fault = SimpleNamespace(client=client, injector=FaultInjector(client), is_recovering=threading.Event())
        contents_before = read_contents(observer)

        def inject_fault(point):
            if len(fault.injector.points) - 1 == fault_index:
                print("    kill the", victim, "at", point)
                self.kill_points.add((victim, point.request_type))
                if victim == "server":
                    self.restart_shard(self.host.servers[point.server_index], crash_kind)
                else:
                    fault.is_recovering.set()
                    fault.injector.kill_client()

        def run_call(function, *arguments, **options):
            """After a client's kill, the session must be as before the call, or as after its retry."""
            fault.injector.arm(inject_fault)
            try:
                return function(*arguments, **options)
            except optstep.Error as error:
                if error.reason != CLIENT_KILLED:
                    raise
                contents = read_contents(observer)
                fault.injector.arm(None)
                fault.is_recovering.clear()
                result = error.retry()
                assert contents == (contents_before if contents[0] == contents_before[0] else read_contents(observer))
                return result
            finally:
                fault.injector.arm(None)
                fault.is_recovering.clear()

        fault.run_call = run_call
        return fault

    def kill_during_push(self, session):
        fault = self.plan_fault(session)
        worker = transports.BlockingWorker(fault, session.handle.id, f"victim-{len(session.calls)}")
        worker.step = lambda push, options: fault.run_call(worker.handle.step, push.gradients, **options)
        push, _, features = self.generate_push(session.model, transport="blocking")
        waiting_count = len(session.calls)
        session.model.members.add(worker.name)
        self.begin_push(session.model, push, worker)
        self.start_push(session, push, features, worker)
        future = session.calls[-1][-1]
        future.add_done_callback(lambda _: fault.client.close())
        if self.scenario["aggregation"] in BARRIER_AGGREGATIONS and session.model.round:
            # The push waits for its round, and the next action must not overlap a fault.
            wait_until(lambda: future.done() or session.handle.info().round_pushes > waiting_count)
            wait_until(lambda: not fault.is_recovering.is_set() and fault.injector.disarm())
            wait_until(lambda: future.done() or session.handle.info().round_pushes > waiting_count)

    def kill_during_assignment(self, session):
        fault, handle = self.plan_fault(session), session.handle
        with fault.client:
            session.handle = SimpleNamespace(
                assign=functools.partial(fault.run_call, fault.client.session(handle.id).assign)
            )
            self.choose([self.assign, self.regroup])(session)
        session.handle = handle
        handle.info()
