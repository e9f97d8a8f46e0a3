"""Flower's rounds over its bidirectional gRPC stream, which does not poll. The runner's process is the server."""

import logging
import multiprocessing
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import Server, SimpleClientManager
from flwr.server.strategy import FedAvg
from flwr.server.strategy.aggregate import aggregate_inplace
from flwr.server.superlink.fleet.grpc_bidi.grpc_server import start_grpc_server

from benchmarks.harness.oracle import LR, MOMENTUM
from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from benchmarks.harness.workloads import Job

logging.getLogger("flwr").setLevel(logging.ERROR)


class _Worker(NumPyClient):
    """Returns precomputed gradients, so that a round measures only communication, as for the other targets."""

    def __init__(self, job: Job) -> None:
        self._grads = job.create_gradients()

    def fit(self, parameters: Any, config: Any) -> Any:
        return self._grads, 1, {}


def _run_worker(address: str, job: Job) -> None:
    start_client(server_address=address, client=_Worker(job).to_client(), insecure=True)


class _Momentum(FedAvg):
    """FedAvgM's step, but in place and on gradients, which saves it several copies of the model."""

    def __init__(self, job: Job) -> None:
        super().__init__(min_fit_clients=job.worker_count, min_available_clients=job.worker_count)
        self.params = job.create_parameters()
        self._velocities = [np.zeros_like(param) for param in self.params]

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        for param, velocity, grad in zip(self.params, self._velocities, aggregate_inplace(results), strict=True):
            grad *= LR
            velocity *= MOMENTUM
            velocity += grad
            param -= velocity
        return ndarrays_to_parameters(self.params), {}


def connect(config: ProcessConfig) -> str:
    return f"{config.server_ip}:9092"


class Round(StepRunner):
    def open(self) -> None:
        job, clients = self.job, SimpleClientManager()
        self.strategy = _Momentum(job)
        self.server = Server(client_manager=clients, strategy=self.strategy)
        self.server.parameters = ndarrays_to_parameters(self.strategy.params)
        self.listener = start_grpc_server(client_manager=clients, server_address=self.connection)
        spawn = multiprocessing.get_context("spawn").Process
        self.workers = [
            spawn(target=_run_worker, args=(self.connection, replace(job, rank=rank)))
            for rank in range(job.worker_count)
        ]
        for worker in self.workers:
            worker.start()
        clients.wait_for(job.worker_count, timeout=300)

    def step(self) -> Any:
        self.server.parameters, _, _ = self.server.fit_round(1 + self.step_count, timeout=None)
        return self.strategy.params

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
            worker.join()
        self.listener.stop(None).wait()
