"""What a session handle knows of its session: identity, description and versions."""

import itertools
import os
import socket
import threading
import weakref
from typing import Any

from optstep.aggregation import Elastic
from optstep.operations.quantized_transfer import QuantizationState
from optstep.operations.read_versions import PushedNames, ReadVersions
from optstep.operations.results import EMPTY_REPLY_SPEC
from optstep.options import make_integer_validator, optional
from optstep.protocol import codec
from optstep.rpc.call import Call, ConnectionState, Operation, generate_id
from optstep.rpc.heartbeat import HeartbeatSender
from optstep.rpc.shared_memory import SharedArrays
from optstep.settings import SessionInfo, StepSummary
from optstep.tensors.layout import EMPTY_LAYOUT, TensorSpec
from optstep.tensors.pytree import TreeSpec
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1 import session_pb2

validate_count = optional(make_integer_validator(0))


class HandleState:
    """What all methods of a session handle share. `SessionBase` documents the public attributes."""

    def __init__(
        self, link: ConnectionState, info: SessionInfo, worker: str | None, created: bool, worker_token: str = ""
    ) -> None:
        self.link, self.created = link, created
        self.id, self.incarnation = info.session_id, info.incarnation
        self.version, self.steps = info.version, info.steps
        self._version_token = info.version_token
        self._read_versions, self._last_push = ReadVersions(info.version), (EMPTY_LAYOUT, PushedNames())
        self._thread_state = threading.local()
        self.counted = True
        self.worker = worker or f"{socket.gethostname()}-{os.getpid()}-{generate_id()[:6]}"
        self._worker = session_pb2.Worker(name=self.worker, token=worker_token or generate_id())
        self._step_ids = map(f"{generate_id()}-{{}}".format, itertools.count())
        self._quantization = QuantizationState(info, self.worker)
        self._entries: dict[str, TensorSpec] = {}
        self._shared: SharedArrays | None = None
        self._heartbeat_sender: HeartbeatSender | None = None
        self._is_worker = False  # Whether the handle has joined or pushed since it last left.
        self._latest_outcome = session_pb2.Outcome()  # The outcome with the highest version.
        self.description = info
        self._set_description(info)

    def _set_description(self, info: SessionInfo) -> None:
        if info.settings.groups != self.description.settings.groups:
            self._shared = None
        self.description, self._reply_spec = info, EMPTY_REPLY_SPEC
        self._entries = {entry.name: entry for entry in info.parameters}
        self.structure = TreeSpec.from_json(info.settings.structure, list(self._entries))

    def set_tree_spec(self, structure: TreeSpec) -> None:
        """Return results in the creator's own container types, which the server's JSON record only approximates."""
        self.structure = structure

    def add_guard(self, request: Any, *, changes: bool = False, expected_version: int | None = None) -> Any:
        """Set the session ID and preconditions of `request`, and return it. With `changes`, also set a new step ID."""
        request.session_id = self.id
        guard = request.guard
        guard.incarnation, guard.seen_version = self.incarnation, self.version
        if self._version_token:
            guard.version_token = self._version_token
        if changes:
            guard.step_id = next(self._step_ids)
        if expected_version is not None:
            guard.expected_version = validate_count("expected_version", expected_version)
        return request

    def _update_version(self, version: int, steps: int, version_token: bytes) -> None:
        # The GIL switches threads only at calls and loops, so this needs no lock, which Ctrl-C could leave held.
        if version >= self.version:
            self.version, self.steps, self._version_token = version, steps, version_token

    def _record_outcome(self, outcome: session_pb2.Outcome) -> None:
        self._thread_state.outcome = outcome
        if outcome.version >= self.version:
            self._latest_outcome = outcome
        self._update_version(outcome.version, outcome.steps, outcome.version_token)
        self._quantization.error_feedback.record_assignment(outcome.assigned_version)
        if outcome.settings_revision:
            self.description = codec.apply_configured_settings(self.description, outcome)
            self._resume_heartbeats()

    @property
    def last_step(self) -> StepSummary | None:
        """The latest step in any reply to this handle."""
        steps = filter(None, (self.description.last_step, codec.decode_last_step(self._latest_outcome)))
        return max(steps, key=lambda step: step.version, default=None)

    def start_heartbeats(self) -> None:
        """Send heartbeats whenever the session is `Elastic`, until `_stop_heartbeats` or garbage collection."""
        self._is_worker = True
        self._resume_heartbeats()

    def _resume_heartbeats(self) -> None:
        aggregation, sender = self.description.settings.aggregation, self._heartbeat_sender
        if not (self._is_worker and isinstance(aggregation, Elastic)) or (sender and sender.is_running):
            return
        if server := self.link.get_membership_server(self.id, self.incarnation):
            request = pb.HeartbeatRequest(session_id=self.id, worker=self._worker)
            endpoint, request.guard.incarnation = server
            self._heartbeat_sender = HeartbeatSender(self.link, endpoint, request, aggregation.heartbeat_timeout)
            weakref.finalize(self, self._heartbeat_sender.stop)

    def _stop_heartbeats(self) -> None:
        self._is_worker = False
        if self._heartbeat_sender:
            self._heartbeat_sender.stop()

    @property
    def last_outcome(self) -> session_pb2.Outcome:
        """The outcome of the calling thread's last step, read or assignment."""
        return self._thread_state.outcome  # type: ignore[no-any-return]

    def info(self) -> Operation[SessionInfo]:
        """Ask the server for the session's current status, and update `version`, `steps` and `description`.

        Returns:
            The session's settings, tensors, version and workers.
        """
        return Call(self.link, self.add_guard(pb.GetSessionRequest())).run(self._record_info)

    def _record_info(self, completed: Call) -> SessionInfo:
        info = codec.decode_info(completed.response.session)
        structure, previous = self.structure, self.description
        self._set_description(info)
        if (info.settings.structure, info.parameters) == (previous.settings.structure, previous.parameters):
            self.structure = structure
        self._update_version(info.version, info.steps, info.version_token)
        self._quantization.error_feedback.record_assignment(info.assigned_version)
        self._resume_heartbeats()
        return info
