"""The crash test: SIGKILL at random moments, under retrying clients, on both transports, with lost messages.

    python -m tests.stress.soak [--kills 200] [--seed 0]

The seed determines each client's steps and each kill's delay. Which step a kill interrupts depends on scheduling.
"""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import psutil

import optstep
from optstep.rpc.endpoint import Endpoint
from tests.stress import frequent_snapshot_server
from tests.support.oracle import RULES, ReferenceTensor, assert_close, generate_gradient
from tests.support.ports import find_free_ports
from tests.support.proxy import DataPortProxy, Proxy
from tests.support.servers import ServerProcess

WORKER_COUNT, SHAPE, BUFFER_SIZE = 4, (6, 3), 3
# Every step adds integers to the tensor "accumulator" and to rows of "table", so their sums are exact in any order.
ACCUMULATOR_SIZE, TABLE_SHAPE = 20_000, (20_000, 8)
SERVER_COMMAND = [sys.executable, frequent_snapshot_server.__file__]
_LOADED_MESSAGE = "stored sessions loaded"


class Worker:
    """A client with tensors of its own in the shared session, so that it can compute each expected reply."""

    def __init__(self, index, seed):
        self.index, self.random = index, np.random.default_rng([seed, index])
        self.tensors = {f"{kind}-{index}": ReferenceTensor(kind, self.random.normal(size=SHAPE)) for kind in RULES}
        self.velocity = ReferenceTensor("momentum", self.random.normal(size=SHAPE))
        self.accumulator, self.pushed_sum = np.zeros(ACCUMULATOR_SIZE), np.zeros(4)
        self.table = np.zeros(TABLE_SHAPE)
        self.call_counts = Counter()

    def run(self, address, stop):
        # The timeout is shorter than a restart, so some calls time out and continue with `retry()`.
        endpoint = Endpoint(address, None, None, 1 + self.index, insecure=False, data_plane=self.index % 2 == 1)
        # After a fallback to gRPC, return to a direct connection within 0.1 s.
        endpoint.direct_policy.clock = lambda: 600 * time.monotonic()
        with optstep.Client(endpoint) as self.client:
            self.context = self.call_with_retries(self.client.session, "shared")
            self.buffered = self.call_with_retries(self.client.session, "buffered")
            actions = [self.step, self.assign, self.step, self.momentum_step, self.step, self.push, self.recreate]
            while not stop.wait(0.005):
                for action in self.random.permutation(actions):
                    action()
                    self.call_counts[action.__name__] += 1

    def call_with_retries(self, call, *args, **options):
        while True:
            try:
                return call(*args, **options)
            except (optstep.Unavailable, optstep.DeadlineExceeded) as error:
                self.call_counts["retry()"] += 1
                call, args, options = error.retry, (), {}

    def step(self):
        selected = {name: tensor for name, tensor in self.tensors.items() if self.random.random() < 0.6}
        grads = {name: generate_gradient(self.random, tensor.kind, SHAPE) for name, tensor in selected.items()}
        counts = self.random.integers(1, 100, ACCUMULATOR_SIZE).astype(float)
        indices, rows = self.random.choice(TABLE_SHAPE[0], 50, replace=False), counts[:400].reshape(50, -1)
        sums = {"accumulator": -counts, "table": optstep.Rows(indices, -rows)}
        results = self.call_with_retries(self.context.step, grads | sums)
        self.accumulator += counts
        self.table[indices] += rows
        for name, tensor in selected.items():
            tensor.step(grads[name])
            tensor.check_reply(results[name])

    def assign(self):
        name = list(self.tensors)[self.random.integers(len(self.tensors))]
        self.tensors[name].weights = self.random.normal(size=SHAPE)
        self.call_with_retries(self.context.assign, {name: self.tensors[name].weights})

    def momentum_step(self):
        gradient, options = self.random.normal(size=SHAPE), RULES["momentum"].__dict__
        weights, velocity = self.call_with_retries(
            self.client.momentum_step, self.velocity.weights, gradient, session_id=f"velocity-{self.index}", **options
        )
        self.velocity.step(gradient)
        assert_close(weights, self.velocity.weights)
        assert_close(velocity, self.velocity.state["velocity"])

    def push(self):
        counts = self.random.integers(1, 100, 4)
        self.call_with_retries(self.buffered.push, -BUFFER_SIZE * counts)
        self.pushed_sum += counts

    def recreate(self):
        """Creation fails if the last deletion was lost, or if its own retry is treated as a second creation."""
        session = self.call_with_retries(self.client.create_session, f"temporary-{self.index}", 1.0, optstep.SGD(1))
        assert self.call_with_retries(session.step, 0.25) == 0.75
        with contextlib.suppress(optstep.NotFound):  # `retry()` raises it if the deletion had applied.
            self.call_with_retries(session.delete)


def create_sessions(client, workers):
    tensors = {name: tensor for worker in workers for name, tensor in worker.tensors.items()}
    groups = [optstep.Group([name], RULES[tensor.kind]) for name, tensor in tensors.items()]
    params = {name: tensor.weights for name, tensor in tensors.items()}
    params |= {"accumulator": np.zeros(ACCUMULATOR_SIZE), "table": np.zeros(TABLE_SHAPE)}
    client.create_session("shared", params, [*groups, optstep.Group(["accumulator", "table"], optstep.SGD(1))])
    aggregation = optstep.Buffered(BUFFER_SIZE, staleness_exponent=0)
    client.create_session("buffered", np.zeros(4), optstep.SGD(1), aggregation=aggregation)


