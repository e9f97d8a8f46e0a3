"""A lower bound for a momentum step over TCP: plain sockets and one kernel, with no protocol or bookkeeping.

Like optstep, it computes into a second buffer and checks the result, so that a step could be refused.
"""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

from benchmarks.harness.oracle import LR, MOMENTUM, require
from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from benchmarks.harness.workloads import Array

_PORT = 7008
_SLICE_ELEMENTS = 128 * 1024  # A slice of gradients stays in the CPU cache.
# A larger upload needs its own thread, since the reply would otherwise fill the socket's buffers.
_MAX_INLINE_BYTES = 2**21
_IOV_MAX = 1024


@numba.njit(nogil=True)
def _step_slice(gradient: Array, weights: Array, velocity: Array, new_weights: Array, new_velocity: Array) -> bool:
    is_finite = True
    for i in range(len(gradient)):
        new_velocity[i] = speed = np.float32(MOMENTUM) * velocity[i] + np.float32(LR) * gradient[i]
        new_weights[i] = weight = weights[i] - speed
        is_finite &= abs(weight) < np.float32(np.inf)
    return is_finite


def _receive_array(connection: socket.socket, array: Array) -> bool:
    """Fill `array`, or return False at the end of the stream. The harness's SIGSTOP can end a read early."""
    remaining = memoryview(array).cast("B")
    while remaining and (size := connection.recv_into(remaining, 0, socket.MSG_WAITALL)):
        remaining = remaining[size:]
    return not remaining


def _serve_model(connection: socket.socket) -> None:
    """Receive an element count and the initial weights, then step until the client disconnects."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _receive_array(connection, header := np.zeros(1, np.int64))
    current, spare = np.zeros((2, 2, element_count := int(header[0])), np.float32)
    _receive_array(connection, current[0])
    gradient_buffer = np.empty(_SLICE_ELEMENTS, np.float32)
    while True:
        for start in range(0, element_count, _SLICE_ELEMENTS):
            span = slice(start, end := min(start + _SLICE_ELEMENTS, element_count))
            if not _receive_array(connection, gradient := gradient_buffer[: end - start]):
                return
            new_weights = spare[0, span]
            is_finite = _step_slice(gradient, current[0, span], current[1, span], new_weights, spare[1, span])
            require(is_finite, "a weight is not finite")
            connection.sendall(new_weights)
        current, spare = spare, current


def _accept_clients(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as connection:
            _serve_model(connection)


def serve(config: ProcessConfig) -> None:
    listener = socket.create_server((config.server_ip, _PORT))
    threading.Thread(target=_accept_clients, args=[listener], daemon=True).start()


def connect(config: ProcessConfig) -> ProcessConfig:
    return config


class Step(StepRunner):
    def open(self) -> None:
        self.gradients = self.job.create_gradients()
        self.weights = np.concatenate(self.job.create_parameters(), axis=None)
        self.socket = socket.create_connection((self.connection.server_ip, _PORT))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendmsg([np.array([len(self.weights)], np.int64), self.weights])
        self.sender = ThreadPoolExecutor(1)

    def _send_gradients(self) -> None:
        for start in range(0, len(self.gradients), _IOV_MAX):
            self.socket.sendmsg(self.gradients[start : start + _IOV_MAX])

    def step(self) -> None:
        if self.weights.nbytes > _MAX_INLINE_BYTES:
            self.sender.submit(self._send_gradients)
        else:
            self._send_gradients()
        require(_receive_array(self.socket, self.weights), "the connection closed before the reply was complete")

    def get_parameters(self) -> Any:
        parts = np.split(self.weights, self.job.offsets[1:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.job.shapes, strict=True)]

    def close(self) -> None:
        self.socket.close()
