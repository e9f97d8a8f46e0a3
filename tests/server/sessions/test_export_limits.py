"""A call that would leave a session unable to be snapshotted, exported or imported is refused."""

import grpc
import numpy as np
import pytest

import optstep
from optstep import SGD, Adam, Buffered, Rows
from optstep.files import archive
from optstep.protocol import status
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.sessions import export_limits, membership
from tests.support.oracle import serialize_session

ONE = [{"name": "w", "values": [1]}]


def assert_round_trip(server, session_id, directory):
    session = server.client.session(session_id)
    server.restart(killed=False)
    session.export(directory / "export")
    assert serialize_session(server.client.import_session("imported", directory / "export")) == serialize_session(
        session
    )
    server.client.delete_session("imported")


def get_rejection_error(method, request):
    with pytest.raises(grpc.RpcError) as failure:
        method(request, wait_for_ready=True)
    error = status.from_status(failure.value, sent=True)
    assert not error.may_have_applied
    return error


@pytest.mark.parametrize("kind", ["durable", "not durable", "velocity", "regroup"])
@pytest.mark.slow
def test_session_whose_header_would_exceed_100_mb_is_refused(dedicated_server, kind):
    params = {f"{index:05d}" + "é" * 1000: np.zeros(1, np.float32) for index in range(3500)}
    existing = dedicated_server.client.create_session("existing", {"w": 1.0}, SGD())
    with pytest.raises(optstep.ResourceExhausted, match="safetensors header") as failure:
        if kind == "velocity":
            dedicated_server.client.momentum_step(params, params, session_id="a")
        elif kind == "regroup":
            existing.assign({"w": 1.0, **params}, groups=Adam())
        else:
            dedicated_server.client.create_session("a", params, Adam(), durable=kind == "durable")
    assert (failure.value.reason, failure.value.may_have_applied) == ("HEADER_TOO_LARGE", False)
    assert [(info.session_id, info.version) for info in dedicated_server.client.list_sessions()] == [("existing", 0)]


@pytest.mark.parametrize("field", ["structure", "model_spec"])
@pytest.mark.slow
def test_setting_whose_escaped_text_exceeds_the_header_is_refused(dedicated_server, field):
    text, groups = "\x01" * 15_000_000, [{"names": ["w"], "rule": {"sgd": {}}}]
    create = pb.CreateSessionRequest(session_id="a", parameters=ONE, settings={"groups": groups, field: text})
    assert get_rejection_error(dedicated_server.stub.CreateSession, create).reason == "HEADER_TOO_LARGE"
    dedicated_server.client.create_session("a", {"w": 1.0}, SGD())
    assign = pb.AssignRequest(session_id="a", groups=groups, **{field: text})
    assert get_rejection_error(dedicated_server.stub.Assign, assign).reason == "HEADER_TOO_LARGE"


@pytest.mark.slow
def test_session_whose_import_request_would_exceed_64_mib_is_refused(dedicated_server):
    parameters = [{"name": f"{index:01000d}", "values": [1]} for index in range(2000)]
    settings = {"model_spec": "x" * 58_000_000}
    create = pb.CreateSessionRequest(session_id="a", parameters=parameters, rule={"adam": {}}, settings=settings)
    assert "import request" in str(get_rejection_error(dedicated_server.stub.CreateSession, create))


@pytest.mark.parametrize("character", ["x", '"', "\U0001f600"])
@pytest.mark.slow
def test_largest_accepted_buffered_session_fits_its_header(dedicated_server, monkeypatch, tmp_path, character):
    monkeypatch.setattr(archive, "MAX_HEADER_BYTES", limit := 1_000_000)
    monkeypatch.setattr(export_limits, "_RESERVED_BYTES", 4096)
    for module in (membership, export_limits):
        monkeypatch.setattr(module, "MAX_MEMBERSHIP_BYTES", 100_000)
    count, step, params = 0, 512, {}
    while step:
        candidate = {f"{index}{character * 200}": np.ones((2, 1), np.float16) for index in range(count + step)}
        try:
            dedicated_server.client.create_session(
                "probe", candidate, Adam(), aggregation=Buffered(9), durable=False
            ).delete()
            count, params = count + step, candidate
        except optstep.ResourceExhausted:
            step //= 2
    session = dedicated_server.client.create_session("a", params, Adam(), aggregation=Buffered(9))
    session.push(params, weight=1 / 3)
    session.push({name: Rows([1], [[1.0]]) for name in params})
    for index in range(20):
        dedicated_server.client.session("a", worker=f"{index}" + "é" * 1000)
    assert_round_trip(dedicated_server, "a", tmp_path)
    (snapshot,) = dedicated_server.get_session_directory("a").glob("snapshot-*")
    assert limit / 2 < int.from_bytes(snapshot.read_bytes()[:8], "little") <= limit


def build_join(index):
    text = f"{index:04d}" + "\U0001f600" * 1000
    return pb.JoinSessionRequest(session_id="a", worker={"name": text, "token": text})


