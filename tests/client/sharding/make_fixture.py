"""Writes two servers' data directories with sharded sessions. Run it with optstep 0.1.0 on PYTHONPATH.

python make_fixture.py fixtures/format-1.tar.xz
"""

import contextlib
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import grpc
import numpy as np

import optstep
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub

ONES = np.ones(70_000, np.float32)


def start_server(stack, data_dir):
    command = [sys.executable, "-m", "optstep_server", "serve", "--listen=127.0.0.1:0", f"--data-dir={data_dir}"]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(process.kill)  # This leaves the changes in the journals.
    return process.stdout.readline().partition("listening on ")[2].split()[0]


def write_sessions(addresses):
    with optstep.connect(addresses) as client:
        for session_id, aggregation in (("plain", None), ("sync", optstep.Sync(1)), ("partial", None)):
            parameters, rule = {"w": 0 * ONES, "b": 0.0}, optstep.Momentum(1, momentum=0.5)
            session = client.create_session(session_id, parameters, rule, aggregation=aggregation)
            for _ in range(2):
                session.step({"w": ONES, "b": 1.0})
        client.create_session("unsharded", 7.0, optstep.SGD(1))
    with grpc.insecure_channel(addresses[0], [("grpc.enable_http_proxy", 0)]) as channel:
        OptimizerServiceStub(channel).Step(pb.StepRequest(session_id="partial", guard={"step_id": "one shard only"}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        with contextlib.ExitStack() as servers:
            write_sessions([start_server(servers, Path(directory, f"server-{index}")) for index in range(2)])
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            archive.add(directory, ".")
