"""The actions of the state machine. Each changes the server and the reference model in the same way."""

import functools
import itertools
import shutil
import time
from dataclasses import dataclass, field

import numpy as np
import pytest
import safetensors

import optstep
from optstep.v1 import optimizer_pb2 as pb
from tests.stress.state_machine import dimensions, transports
from tests.stress.state_machine.dimensions import DTYPES, MAIN_SHAPES, SHAPES
from tests.stress.state_machine.quantization import ErrorFeedback, select_quantized
from tests.stress.state_machine.reference import (
    COUNTED,
    COUNTER,
    PENDING,
    SUPERSEDED,
    Push,
    ReferenceSession,
    TypedTensor,
)
from tests.support import wire
from tests.support.oracle import RULES, SPARSE_RULE_NAMES, ReferenceTensor, assert_close, generate_gradient
from tests.support.polling import wait_until
from tests.support.worker_group import TIMEOUT, run_in_thread

SESSION_IDS = "a", "b"
# The tensor whose shape the scenario sets. Its rules have no sign(), where float32 and float64 can differ by a whole
# step in one element of many.
MAIN_TENSOR, MAIN_RULE_NAMES = "t0", ["momentum", "sgd", "adam", "adamw", "adagrad"]
MAX_TENSOR_COUNT = 7
TTL = 1e6
CLIP_PUSH_NORM = 6.0
# The approximate duration of a push, by size.
PUSH_SECONDS = {"small": 0.005, "large": 0.02}
SAFETENSORS_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "int64": "I64"}
# The relative frequency of each action, which is a method of `StateMachine`.
ACTION_WEIGHTS = {
    "push": 40,
    "push_invalid": 8,
    "push_quantized": 2,
    "push_after_pull": 4,
    "interrupt_upload": 10,
    "retry": 5,
    "assign": 4,
    "regroup": 3,
    "configure": 3,
    "restore": 4,
    "export_and_import": 2,
    "restore_weights": 2,
    "restore_checkpoint": 1,
    "lose_journal": 1,
    "restore_backup": 1,
    "restart": 4,
    "restart_during_push": 1,
    "advance_clock": 3,
    "create": 2,
    "delete": 1,
    "pull_rows": 1,
    "leave_and_join": 1,
    "step_momentum": 1,
    "step_stateless": 1,
}


@dataclass
class LiveSession:
    """A session on the server, with its reference model."""

    handle: optstep.Session
    model: ReferenceSession
    durable: bool
    workers: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)  # The push, features and future of each call that is not yet checked.
    export: tuple | None = None  # The path and the model of an export that can be restored.
    restart_version: int = -1


