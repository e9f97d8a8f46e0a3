import json
import re
import subprocess
import urllib.request
from collections import Counter

import grpc
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import optstep
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1 import session_pb2
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from tests.support import raw_calls
from tests.support.cli import get_output, invoke
from tests.support.documents import read_page
from tests.support.polling import wait_until
from tests.support.servers import ServerProcess
from tests.support.skips import skip_unless_installed

TOKEN = "s3cret"
DAMAGED_SESSION_ID = "0" * 32  # The name of an empty session directory.
TOKEN_METADATA = [("authorization", f"Bearer {TOKEN}")]


class MetricsServer(ServerProcess):
    def scrape(self, query=""):
        [address] = (
            record["metrics_address"]
            for record in map(json.loads, self.log().splitlines())
            if "metrics_address" in record
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}/metrics{query}") as reply:
            return reply.read().decode()

    def get_samples(self):
        """Return values by name and labels. A call is counted after its reply, so first make one more round trip."""
        with raw_calls.connect(self.address) as channel:
            raw_calls.check_health(channel)
        samples = (sample for family in text_string_to_metric_families(self.scrape()) for sample in family.samples)
        return Counter(
            {(sample.name.removeprefix("optstep_"), *sample.labels.values()): sample.value for sample in samples}
        )


@pytest.fixture(scope="module")
def metrics_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    (directory / "sessions" / DAMAGED_SESSION_ID).mkdir(parents=True)
    flags = "--metrics-listen=:0", "--max-memory=1G", "--transfer-budget=256M"
    with MetricsServer(*flags, data_dir=directory, env={"OPTSTEP_TOKEN": TOKEN}) as server:
        yield server


@pytest.fixture
def session(metrics_server):
    with metrics_server.connect(token=TOKEN) as client:
        session = client.create_session("private-id", {"private-name": np.ones(10)}, optstep.SGD())
        yield session
        session.delete()


@pytest.fixture
def stub(metrics_server):
    with raw_calls.connect(metrics_server.address) as channel:
        yield OptimizerServiceStub(channel)


def test_metrics_streamed_calls_count_under_their_methods(metrics_server, session):
    before = metrics_server.get_samples()
    session.step({"private-name": np.ones(10)})
    session.push({"private-name": np.ones(10)})
    session.pull()
    increase = metrics_server.get_samples() - before
    assert {key[1:]: count for key, count in increase.items() if key[0] == "calls_total"} == {
        ("Step", "OK"): 2,
        ("Pull", "OK"): 1,
    }
    assert (increase["received_bytes_total", "Step"], increase["sent_bytes_total", "Step"]) == (160, 80)
    assert increase["call_duration_seconds_count", "Step"] == increase["sync_duration_seconds_count",] == 2
    assert increase["call_duration_seconds_sum", "Step"] > increase["sync_duration_seconds_sum",] > 0


def test_metrics_rejected_and_duplicate_steps_are_counted(metrics_server, session, stub):
    before = metrics_server.get_samples()
    with pytest.raises(optstep.InvalidArgument):
        session.step({"private-name": np.full(10, np.nan)})
    step = pb.StepRequest(session_id=session.id, guard=session_pb2.Guard(step_id="once"))
    assert [stub.Step(step, metadata=TOKEN_METADATA).outcome.repeated for _ in range(2)] == [False, True]
    assert raw_calls.get_final_status(lambda: stub.Step(step)) == grpc.StatusCode.UNAUTHENTICATED
    increase = metrics_server.get_samples() - before
    assert {key: count for key, count in increase.items() if key[0].endswith(("calls_total", "steps_total"))} == {
        ("calls_total", "Step", "OK"): 2,
        ("calls_total", "Step", "INVALID_ARGUMENT"): 1,
        ("calls_total", "Step", "UNAUTHENTICATED"): 1,
        ("refused_steps_total", "Step", "NOT_FINITE"): 1,
        ("refused_steps_total", "Step", "BAD_TOKEN"): 1,
        ("repeated_steps_total", "Step"): 1,
    }


