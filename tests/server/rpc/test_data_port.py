"""The data port, through a client that is written from docs/wire.md."""

import contextlib
import hmac
import queue
import socket
import struct

import click
import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import optstep
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.optimizer_pb2_grpc import OptimizerServiceStub
from optstep.v1.tensor_pb2 import Tensor
from optstep_server.cli.flags import DATA_PORT
from optstep_server.config import Config
from optstep_server.rpc.transport.direct_listener import MAX_PENDING_HANDSHAKES, TICKET_TIMEOUT
from tests.support import raw_calls
from tests.support.polling import wait_for_transport, wait_until
from tests.support.ports import find_free_ports
from tests.support.server_thread import ServerThread
from tests.support.servers import ServerProcess

TIMEOUT = 60


class RawStream(contextlib.ExitStack):
    def __init__(self, stub, address, *metadata):
        super().__init__()
        self._requests = queue.SimpleQueue()
        request = pb.DirectConnectionRequest(grpc_port=int(address.rpartition(":")[2]))
        metadata = [("optstep-direct-request-bin", request.SerializeToString()), *metadata]
        self.call = stub.Exchange(iter(self._requests.get, None), metadata=metadata, timeout=TIMEOUT)
        self.callback(self._requests.put, None)
        self.callback(self.call.cancel)
        encoded_ticket = dict(self.call.initial_metadata()).get("optstep-direct-ticket-bin")
        self.ticket = encoded_ticket and pb.DirectConnectionTicket.FromString(encoded_ticket)

    def present_ticket(self):
        """Return the server's proof, which is empty if it has closed the connection."""
        self.socket = self.enter_context(socket.create_connection(("127.0.0.1", self.ticket.port), TIMEOUT))
        self.received = self.enter_context(self.socket.makefile("rb"))
        self.socket.sendall(self.ticket.id)
        return self.received.read(32)

    def complete_handshake(self):
        assert self.present_ticket() == hmac.digest(self.ticket.key, b"server", "sha256")
        self.socket.sendall(hmac.digest(self.ticket.key, b"client", "sha256"))
        assert self.received.read(1) == b"\1"
        self.switch_connection()

    def switch_connection(self):
        self._requests.put(pb.ExchangeRequest(use_direct_connection=True))

    def read_frame(self):
        fields_size, chunk_size = struct.unpack("<II", self.received.read(8))
        return pb.ExchangeResponse.FromString(self.received.read(fields_size)), self.received.read(chunk_size)


def encode_frame(chunk=b"", **fields):
    message = pb.ExchangeRequest(**fields).SerializeToString()
    return struct.pack("<II", len(message), len(chunk)) + message + chunk


def encode_step(session_id, gradient):
    return encode_frame(
        gradient.tobytes(), step={"session_id": session_id, "gradients": [Tensor(name="w", shape=gradient.shape)]}
    )


@pytest.fixture(scope="module")
def thread_server():
    with ServerThread(None) as server:
        yield server


@pytest.fixture
def stream(thread_server):
    with RawStream(thread_server.stub, thread_server.address) as raw_stream:
        yield raw_stream


def test_direct_connection_documented_frames_run_calls(stream):
    stream.complete_handshake()
    tensors = [Tensor(name="w", shape=[2])]
    data = np.array([2.0, -1.0, 4.0, -2.0]).tobytes()
    for split in (0, 5, 32):
        frames = encode_frame(data[:split], gradient_step={"parameters": tensors, "gradients": tensors, "lr": 0.25})
        stream.socket.sendall(frames + (encode_frame(data[split:]) if data[split:] else b""))
        message, chunk = stream.read_frame()
        assert message.HasField("gradient_step")
        assert np.frombuffer(chunk).tolist() == [1.0, -0.5]


def test_direct_connection_refused_call_ends_stream_with_status(stream):
    stream.complete_handshake()
    stream.socket.sendall(encode_step("missing", np.ones(2)))
    assert stream.call.code() == grpc.StatusCode.NOT_FOUND
    assert stream.received.read() == b""


def test_direct_connection_closes_when_its_stream_ends(thread_server, stream):
    stream.complete_handshake()
    stream.call.cancel()
    assert stream.received.read() == b""


def test_ticket_second_use_is_refused(stream):
    assert stream.present_ticket()
    assert not stream.present_ticket()


