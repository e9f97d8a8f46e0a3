"""What a durable session keeps across a restart, and how it expires."""

import shutil
import time
from dataclasses import replace

import numpy as np
import pytest

import optstep
from optstep.v1 import optimizer_pb2 as pb
from tests.support.oracle import serialize_session
from tests.support.polling import wait_until
from tests.support.sample_sessions import create_sample_session, step_sample_session

for_kill_and_clean_stop = pytest.mark.parametrize("killed", [True, False], ids=["killed", "stopped"])


@for_kill_and_clean_stop
@pytest.mark.parametrize("aggregation", [None, optstep.Async(), optstep.Buffered(3), optstep.Sync(1)], ids=repr)
def test_session_after_restart_continues_bit_for_bit(dedicated_server, aggregation, killed):
    restarted = create_sample_session(dedicated_server.client, "kept", aggregation=aggregation)
    step_sample_session(restarted, *range(8))
    before = (
        serialize_session(restarted),
        replace(restarted.info(), active_workers=()),
    )  # A restart ends the workers' streams.
    dedicated_server.restart(killed=killed)
    assert (serialize_session(restarted), restarted.info()) == before
    step_sample_session(restarted, *range(8, 12))
    reference = create_sample_session(dedicated_server.client, "unbroken", aggregation=aggregation)
    step_sample_session(reference, *range(12))
    assert serialize_session(restarted) == serialize_session(reference)


@for_kill_and_clean_stop
def test_retry_after_restart_is_deduplicated(dedicated_server, killed):
    create = pb.CreateSessionRequest(session_id="a", parameters=[{"values": [0]}], rule={"sgd": {"lr": 1}}, step_id="c")
    step = pb.StepRequest(session_id="a", gradients=[{"values": [-1]}], guard={"step_id": "s"})
    assign = pb.AssignRequest(session_id="a", parameters=[{"values": [5]}], guard={"step_id": "a"})
    for _ in range(2):
        assert dedicated_server.stub.CreateSession(create, wait_for_ready=True).created
        assert dedicated_server.stub.Assign(assign).outcome.step_version == 1
        assert dedicated_server.stub.Step(step).outcome.step_version == 2
        dedicated_server.restart(killed=killed)
        assert dedicated_server.client.session("a").pull() == {"0": 6}


@for_kill_and_clean_stop
def test_kept_velocity_after_restart_is_restored(dedicated_server, killed):
    weight = 1.0
    for _ in range(3):
        dedicated_server.restart(killed=killed)
        weight, _ = dedicated_server.client.momentum_step(weight, 1.0, lr=0.1, session_id="a")
    assert weight == pytest.approx(0.439)


def test_journal_after_clean_stop_is_empty(dedicated_server):
    step_sample_session(create_sample_session(dedicated_server.client, "a"), 1, 2)
    assert dedicated_server.get_journal_bytes("a")
    dedicated_server.stop()
    assert not dedicated_server.get_journal_bytes("a")


def test_disk_usage_after_many_steps_is_bounded_by_session_size(dedicated_server):
    session, gradient = dedicated_server.client.create_session("a", np.zeros(50_000), optstep.SGD(1)), -np.ones(50_000)
    for _ in range(60):
        session.push(gradient)
    dedicated_server.restart()
    # A snapshot, a journal of four times its size, and the record that takes it past that.
    assert sum(map(len, dedicated_server.files("a").values())) < 6.1 * gradient.nbytes
    assert (session.pull() == 60).all()


def test_non_durable_session_after_restart_is_not_found(dedicated_server, serve):
    session = dedicated_server.client.create_session("a", 0.0, optstep.SGD(), durable=False)
    assert not session.durable and not dedicated_server.get_session_directory("a").exists()
    assert not serve(None).client.create_session("a", 0.0, optstep.SGD()).durable
    dedicated_server.restart(killed=False)
    with pytest.raises(optstep.NotFound):
        session.step(1.0)


