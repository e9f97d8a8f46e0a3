"""Write a data directory in the current format, with the values that it holds, for every later version to open.

    python -m tests.server.storage.make_fixture

Run it once for each new format. It never replaces an existing fixture.
"""

import json
import shutil
import tempfile
from pathlib import Path

import grpc

import optstep
from optstep.files import archive
from optstep.model_spec import ModelSpec
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from tests.support.model_files import set_model_spec
from tests.support.oracle import RULES, serialize_session
from tests.support.sample_sessions import create_sample_session, step_sample_session
from tests.support.servers import ServerProcess

FIXTURES = Path(__file__).with_name("fixtures")
# Steps whose IDs must still be known: the first from a snapshot, the second from a journal.
RETRY_REQUESTS = [
    pb.StepRequest(session_id="small", gradients=[{"values": [1]}], guard={"step_id": step_id})
    for step_id in ("before the snapshot", "after the snapshot")
]


def get_contents(session):
    info = session.info()
    tensors = {
        name: [dtype, list(shape), data.hex()] for name, (dtype, shape, data) in serialize_session(session).items()
    }
    return {"incarnation": info.incarnation, "version": info.version, "round_pushes": info.round_pushes, **tensors}


def get_history(session):
    """Return what format 2 added to a session."""
    info = session.info()
    return {
        "steps": info.steps,
        "tensor_versions": list(info.tensor_versions),
        "restored_version": info.restored_version,
        "restored_checkpoint_id": info.restored_checkpoint_id,
        "model_spec": info.settings.model_spec,
    }


def fill_buffer(client):
    """Make the push that closes the open round, and return the weights after its step."""
    session = client.session("buffered")
    session.push({"scalar": 1.0}, follow_round=True)
    return {name: values.ravel().tolist() for name, values in session.pull(list(RULES)).items()}


def create_sessions(server, client, stub):
    """Each session gets a snapshot with steps in it, then a journal. Together they have every kind of record."""
    direct = create_sample_session(client, "direct")
    buffered = create_sample_session(client, "buffered", aggregation=optstep.Buffered(3), worker="first")
    rounds = client.create_session("rounds", {"w": [1.0, 2.0]}, optstep.Yogi(), aggregation=optstep.Sync(1), worker="a")
    client.create_session("small", 1.0, optstep.Momentum(0.1))
    restored = client.create_session("restored", {"w": 1.0, "unused": 1.0}, optstep.SGD(0.1))
    set_model_spec(stub, restored, ModelSpec(unused=("unused",)))
    set_model_spec(stub, direct, ModelSpec(local=("adjacency",)))
    # The snapshot holds this restore, and the journal one of "rounds".
    weights = [{"name": "w", "values": [2]}]
    stub.Assign(pb.AssignRequest(session_id="restored", parameters=weights, restore=True, checkpoint_id="a", steps=100))
    restored.pull()
    for half in range(2):
        restored.push({"w": 1.0})
        step_sample_session(direct, *range(4 * half, 4 * half + 4))
        step_sample_session(buffered, *range(4 * half, 4 * half + 4))
        rounds.push({"w": [0.5, -0.5]})
        client.momentum_step(1.0, 1.0, lr=0.1, session_id="velocity")
        stub.Step(RETRY_REQUESTS[half], wait_for_ready=True)
        if not half:
            server.stop()
            server.start()
    direct.assign({"scalar": 2.5}, {"step": {"scalar": 40}}, steps=50)
    weights = [{"name": "w", "values": [3, 4]}]
    stub.Assign(pb.AssignRequest(session_id="rounds", parameters=weights, restore=True, checkpoint_id="b", steps=1))
    client.session("buffered", worker="second").leave()


def main():
    target = FIXTURES / f"format-{archive.FORMAT}"
    target.mkdir(parents=True)
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(data_dir=directory) as server,
        server.connect() as client,
    ):
        with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
            create_sessions(server, client, OptimizerServiceStub(channel))
        expected = {info.session_id: get_contents(client.session(info.session_id)) for info in client.list_sessions()}
        histories = {session_id: get_history(client.session(session_id)) for session_id in expected}
        (target / "history.json").write_text(json.dumps(histories) + "\n")
        client.session("direct").export(target / "export.safetensors")
        shutil.copytree(Path(directory, "sessions"), target / "sessions")
        (target / "filled.json").write_text(json.dumps(fill_buffer(client)) + "\n")
    (target / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
