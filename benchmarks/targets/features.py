"""optstep's other calls, on the same tensors as a plain step. For the targets `service` and `service_asyncio`."""

import tempfile
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import optstep
from benchmarks.harness import oracle
from benchmarks.harness.step_runner import StepRunner
from benchmarks.targets.service import Step


class Stateless(StepRunner):
    """The caller keeps the parameters, and any state, from call to call."""

    def open(self) -> None:
        self.params, self.grads = self.job.create_parameters(), self.job.create_gradients()
        self.state: Any = None

    def get_parameters(self) -> Any:
        return self.params


class GradientStep(Stateless):
    def step(self) -> None:
        self.params = self.connection.gradient_step(self.params, self.grads, oracle.LR)


class MomentumStep(Stateless):
    def step(self) -> None:
        self.params, self.state = self.connection.momentum_step(self.params, self.grads, self.state)


class Apply(Stateless):
    def step(self) -> None:
        rule = getattr(optstep, self.job.rule)()
        self.params, self.state = self.connection.apply(rule, self.params, self.grads, self.state)


class ServerVelocityStep(Stateless):
    def step(self) -> None:
        self.params, _ = self.connection.momentum_step(self.params, self.grads, session_id=self.job.name)

    def close(self) -> None:
        self.connection.delete_session(self.job.name)


class DtypeStep(Step):
    """Job option: `dtype`, of parameters and gradients."""

    def create_initial_parameters(self) -> Any:
        dtype = np.dtype(self.job.options["dtype"])
        self.rounding_error = float(ml_dtypes.finfo(dtype).eps) / 2
        self.grads = [grad.astype(dtype) for grad in self.grads]
        return [param.astype(dtype) for param in self.job.create_parameters()]


class SparseStep(Step):
    """Every row of every tensor, as a sparse gradient."""

    def open(self) -> None:
        super().open()
        self.grads = [optstep.Rows(np.arange(len(grad)), grad) for grad in self.grads]

    def get_parameters(self) -> Any:
        return [rows.values for rows in self.last_result]


class Submit(Step):
    def step(self) -> Any:
        result = self.session.submit(self.grads)
        return result.result() if isinstance(result, Future) else result


class Push(Step):
    def step(self) -> None:
        self.session.push(self.grads)

    def get_parameters(self) -> Any:
        return self.session.pull()


class NonSteppingCall(Step):
    """A call that does not step, on a session that has applied one step."""

    def open(self) -> None:
        super().open()
        self.params = self.session.step(self.grads)

    def verify(self) -> None:
        oracle.check_parameters(self.get_parameters(), self.job, 1)


class Pull(NonSteppingCall):
    def step(self) -> Any:
        return self.session.pull()


class State(NonSteppingCall):
    def step(self) -> Any:
        return self.session.state()

    def get_parameters(self) -> Any:
        return [
            initial - velocity
            for initial, velocity in zip(self.job.create_parameters(), self.last_result["velocity"], strict=True)
        ]


class Assign(NonSteppingCall):
    def open(self) -> None:
        super().open()
        self.session.push(self.grads)  # Change the parameters, so that `verify` detects a missing assignment.

    def step(self) -> None:
        self.session.assign(self.params)

    def get_parameters(self) -> Any:
        return self.session.pull()


class Create(NonSteppingCall):
    @property
    def copy_session_id(self) -> str:
        return f"{self.job.name}-copy"

    def prepare(self) -> None:
        self.connection.delete_session(self.copy_session_id, missing_ok=True)

    def step(self) -> None:
        self.connection.create_session(self.copy_session_id, self.params, optstep.Momentum(), durable=False)

    def get_parameters(self) -> Any:
        return self.connection.session(self.copy_session_id).pull()

    def close(self) -> None:
        self.prepare()
        super().close()


class Import(Create):
    def open(self) -> None:
        super().open()
        self.directory = tempfile.TemporaryDirectory()
        self.path = Path(self.directory.name, "session.safetensors")
        self.session.export(self.path)

    def step(self) -> None:
        self.connection.import_session(self.copy_session_id, self.path, durable=False)

    def close(self) -> None:
        self.directory.cleanup()
        super().close()


class Export(Import):
    def prepare(self) -> None:
        super().prepare()
        self.path.unlink(missing_ok=True)

    def step(self) -> None:
        self.session.export(self.path)

    def get_parameters(self) -> Any:
        Import.step(self)
        return super().get_parameters()
