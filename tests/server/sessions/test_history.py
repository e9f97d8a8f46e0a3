"""The server's step count, and the pushes that an assignment supersedes."""

import numpy as np
import pytest

import optstep
from optstep import Async, Buffered, Rows, Sync
from optstep.v1 import optimizer_pb2 as pb
from tests.support import wire
from tests.support.worker_group import UNIT_SGD, WorkerGroup

NON_BLOCKING = [None, Async(), Buffered(1, staleness_exponent=0)]
every_mode = pytest.mark.parametrize("aggregation", [*NON_BLOCKING, Sync(1)], ids=repr)
non_blocking_modes = pytest.mark.parametrize("aggregation", NON_BLOCKING, ids=repr)
every_restart = pytest.mark.parametrize("restart", ["none", "killed", "stopped"])


def restart_server(server, restart):
    if restart != "none":
        server.restart(killed=restart == "killed")


def create_handles(client, session_id, aggregation, rule=UNIT_SGD):
    worker = client.create_session(session_id, {"a": 0.0, "b": 0.0}, rule, aggregation=aggregation)
    return worker, client.session(session_id)


@every_mode
@every_restart
def test_steps_after_each_kind_of_change_is_the_same_for_every_handle(dedicated_server, aggregation, restart):
    session, observer = create_handles(dedicated_server.client, "run", aggregation)
    changes = [
        (lambda: session.step({"a": 1.0}), 1),
        (lambda: session.push({"b": 1.0}), 2),
        (lambda: session.assign({"a": 5.0}), 2),
        (lambda: session.assign(None, {"step": {"a": 7}}), 7),
        (lambda: session.assign(None, {"step": {"a": 0}}), 1),
        (lambda: session.assign(None, {"step": {"a": 9}}, steps=4), 4),
        (lambda: session.assign(None, groups=optstep.Adam()), 4),
        (lambda: session.step({"a": 1.0}), 5),
    ]
    for version, (change, steps) in enumerate(changes, 1):
        change()
        restart_server(dedicated_server, restart)
        observer.pull()
        assert session.steps == observer.steps == dedicated_server.client.session("run").steps == steps
        assert observer.version == version


def test_steps_after_a_round_of_abstentions_is_unchanged(client, session_id):
    a, b = group = WorkerGroup(client, session_id, Sync(2))
    group.run_round([1.0, None])
    group.run_round([None, None])
    assert (a.steps, b.steps, a.version) == (1, 1, 2)


@every_mode
@every_restart
def test_push_computed_before_its_tensor_was_assigned_is_not_counted(dedicated_server, aggregation, restart):
    worker, other = create_handles(dedicated_server.client, "run", aggregation)
    other.assign({"a": 10.0})
    restart_server(dedicated_server, restart)
    assert (worker.step({"a": 1.0, "b": 1.0}), worker.counted, worker.steps) == ({"a": 10, "b": 0}, False, 0)
    assert (worker.step({"a": 1.0, "b": 1.0}), worker.counted, worker.steps) == ({"a": 9, "b": -1}, True, 1)


@non_blocking_modes
@every_restart
def test_push_after_assignments_to_other_tensors_and_state_is_counted(dedicated_server, aggregation, restart):
    worker, other = create_handles(dedicated_server.client, "run", aggregation, optstep.Momentum(1, momentum=0.5))
    other.assign({"a": 10.0})
    other.assign(None, {"velocity": {"b": 4.0}})
    restart_server(dedicated_server, restart)
    assert (worker.step({"b": 1.0}), worker.counted) == ({"b": -3}, True)


@non_blocking_modes
@pytest.mark.parametrize("refresh", ["own assignment", "pull"])
def test_push_with_a_refreshed_assigned_tensor_and_an_older_one_is_counted(client, session_id, aggregation, refresh):
    worker, other = create_handles(client, session_id, aggregation)
    other.step({"b": 1.0})
    if refresh == "pull":
        other.assign({"a": 10.0})
        worker.pull(["a"])
    else:
        worker.assign({"a": 10.0})
    assert (worker.step({"a": 1.0, "b": 1.0}), worker.counted) == ({"a": 9, "b": -2}, True)


@every_restart
def test_buffer_after_an_assignment_keeps_only_the_sums_of_other_tensors(dedicated_server, restart):
    worker, other = create_handles(dedicated_server.client, "run", Buffered(2, staleness_exponent=0))
    worker.push({"a": 100.0, "b": 2.0})
    other.assign({"a": 10.0})
    restart_server(dedicated_server, restart)
    assert other.step({"a": 2.0, "b": 4.0}) == {"a": 9, "b": -3}