def test_membership_past_its_size_limit_evicts_the_oldest_workers(dedicated_server, tmp_path):
    dedicated_server.client.create_session("a", 1.0, SGD(), aggregation=optstep.Async())
    for index in range(200):
        dedicated_server.stub.JoinSession(build_join(index))
    assert_round_trip(dedicated_server, "a", tmp_path)
    (snapshot,) = dedicated_server.get_session_directory("a").glob("snapshot-*")
    assert 4_000_000 < snapshot.stat().st_size < 4 * 2**20 + 4096


def test_sync_worker_past_the_membership_size_limit_is_refused(dedicated_server):
    dedicated_server.client.create_session("a", 1.0, SGD(), aggregation=optstep.Sync(1000))
    for index in range(149):  # Each takes 28,024 bytes.
        dedicated_server.stub.JoinSession(build_join(index))
    dedicated_server.restart(killed=False)
    assert "worker names" in str(get_rejection_error(dedicated_server.stub.JoinSession, build_join(149)))
    dedicated_server.stub.JoinSession(build_join(0))


@pytest.mark.parametrize("aggregation", [None, optstep.Sync(1), Buffered(1)], ids=repr)
@pytest.mark.parametrize("counter", ["session", "dense", "sparse"])
def test_step_past_the_highest_step_count_is_refused(dedicated_server, tmp_path, aggregation, counter):
    session = dedicated_server.client.create_session("a", np.zeros((2, 1)), SGD(1), aggregation=aggregation)
    gradient = Rows([0], [[1.0]]) if counter == "sparse" else np.ones((2, 1))
    if counter == "session":
        session.assign(None, steps=2**53 - 1)
    else:
        session.assign(None, {"step": 2**53 - 1}, steps=0)
    session.push(gradient)
    with pytest.raises(optstep.InvalidArgument, match=str(2**53)):
        session.push(gradient)
    assert_round_trip(dedicated_server, "a", tmp_path)


def test_regroup_that_would_optimize_an_infinite_tensor_is_refused(client, session_id):
    session = client.create_session(session_id, {"mask": [0, -np.inf]}, [optstep.Group(None, None)])
    with pytest.raises(optstep.InvalidArgument, match='"mask" holds infinity'):
        session.assign({}, groups=SGD())
    session.assign({"mask": [0.0, 1.0]}, groups=SGD())
    assert session.version == 1


def test_initial_state_beyond_its_dtype_is_refused(client, session_id):
    with pytest.raises(optstep.InvalidArgument, match="initial_accumulator_value"):
        client.create_session(
            session_id, optstep.Normal((2,)), optstep.Adagrad(initial_accumulator_value=1e300), durable=False
        )


def test_session_that_would_leave_no_memory_for_an_export_is_refused(serve, tmp_path):
    client = serve(None, max_memory=24_000_000, transfer_budget=1_000_000).client
    with pytest.raises(optstep.ResourceExhausted, match=r"--transfer-budget.*--max-memory"):
        client.create_session("a", optstep.Normal((2_500_000,)), SGD())
    session = client.create_session("a", optstep.Normal((2_000_000,)), SGD())
    with pytest.raises(optstep.ResourceExhausted, match="largest export"):
        client.create_session("b", optstep.Normal((200_000,)), SGD())
    expected = serialize_session(session)
    session.export(tmp_path / "export")
    session.delete()
    assert serialize_session(client.import_session("a", tmp_path / "export")) == expected


def test_create_session_with_a_refused_worker_leaves_no_session(dedicated_server):
    settings = {"aggregation": {"asynchronous": {}}}
    create = pb.CreateSessionRequest(session_id="a", parameters=ONE, rule={"sgd": {}}, settings=settings)
    create.worker.name, create.worker.token = "x" * 2000, "token"
    assert get_rejection_error(dedicated_server.stub.CreateSession, create).reason == "MAX_NAME_LENGTH"
    assert not dedicated_server.client.list_sessions()
    create.worker.name = "x"
    dedicated_server.stub.CreateSession(create)
    dedicated_server.restart()
    push = pb.StepRequest(session_id="a", gradients=ONE, worker={"name": "x", "token": "other"})
    assert get_rejection_error(dedicated_server.stub.Step, push).reason == "WORKER_REPLACED"


def test_python_create_session_with_a_refused_worker_leaves_no_session(dedicated_server):
    with pytest.raises(optstep.ResourceExhausted, match="--max-name-length"):
        dedicated_server.client.create_session("a", 1.0, SGD(), aggregation=optstep.Sync(2), worker="x" * 2000)
    assert not dedicated_server.client.list_sessions()


def test_explicit_durable_on_a_scratch_server_is_refused(serve):
    client = serve(None).client
    with pytest.raises(optstep.InvalidArgument, match="--scratch") as failure:
        client.create_session("a", 1.0, SGD(), durable=True)
    assert (failure.value.reason, client.list_sessions()) == ("NOT_DURABLE", [])
    assert not client.create_session("a", 1.0, SGD()).durable