def test_ticket_after_its_timeout_is_refused(thread_server, stream, monkeypatch):
    listener = thread_server.server.service.direct_listener
    expired_time = listener.clock() + TICKET_TIMEOUT + 1
    monkeypatch.setattr(listener, "clock", lambda: expired_time)
    assert not stream.present_ticket()


def test_ticket_of_ended_stream_is_refused(thread_server, stream):
    stream.call.cancel()
    wait_until(lambda: not thread_server.server.service.open_call_count)
    assert not stream.present_ticket()


def test_handshake_reflected_proof_is_refused_and_stream_cannot_switch(stream):
    proof = stream.present_ticket()
    stream.socket.sendall(proof)
    assert stream.received.read() == b""
    stream.switch_connection()
    assert stream.call.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_ticket_is_issued_only_with_valid_token():
    with ServerProcess(env={"OPTSTEP_TOKEN": "right"}) as server, raw_calls.connect(server.address) as channel:
        for token in ("wrong", "right"):
            with RawStream(
                OptimizerServiceStub(channel), server.address, ("authorization", f"Bearer {token}")
            ) as stream:
                assert bool(stream.ticket) == (token == "right")


def test_data_port_unknown_ticket_closes_connection_without_reply(stream):
    stream.ticket.id = bytes(16)
    assert not stream.present_ticket()


@pytest.mark.slow
def test_data_port_idle_peers_are_evicted_and_do_not_block_clients(server):
    with contextlib.ExitStack() as stack:
        address = "127.0.0.1", server.get_data_port()
        peers = [
            stack.enter_context(socket.create_connection(address, TIMEOUT)) for _ in range(MAX_PENDING_HANDSHAKES + 5)
        ]
        peers[-1].sendall(b"abc")
        wait_for_transport(stack.enter_context(server.connect()), "socket")
        assert [peer.recv(1) for peer in peers] == [b""] * len(peers)


def test_direct_connection_oversized_message_is_refused_at_its_header(stream):
    stream.complete_handshake()
    stream.socket.sendall(struct.pack("<II", 2**32 - 1, 0))
    assert stream.call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_direct_connection_oversized_chunk_is_refused_at_its_header(thread_server, stream, session_id):
    thread_server.client.create_session(session_id, {"w": np.zeros(2)}, optstep.SGD(1.0))
    stream.complete_handshake()
    frame = bytearray(encode_step(session_id, np.ones(2)))
    frame[4:8] = struct.pack("<I", 2**32 - 1)
    stream.socket.sendall(frame)
    assert "more than the 16 bytes" in stream.call.details()


@pytest.mark.slow
def test_direct_connection_mutated_frames_get_a_status_and_change_only_their_session(thread_server):
    random, stub = np.random.default_rng(0), thread_server.stub
    target, other = (
        thread_server.client.create_session(name, {"w": np.zeros(4)}, optstep.SGD(1.0))
        for name in ("target", "unrelated")
    )
    codes = set()
    for _ in range(200):
        data = bytearray(2 * encode_step(target.id, np.ones(4)))
        for index in random.integers(len(data), size=random.integers(1, 4)):
            data[index : index + random.integers(3)] = random.bytes(random.integers(3))
        with RawStream(stub, thread_server.address) as stream:
            stream.complete_handshake()
            stream.socket.sendall(data)
            with contextlib.suppress(OSError):
                stream.socket.shutdown(socket.SHUT_WR)
            codes.add(stream.call.code().name)
    assert codes == {"INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}
    assert np.isfinite(target.pull()["w"]).all()
    assert_array_equal(other.pull()["w"], np.zeros(4))


@pytest.mark.parametrize("value", ["65536", "-1", "on", "1.5"])
def test_data_port_flag_invalid_value_is_refused(value):
    with pytest.raises(click.BadParameter, match="is neither a port"):
        DATA_PORT(value)


def test_data_port_flag_off_disables_the_port():
    assert [DATA_PORT(value) for value in ("off", " OFF", "0", "50053")] == [None, None, 0, 50053]


def test_data_port_flag_port_in_use_names_the_cause():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(optstep.Unavailable, match="already in use"):
        Config("127.0.0.1:0", data_port=listener.getsockname()[1]).validate()
    (port,) = find_free_ports(1)
    with pytest.raises(optstep.InvalidArgument, match="--data-port must differ"):
        Config(f"127.0.0.1:{port}", data_port=port).validate()
