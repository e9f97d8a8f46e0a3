"""Health, reflection, and shutdown."""

import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import optstep
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1 import session_pb2
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from tests.server.rpc import gated_server
from tests.support import raw_calls
from tests.support.cli import get_error_line, get_output, invoke
from tests.support.polling import wait_until

SERVICE = "optstep.v1.OptimizerService"
ELEMENT_COUNT = 400_000


def test_health_check_server_and_service_are_serving(server):
    with raw_calls.connect(server.address) as channel:
        assert raw_calls.check_health(channel) == raw_calls.check_health(channel, SERVICE) == raw_calls.SERVING
        assert raw_calls.get_final_status(lambda: raw_calls.check_health(channel, "other")) == grpc.StatusCode.NOT_FOUND


def test_start_in_process_leaves_open_file_limit_unchanged(serve):
    original_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    expected = (original_limits[0] - 1, original_limits[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, expected)
    try:
        serve(None)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == expected
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)


def test_health_command_wildcard_listen_address_uses_loopback(server):
    wildcard_address = server.address.replace("127.0.0.1", "0.0.0.0")
    assert get_output(invoke("health", OPTSTEP_LISTEN=wildcard_address)) == f"{server.address} is serving\n"


def test_reflection_describes_service_and_messages(server):
    with raw_calls.connect(server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
        step = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE).methods_by_name["MomentumStep"]
    assert "values" in step.input_type.fields_by_name["gradients"].message_type.fields_by_name


@pytest.mark.slow
def test_server_during_large_step_answers_health_checks_and_small_steps(start_server, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    server = start_server(command=[sys.executable, gated_server.__file__], env={"GATE": str(gate)})
    with server.connect() as client, raw_calls.connect(server.address) as channel, ThreadPoolExecutor() as pool:
        small = client.create_session("small", 1.0, optstep.SGD(0.5))
        large = client.create_session("large", np.ones(2_000_000, np.float32), optstep.SGD(), clip_norm=1)
        step = pool.submit(large.push, np.ones(2_000_000, np.float32))
        with gate.open("w"):  # This returns once the step has opened the other end.
            assert raw_calls.check_health(channel) == raw_calls.SERVING
            assert small.step(1.0) == 0.5
            assert [info.version for info in client.list_sessions()] == [0, 1]
        step.result()
        assert large.version == 1


@pytest.mark.slow
def test_stop_aborts_waiting_calls_and_completes_call_in_flight(start_server, tmp_path):
    # With this drain time, the server exits promptly only if no call remains open.
    health_address = f"unix:{tmp_path}/health"
    server = start_server("--drain-time=3600", "--health-listen", health_address, data_dir=tmp_path / "data")
    with server.connect() as client, raw_calls.connect(server.address) as channel:
        client.create_session("direct", {"w": np.ones(ELEMENT_COUNT)}, optstep.SGD(0.5))
        barrier = client.create_session("barrier", 1.0, optstep.SGD(), aggregation=optstep.Sync(2))
        push = pb.StepRequest(session_id="barrier", worker=session_pb2.Worker(name="early"))
        pending_push = OptimizerServiceStub(channel).Step.future(push)
        wait_until(lambda: barrier.info().round_pushes)
        idle, busy = raw_calls.Stream(channel), raw_calls.Stream(channel)
        busy.begin_step("direct", ELEMENT_COUNT)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == raw_calls.SERVING

        server.process.send_signal(signal.SIGTERM)

        assert next(watch).status == raw_calls.NOT_SERVING
        watch.cancel()
        for aborted_call in (idle.call, pending_push):
            assert (aborted_call.code(), aborted_call.details()) == (
                grpc.StatusCode.UNAVAILABLE,
                "the server is stopping",
            )
        assert "it is stopping" in get_error_line(invoke("health", OPTSTEP_HEALTH_LISTEN=health_address))
        assert busy.finish_step().version == 1
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()

        server.start()
        np.testing.assert_array_equal(client.session("direct").pull()["w"], 0.5)
        assert barrier.info().version == 0


@pytest.mark.slow
def test_stop_call_exceeding_drain_time_changes_nothing_and_exits_cleanly(start_server, tmp_path):
    server = start_server("--drain-time=0.1", "--stall-timeout=3600", data_dir=tmp_path)
    with server.connect() as client, raw_calls.connect(server.address) as channel:
        session = client.create_session("direct", {"w": np.ones(ELEMENT_COUNT)}, optstep.SGD(0.5))
        (stalled := raw_calls.Stream(channel)).begin_step("direct", ELEMENT_COUNT)
        assert server.stop() == 0
        assert raw_calls.get_final_status(lambda: list(stalled.call)) in (
            grpc.StatusCode.UNAVAILABLE,
            grpc.StatusCode.CANCELLED,
        )
        assert "Traceback" not in server.log()

        server.start()
        np.testing.assert_array_equal(session.pull()["w"], 1)
        assert session.version == 0