@pytest.mark.parametrize("aggregation", [None, Async()], ids=repr)
@pytest.mark.parametrize("assigned_during_upload", [False, True])
@pytest.mark.parametrize(("name", "expected"), [("w", 5), ("other", -1)])
def test_speculative_step_is_superseded_only_by_its_own_tensor(
    client, stub, session_id, aggregation, assigned_during_upload, name, expected
):
    ones = np.ones(200_000)
    session = client.create_session(session_id, {"w": 0 * ones, "other": 0 * ones}, UNIT_SGD, aggregation=aggregation)
    push = pb.StepRequest(
        session_id=session_id, gradients=[wire.encode_tensor("w", ones)], base_version=0, early_reply=True
    )
    with wire.Stream(stub) as stream:
        if not assigned_during_upload:
            session.assign({name: 5 * ones})
        chunks = stream.begin(push, [800_000])
        if assigned_during_upload:
            assert stream.read() is None
            session.assign({name: 5 * ones})
        reply = stream.finish(chunks)
    assert reply.outcome.missed == (name == "w")
    assert (wire.decode_array(reply.parameters[0]) == expected).all() and (session.pull()["w"] == expected).all()


@every_mode
@every_restart
def test_push_after_an_edit_with_keep_pushes_is_counted(dedicated_server, aggregation, restart):
    worker, _ = create_handles(dedicated_server.client, "run", aggregation)
    dedicated_server.stub.Assign(
        pb.AssignRequest(session_id="run", parameters=[{"name": "a", "values": [10]}], keep_pushes=True)
    )
    restart_server(dedicated_server, restart)
    assert (worker.step({"a": 1.0}), worker.counted) == ({"a": 9}, True)


@pytest.mark.parametrize("aggregation", [Sync(2), Buffered(2, staleness_exponent=0)], ids=repr)
def test_open_round_after_an_edit_with_keep_pushes_stays_open(client, stub, session_id, aggregation):
    a, b = group = WorkerGroup(client, session_id, aggregation)
    first = group.start_push(a.push, 1.0) if isinstance(aggregation, Sync) else a.push(1.0)
    stub.Assign(pb.AssignRequest(session_id=session_id, parameters=[{"values": [10]}], keep_pushes=True))
    assert b.step(3.0) == 8
    if first:
        first.result()


@every_mode
def test_base_version_argument_overrides_the_handles_reads(client, session_id, aggregation):
    worker, other = create_handles(client, session_id, aggregation)
    other.assign({"a": 10.0})
    worker.push({"a": 1.0}, base_version=1)
    worker.pull()
    worker.push({"a": 100.0}, base_version=0)
    assert (worker.counted, worker.pull()["a"]) == (False, 9)


@pytest.mark.parametrize(
    "create_aggregation",
    [lambda limit: Async(max_staleness=limit), lambda limit: Buffered(1, max_staleness=limit, staleness_exponent=0)],
    ids=["Async", "Buffered"],
)
class TestMaxStaleness:
    DENSE, ROW = {"dense": 1.0}, {"table": Rows([0], [[1.0]])}

    @pytest.fixture
    def create_worker(self, client, session_id, create_aggregation):
        params = {"dense": 0.0, "other": 0.0, "table": np.zeros((8, 1))}
        return lambda limit: client.create_session(session_id, params, UNIT_SGD, aggregation=create_aggregation(limit))

    @pytest.mark.parametrize("grads", [DENSE, ROW], ids=["dense", "row"])
    @pytest.mark.parametrize(
        "read",
        [
            lambda worker: worker.pull(["other"]),
            lambda worker: worker.pull(rows={"table": [1]}),
            lambda worker: worker.checkpoint(),
            lambda worker: worker.state(),
            lambda worker: worker.info(),
            lambda worker: (worker.pull(["other"]), worker.step({"other": 1.0})),
        ],
        ids=["other tensor", "other row", "checkpoint", "state", "info", "other step"],
    )
    def test_stale_push_after_an_unrelated_read_is_refused(self, client, session_id, create_worker, grads, read):
        worker, other = create_worker(1), client.session(session_id)
        worker.pull(["dense"], rows={"table": [0]})
        for _ in range(3):
            other.step(self.DENSE | self.ROW)
        read(worker)
        with pytest.raises(optstep.Conflict, match="max_staleness"):
            worker.push(grads)
        worker.pull(["dense"], rows={"table": [0]})
        worker.push(grads)

    def test_push_of_pulled_rows_beside_another_worker_is_accepted(self, client, session_id, create_worker):
        workers = create_worker(0), client.session(session_id)
        for row in range(8):
            workers[row % 2].pull(rows={"table": [row, 0]})
            workers[row % 2].push({"table": Rows([row], [[1.0]])})
        assert (workers[0].pull()["table"] == -1).all()

    def test_push_of_prefetched_rows_is_one_version_stale(self, create_worker):
        worker = create_worker(1)
        worker.pull(rows={"table": [0]})
        for row in range(7):
            worker.pull(rows={"table": [row + 1]})
            worker.push({"table": Rows([row], [[1.0]])})
        assert worker.steps == 7

    def test_steps_on_alternating_subsets_by_one_worker_are_accepted(self, create_worker):
        worker = create_worker(0)
        for name in ["dense", "other"] * 3:
            worker.step({name: 1.0})
        assert worker.pull(["dense", "other"]) == {"dense": -3, "other": -3}
