"""TensorFlow's parameter server, in graph mode, where a whole step is one call into its runtime."""

from typing import Any

import tensorflow.compat.v1 as tf

from benchmarks.harness.oracle import LR, MOMENTUM
from benchmarks.harness.step_runner import ProcessConfig, StepRunner


def _start_server(config: ProcessConfig, role: str) -> Any:
    tf.disable_eager_execution()
    cluster = {"ps": [f"{config.server_ip}:2222"], "worker": [f"{config.client_ip}:2223"]}
    return tf.distribute.Server(cluster, job_name=role, task_index=0)


def serve(config: ProcessConfig) -> Any:
    return _start_server(config, "ps")


def connect(config: ProcessConfig) -> Any:
    return _start_server(config, "worker")


class Step(StepRunner):
    """Gradients and results are variables of the worker, as in training, so nothing is fed or fetched by Python."""

    def open(self) -> None:
        job = self.job
        with tf.Graph().as_default(), tf.container(job.name):
            with tf.device("/job:worker"):
                inputs = [tf.placeholder(tf.float32, shape) for shape in job.shapes]
                grads, self.copies = ([tf.Variable(placeholder) for placeholder in inputs] for _ in range(2))
            with tf.device("/job:ps"):
                params = [tf.Variable(placeholder) for placeholder in inputs]
            optimizer = tf.train.MomentumOptimizer(LR, MOMENTUM)
            with tf.control_dependencies([optimizer.apply_gradients(zip(grads, params, strict=True))]):
                with tf.device("/job:ps"):
                    updated = [param.read_value() for param in params]
                with tf.device("/job:worker"):
                    pairs = zip(self.copies, updated, strict=True)
                    pull = tf.group([copy.assign(new, read_value=False) for copy, new in pairs])
            self.session = tf.Session(self.connection.target)
            for variables, arrays in (
                (params + optimizer.variables(), job.create_parameters()),
                (grads, job.create_gradients()),
            ):
                self.session.run(tf.variables_initializer(variables), dict(zip(inputs, arrays, strict=True)))
        self._step = self.session.make_callable(pull)

    def step(self) -> None:
        self._step()

    def get_parameters(self) -> Any:
        return self.session.run(self.copies)

    def close(self) -> None:
        self.session.close()
        tf.Session.reset(self.connection.target, [self.job.name])
