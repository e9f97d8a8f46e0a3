"""Moving weights between a model and its session. Both adapters are built on this."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from optstep.aggregation import Aggregation, Buffered, Elastic, Sync
from optstep.client import Session
from optstep.errors import Conflict, Error, quote
from optstep.model_spec import ModelSpec
from optstep.protocol.compression import get_encoding
from optstep.rpc.call import Operation
from optstep.rules import Average
from optstep.settings import Group, SessionInfo
from optstep.tensors.layout import MASTER, Array
from optstep.tensors.parallel_copy import are_bitwise_equal
from optstep.tensors.types import Rows
from optstep.torch.flat_buffer import MIN_TENSOR_COUNT, FlatParameterBuffer
from optstep.torch.session_setup import (
    complete_groups,
    get_rules_by_name,
    get_tensor_names,
    is_imported,
    is_optimizer_rule,
)
from optstep.torch.state_conversion import SessionState
from optstep.torch.step_runner import PendingCall, StepRunner
from optstep.torch.tracked_model import TrackedModel
from optstep.torch.tracked_tensor import TrackedTensor
from optstep.v1 import optimizer_pb2 as pb
from optstep.v1.session_pb2 import Outcome


class WireFormats(NamedTuple):
    """The `upload` and `download` arguments of `Session.step`."""

    upload: str | None
    download: str | None

    def validate(self) -> WireFormats:
        get_encoding("upload", self.upload)
        get_encoding("download", self.download)
        return self


class ModelSynchronizer:
    """Transfers only the tensors that have changed, so frozen weights cross the wire once.

    Attributes:
        version: The session version that the model's baselines are of.
        steps: The session's number of steps at that version.
        counted: Whether the last push went into a step.
        inexact_names: The tensors whose baselines may not be the session's: they were rounded, or are a checkpoint's.
        min_flat_tensor_count: With fewer optimized tensors than this, steps use no `FlatParameterBuffer`.
    """

    def __init__(self, model: TrackedModel, session: Session, formats: WireFormats) -> None:
        self.model, self.session, self.formats = model, session, formats
        self.version, self.steps, self.counted = session.version, session.steps, True
        self.runner = StepRunner(self._recover)
        self._initial_aggregation = self.aggregation
        self._averaged: tuple[object, set[str]] = None, set()
        self.inexact_names: set[str] = set()
        self.min_flat_tensor_count = MIN_TENSOR_COUNT
        self._flat_buffer: FlatParameterBuffer | None = None
        self._flat_buffer_case: tuple[object, object] = None, None  # The parameters and groups that it was chosen for.

    def __str__(self) -> str:
        return f"session {quote(self.session.id)}"

    @property
    def aggregation(self) -> Aggregation | None:
        """The session's aggregation, as of the last reply."""
        return self.session.description.settings.aggregation

    @property
    def is_lockstep(self) -> bool:
        """Whether every worker takes part in every step."""
        return isinstance(aggregation := self.aggregation, Sync) and aggregation.quorum is None

    @property
    def groups(self) -> tuple[Group, ...]:
        """The session's groups, as last described."""
        return self.session.description.settings.groups

    @property
    def last_outcome(self) -> Outcome:
        return self.session._operations.last_outcome

    def _run[T](self, script: Operation[T]) -> T:
        return self.session._driver.run(script)

    def _get_averaged_names(self) -> set[str]:
        if self._averaged[0] is not (groups := self.groups):
            self._averaged = groups, {name for name, rule in get_rules_by_name(groups).items() if type(rule) is Average}
        return self._averaged[1]

    def get_trainable_names(self) -> list[str]:
        rules = get_rules_by_name(self.groups)
        return [each.name for each in self.model.parameters if each.tensor.requires_grad and each.name in rules]

    # Reading.

    def announce_checkpoint(self, checkpoint_id: str) -> SessionInfo:
        return self._run(self.session._operations.join_with_checkpoint(checkpoint_id))

    def read_state(
        self, names: Collection[str], *, slot: str = "", with_weights: bool = False
    ) -> tuple[dict[str, Array], SessionState]:
        """Return these tensors' state, and optionally their weights, of one version. `last_outcome` says which."""
        request = pb.PullRequest(names=names, include_state=bool(names), slot=slot)
        request.omit_parameters = not (names and with_weights)
        weights, state = self._run(self.session._operations.read_tensors(request))
        return weights if names and with_weights else {}, state

    def read_all(self) -> dict[str, Array]:
        """Download every tensor of the model, and move to that version. The caller must record them as baselines."""
        values: dict[str, Array] = self.session.pull(list(self.model.tensors))
        self.version, self.steps = self.last_outcome.version, self.last_outcome.steps
        return values

    def find_remote_changes(self, info: SessionInfo, returned: Collection[str] = (), returned_at: int = 0) -> list[str]:
        """Return the tensors that the session has changed since they were loaded. `returned` were loaded later."""
        return [
            spec.name
            for spec, version in zip(info.parameters, info.tensor_versions, strict=True)
            if spec.name in self.model.tensors and version > (returned_at if spec.name in returned else self.version)
        ]

    def load_changes(self, names: Iterable[str] = (), returned: Collection[str] = (), returned_at: int = 0) -> None:
        """Load `names`, and every tensor that the session has changed since it was loaded."""
        info, session_names = self.session.info(), get_tensor_names(self.session)
        version, steps = info.version, info.steps
        names = [name for name in names if name in session_names and name in self.model.tensors]
        if stale := [*names, *self.find_remote_changes(info, returned, returned_at)]:
            values, outcome = self.session.pull(stale), self.last_outcome
            self.model.load(values)
            if outcome.omitted_version <= info.version:
                version, steps = outcome.version, outcome.steps
        self.version, self.steps = version, steps

    def pull(self) -> None:
        """Make the model equal to the session, whatever has happened to either."""
        self.runner.pending = None
        self.model.refresh()
        self.load_changes([*self.model.find_modified(), *self.inexact_names])
        self.inexact_names.clear()

    def find_differences(self, values: Mapping[str, Array], info: SessionInfo) -> list[str]:
        """Return the tensors for which the session does not have `values`, which default to the model's."""
        changed_remotely = [*self.find_remote_changes(info), *values]
        remote = self.session.pull(changed_remotely) if changed_remotely else {}
        local = self.model.read(remote.keys() - values.keys()) | dict(values)
        differences = [name for name in self.model.find_modified() if name not in remote]
        return differences + [name for name in remote if not are_bitwise_equal(remote[name], local[name])]

    # Stepping.

    def run_step(self, step: Callable[[], None]) -> None:
        if (self.aggregation is None) != (self._initial_aggregation is None):
            raise Conflict(
                f"{self} was configured from aggregation={self._initial_aggregation} to {self.aggregation}, and a "
                "running adapter cannot change to or from None; create the adapter again",
                "SESSION_DIFFERS",
            )
        if self._flat_buffer:
            self._flat_buffer.are_views_current = False
        self.runner.run_step(step)

    def _recover(self, error: Error) -> bool:
        if error.reason == "TOO_STALE":
            self.abstain()
            return True
        if error.reason != "VERSION_MISMATCH":
            return False
        if self.was_restored():
            self.pull()
            self.counted = False
            return True
        error.args = (
            f"{error}: something else has changed it, or an interrupted step has been applied. Call pull() to "
            "continue from there; workers that share a session need an aggregation",
        )
        return False

    def was_restored(self) -> bool:
        """Return whether the session's latest change is a `Session.restore` that the model has not loaded."""
        info = self.session.info()
        return self.version < info.version == info.restored_version and not info.restored_checkpoint_id

    def get_flat_gradients(self, groups: Sequence[Sequence[TrackedTensor]]) -> dict[str, Array] | None:
        """Return the gradients of these parameters in the session's shared arrays, if a step is faster from there."""
        case = groups, self.groups
        if case[0] is not self._flat_buffer_case[0] or case != self._flat_buffer_case:
            self._flat_buffer, self._flat_buffer_case = None, case
            if not self._get_averaged_names() and self.formats == (None, None):
                self._flat_buffer = FlatParameterBuffer.create_if_faster(
                    self.session, list(chain(*groups)), self.min_flat_tensor_count
                )
        return self._flat_buffer.gradients if self._flat_buffer and self._flat_buffer.copy_gradients() else None

    def find_possibly_modified(
        self, candidates: Sequence[TrackedTensor], gradients: dict[str, Any], addresses: list[int]
    ) -> Iterable[TrackedTensor]:
        """Return the candidates that may have been edited, before a step with these gradients.

        `addresses` has the `data_ptr` of each parameter that was passed to `get_flat_gradients`.
        """
        flat_buffer = self._flat_buffer
        if flat_buffer and gradients is flat_buffer.gradients and flat_buffer.matches_model(addresses):
            candidates = [] if len(candidates) == len(gradients) else [t for t in candidates if t.name not in gradients]
        return self.model.find_possibly_modified(candidates)

    def build_push(
        self, gradients: dict[str, Any], candidates: Iterable[TrackedTensor], options: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return a step's `grads` and `stored`, with the `candidates` buffers that have changed. Updates `options`."""
        buffers = {buffer.name: buffer.read() for buffer in candidates if buffer.is_modified()}
        averaged = self._get_averaged_names()
        stored = {name: array for name, array in buffers.items() if name not in averaged}
        options |= {"stored": stored or None, "upload": self.formats.upload}
        if returned := [name for name in buffers if self.aggregation or name in averaged]:
            gradients = gradients | {name: buffers[name] if name in averaged else None for name in returned}
        if self.aggregation is None:
            options["expected_version"] = self.version
        else:
            # Where a worker can be left out of a round, its schedule drifts from the others'.
            follows_round = isinstance(self.aggregation, Sync | Elastic | Buffered) and not self.is_lockstep
            options |= {"base_version": self.version, "follow_round": follows_round}
        return gradients, stored

    def push(self, gradients: dict[str, Any], **options: Any) -> None:
        """Send gradients and the buffers that have changed, and load the result. A gradient of None only fetches."""
        flat_buffer = self._flat_buffer if self._flat_buffer and gradients is self._flat_buffer.gradients else None
        is_sparse = not flat_buffer and Rows in map(type, gradients.values())
        gradients, stored = self.build_push(gradients, self.model.buffers, options)
        if self.aggregation:
            stored = {}  # The reply has them.

        if is_sparse and self.aggregation:  # Other workers change other rows, so whole tables must be fetched.
            send = partial(self.session.push, gradients, **options)
            finish = partial(self._finish_push, list(gradients))
        elif flat_buffer:
            outputs = self.model.allocate_buffer_outputs(gradients)
            arguments, out = flat_buffer.get_step_arguments(gradients, outputs)
            send = partial(self.session.step, arguments, out=out, **options)
            finish = partial(self._finish_step, gradients, stored, flat_buffer, outputs)
        else:
            out = None if is_sparse else self.model.get_output_arrays(gradients)
            send = partial(self.session.step, gradients, out=out, download=self.formats.download, **options)
            finish = partial(self._finish_step, gradients, stored, None, None)
        self._send(send, finish, is_step=True)

    def _send(self, send: Callable[[], Any], finish: Callable[[Outcome, Any], None], *, is_step: bool) -> None:
        """Send a change. `finish` gets its outcome and its result."""
        outcomes: list[Outcome] = []

        def finish_with_outcome(result: Any) -> None:
            outcomes.append(self.last_outcome)  # A repeated `finish` needs the first, as it makes calls of its own.
            finish(outcomes[0], result)

        self.runner.send(PendingCall(send, finish_with_outcome, is_step))

    def _finish_push(self, names: list[str], outcome: Outcome, _: None) -> None:
        self.counted = not outcome.missed
        self.load_changes(names)

    def _finish_step(
        self,
        returned: Collection[str],
        stored: Mapping[str, Array],
        flat_buffer: FlatParameterBuffer | None,
        buffer_outputs: dict[str, Array] | None,
        outcome: Outcome,
        values: Any,
    ) -> None:
        self.counted = not outcome.missed
        self.model.record_baselines(stored)
        if self.formats.download:
            self.inexact_names.update(returned)
        elif self.inexact_names:
            self.inexact_names.difference_update(returned)
        if flat_buffer:
            flat_buffer.load()
        self.model.load(values if buffer_outputs is None else buffer_outputs)
        if self.aggregation and outcome.omitted_version > self.version:
            self.load_changes((), returned, outcome.version)
        else:
            self.version, self.steps = outcome.version, outcome.steps

    def abstain(self) -> None:
        """Add nothing to this step, delay no other worker, and load what the others have changed."""
        if isinstance(self.aggregation, Sync | Elastic):
            send = partial(self.session.push, {}, base_version=self.version)
            self._send(send, lambda *_: self._finish_abstention(), is_step=True)
        elif self.aggregation:
            self._finish_abstention()
        self.counted = False

    def _finish_abstention(self) -> None:
        self.counted = False
        self.load_changes([*self.model.find_modified(), *self.inexact_names])

    # Assigning.

    def assign(
        self,
        values: Mapping[str, Array],
        state: SessionState | None = None,
        *,
        groups: Sequence[Group] | None = None,
        expected_version: int | None,
        **options: Any,
    ) -> None:
        """Change the session. `groups` are the new optimized groups, and `options` are fields of AssignRequest."""
        request = pb.AssignRequest(**options)
        if groups is not None:
            groups = complete_groups(groups, self.model, self.aggregation, self.groups)
            request.model_spec = self.build_model_spec().to_json()
        calls = self.session._operations
        self._run(calls.send_assignment(request, dict(values), state, groups=groups, expected_version=expected_version))

    def try_assign(self, *args: Any, **kwargs: Any) -> bool:
        """Call `assign`, and return False if the session was not at `expected_version`."""
        try:
            self.assign(*args, **kwargs)
        except Conflict as error:
            if error.reason != "VERSION_MISMATCH":
                raise
            return False
        return True

    def build_model_spec(self) -> ModelSpec:
        previous = ModelSpec.from_json(self.session.description.settings.model_spec)
        return self.model.build_spec(get_tensor_names(self.session), previous)

    def find_added_tensors(self) -> list[str]:
        """Return the model's tensors that the session lacks, or has only as leftovers of a run that was rolled back."""
        session_names, settings = get_tensor_names(self.session), self.session.description.settings
        leftovers = set(ModelSpec.from_json(settings.model_spec).unused) - get_rules_by_name(self.groups).keys()
        return [
            name
            for name, tracked in self.model.tensors.items()
            if name not in session_names or (name in leftovers and not tracked.has_baseline)
        ]

    def upload_edits(
        self, names: Iterable[str], state: SessionState | None = None, groups: Sequence[Group] | None = None
    ) -> None:
        """For a lone worker: change the session, provided that nothing else has."""
        values = {name: array.copy() for name, array in self.model.read(names).items()}

        def finish(outcome: Outcome, _: None) -> None:
            self.model.record_baselines(values)
            self.version = outcome.version

        send = partial(self.assign, values, state, groups=groups, expected_version=self.version, steps=self.steps)
        self._send(send, finish, is_step=False)

    def advance_past_regrouping(self) -> None:
        """Load tensors that are new to the model. Take the latest version if that leaves no other tensor stale."""
        added = [name for name, tracked in self.model.tensors.items() if not tracked.has_baseline]
        info = self.session.info()
        if added:
            self.model.load(self.session.pull(added))
        if set(self.find_remote_changes(info)) <= set(added):
            self.version, self.steps = info.version, info.steps

    def has_state(self, state: SessionState) -> bool:
        """Return whether the session has these values of its optimizer state."""
        _, current = self.read_state({name for values in state.values() for name in values})
        return all(
            current.get(slot, {}).get(name) is not None
            and are_bitwise_equal(np.asarray(value), np.asarray(current[slot][name]))
            for slot, values in state.items()
            for name, value in values.items()
            if slot != MASTER
        )

    def adopt_imported_session(self, groups: Sequence[Group]) -> None:
        """Give a session that came from a file the groups that it would have if this model had created it."""
        info = self.session.description
        while is_imported(info) or self._lacks_averaged_group(info):
            required = groups if is_imported(info) else [each for each in self.groups if is_optimizer_rule(each.rule)]
            self.try_assign({}, groups=required, expected_version=info.version)
            info = self.session.info()

    def _lacks_averaged_group(self, info: SessionInfo) -> bool:
        if self._get_averaged_names() or info.round_pushes:
            return False
        return any(type(rule) is Average for _, rule in complete_groups((), self.model, self.aggregation))

    def overwrite(
        self,
        info: SessionInfo,
        values: Mapping[str, Array],
        state: SessionState | None = None,
        *,
        is_conditional: bool,
        **options: Any,
    ) -> bool:
        """Give the session the model's weights, or `values` in their place. Return False if it has moved past `info`.

        Unless the change `is_conditional`, it applies at any version, so it includes whatever a step may have changed.
        """
        names = [*self.model.find_modified(), *self.find_remote_changes(info)]
        if not is_conditional and self.aggregation:
            names += self.get_trainable_names()
        uploaded = self.model.read(name for name in dict.fromkeys(names) if name not in values) | dict(values)
        self.runner.pending = None
        if not self.try_assign(uploaded, state, expected_version=info.version if is_conditional else None, **options):
            return False
        self.version, self.steps = self.last_outcome.version, self.last_outcome.steps
        return True

    def publish(self, groups: Sequence[Group] | None = None) -> None:
        """Replace the session's weights with the model's. `groups` are needed if the model has gained tensors."""
        self.runner.pending = None
        while True:
            info = self.session.info()
            required = groups if self.find_added_tensors() else None
            # When all workers publish the same weights, only one may assign, or it would void the others' next pushes.
            is_conditional = self.aggregation is not None and info.steps == self.steps
            if is_conditional and not self.find_differences({}, info):
                self.version = info.version
                break
            if self.overwrite(info, {}, groups=required, is_conditional=is_conditional):
                break
        self.model.record_baselines(self.model.read(self.model.find_modified()))
