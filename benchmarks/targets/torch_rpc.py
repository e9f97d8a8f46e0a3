"""Parameter servers on `torch.distributed.rpc`. Target option: `tcp`, which turns the same-host transports off."""

import os
import threading
from typing import Any

import torch
from torch.distributed import rpc

from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from benchmarks.harness.workloads import Job
from benchmarks.targets.embedding import INITIAL_VALUE, WIDTH, RowStepRunner
from benchmarks.targets.torch_local import Model, to_tensors

_SERVER = "rank0"
_models: dict[str, Any] = {}
_load_lock = threading.Lock()


def _init_rpc(config: ProcessConfig, rank: int) -> None:
    os.environ.update(TP_SOCKET_IFNAME=config.interface, GLOO_SOCKET_IFNAME=config.interface)
    transports = {"_transports": ["uv"], "_channels": ["basic"]} if config.options.get("tcp") else {}
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://{config.server_ip}:29500", rpc_timeout=600, **transports
    )
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=1 + config.client_count, rpc_backend_options=options)


def serve(config: ProcessConfig) -> None:
    _init_rpc(config, 0)


def connect(config: ProcessConfig) -> None:
    _init_rpc(config, 1 + config.rank)


class _BatchingModel:
    """Sums the workers' gradients as they arrive, steps once, and returns the result to every worker."""

    def __init__(self, job: Job) -> None:
        self._model, self._worker_count = Model(job), job.worker_count
        self._lock = threading.Lock()
        self._reset()

    def _reset(self) -> None:
        self._sums: list[torch.Tensor] = []
        self._push_count = 0
        self._result: torch.futures.Future[Any] = torch.futures.Future()

    def step(self, grads: list[torch.Tensor]) -> torch.futures.Future[Any]:
        with self._lock:
            result = self._result
            if self._push_count:
                torch._foreach_add_(self._sums, grads)
            else:
                self._sums = grads
            self._push_count += 1
            if self._push_count == self._worker_count:
                params = self._model.step(self._sums)
                self._reset()
                result.set_result(params)
        return result


class _Table:
    def __init__(self, job: Job) -> None:
        self._table = torch.full((job.options["rows"], WIDTH), INITIAL_VALUE)
        self._optimizer = torch.optim.Adagrad([self._table])
        torch.sparse.check_sparse_tensor_invariants.disable()

    def step(self, indices: torch.Tensor, grads: torch.Tensor) -> torch.Tensor:
        self._table.grad = torch.sparse_coo_tensor(indices[None], grads, self._table.shape)
        self._optimizer.step()
        return self._table.index_select(0, indices)


def _load_model(model_class: type, job: Job) -> None:
    with _load_lock:
        if job.name not in _models:
            _models[job.name] = model_class(job)


def _unload_model(name: str) -> None:
    _models.pop(name, None)


def _step(name: str, *args: Any) -> Any:
    return _models[name].step(*args)


@rpc.functions.async_execution
def _step_async(name: str, *args: Any) -> Any:
    return _models[name].step(*args)


class Step(StepRunner):
    model_class, step_function = Model, staticmethod(_step)

    def open(self) -> None:
        self.grads = to_tensors(self.job.create_gradients())
        rpc.rpc_sync(_SERVER, _load_model, (self.model_class, self.job))

    def step(self) -> Any:
        return rpc.rpc_sync(_SERVER, self.step_function, (self.job.name, self.grads))

    def close(self) -> None:
        rpc.rpc_sync(_SERVER, _unload_model, (self.job.name,))


class Round(Step):
    model_class, step_function = _BatchingModel, staticmethod(_step_async)


class RowStep(RowStepRunner):
    def create_table(self) -> None:
        rpc.rpc_sync(_SERVER, _load_model, (_Table, self.job))

    def step_rows(self, indices: Any, grads: Any) -> Any:
        return rpc.rpc_sync(_SERVER, _step, (self.job.name, *to_tensors([indices, grads])))

    def close(self) -> None:
        rpc.rpc_sync(_SERVER, _unload_model, (self.job.name,))
