"""The methods of a session handle, as generators without I/O. `optstep.Session` and `optstep.aio.Session` run them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optstep.aggregation import Elastic, Sync
from optstep.errors import InvalidArgument, NotFound
from optstep.operations import session_files
from optstep.operations.handle_state import validate_count
from optstep.operations.read_versions import PushedNames
from optstep.operations.results import OutputArrays, ReplySpec
from optstep.operations.session_assignments import AssignmentOperations
from optstep.operations.session_reads import ReadOperations
from optstep.operations.step_request import StepRules, build_step_batch, build_step_request, flatten_new_values
from optstep.options import make_integer_validator
from optstep.protocol.address import StrPath
from optstep.protocol.compression import RAW_ENCODING, get_encoding
from optstep.rpc.call import Call, ConnectionState, Operation, Progress
from optstep.rpc.shared_memory import SharedArrays
from optstep.settings import SessionInfo
from optstep.storage_info import CheckpointInfo
from optstep.tensors.batch import Batch, FlattenedArgument
from optstep.tensors.layout import FLOATS, GRADIENT
from optstep.tensors.parallel_copy import copy_arrays
from optstep.v1 import optimizer_pb2 as pb


def send_deletion(link: ConnectionState, session_id: str, incarnation: str) -> Operation[None]:
    """Delete this incarnation of the session, or any incarnation if `incarnation` is empty."""
    link.velocities.pop(session_id, None)
    call = Call(link, pb.DeleteSessionRequest(session_id=session_id, incarnation=incarnation), changes=True)
    try:
        yield from call.run(lambda _: None)
    except NotFound as error:
        # NotFound is a success if an earlier attempt may have deleted the session. The reason "NOT_FOUND" comes from
        # a proxy and not from the server, so it says nothing about the session.
        if not call.may_have_applied or error.reason == "NOT_FOUND":
            raise


class SessionOperations(ReadOperations, AssignmentOperations):
    """Adds steps, files and membership to the reads and assignments."""

    def step(
        self,
        grads: Any,
        *,
        lr: float | None = None,
        rule: StepRules = None,
        weight: float = 1.0,
        expected_version: int | None = None,
        out: Any = None,
        clip_norm: float | None = None,
        stored: Any = None,
        follow_round: bool = False,
        upload: str | None = None,
        download: str | None = None,
        base_version: int | None = None,
        copy: bool = False,
        metrics: Mapping[str, Any] | None = None,
    ) -> Operation[Any]:
        """Apply gradients, and return the new values of their parameters.

        Args:
            grads: The gradients, nested as the parameters. A tensor that is omitted does not change. A tensor whose
                gradient is None does not change either, but is returned. A sparse gradient is given as `Rows`.
            lr: The learning rate of every group, for this step only.
            rule: Options for this step only: one rule for all groups, or a list with a rule or None for each.
            weight: This push's weight in its round's mean, such as its number of examples.
            expected_version: Raises `Conflict` unless the session is at this version.
            out: Arrays, nested as `grads`, to write the result into. They change only if the step succeeds.
            clip_norm: Overrides the session's `clip_norm` for this step.
            stored: New values for tensors that have no rule, such as counters. They commit with the step.
            follow_round: If the open round has other options than this push, uses those instead of raising.
            upload: Compresses the gradients: "bfloat16" rounds float32, and "int8" and "int4" quantize large dense
                tensors, with error feedback.
            download: The same for the parameters in the reply, which "int8" and "int4" send as deltas. The result
                keeps its dtype, and the server's values are not rounded.
            base_version: The version of the weights that the gradients were computed from. By default, the oldest
                version at which this handle last received their tensors or rows.
            copy: Copies the gradients before the step begins, as `submit` always does.
            metrics: Numbers by name, such as the loss, whose weighted means over the step go into `last_step`.

        Returns:
            The new parameters, nested as `grads`, with `Rows` for each `Rows` gradient. With `out`, that object.
        """
        request = build_step_request(lr, rule, weight, clip_norm, metrics)
        gradients = FlattenedArgument.from_value(GRADIENT, grads, self.structure)
        batch, shared = self._build_batch(gradients, stored, upload)
        pushed = self._set_push_fields(request, batch, expected_version, base_version, follow_round)
        reply_spec = self._reply_spec
        if reply_spec.layout is not batch.layout or reply_spec.structure is not gradients.structure:
            reply_spec = self._reply_spec = ReplySpec(batch.layout, gradients.structure, self._entries)
        request.early_reply = True
        if reply_spec.fetched_names:
            request.fetch.extend(reply_spec.fetched_names)
        encoding = get_encoding("download", download)
        if reply_spec.has_unknown_tensors:  # Decoding needs each parameter's dtype.
            encoding = RAW_ENCODING
        encoding.set_reply_encoding(request)
        call = self._create_step_call(request, batch, shared, reply_spec.nbytes)
        if copy:
            call.copy_inputs()
        if out is not None:
            call.deliver = OutputArrays(out, reply_spec, self._shared).fill

        def finish(completed: Call) -> Any:
            self._record_step(completed, pushed, reply_spec.fetched_names)
            if out is not None:
                return out
            return reply_spec.build_result(completed.reply, completed.batch, encoding, self.link.buffer_pool)

        return self._run_step(call, finish, upload, download)

    def push(
        self,
        grads: Any,
        *,
        lr: float | None = None,
        rule: StepRules = None,
        weight: float = 1.0,
        expected_version: int | None = None,
        clip_norm: float | None = None,
        stored: Any = None,
        follow_round: bool = False,
        upload: str | None = None,
        base_version: int | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> Operation[None]:
        """Apply gradients as `step` does, but download no parameters, and return None.

        Args:
            grads: The gradients, nested as the parameters. A tensor that is omitted, or None, does not change.
            lr: The learning rate of every group, for this step only.
            rule: Options for this step only: one rule for all groups, or a list with a rule or None for each.
            weight: This push's weight in its round's mean, such as its number of examples.
            expected_version: Raises `Conflict` unless the session is at this version.
            clip_norm: Overrides the session's `clip_norm` for this step.
            stored: New values for tensors that have no rule, such as counters. They commit with the step.
            follow_round: If the open round has other options than this push, uses those instead of raising.
            upload: Compresses the gradients, as in `step`: "bfloat16", "int8" or "int4".
            base_version: The version of the weights that the gradients were computed from, as in `step`.
            metrics: Numbers by name, such as the loss, whose weighted means over the step go into `last_step`.
        """
        request = build_step_request(lr, rule, weight, clip_norm, metrics)
        request.omit_parameters = True
        gradients = FlattenedArgument.from_value(GRADIENT, grads, self.structure)
        batch, shared = self._build_batch(gradients, stored, upload)
        self._set_push_fields(request, batch, expected_version, base_version, follow_round)
        return self._run_step(self._create_step_call(request, batch, shared, 0), self._record_step, upload, None)

    def abstain(self) -> Operation[Any]:
        """Take part in the `Sync` or `Elastic` round without contributing a gradient. Otherwise, this is `pull`.

        Returns:
            All parameters, once the round has closed.
        """
        if not isinstance(self.description.settings.aggregation, Sync | Elastic):
            return self.pull()
        return self.step(None)

    def _build_batch(
        self, gradients: FlattenedArgument, stored: Any, upload: str | None
    ) -> tuple[Batch, SharedArrays | None]:
        new_values = None if stored is None else flatten_new_values(stored, self.structure, self._entries)
        encoding = get_encoding("upload", upload)
        batch, shared = build_step_batch(gradients, new_values, self._shared if encoding.supports_zero_copy else None)
        return encoding.encode_gradients(batch), shared

    def _set_push_fields(
        self,
        request: pb.StepRequest,
        batch: Batch,
        expected_version: int | None,
        base_version: int | None,
        follow_round: bool,
    ) -> PushedNames:
        """Set the guard, worker and base versions of `request`, and return the names of the tensors in `batch`."""
        self.add_guard(request, changes=True, expected_version=expected_version)
        if aggregation := self.description.settings.aggregation:
            request.worker.CopyFrom(self._worker)
            request.follow_round = follow_round
            self.start_heartbeats()
        last_layout, pushed = self._last_push
        if last_layout is not batch.layout:
            pushed = PushedNames.from_layout(batch.layout, aggregation)
            self._last_push = batch.layout, pushed
        if base_version is not None:
            request.base_version = validate_count("base_version", base_version)
        elif aggregation or expected_version is None:
            request.base_version, newer_versions = self._read_versions.get_base_versions(pushed, batch, self.version)
            if newer_versions:
                request.tensor_base_versions.update(newer_versions)
        return pushed

    def _create_step_call(
        self, request: pb.StepRequest, batch: Batch, shared: SharedArrays | None, reply_bytes: int
    ) -> Call:
        aggregation = self.description.settings.aggregation
        round_timeout = aggregation.timeout if isinstance(aggregation, Sync | Elastic) else 0
        call = Call(self.link, request, batch, changes=True, wait=round_timeout, reply_bytes=reply_bytes)
        call.shared = shared
        return call

    def _run_step[T](
        self, call: Call, finish: Callable[[Call], T], upload: str | None, download: str | None
    ) -> Operation[T]:
        quantizers, run = (
            (get_encoding("upload", upload).quantizer, get_encoding("download", download).quantizer),
            call.run,
        )
        if quantizers != (None, None):
            run = self._quantization.prepare_step(call, self.description, *quantizers).run
        return (
            self._retry_as_worker(call, run, finish) if self.description.settings.aggregation is None else run(finish)
        )

    def _retry_as_worker[T](
        self, call: Call, run: Callable[[Callable[[Call], T]], Operation[T]], finish: Callable[[Call], T]
    ) -> Operation[T]:
        """Run a push that names no worker, and again with one if another handle has configured rounds meanwhile."""
        try:
            return (yield from run(finish))
        except InvalidArgument as error:
            if error.reason != "WORKER_REQUIRED":
                raise
        yield from self.info()
        self.start_heartbeats()
        call.request.worker.CopyFrom(self._worker)
        call.timeout += getattr(self.description.settings.aggregation, "timeout", 0)
        return (yield from run(finish))

    def _record_step(self, completed: Call, returned: PushedNames | None = None, fetched: Sequence[str] = ()) -> None:
        self._record_outcome(outcome := completed.response.outcome)
        self.counted, aggregation = not outcome.missed, self.description.settings.aggregation
        self._read_versions.record_step(outcome, aggregation, completed.batch, returned, fetched)

    def shared_arrays(self) -> Operation[tuple[Any, Any]]:
        """Return arrays for zero-copy steps.

        Write into the gradients, then call `step(gradients, out=parameters)`. Over a Unix socket the server reads and
        writes these arrays directly; with other transports they are ordinary arrays. A handle has one such pair, for
        one thread at a time.

        Returns:
            (gradients, parameters), each nested as the session's parameters. The parameters start at the session's
            current values, and change only when such a step succeeds. A tensor that has no rule has None for its
            gradient.
        """
        optimized_names = {name for names, rule in self.description.settings.groups if rule for name in names or ()}
        shared = self._shared or self.share(
            [entry.name for entry in self._entries.values() if entry.name in optimized_names and entry.dtype in FLOATS]
        )
        parameters = yield from self.pull(list(self._entries))
        copy_arrays(shared.parameters, [parameters[name] for name in shared.names], shared.layout.nbytes)
        parameters |= zip(shared.names, shared.parameters, strict=True)
        gradients = dict(zip(shared.names, shared.gradients, strict=True))
        names = self.structure.names
        # A session of Python numbers gets arrays too, since numbers are immutable.
        structure = self.structure.with_array_leaves()
        return structure.build(list(map(gradients.get, names))), structure.build([parameters[name] for name in names])

    def share(self, names: Sequence[str]) -> SharedArrays:
        """Replace the handle's shared arrays with new, zero-filled ones for the tensors `names`."""
        optimized = [self._entries[name] for name in names]
        stored_bytes = sum(entry.nbytes for entry in self._entries.values()) - sum(entry.nbytes for entry in optimized)
        self._shared = SharedArrays(optimized, stored_bytes)
        return self._shared

    def export(self, path: StrPath, *, weights_only: bool = False, progress: Progress | None = None) -> Operation[None]:
        """Write the parameters, state and settings to one safetensors file, which `import_session` continues from.

        Args:
            path: The file to create or replace atomically, on the client's machine.
            weights_only: Writes only the model's tensors, in the model's own dtypes, for other libraries to load.
            progress: Called with the bytes received so far and the total bytes.
        """
        return session_files.export_session(self, path, weights_only, progress)

    def restore(self, path: StrPath, *, progress: Progress | None = None) -> Operation[None]:
        """Roll the weights, state and step counts back to an export, atomically. Running workers continue from it.

        The session's settings do not change.

        Args:
            path: An export, or a model as `import_session` accepts it. A model resets the state and step counts.
            progress: Called with the bytes sent so far and the total bytes.
        """
        return session_files.restore_session(self, path, progress)

    def list_checkpoints(self) -> Operation[list[CheckpointInfo]]:
        """Return the checkpoints that the server has written with --checkpoint-interval, oldest first."""
        call = Call(self.link, self.add_guard(pb.ListCheckpointsRequest()))
        messages = yield from call.run(lambda completed: completed.response.checkpoints)
        field_names = CheckpointInfo.__dataclass_fields__
        return [
            CheckpointInfo(message.number, damage=message.damage)
            if message.damage
            else CheckpointInfo(**{name: getattr(message, name) for name in field_names})
            for message in messages
        ]

    def restore_checkpoint(self, number: int) -> Operation[None]:
        """Roll back to one of the server's checkpoints, as `restore` does to an export.

        Args:
            number: The checkpoint's `number`, from `list_checkpoints`.
        """
        request = pb.AssignRequest(checkpoint_number=make_integer_validator(1, 2**63)("number", number))
        return self.send_assignment(request, None)

    def join(self) -> Operation[SessionInfo]:
        """Register as the worker `self.worker`, replacing any earlier handle of that name. This undoes `leave`.

        Returns:
            The session's current status, as from `info`.
        """
        return self.join_with_checkpoint("")

    def join_with_checkpoint(self, checkpoint_id: str) -> Operation[SessionInfo]:
        """Join, and announce to the other workers that this one has loaded the checkpoint."""
        request = self.add_guard(pb.JoinSessionRequest(worker=self._worker, checkpoint_id=checkpoint_id))

        def finish(completed: Call) -> SessionInfo:
            self._is_worker = True
            return self._record_info(completed)

        return Call(self.link, request).run(finish)

    def leave(self) -> Operation[None]:
        """Stop rounds from waiting for this worker, and stop its heartbeats."""
        self._stop_heartbeats()
        return Call(self.link, self.add_guard(pb.LeaveSessionRequest(worker=self._worker))).run(lambda _: None)

    def delete(self) -> Operation[None]:
        """Delete the session and its stored data. Raises `NotFound` if it has already been deleted."""
        return send_deletion(self.link, self.id, self.incarnation)