def test_metrics_cancelled_call_counts_as_cancelled(metrics_server, stub):
    with metrics_server.connect(token=TOKEN) as client:
        barrier = client.create_session("barrier", 1.0, optstep.SGD(), aggregation=optstep.Sync(2))
        push = pb.StepRequest(session_id="barrier", worker=session_pb2.Worker(name="early"))
        pending_push = stub.Step.future(push, metadata=TOKEN_METADATA)
        wait_until(lambda: barrier.info().round_pushes)
        pending_push.cancel()
        cancelled = wait_until(lambda: metrics_server.get_samples()["calls_total", "Step", "CANCELLED"])
        barrier.delete()
    assert cancelled == 1


def test_gauges_track_sessions_and_memory(metrics_server, session):
    before = metrics_server.get_samples()
    assert (before["memory_limit_bytes",], before["transfer_limit_bytes",]) == (2**30, 2**28)
    with metrics_server.connect(token=TOKEN) as client:
        large = client.create_session("large", np.ones(100_000, np.float32), optstep.Adam(), durable=False)
        increase = metrics_server.get_samples() - before
        large.delete()
    assert increase["sessions",] == 1
    assert increase["memory_claimed_bytes",] == pytest.approx(24 * 100_000, rel=0.02)  # As documented for Adam.
    assert metrics_server.get_samples()["memory_claimed_bytes",] == before["memory_claimed_bytes",]


def test_metrics_name_filter_returns_only_named_samples(metrics_server):
    expected = {"optstep_sessions", "optstep_calls_total", "optstep_call_duration_seconds_count", "process_open_fds"}
    families = text_string_to_metric_families(
        metrics_server.scrape("?" + "&".join(f"name[]={name}" for name in expected))
    )
    assert {sample.name for family in families for sample in family.samples} == expected


@pytest.mark.slow
def test_transfer_gauges_shared_region_counts_as_claimed_and_limit_is_unchanged(tmp_path):
    server = MetricsServer("--metrics-listen=:0", "--transfer-budget=256M", listen=f"unix:{tmp_path}/socket")
    with server, raw_calls.connect(server.address) as channel:
        stream = raw_calls.Stream(channel)
        stream.send(share=pb.ShareRequest(size=2**24))
        assert next(stream.call).share.ticket
        samples = server.get_samples()
    assert (samples["transfer_limit_bytes",], samples["transfer_claimed_bytes",]) == (2**28, 2**24)


def test_damaged_session_appears_in_metrics_and_commands_until_deleted(metrics_server):
    def run(*args):
        return get_output(invoke(*args, OPTSTEP_ADDRESS=metrics_server.address, OPTSTEP_TOKEN=TOKEN))

    assert metrics_server.get_samples()["damaged_sessions",] == 1
    for command in (["sessions", "list"], ["top", "--interval=0.01"]):
        assert re.search(f"{DAMAGED_SESSION_ID} .* damaged: ", run(*command))
    assert json.loads(run("sessions", "list", "--json"))[0].keys() == {"session_id", "damage"}
    run("sessions", "delete", DAMAGED_SESSION_ID)
    assert metrics_server.get_samples()["damaged_sessions",] == 0


def test_metrics_labels_contain_no_client_supplied_text(metrics_server, session):
    with raw_calls.connect(metrics_server.address) as channel:
        raw_calls.get_final_status(lambda: channel.unary_unary("/optstep.v1.OptimizerService/private-method")(b""))
    with pytest.raises(optstep.InvalidArgument):
        session.step({"private-unknown": 1.0})
    assert "private" not in metrics_server.scrape()


def test_metrics_match_documented_list(metrics_server):
    served = set(re.findall(r"^# TYPE (optstep_\w+)", metrics_server.scrape(), re.M))
    assert served == set(re.findall(r"`(optstep_\w+)`", read_page("docs/operating.md")))


def test_metrics_have_no_created_series(metrics_server):
    assert "_created" not in metrics_server.scrape()


@skip_unless_installed("promtool")
def test_metrics_pass_promtool_check(metrics_server, session):
    session.step({"private-name": np.ones(10)})
    with pytest.raises(optstep.Conflict):
        session.step({"private-name": np.ones(10)}, expected_version=7)
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=metrics_server.scrape(), capture_output=True, text=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_server_without_metrics_flag_listens_only_on_grpc_and_data_ports(server):
    listening = [
        connection
        for connection in psutil.Process(server.process.pid).net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    expected_ports = {int(server.address.rpartition(":")[2]), server.get_data_port()}
    assert {connection.laddr.port for connection in listening} == expected_ports