class StateMachine:
    """`scenario` has a value for each of `SCENARIO_DIMENSIONS`. Each action is printed, for pytest's failure report."""

    def __init__(self, host, connections, directory, scenario, seed, coverage):
        self.host, self.connections, self.client = host, connections, connections.client
        self.directory, self.scenario, self.coverage = directory, scenario, coverage
        self.random = np.random.default_rng(seed)
        self.sessions, self.deleted_handles = {}, []
        self.velocity = None

    def run(self, action_count):
        """Run each action in proportion to its weight, in random order."""
        weights = ACTION_WEIGHTS | self.host.ACTION_WEIGHTS
        cumulative_weights = np.cumsum(list(weights.values()))
        samples = (self.random.permutation(action_count) + self.random.random()) / action_count
        for index in np.searchsorted(cumulative_weights, samples * cumulative_weights[-1], side="right"):
            action = list(weights)[index]
            if not self.sessions:
                self.run_action("create", None)
            self.run_action(action, self.choose(self.sessions.values()))
        for session in list(self.sessions.values()):
            self.run_action("delete", session)
        self.client.delete_session("velocity", missing_ok=True)
        assert not self.client.list_sessions()
        self.host.check_idle_server()

    def run_action(self, action, session, *, is_upload_open=False):
        print(action, session and f"on {session.handle.id} at version {session.model.version}")
        getattr(self, action)(session)
        self.check_invariants()
        if not is_upload_open and not any(each.calls for each in self.sessions.values()):
            self.host.check_idle_server()

    # Invariants

    def check_invariants(self):
        for session in self.sessions.values():
            self.check_session(session)
        listed = {each.session_id: (each.version, each.round_pushes) for each in self.client.list_sessions()}
        expected = {name: (each.model.version, len(each.model.round)) for name, each in self.sessions.items()}
        assert listed == expected | ({"velocity": (self.velocity.steps, 0)} if self.velocity else {})
        while self.deleted_handles:
            with pytest.raises(optstep.NotFound):
                self.deleted_handles.pop().pull()

    def check_session(self, session):
        handle, model = session.handle, session.model
        finished = [call for call in session.calls if call[0].status != PENDING]
        session.calls = [call for call in session.calls if call[0].status == PENDING]
        for _, _, future in finished:
            future.exception(TIMEOUT)
        if futures := [future for _, _, future in session.calls]:
            wait_until(lambda: handle.info().round_pushes == len(futures) or any(each.done() for each in futures))
            assert not [each.result() for each in futures if each.done()], "a push returned before its round ended"
        model.verify(*handle.checkpoint())
        assert (handle.version, handle.steps) == (model.version, model.steps)
        model.verify_last_step(handle.last_step)
        if isinstance(model.aggregation, optstep.Elastic):
            assert set(handle.info().active_workers) == model.members
        for push, features, future in finished:
            if push.status in (COUNTED, SUPERSEDED):
                self.check_reply(model, push, future.result())
            else:
                assert getattr(future.exception(), "reason", None) == push.status, future.result()
            self.end_push(push, future.exception())
            self.record_event(push.status)
            if push.status == COUNTED:
                self.coverage.record(features)

    def check_reply(self, model, push, reply):
        """The model has adopted the server's values, so the reply must equal them bit for bit."""
        assert (reply.counted, reply.version) == (push.status == COUNTED, model.version)
        if reply.parameters is not None:
            expected = model.get_reply(push)
            assert reply.parameters.keys() == expected.keys()
            for name, actual in reply.parameters.items():
                assert (actual.dtype, actual.shape) == (expected[name].dtype, expected[name].shape), (
                    name,
                    actual.dtype,
                )
                is_exact = actual.tobytes() == expected[name].tobytes()
                if name in push.quantized_downloads:
                    model.references.check_reply(name, push, actual, expected[name])
                    self.record_event("quantized full copy" if is_exact else "quantized delta")
                else:
                    assert is_exact, name

    # Random inputs

    def choose(self, values):
        values = list(values)
        return values[self.random.integers(len(values))]

    def record_event(self, event, session=None):
        events = [event, f"{event} in an open round"] if session and session.model.round else [event]
        for each in events:
            self.coverage.record([("aggregation", self.scenario["aggregation"]), ("event", each)])

    def generate_values(self, shape, dtype):
        """The sign depends only on the column. A sum that cancelled would be rounding noise, which Adam amplifies."""
        signs = np.resize([1, -1], shape[-1])
        return (self.random.uniform(0.25, 2, shape) * signs).astype(dtype)

    def choose_rule(self, name):
        return self.choose(MAIN_RULE_NAMES if name == MAIN_TENSOR else RULES)

    def generate_tensor(self, name, dtype):
        shape = MAIN_SHAPES[self.scenario["size"]] if name == MAIN_TENSOR else SHAPES["small"]
        return TypedTensor(self.choose_rule(name), self.generate_values(shape, dtype), dtype)

    def generate_gradients(self, model, selection):
        names = [name for name in model.tensors if selection == "all" or self.random.random() < 0.6] or [MAIN_TENSOR]
        gradients = {}
        for name in names:
            tensor = model.tensors[name]
            shape = tensor.weights.shape
            dtype = tensor.dtype if selection == "all" else self.choose([tensor.dtype, np.float32])
            if selection == "sparse" and tensor.kind in SPARSE_RULE_NAMES and self.random.random() < 0.8:
                indices = self.random.integers(shape[0], size=shape[0] // 4 + 2)
                gradients[name] = optstep.Rows(indices, self.generate_values((len(indices), shape[1]), dtype))
            else:
                gradients[name] = self.generate_values(shape, dtype)
        return gradients

    def choose_push_features(self, fixed_choices):
        while True:
            choices = {name: self.choose(values) for name, values in dimensions.PUSH_DIMENSIONS.items()} | fixed_choices
            unsupported = transports.TRANSPORTS[choices["transport"]].UNSUPPORTED_FEATURES
            if (self.scenario | choices).items().isdisjoint(unsupported):
                return choices

    def generate_push(self, model, **fixed_choices):
        """Return a push that is based on the current version, its choices, and the features that it covers."""
        choices = self.choose_push_features(fixed_choices)
        gradients = self.generate_gradients(model, choices["gradients"])
        push = Push(
            gradients,
            model.version,
            {
                name: (getattr(each, "values", each).shape, model.tensors[name].dtype)
                for name, each in gradients.items()
            },
            stored={COUNTER: self.random.integers(2**62, size=2)} if choices["stored"] else {},
            metrics={"loss": self.random.random()} if choices["metrics"] else {},
            follow_round=bool(self.random.random() < 0.8),
            **{name: choices[name] for name in ("weight", "lr", "clip_norm", "upload", "download")},
        )
        print("   ", choices, list(gradients))
        features = self.scenario | choices
        if MAIN_TENSOR not in gradients:
            features["size"] = "small"
        if choices["gradients"] == "sparse" and not any(isinstance(each, optstep.Rows) for each in gradients.values()):
            features["gradients"] = "subset"
        dtypes = {("dtype", model.tensors[name].dtype.name) for name in gradients}
        return push, choices, [*features.items(), *dtypes]

    def get_worker(self, session, transport, role="worker"):
        """Return a worker that is not waiting for a round."""
        waiting_names = {push.worker for push, _, _ in session.calls}
        names = (f"{transport}-{role}-{index}" for index in itertools.count(len(session.calls)))
        name = next(name for name in names if name not in waiting_names)
        if name not in session.workers:
            session.workers[name] = transports.TRANSPORTS[transport](self.connections, session.handle.id, name)
            if isinstance(session.workers[name], transports.BlockingWorker):
                session.model.members.add(name)
        return session.workers[name]

    def begin_push(self, model, push, worker):
        """Decide what `worker` sends in each direction. Only a handle has error feedback."""
        push.quantized_uploads = select_quantized(push.upload, push.gradients, model.tensors)
        push.quantized_downloads = select_quantized(push.download, push.gradients, model.tensors)
        if push.quantized_uploads:
            push.error_feedback = getattr(worker, "error_feedback", ErrorFeedback())
            if isinstance(worker, transports.BlockingWorker):
                worker.refresh_description()  # The handle learns of assignments here.
            max_norm = min(push.clip_norm or model.clip_norm or np.inf, model.clip_push_norm or np.inf)
            if push.error_feedback.begin_push(push, max(model.assigned_versions.values(), default=0), max_norm):
                self.record_event("error feedback")

    def end_push(self, push, error):
        if push.error_feedback:
            is_unknown = bool(error and error.may_have_applied)
            push.error_feedback.end_push(push, is_counted=push.status == COUNTED, is_unknown=is_unknown)

    def start_push(self, session, push, features, worker, send=None):
        model, push.worker = session.model, worker.name
        is_stale = push.base_version < model.version
        session.calls.append((push, features, run_in_thread(send or worker.send, push)))
        model.apply_push(push)
        if model.clip_push_norm and push.status in (PENDING, COUNTED):
            self.record_event("clip_push_norm")
        if push.status in (PENDING, COUNTED) and is_stale:
            self.record_event("stale")
        if push.status == COUNTED and model.clip_norm and not push.clip_norm:
            self.record_event("session clip_norm")

    # Actions

    def push(self, session, **fixed_choices):
        push, choices, features = self.generate_push(session.model, **fixed_choices)
        if self.random.random() < 0.25:
            push.base_version = max(push.base_version - self.choose([1, 2, 3]), 0)
        elif choices["transport"] != "lost_reply" and self.random.random() < 0.5:
            push.expected_version = push.base_version
        self.begin_push(session.model, push, worker := self.get_worker(session, choices["transport"]))
        self.start_push(session, push, features, worker)
        if isinstance(session.model.aggregation, optstep.Elastic):
            self.remove_idle_members(session)

    def get_member(self, session, name):
        if name == session.handle.worker:
            return session.handle
        return session.workers.get(name) or self.client.session(session.handle.id, worker=name)

    def remove_idle_members(self, session):
        """Make most of the workers that the round waits for leave, or no round would close."""
        model = session.model
        self.check_invariants()
        for name in sorted(model.members - {push.worker for push, _, _ in session.calls}):
            if self.random.random() < 0.8:
                version = model.version
                self.get_member(session, name).leave()
                model.leave(name)
                if model.version > version:
                    self.record_event("round closed by a departure")

    def push_quantized(self, session):
        """Push on one transport for more than a round, so that a handle reuses its residual and its reference."""
        transport = self.choose(["blocking", "background", "shared_arrays", "asyncio"])
        for _ in range(4):
            self.push(session, transport=transport, gradients="all", upload="int4", download="int8")
            self.check_invariants()

    def push_after_pull(self, session):
        """The handle itself supplies `base_version`, after another handle's change."""
        worker = self.get_worker(session, "blocking", "reader")
        assert list(worker.handle.pull()) == list(session.model.get_parameters())
        push, _, features = self.generate_push(session.model, transport="blocking", gradients="all")
        self.run_action(self.choose(dimensions.CONCURRENT_ACTIONS), session)
        self.begin_push(session.model, push, worker)
        self.start_push(session, push, features, worker, functools.partial(worker.send, base_version=None))

    def push_invalid(self, session):
        push, choices, _ = self.generate_push(session.model, gradients="all")
        push.follow_round, defect = True, self.choose(dimensions.INVALID_PUSHES)
        gradient = push.gradients[MAIN_TENSOR]
        match defect:
            case "nan":
                self.choose(push.gradients.values())[-1, -1] = np.nan
            case "shape":
                push.gradients[MAIN_TENSOR] = gradient.T
            case "name":
                push.gradients["unknown"], push.reply_specs["unknown"] = np.ones(2), ((2,), np.float64)
            case "row":
                push.gradients[MAIN_TENSOR] = optstep.Rows(np.array([0, len(gradient)]), gradient[:2])
                push.reply_specs[MAIN_TENSOR] = gradient[:2].shape, gradient.dtype
            case "version":
                push.expected_version = session.model.version + 1
        worker = self.get_worker(session, choices["transport"])
        if isinstance(worker, transports.BlockingWorker):
            worker.refresh_description()  # An attempt on a stream that a restart has broken sets `may_have_applied`.
        with np.errstate(invalid="ignore"):
            self.begin_push(session.model, push, worker)
        self.end_push(push, error := run_in_thread(worker.send, push).exception(TIMEOUT))
        assert isinstance(error, optstep.Conflict if defect == "version" else optstep.InvalidArgument), defect
        assert not error.may_have_applied or choices["transport"] == "lost_reply"
        self.record_event(f"refused: {defect}")

    def interrupt_upload(self, session):
        """Run another action while a push is partly uploaded, and then finish or cancel the upload."""
        model, worker = session.model, self.get_worker(session, "chunked", "uploader")
        push, _, features = self.generate_push(model, transport="chunked", gradients="all", clip_norm=None)
        self.begin_push(model, push, worker)
        request = worker.build_request(push)
        self.connections.stub.ListSessions(pb.ListSessionsRequest(), wait_for_ready=True)
        stream = self.connections.enter_context(wire.Stream(self.connections.stub))
        chunks = worker.begin_upload(stream, request)
        is_quantized = push.quantized_uploads or push.quantized_downloads
        is_immediate = self.scenario["aggregation"] in ("none", "async")
        if (
            is_immediate
            and self.scenario["size"] == "large"
            and not (model.clip_norm or model.clip_push_norm or is_quantized)
        ):
            assert stream.read() is None
            self.record_event("early reply")
        action = self.choose(dimensions.CONCURRENT_ACTIONS)
        self.run_action(action, session, is_upload_open=True)
        self.record_event(f"{action} during an upload")
        if self.random.random() < 0.2:
            stream.responses.cancel()
            self.record_event("cancelled upload")
            return

        def finish_upload(push):
            try:
                with stream, transports.convert_rpc_errors():
                    return worker.record_response(push, request, stream.finish(chunks))
            except optstep.Unavailable:  # The server restarted while the push waited for its round.
                return worker.record_response(push, request, worker.call_with_retries(request))

        self.start_push(session, push, features, worker, finish_upload)

    def retry(self, session):
        """Send counted pushes again, however old, with any `seen_version` that their sender could have."""
        model = session.model
        sent = [(worker, *each) for worker in session.workers.values() for each in getattr(worker, "history", ())]
        for index in self.random.permutation(len(sent))[:3]:
            worker, push, request, step_version = sent[index]
            request.guard.seen_version = self.random.integers(model.version + 1)
            response = worker.call_with_retries(request)
            assert (response.outcome.repeated, response.outcome.step_version) == (True, step_version)
            self.check_reply(model, push, worker.decode_reply(push, request, response))
            self.record_event("retry after a restart" if step_version <= session.restart_version else "retry")

    def assign(self, session):
        self.record_event("assign", session)
        model = session.model
        params = {
            name: self.generate_values(tensor.weights.shape, tensor.dtype)
            for name, tensor in model.tensors.items()
            if self.random.random() < 0.3
        }
        if self.random.random() < 0.3:
            params[COUNTER] = self.random.integers(2**62, size=2)
        has_step_counts = not params or self.random.random() < 0.3
        step_counts = {self.choose(model.tensors): self.choose([0, 1, 50])} if has_step_counts else {}
        session.handle.assign(params, {"step": step_counts} if step_counts else None)
        model.assign(params, step_counts)

    def configure(self, session):
        """Waiting workers resend their pushes in any order, which would decide the options and stored values."""
        model = session.model
        choices = {"clip_norm": [None, 4.0], "clip_push_norm": [None, CLIP_PUSH_NORM], "ttl": [None, TTL]}
        if self.scenario["aggregation"] == "sync":
            choices["aggregation"] = [optstep.Sync(2), optstep.Sync(3)]
        names = [name for name in choices if self.random.random() < 0.5 and len(session.calls) < 2] or ["ttl"]
        changes = {name: self.choose(choices[name]) for name in names}
        print("   ", changes)
        self.record_event("configure", session)
        session.handle.configure(**changes)
        if len(session.calls) < 2:
            model.configure(**changes)
        else:
            model.ttl = changes["ttl"]

    def regroup(self, session):
        handle, model = session.handle, session.model
        if model.has_buffered_pushes():
            with pytest.raises(optstep.Conflict) as refusal:
                handle.assign({}, groups=model.get_groups())
            self.record_event(refusal.value.reason)
            return
        params = {}
        if len(model.tensors) < MAX_TENSOR_COUNT and self.random.random() < 0.5:
            name = f"t{len(model.tensors)}"
            model.add_tensor(name, tensor := self.generate_tensor(name, self.choose(DTYPES.values())))
            params[name] = tensor.get_parameter()
        else:
            name = self.choose(model.tensors)
            model.set_rule(name, self.choose_rule(name))
        handle.assign(params, groups=model.get_groups())
        session.export = None
        self.record_event("added tensor" if params else "changed rule")

    def restore(self, session):
        """Restore the session's last export, or make one if it has none."""
        if session.export is None:
            session.handle.export(path := self.directory / f"{session.handle.id}.safetensors")
            session.export = path, session.model.export()
            return
        path, exported = session.export
        if exported.has_buffered_pushes():
            with pytest.raises(optstep.Error) as refusal:
                session.handle.restore(path)
            assert refusal.value.reason == "CHECKPOINT_MISMATCH"
            self.record_event(refusal.value.reason)
            session.export = None
            return
        self.record_event("restore", session)
        session.handle.restore(path)
        session.model.restore(exported)

    def restore_weights(self, session):
        """Make a weights-only export, run another action, and restore the export."""
        session.handle.export(path := self.directory / "weights.safetensors", weights_only=True)
        assert dict(safetensors.deserialize(path.read_bytes())) == {
            name: {"dtype": SAFETENSORS_DTYPES[array.dtype.name], "shape": list(array.shape), "data": array.tobytes()}
            for name, array in session.model.get_parameters().items()
        }
        exported = session.model.export_weights()
        self.run_action("push", session)
        self.record_event("weights-only restore", session)
        session.handle.restore(path)
        session.model.restore(exported)

    def export_and_import(self, session):
        self.record_event("import", session)
        session.handle.export(path := self.directory / "import.safetensors")
        model, session_id = session.model.export(), self.choose(SESSION_IDS)
        if session_id in self.sessions:
            self.delete(self.sessions[session_id])
        self.sessions[session_id] = LiveSession(self.client.import_session(session_id, path), model, durable=True)

    def restart(self, _):
        self.close_rounds(max_waiting_count=1)
        self.restart_server(self.choose(self.host.CRASH_KINDS))

    def restart_during_push(self, session):
        """Crash at a random time in a push, before or after its commit. The retry must apply it exactly once."""
        session = self.ensure_durable(session)
        self.close_rounds(max_waiting_count=0)
        self.push(session)
        time.sleep(self.random.exponential(PUSH_SECONDS[self.scenario["size"]]))
        print("    the push has returned:", session.calls[-1][-1].done())
        self.restart_server(crash_kind := self.choose(self.host.CRASH_KINDS))
        self.record_event(f"{crash_kind} during a push")

    def ensure_durable(self, session):
        """Return the session, or a new one under its ID if it is not durable."""
        if not session.durable:
            self.run_action("delete", session)
            self.create(None, session.handle.id, durable=True)
            self.check_invariants()
        return self.sessions[session.handle.id]

    def restore_checkpoint(self, session):
        """Make the server write a checkpoint, run another action, and roll back to the checkpoint."""
        session = self.ensure_durable(session)
        self.host.write_checkpoint(session.handle.id)
        exported, (checkpoint,) = session.model.export(), session.handle.list_checkpoints()
        assert (checkpoint.version, checkpoint.steps) == (session.model.version, session.model.steps)
        self.run_action(self.choose(["push", "assign"]), session)
        self.record_event("server checkpoint")
        session.handle.restore_checkpoint(checkpoint.number)
        session.model.restore(exported)

    def lose_journal(self, session):
        """Empty a journal that has one acknowledged change. Every client gets `DataLoss` until that is accepted."""
        session = self.ensure_durable(session)
        session_id, directory = session.handle.id, self.host.server.get_session_directory(session.handle.id)
        self.close_rounds(max_waiting_count=0)
        self.restart_server("shutdown")
        lost_handle = self.make_untracked_change(session)
        self.restart_server("crash", lambda: [path.write_bytes(b"") for path in directory.glob("journal-*")])
        for call in (session.handle.pull, lambda: self.client.session(session_id)):
            with pytest.raises(optstep.DataLoss, match="acknowledged"):
                call()
        report = self.client.recover_session(session_id, accept=True)
        assert (report.version, report.acknowledged_version) == (session.model.version, lost_handle.version)
        self.check_lost_handle(session, lost_handle, "lost journal")

    def restore_backup(self, session):
        session = self.ensure_durable(session)
        directory, backup = self.host.server.get_session_directory(session.handle.id), self.directory / "backup"
        self.close_rounds(max_waiting_count=0)
        self.restart_server("crash", lambda: shutil.copytree(directory, backup))
        lost_handle = self.make_untracked_change(session)
        self.restart_server(
            self.choose(self.host.CRASH_KINDS), lambda: (shutil.rmtree(directory), backup.rename(directory))
        )
        self.check_lost_handle(session, lost_handle, "restored backup")

    def make_untracked_change(self, session):
        """Return a new handle that has made a change of which the model does not know."""
        (handle := self.client.session(session.handle.id)).assign({COUNTER: np.array([-1, -1])})
        return handle

    def check_lost_handle(self, session, lost_handle, event):
        """The handle's version does not become valid when the session reaches it again."""
        self.check_invariants()
        self.run_action("assign", session)
        with pytest.raises(optstep.DataLoss, match="not in the history"):
            lost_handle.pull()
        self.record_event(event)

    def close_rounds(self, max_waiting_count):
        """After a crash, waiting workers retry in any order, which would decide the options and stored values."""
        for session in self.sessions.values():
            while len(session.calls) > max_waiting_count:
                self.run_action("push", session)

    def restart_server(self, crash_kind, change_files=lambda: None):
        self.host.CRASH_KINDS[crash_kind](self.host.server)
        change_files()
        if any(self.directory.glob("data/sessions/*/delta-*")):
            self.record_event("restart from a delta")
        self.host.server.start()
        for session in list(self.sessions.values()):
            self.record_event(crash_kind, session)
            session.restart_version = session.model.version
            if not session.durable:
                self.remove_session(session)

    def advance_clock(self, _):
        """Checking the invariants reads every session, which resets its idle time. So does a waiting push."""
        for _ in range(2):
            self.host.advance_clock(0.6 * TTL)
            self.check_invariants()
        self.host.advance_clock(TTL)
        for session in [each for each in self.sessions.values() if each.model.ttl]:
            if session.calls:
                self.record_event("ttl exceeded while waiting")
            else:
                self.wait_for_expiry(session)

    def wait_for_expiry(self, session):
        wait_until(lambda: session.handle.id not in [each.session_id for each in self.client.list_sessions()])
        self.remove_session(session)
        self.record_event("expired")

    def create(self, _, session_id=None, *, durable=False):
        session_id = session_id or self.choose(SESSION_IDS)
        # The main tensor is most often float32, the only dtype that a wire encoding changes.
        dtypes = [self.choose([np.float32, self.choose(DTYPES.values())]), *DTYPES.values()]
        tensors = {f"t{index}": self.generate_tensor(f"t{index}", dtype) for index, dtype in enumerate(dtypes)}
        aggregation = dimensions.AGGREGATIONS[self.scenario["aggregation"]]
        model = ReferenceSession(
            tensors,
            aggregation,
            clip_norm=self.choose([None, None, 4.0]),
            ttl=self.choose([None, TTL]),
            clip_push_norm=self.choose([None, None, None, CLIP_PUSH_NORM]),
        )
        durable = durable or bool(self.random.random() < 0.75)
        arguments = session_id, model.get_parameters(), model.get_groups()
        options = {"durable": durable, "aggregation": aggregation, "clip_norm": model.clip_norm, "ttl": model.ttl}
        options["clip_push_norm"] = model.clip_push_norm
        if session_id in self.sessions:
            with pytest.raises(optstep.AlreadyExists):
                self.client.create_session(*arguments, **options)
        else:
            self.sessions[session_id] = LiveSession(self.client.create_session(*arguments, **options), model, durable)

    def delete(self, session):
        self.client.delete_session(session.handle.id)
        self.remove_session(session)
        with pytest.raises(optstep.NotFound):
            self.client.delete_session(session.handle.id)

    def remove_session(self, session):
        self.deleted_handles.append(self.sessions.pop(session.handle.id).handle)
        for _, _, future in session.calls:
            assert isinstance(future.exception(TIMEOUT), optstep.NotFound)

    def pull_rows(self, session):
        name = self.choose(session.model.tensors)
        parameter = session.model.tensors[name].get_parameter()
        rows = self.random.integers(len(parameter), size=self.random.integers(6))
        np.testing.assert_array_equal(session.handle.pull(rows={name: rows})[name], parameter[rows], strict=True)

    def leave_and_join(self, session):
        if not session.calls:  # Leaving could close an open Sync round.
            session.handle.leave()
            assert session.handle.join().version == session.model.version
            session.model.members.add(session.handle.worker)

    def step_momentum(self, _):
        weights, gradient = self.random.normal(size=(2, *SHAPES["small"]))
        self.velocity = self.velocity or ReferenceTensor("momentum", weights)
        result = self.client.momentum_step(weights, gradient, session_id="velocity", **vars(RULES["momentum"]))
        self.velocity.weights = weights
        self.velocity.step(gradient)
        assert_close(result, (self.velocity.weights, self.velocity.state["velocity"]))

    def step_stateless(self, _):
        kind, weights, state = self.choose(RULES), self.random.normal(size=SHAPES["small"]), None
        assert_close(self.client.gradient_step(weights, weights, 0.25), 0.75 * weights)
        expected = ReferenceTensor(kind, weights)
        for _ in range(2):
            expected.step(gradient := generate_gradient(self.random, kind, weights.shape))
            weights, state = self.client.apply(RULES[kind], weights, gradient, state)
        expected.check_reply(weights)
