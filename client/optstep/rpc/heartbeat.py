"""The heartbeats of a worker in an `Elastic` session.

They have a thread and a connection of their own. So they wait neither behind tensors, nor for a caller that computes
or blocks its event loop.
"""

import threading
from typing import Any

import grpc

from optstep.errors import Error
from optstep.rpc.call import ConnectionState
from optstep.rpc.endpoint import Endpoint
from optstep.v1 import optimizer_pb2 as pb

_METHOD_PATH = "/optstep.v1.OptimizerService/Heartbeat"
# The session was deleted, or another handle has taken the worker's name.
_FINAL_CODES = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.ABORTED)
_RETRY_DELAY_SECONDS, _MIN_CALL_TIMEOUT_SECONDS, _MAX_CALL_TIMEOUT_SECONDS = 0.1, 2.0, 30.0


class HeartbeatSender:
    """Sends `request` to `endpoint` until `stop`, or until `link` is closed or the server needs no more."""

    def __init__(
        self, link: ConnectionState, endpoint: Endpoint, request: pb.HeartbeatRequest, heartbeat_timeout: float
    ) -> None:
        self._link, self._endpoint, self._request = link, endpoint, request.SerializeToString()
        # A connection that has stalled must be replaced while there is still time for a heartbeat on the next.
        self._call_timeout = min(max(heartbeat_timeout / 2, _MIN_CALL_TIMEOUT_SECONDS), _MAX_CALL_TIMEOUT_SECONDS)
        self._stop_event = threading.Event()
        threading.Thread(target=self._run, name="optstep-heartbeat", daemon=True).start()

    @property
    def is_running(self) -> bool:
        """Whether more heartbeats will be sent."""
        return not self._stop_event.is_set()

    def stop(self) -> None:
        """Send no more heartbeats. This does not wait for one that is in flight."""
        self._stop_event.set()

    def _run(self) -> None:
        try:
            endpoint = self._endpoint.load()
            while self._should_send_after(0):
                try:
                    with endpoint.create_channel(grpc) as channel:
                        self._send_heartbeats(channel)
                    return
                except grpc.RpcError as error:
                    if error.code() in _FINAL_CODES:
                        return
                    self._stop_event.wait(_RETRY_DELAY_SECONDS)
        finally:
            self.stop()

    def _send_heartbeats(self, channel: grpc.Channel) -> None:
        send: Any = channel.unary_unary(_METHOD_PATH, response_deserializer=pb.HeartbeatResponse.FromString)
        options = {"timeout": self._call_timeout, "metadata": self._endpoint.metadata, "wait_for_ready": True}
        while (interval := send(self._request, **options).interval) and self._should_send_after(interval):
            pass

    def _should_send_after(self, seconds: float) -> bool:
        if self._stop_event.wait(seconds):
            return False
        try:
            self._link.check_usable()
        except Error:
            return False
        return True
