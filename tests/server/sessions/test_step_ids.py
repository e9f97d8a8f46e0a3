"""A step ID in the deduplication window is applied once, whatever the request's other fields are."""

import tracemalloc

import numpy as np
import pytest

import optstep
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.sessions.deduplication import MAX_WINDOW, DeduplicationTable, Guard, hash_step_id
from tests.support import wire
from tests.support.polling import wait_until
from tests.support.worker_group import UNIT_SGD, run_in_thread

ONE = [{"values": [1]}]


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "stopped"])
@pytest.mark.parametrize("aggregation", [None, optstep.Async(), optstep.Sync(1), optstep.Buffered(1)], ids=repr)
def test_change_with_another_seen_version_applies_once(dedicated_server, aggregation, killed):
    session = dedicated_server.client.create_session("a", 0.0, UNIT_SGD, aggregation=aggregation)
    groups = [{"names": ["0"], "rule": {"sgd": {"lr": 2}}}]
    changes = [
        ("Assign", pb.AssignRequest(parameters=[{"values": [10]}])),
        ("Step", pb.StepRequest(gradients=ONE, worker={"name": "w"})),
        ("Assign", pb.AssignRequest(groups=groups)),
        ("Step", pb.StepRequest(gradients=ONE, worker={"name": "w"})),
    ]

    def send_change(index, seen_version):
        method, request = changes[index]
        request.session_id, request.guard.step_id, request.guard.seen_version = "a", f"id-{index}", seen_version
        outcome = getattr(dedicated_server.stub, method)(request, wait_for_ready=True).outcome
        return outcome.repeated, outcome.step_version

    for count in range(1, len(changes) + 1):
        assert send_change(count - 1, count - 1) == (False, count)
        for _ in range(2):
            for index in range(count):
                assert {send_change(index, seen) for seen in range(count + 1)} == {(True, index + 1)}
            dedicated_server.restart(killed=killed)
    assert (dedicated_server.client.session("a").pull(), session.info().version) == ({"0": 7}, 4)


def test_momentum_step_with_another_seen_version_applies_once(stub, session_id):
    request = pb.MomentumStepRequest(session_id=session_id, parameters=ONE, gradients=ONE, create_if_missing=True)
    request.guard.step_id = "id"
    for seen_version in (0, 0, 1):
        request.guard.seen_version = seen_version
        reply = stub.MomentumStep(request)
        assert (reply.velocities[0].values, reply.outcome.version) == ([0.01], 1)


def test_sync_push_retried_under_another_worker_name_counts_once(client, stub, session_id):
    session = client.create_session(session_id, 0.0, UNIT_SGD, aggregation=optstep.Sync(2, quorum=1, grace=1))

    def send_push(name, gradient):
        fields = {"gradients": [{"values": [gradient]}], "guard": {"step_id": "id"}, "worker": {"name": name}}
        return stub.Step(pb.StepRequest(session_id=session_id, **fields))

    first = run_in_thread(send_push, "a", 1)
    wait_until(lambda: first.done() or session.info().round_pushes)
    retry = send_push("b", 3)
    assert (retry.outcome.repeated, retry.parameters[0].values) == (True, [-1])


def test_deduplication_table_after_trims_and_restores_matches_a_dict():
    table, expected = DeduplicationTable(), {}
    for version in range(1, 3000):
        digests = [hash_step_id(f"{version}-{index}") for index in range(version % 4)]
        table.record(digests, version)
        expected |= dict.fromkeys(digests, version)
        table.trim(1000 if version < 2000 else 50, version)
        if version % 700 == 0:
            table.restore(table.dump())
        if version % 97 == 0:
            found = {key: table.find_committed_version(Guard(key, seen_version=version), version) for key in expected}
            assert all(
                found[key] == committed_version
                for key, committed_version in expected.items()
                if committed_version > table.max_evicted_version
            )
            assert all(
                found[key] is None
                for key, committed_version in expected.items()
                if committed_version < table.max_evicted_version
            )
    assert table.max_evicted_version > 2900


@pytest.mark.slow
def test_deduplication_table_at_full_window_has_bounded_memory_and_constant_lookups():
    class CountingBytes(bytearray):
        comparison_count = 0

        def startswith(self, *args):
            self.comparison_count += 1
            return super().startswith(*args)

    tracemalloc.start()
    table = DeduplicationTable()
    for version in range(1, 2 * MAX_WINDOW):
        table.record([hash_step_id(str(version))], version)
        table.trim(MAX_WINDOW, version)
    used_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used_bytes < 64 * MAX_WINDOW
    table._digests = digests = CountingBytes(table._digests)
    assert not any(
        table.find_committed_version(Guard(hash_step_id(f"new-{index}"), seen_version=version), version)
        for index in range(1000)
    )
    assert 0 < digests.comparison_count < 1500


def test_idle_session_when_the_shared_window_shrinks_is_trimmed(serve, tmp_path):
    dedicated_server = serve(tmp_path, context_overrides={"max_total_step_ids": 600})
    idle = dedicated_server.client.create_session("idle", 0.0, UNIT_SGD, durable=False)
    for _ in range(600):
        idle.push(1.0)
    dedicated_server.client.create_session("other", 0.0, UNIT_SGD)
    assert len(dedicated_server.registry.sessions["idle"].state.deduplication_table.dump()) == 300


def test_retry_after_regrouping_that_invalidates_the_push_is_deduplicated(client, stub, session_id):
    session = client.create_session(session_id, {"w": np.ones((2, 1))}, optstep.SGD(1))
    gradients, rows = [wire.encode_tensor("w", np.ones((1, 1)))], [wire.encode_tensor("w", np.array([0]))]
    request = pb.StepRequest(session_id=session_id, gradients=gradients, rows=rows, guard={"step_id": "first"})
    stub.Step(request)
    session.assign({}, groups=optstep.AdamW())
    outcome = stub.Step(request).outcome
    assert (outcome.repeated, outcome.step_version, outcome.version) == (True, 1, 2)