def assert_applied_once(client, workers):
    """Raise AssertionError unless the server holds each of the workers' changes exactly once."""
    call_counts = sum((worker.call_counts for worker in workers), Counter())
    shared, buffered = client.session("shared"), client.session("buffered")
    params, state = shared.checkpoint()
    assert shared.version == call_counts["step"] + call_counts["assign"]
    np.testing.assert_array_equal(params["accumulator"], sum(worker.accumulator for worker in workers))
    np.testing.assert_array_equal(params["table"], sum(worker.table for worker in workers))
    for worker in workers:
        for name, tensor in worker.tensors.items():
            tensor.check(name, params, state)
        velocity = client.session(f"velocity-{worker.index}")
        assert velocity.version == worker.call_counts["momentum_step"]
        assert_close(velocity.state()["velocity"]["0"], worker.velocity.state["velocity"])
    assert (buffered.version, buffered.description.round_pushes) == divmod(call_counts["push"], BUFFER_SIZE)
    for _ in range(-call_counts["push"] % BUFFER_SIZE):
        buffered.push(np.zeros(4))
        workers[0].call_counts["push"] += 1
    assert_close(buffered.pull(), sum(worker.pushed_sum for worker in workers))
    assert len(client.list_sessions()) == 2 + len(workers)


class CrashInjector:
    def __init__(self, server, proxy, seed):
        self.server, self.proxy, self.random = server, proxy, np.random.default_rng(seed)
        self.kill_counts = Counter()

    def kill(self, phase):
        """Kill the server once, and count the phase in which it actually died."""
        if phase == "recovery":
            self._spawn_and_kill()
            return
        self.start()
        time.sleep(self.random.uniform(0.3, 1.2))  # Clients take up to a second to connect again.
        if phase == "snapshot":
            _poll_until(self._is_writing_snapshot, 5)
        self.server.kill()
        self.proxy.refusing = True
        self.kill_counts["in a snapshot" if self._is_writing_snapshot() else "while serving"] += 1

    def start(self):
        if self.server.process.returncode is not None:
            self.server.address = "127.0.0.1:0"  # Another process may have taken the old port.
            self.proxy.target, self.proxy.refusing = self.server.start().address, False

    def _is_writing_snapshot(self):
        return any(self.server.data_dir.glob("sessions/[!.]*/.partial-*"))

    def _spawn_and_kill(self):
        self.server.address = "127.0.0.1:0"
        log_length = len(self.server.log())
        self.server.spawn()
        process, data_directory = psutil.Process(self.server.process.pid), os.fspath(self.server.data_dir)
        _poll_until(lambda: any(file.path.startswith(data_directory) for file in process.open_files()), 120)
        time.sleep(self.random.uniform(0, 0.02))
        process.kill()
        self.server.process.communicate()
        self.kill_counts["while serving" if _LOADED_MESSAGE in self.server.log()[log_length:] else "in recovery"] += 1


def _poll_until(condition, timeout):
    """Unlike `wait_until`, poll every millisecond, to catch a brief state, and return normally on timeout."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):  # A session directory can be deleted during the scan.
            if condition():
                return
        time.sleep(0.001)


@contextlib.contextmanager
def run_with_crashes(data_directory, kill_count, seed, on_kill=lambda: None):
    """Kill the server `kill_count` times under load. Yield a client, the workers, and the counts of events."""
    workers, stop = [Worker(index, seed) for index in range(WORKER_COUNT)], threading.Event()
    (data_port,) = find_free_ports(1)
    with (
        ServerProcess("--data-port", data_port, data_dir=data_directory, command=SERVER_COMMAND) as server,
        Proxy(server.address, rate=0.02, seed=seed, listen=(DataPortProxy.HOST, 0)) as proxy,
        DataPortProxy(data_port, rate=0.02, seed=seed) as data_proxy,
    ):
        with server.connect() as client:
            create_sessions(client, workers)
        injector = CrashInjector(server, proxy, seed)
        with ThreadPoolExecutor(WORKER_COUNT) as pool:
            running = [pool.submit(worker.run, proxy.address, stop) for worker in workers]
            try:
                _poll_until(
                    lambda: any(map(_has_failed, running)) or all(worker.call_counts["recreate"] for worker in workers),
                    120,
                )
                for kill_index in range(kill_count):
                    if any(map(_has_failed, running)):
                        break
                    injector.kill(("snapshot", "recovery", "any", "any")[kill_index % 4])
                    on_kill()
                injector.start()
            except BaseException:
                for worker in workers:
                    worker.client.close()  # Otherwise the workers would retry forever.
                raise
            finally:
                stop.set()
        for future in running:
            future.result()
        assert "Traceback" not in server.log()
        with server.connect() as client:
            calls = sum((worker.call_counts for worker in workers), Counter())
            lost = {"lost on gRPC": proxy.dropped, "lost on direct connections": data_proxy.dropped}
            yield client, workers, {"kills": dict(injector.kill_counts), **lost, "calls": dict(calls)}


def _has_failed(future):
    return future.done() and future.exception()


@click.command()
@click.option("--kills", default=200, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(kills, seed):
    with (
        tempfile.TemporaryDirectory() as data_directory,
        click.progressbar(length=kills, label="Kills", show_pos=True) as bar,
        run_with_crashes(Path(data_directory).resolve(), kills, seed, lambda: bar.update(1)) as (
            client,
            workers,
            counts,
        ),
    ):
        assert_applied_once(client, workers)
    for category, each in counts.items():
        click.echo(f"{category}: " + ", ".join(f"{count:,} {kind}" for kind, count in each.items()))
    click.echo("Every change applied exactly once.")


if __name__ == "__main__":
    main()
