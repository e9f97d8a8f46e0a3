"""Only an ErrorInfo from the server, without may_have_applied, guarantees that an attempt changed nothing."""

import errno
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.rpc import error_details_pb2, status_pb2

import optstep
from optstep.protocol import codec, framing, status
from optstep.v1 import optimizer_pb2 as pb
from optstep_server.sessions.session import Session
from optstep_server.storage.journal import Journal
from tests.support import wire
from tests.support.server_thread import ServerThread


def test_unary_step_with_reply_over_4_mib_has_applied_and_retry_is_deduplicated(serve):
    # Not the shared server, whose log must have no traceback: gRPC logs one if a client aborts during a unary reply.
    server, session_id = serve(None), "a"
    client, stub = server.client, server.stub
    ones = np.ones(1_100_000, np.float32)
    session = client.create_session(session_id, ones, optstep.SGD(0.25), durable=False)
    request = pb.StepRequest(session_id=session_id, gradients=[wire.encode_tensor("0", ones)], guard={"step_id": "id"})
    with pytest.raises(grpc.RpcError) as failure:
        stub.Step(request)
    error = status.from_status(failure.value, sent=True)
    assert isinstance(error, optstep.ResourceExhausted) and error.may_have_applied
    assert session.info().version == 1
    with wire.Stream(stub) as stream:
        reply = stream.call(request)
    assert reply.outcome.repeated and (wire.decode_array(reply.parameters[0]) == 0.75).all()


def test_unary_step_with_no_memory_for_its_reply_may_have_applied(tmp_path, monkeypatch):
    def fail_allocation(*_, **__):
        raise MemoryError

    with ServerThread(tmp_path) as server:
        session = server.client.create_session("a", 1.0, optstep.SGD(1))
        monkeypatch.setattr(codec, "encode_tensors", fail_allocation)
        with pytest.raises(grpc.RpcError) as failure:
            server.stub.Step(pb.StepRequest(session_id="a", gradients=[{"values": [1]}]))
        error = status.from_status(failure.value, sent=True)
        assert (error.reason, error.may_have_applied, session.pull()) == ("OUT_OF_MEMORY", True, 0)


def build_foreign_details():
    details = status_pb2.Status()
    details.details.add().Pack(error_details_pb2.ErrorInfo(reason="QUOTA", domain="proxy"))
    return details.SerializeToString()


@pytest.mark.parametrize("details", [b"", b"\xff", build_foreign_details()], ids=["none", "malformed", "foreign"])
def test_status_from_a_proxy_with_any_code_may_have_applied(details):
    def fail_after_request(requests, context):
        context.send_initial_metadata([(framing.VERSION_HEADER, "1")])
        next(requests)
        context.set_trailing_metadata([("grpc-status-details-bin", details)] if details else [])
        context.abort(code, "from the proxy")

    with ThreadPoolExecutor(2) as pool:
        proxy, methods = grpc.server(pool), {"Exchange": grpc.stream_stream_rpc_method_handler(fail_after_request)}
        proxy.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("optstep.v1.OptimizerService", methods)])
        address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
        proxy.start()
        try:
            with optstep.connect(address) as client:
                # The client retries the codes that are left out, and test_retries.py covers that.
                retried = {"OK", "UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN"}
                for code in (code for code in grpc.StatusCode if code.name not in retried):
                    for call in (
                        lambda: client.momentum_step(1.0, 1.0, session_id="a"),
                        lambda: client.delete_session("a", force=True),
                    ):
                        with pytest.raises(optstep.Error) as failure:
                            call()
                        assert (failure.value.reason, failure.value.may_have_applied) == (code.name, True)
        finally:
            proxy.stop(None).wait()


def test_create_session_that_fails_after_creation_may_have_applied(tmp_path, monkeypatch):
    async def fail_as_stopping(_):
        raise optstep.Unavailable("the server is stopping", "STOPPING")

    with ServerThread(tmp_path) as server:
        monkeypatch.setattr(Session, "acquire_lock", fail_as_stopping)
        with pytest.raises(grpc.RpcError) as failure:
            server.stub.CreateSession(
                pb.CreateSessionRequest(session_id="a", parameters=[{"values": [1]}], rule={"sgd": {}})
            )
        assert status.from_status(failure.value, sent=True).may_have_applied
        assert [info.session_id for info in server.client.list_sessions()] == ["a"]


def test_momentum_step_whose_ttl_cannot_be_stored_may_have_applied(tmp_path, monkeypatch):
    append = Journal.append

    def fail_ttl_record(journal, metadata, *arguments):
        if "ttl" in metadata:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(journal, metadata, *arguments)

    one = [{"values": [1]}]
    request = pb.MomentumStepRequest(session_id="a", parameters=one, gradients=one, ttl=500, guard={"step_id": "id"})
    with ServerThread(tmp_path) as server:
        server.client.momentum_step(1.0, 1.0, session_id="a")
        with monkeypatch.context() as patch, pytest.raises(grpc.RpcError) as failure:
            patch.setattr(Journal, "append", fail_ttl_record)
            server.stub.MomentumStep(request)
        assert status.from_status(failure.value, sent=True).may_have_applied
        assert server.stub.MomentumStep(request).outcome.repeated
        info = server.client.session("a").info()
        assert (info.version, info.settings.ttl) == (2, 500)