def test_ttl_across_restart_excludes_downtime(dedicated_server, monkeypatch):
    dedicated_server.client.create_session("a", 0.0, optstep.SGD(1), ttl=3600)
    with dedicated_server.stopped():
        for clock in (time.monotonic, time.time):
            monkeypatch.setattr(time, clock.__name__, lambda clock=clock: clock() + 7200)
        dedicated_server.context_overrides = {"clock": time.monotonic}
    assert dedicated_server.client.session("a").step(-1.0) == 1


def test_session_idle_for_its_ttl_frees_files_and_memory(dedicated_server):
    session = dedicated_server.client.create_session("a", 0.0, optstep.SGD(), ttl=0.3)
    dedicated_server.restart()
    wait_until(lambda: not dedicated_server.client.list_sessions())
    with pytest.raises(optstep.NotFound):
        session.pull()
    assert not dedicated_server.get_session_directory("a").exists()
    assert dedicated_server.registry.context.memory.used == 0


@pytest.mark.parametrize(("idle_seconds", "expected_ids"), [(3000, ["a"]), (3601, [])])
def test_expiry_with_injected_clock_deletes_only_after_the_ttl(serve, idle_seconds, expected_ids):
    clock_offset = 0
    server = serve(None, context_overrides={"clock": lambda: time.monotonic() + clock_offset})
    server.client.create_session("a", 0.0, optstep.SGD(), ttl=3600)
    clock_offset = idle_seconds
    server.run(server.registry.delete_if_idle(server.registry.sessions["a"]))
    assert [info.session_id for info in server.client.list_sessions()] == expected_ids


def test_session_used_as_its_timer_fires_does_not_expire(dedicated_server):
    session = dedicated_server.client.create_session("a", 0.0, optstep.SGD(1), ttl=3600)
    session.push(-1.0)
    dedicated_server.run(dedicated_server.registry.delete_if_idle(dedicated_server.registry.sessions["a"]))
    assert session.pull() == 1


def test_call_on_session_below_seen_version_raises_data_loss(dedicated_server, tmp_path):
    session = dedicated_server.client.create_session("a", 0.0, optstep.SGD(1))
    dedicated_server.client.momentum_step(1.0, 1.0, session_id="velocity")
    shutil.copytree(dedicated_server.data_dir, tmp_path / "backup")
    session.push(-1.0)
    dedicated_server.client.momentum_step(1.0, 1.0, session_id="velocity")
    with dedicated_server.stopped():
        dedicated_server.data_dir = tmp_path / "backup"
    calls = [session.pull, session.info, lambda: session.step(1.0), lambda: session.assign(1.0)]
    for call in [*calls, lambda: dedicated_server.client.momentum_step(1.0, 1.0, session_id="velocity")]:
        with pytest.raises(optstep.DataLoss, match="below the client's seen_version") as failure:
            call()
        assert failure.value.reason == "VERSION_REGRESSED"
    assert dedicated_server.client.session("a").pull() == 0


@for_kill_and_clean_stop
def test_handle_from_before_a_restored_backup_raises_data_loss_at_any_later_version(dedicated_server, tmp_path, killed):
    def run_steps(session, gradient):
        for _ in range(5):
            session.push(gradient)

    client = dedicated_server.client
    run_steps(lost_handle := client.create_session("a", 0.0, optstep.SGD(1)), -1.0)
    client.momentum_step(1.0, 1.0, session_id="velocity")
    earlier_handle = client.session("a")
    shutil.copytree(dedicated_server.data_dir, tmp_path / "backup")
    run_steps(lost_handle, -1.0)
    client.momentum_step(1.0, 1.0, session_id="velocity")
    with dedicated_server.stopped():
        dedicated_server.data_dir = tmp_path / "backup"
    run_steps(new_handle := client.session("a"), 100.0)
    with optstep.connect(dedicated_server.address) as other_client:
        other_client.session("velocity").assign(None)
    dedicated_server.restart(killed=killed)
    for call in (
        lambda: lost_handle.step(-1.0, expected_version=10),
        lost_handle.pull,
        lambda: client.momentum_step(1.0, 1.0, session_id="velocity"),
    ):
        with pytest.raises(optstep.DataLoss, match="not in the history") as failure:
            call()
        assert (failure.value.reason, failure.value.may_have_applied) == ("VERSION_REGRESSED", False)
    assert (earlier_handle.pull(), new_handle.step(-1.0, expected_version=10)) == (-495, -494)
    client.session("velocity")  # This accepts the restored velocity, which is that of the first step.
    assert client.momentum_step(1.0, 1.0, session_id="velocity")[1] == pytest.approx(0.9 * 0.01 + 0.01)
    client.session("velocity")
    with optstep.connect(dedicated_server.address) as other_client:
        other_client.delete_session("velocity")
    with pytest.raises(optstep.NotFound):  # Opening the session has not made the client forget it.
        client.momentum_step(1.0, 1.0, session_id="velocity")


