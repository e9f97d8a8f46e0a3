"""A parameter server as a Ray actor. Arrays travel through Ray's shared object store, and are read with no copy."""

import os
import warnings
from dataclasses import replace
from typing import Any

import ray

from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from benchmarks.harness.workloads import Array, Job

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Prevent Ray's health checks from marking suspended processes as dead.
    "RAY_health_check_failure_threshold": "1000",
    # By default, Ray workers run at a lower priority than other processes.
    "RAY_worker_niceness": "0",
    # By default, Ray frees objects once per second, so its object store keeps faulting in new pages.
    "RAY_free_objects_period_milliseconds": "0",
    "RAY_free_objects_batch_size": "1",
}


@ray.remote
class _Server:
    def load(self, job: Job) -> None:
        from benchmarks.targets import torch_local  # Only this process needs torch.

        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        self._to_tensors, self._model = torch_local.to_tensors, torch_local.Model(job)
        self._sums = self._to_tensors(job.create_gradients()) if job.worker_count > 1 else []

    def step(self, grads: list[Array]) -> list[Array]:
        return [param.numpy() for param in self._model.step(self._to_tensors(grads))]

    def run_round(self, *pushes: list[Array]) -> list[Array]:
        import torch

        for total, first, second, *rest in zip(self._sums, *map(self._to_tensors, pushes), strict=True):
            torch.add(first, second, out=total)
            for grad in rest:
                total += grad
        return [param.numpy() for param in self._model.step(self._sums)]

    def unload(self) -> None:
        del self._model, self._sums


@ray.remote(num_cpus=0)
class _Worker:
    def __init__(self, job: Job) -> None:
        self._grads = job.create_gradients()

    def get_gradients(self, _params: list[Array] | None) -> list[Array]:
        return self._grads


def connect(config: ProcessConfig) -> Any:
    os.environ.update(_SETTINGS)
    cpu_count = os.process_cpu_count()
    ray.init(
        address="local",
        num_cpus=cpu_count,
        num_gpus=0,
        include_dashboard=False,
        logging_level="ERROR",
        _node_ip_address="127.0.0.1",
        _temp_dir=str(config.socket_directory),
    )
    return _Server.options(num_cpus=cpu_count).remote()


class Step(StepRunner):
    def open(self) -> None:
        self.grads = self.job.create_gradients()
        ray.get(self.connection.load.remote(self.job))

    def step(self) -> Any:
        return ray.get(self.connection.step.remote(self.grads))

    def close(self) -> None:
        ray.get(self.connection.unload.remote())


class Round(Step):
    """The driver passes only references: gradients go from workers to the server, and parameters go back."""

    def open(self) -> None:
        ray.get(self.connection.load.remote(self.job))
        self.workers = [_Worker.remote(replace(self.job, rank=rank)) for rank in range(self.job.worker_count)]
        self.params = None

    def step(self) -> Any:
        self.params = self.connection.run_round.remote(
            *(worker.get_gradients.remote(self.params) for worker in self.workers)
        )
        ray.wait([self.params], fetch_local=False)

    def get_parameters(self) -> Any:
        return ray.get(self.params)
