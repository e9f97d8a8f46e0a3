"""Lower bounds from the link and the disk: transfer or write a step's bytes with no processing."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness.oracle import require
from benchmarks.harness.step_runner import ProcessConfig, StepRunner
from benchmarks.harness.workloads import Job

_PORT = 7007


def _build_payload(job: Job) -> bytes:
    return np.concatenate([grad.reshape(-1) for grad in job.create_gradients()]).tobytes()


def _serve_echo(listener: socket.socket) -> None:
    buffer = memoryview(bytearray(2**20))
    while True:
        with listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while size := connection.recv_into(buffer):
                connection.sendall(buffer[:size])


def serve(config: ProcessConfig) -> None:
    threading.Thread(target=_serve_echo, args=[socket.create_server((config.server_ip, _PORT))], daemon=True).start()


def connect(config: ProcessConfig) -> ProcessConfig:
    return config


class Echo(StepRunner):
    """A full-duplex echo on one TCP connection."""

    def open(self) -> None:
        self.sent = _build_payload(self.job)
        self.received = bytearray(len(self.sent))
        self.socket = socket.create_connection((self.connection.server_ip, _PORT))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sender = ThreadPoolExecutor(1)

    def step(self) -> None:
        send_future = self.sender.submit(self.socket.sendall, self.sent)
        remaining = memoryview(self.received)
        while remaining:
            size = self.socket.recv_into(remaining, 0, socket.MSG_WAITALL)
            require(size, "the connection closed before the echo was complete")
            remaining = remaining[size:]
        send_future.result()

    def verify(self) -> None:
        require(self.received == self.sent, "the echo differs from what was sent")

    def close(self) -> None:
        self.socket.close()


class Append(StepRunner):
    """Append to a file, and sync it."""

    def open(self) -> None:
        self.payload = _build_payload(self.job)
        self.path = self.connection.directory / self.job.name
        self.file = self.path.open("ab", buffering=0)

    def step(self) -> None:
        self.file.write(self.payload)
        os.fdatasync(self.file.fileno())

    def verify(self) -> None:
        require(
            self.path.stat().st_size == self.step_count * len(self.payload),
            "the file size differs from the bytes written",
        )

    def close(self) -> None:
        self.file.close()
        self.path.unlink()