def test_idle_handle_after_many_restarts_and_a_regrouping_stays_valid(dedicated_server):
    handles = [dedicated_server.client.create_session("a", 0.0, optstep.SGD(1))]
    for index in range(4):
        dedicated_server.restart(killed=index % 2)
        handles.append(dedicated_server.client.session("a"))
        handles[-1].push(-1.0)
    dedicated_server.client.session("a").assign(None, groups=optstep.Adam())
    dedicated_server.restart()
    assert [handle.pull() for handle in handles] == [4] * 5


def test_recovery_with_lower_limits_loads_every_session(dedicated_server):
    for name in ("first", "second"):
        dedicated_server.client.create_session(name, np.zeros(1000), optstep.SGD(1))
    with dedicated_server.stopped():
        dedicated_server.limits = {"max_sessions": 1, "max_memory": 1000, "max_name_length": 3}
    assert [dedicated_server.client.session(name).step(-np.ones(1000))[0] for name in ("first", "second")] == [1, 1]


@pytest.mark.slow
def test_second_server_on_same_data_directory_fails_to_start(dedicated_server, start_server):
    with pytest.raises(RuntimeError, match=r"status 1:\n.*another server is using the data"):
        start_server(data_dir=dedicated_server.data_dir)


UNSAFE_NAMES = [
    "../../escape",
    "/etc/passwd",
    ".",
    "..",
    "a\0b",
    "a/b\\c",
    "\x1b[31m\n\r",
    "CON",
    "É",
    "é",
    "😀" * 1024,
]


@for_kill_and_clean_stop
def test_session_ids_with_path_syntax_are_never_used_as_paths(dedicated_server, tmp_path, killed):
    names = {name: float(number) for number, name in enumerate([*UNSAFE_NAMES, "optstep", "ledger/"])}
    for session_id in UNSAFE_NAMES:
        dedicated_server.client.create_session(session_id, names, optstep.Momentum(1)).push(dict.fromkeys(names, 1.0))
    dedicated_server.restart(killed=killed)
    assert [info.session_id for info in dedicated_server.client.list_sessions()] == sorted(UNSAFE_NAMES)
    for session_id in UNSAFE_NAMES:
        assert dedicated_server.client.session(session_id).pull() == {name: value - 1 for name, value in names.items()}
        with pytest.raises(optstep.NotFound) as failure:
            dedicated_server.client.session(session_id[:100] + "?")
        assert str(failure.value).isprintable()
    created_paths = {path.relative_to(tmp_path).parts[:3] for path in tmp_path.rglob("*") if path.is_file()}
    assert created_paths == {
        ("data", "lock"),
        *(("data", "sessions", dedicated_server.get_session_directory(session_id).name) for session_id in UNSAFE_NAMES),
    }


@pytest.mark.parametrize("name", ["optstep/velocity/w", "optstep/x", "__metadata__"])
def test_tensor_name_reserved_by_snapshots_is_rejected(dedicated_server, name):
    session = dedicated_server.client.create_session("a", {"w": 1.0}, optstep.Momentum())
    for call in (
        lambda: dedicated_server.client.create_session("b", {name: 1.0}, optstep.SGD()),
        lambda: dedicated_server.client.momentum_step({name: 1.0}, {name: 1.0}, session_id="b"),
        lambda: session.assign({name: 1.0}, groups=optstep.Momentum()),
    ):
        with pytest.raises(optstep.InvalidArgument, match="reserved"):
            call()
    dedicated_server.restart()
    assert session.pull() == {"w": 1.0}
