"""A `torch.optim` optimizer whose steps and state are on the server."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from optstep.aggregation import Aggregation
from optstep.client import Client, Session
from optstep.errors import Conflict, Error, InvalidArgument, format_names
from optstep.options import optional, validate_positive
from optstep.settings import Group
from optstep.tensors.layout import STEP
from optstep.torch import hooks
from optstep.torch.max_norm import share_renormalized_rows
from optstep.torch.model_synchronizer import ModelSynchronizer, WireFormats
from optstep.torch.optimizer_checkpoints import OptimizerCheckpoints
from optstep.torch.parameter_groups import ParameterGroups
from optstep.torch.resume import ResumePolicy, ResumeState, validate_policy
from optstep.torch.rule_conversion import convert_sparse_gradient
from optstep.torch.session_setup import (
    check_group_members,
    check_rules,
    find_session,
    get_names_by_key,
    is_imported,
    open_session,
)
from optstep.torch.state_conversion import SessionState, convert_from_torch, get_highest_step_count
from optstep.torch.tensor_conversion import to_array
from optstep.torch.tracked_model import TrackedModel
from optstep.torch.tracked_tensor import TrackedTable


def _delegate_to_wrapped(name: str) -> Any:
    return property(lambda self: getattr(self._wrapped, name), lambda self, value: setattr(self._wrapped, name, value))


class RemoteOptimizer(Optimizer):
    """Takes over `optimizer`, and has the server take its steps. The training loop stays as it was.

    Args:
        model: Names the tensors. The session holds all its parameters and persistent buffers.
        optimizer: Gives the groups, the options and any state. A scheduler may be built on it or on the wrapper.
        client: From `optstep.connect` or `optstep.local`.
        session_id: The session to create or join.
        aggregation: Shares the session between workers. Joining then loads the session's weights into the model.
        durable: False keeps the session in the server's memory only. By default it is on disk if the server has one.
        resume: Who is right if the session exists and differs from the model. "server" loads the session's weights.
            "local" replaces its weights and state with those here, for every worker. A loaded checkpoint needs neither.
        worker: The name to push under. By default it is unique.
        clip_norm: Scales each step's gradients down to this global L2 norm, after the workers' mean is taken.
        clip_push_norm: The same for each worker's gradients, before the mean. It is a setting of the session,
            so an existing session must have this value. None accepts the session's.
        upload: "bfloat16", "int8" or "int4" compresses the gradients on their way to the server.
        download: The same for the trained weights on their way back. The server's stay exact.
    """

    # `load_state_dict` replaces these. They are looked up each time, so that schedulers on both optimizers see it.
    param_groups = _delegate_to_wrapped("param_groups")
    defaults = _delegate_to_wrapped("defaults")

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer,
        client: Client,
        session_id: str,
        aggregation: Aggregation | None = None,
        durable: bool | None = None,
        *,
        resume: ResumePolicy = None,
        worker: str | None = None,
        clip_norm: float | None = None,
        clip_push_norm: float | None = None,
        upload: str | None = None,
        download: str | None = None,
    ) -> None:
        formats, resume = WireFormats(upload, download).validate(), validate_policy(resume)
        self._wrapped, self._is_shared = optimizer, aggregation is not None
        self._clip_norm = optional(validate_positive)("clip_norm", clip_norm)
        existing = find_session(client, session_id)
        self._model = TrackedModel(
            model, get_names_by_key(existing), tracks_rows=not aggregation, keeps_baselines=False
        )
        self._groups = ParameterGroups(optimizer, self._model, allows_renaming=not aggregation)

        groups, has_state = self._groups.get_base_groups(), get_highest_step_count(optimizer.state) > 0
        state = convert_from_torch(optimizer.state, self._groups.get_members(groups)) if has_state else None
        settings: dict[str, Any] = {"aggregation": aggregation, "durable": durable, "clip_push_norm": clip_push_norm}
        session = open_session(
            client, session_id, existing, self._model, groups, state=state, worker=worker, **settings
        )
        # A resumed run may have any options, since schedules move them on from those that the run began with.
        is_new_worker = aggregation is not None and not has_state and resume is None
        if is_new_worker or (is_imported(session.description) and resume != "local"):
            check_rules(session.description, groups)
            check_group_members(session.description, self._model, len(groups))
        self._synchronizer = ModelSynchronizer(self._model, session, formats)
        self._synchronizer.adopt_imported_session(groups)
        self._model_generation = self._model.generation  # The last for which the session had all the model's tensors.
        self._checkpoints = OptimizerCheckpoints(optimizer, self._groups, self._synchronizer, resume, has_state)

        # Code that still holds `optimizer` must neither save nor use stale state.
        super().__setstate__({name: value for name, value in vars(optimizer).items() if name.endswith("_hooks")})
        hooks.disable_local_use(optimizer)
        vars(optimizer).update(state_dict=self.state_dict, load_state_dict=self.load_state_dict)

    @property
    def state(self) -> Any:
        """As in torch. It is fetched on first use after each step, and the next step uploads any edit."""
        return self._checkpoints.get_state()

    @state.setter
    def state(self, state: Any) -> None:
        self.state.clear()
        self._wrapped.state = state

    @property
    def session(self) -> Session:
        """The session's handle. Reading through it does not affect the model, or the staleness of its gradients."""
        self._checkpoints.resume.restore_if_alone()
        return self._synchronizer.session

    @property
    def steps(self) -> int:
        """The session's number of optimizer steps behind the model's weights, by all workers and runs."""
        return self._checkpoints.get_steps()

    @property
    def counted(self) -> bool:
        """False if the last step's gradients were left out: they overflowed, missed their round or were too stale."""
        return self._synchronizer.counted

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Makes GradScaler call `step` even after an overflow, so that a worker can abstain from its round."""
        if not hooks.is_read_by_grad_scaler():
            return False
        self._synchronizer.counted = False  # Until a step is taken.
        return self._is_shared or getattr(self._wrapped, "_step_supports_amp_scaling", False)

    def step(
        self, closure: Callable[[], Any] | None = None, *, weight: float = 1.0, metrics: Mapping[str, Any] | None = None
    ) -> Any:
        """Take one step, and load the new weights.

        If it raises, call it again or use the error's `retry()`. Neither can apply the step twice.

        Args:
            closure: As in torch. Its result is returned.
            weight: This worker's weight in its round's mean, such as its batch size.
            metrics: Numbers by name, such as the loss, whose weighted means go into `session.last_step`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._run_step(weight, metrics)
        return loss

    @hooks.exclude_from_compilation
    def _run_step(self, weight: float, metrics: Mapping[str, Any] | None) -> None:
        vars(self._wrapped)["_opt_called"] = True  # Or a scheduler on it warns that it was stepped first.
        scaling = vars(self)
        try:
            has_overflowed = bool(scaling.get("found_inf"))
            self._synchronizer.run_step(partial(self._step, weight, metrics, scaling.get("grad_scale"), has_overflowed))
        except BaseException:
            for name in ("found_inf", "grad_scale"):  # GradScaler would multiply its next scale by one left here.
                scaling.pop(name, None)
            raise

    def _step(
        self, weight: float, metrics: Mapping[str, Any] | None, scale: torch.Tensor | None, has_overflowed: bool
    ) -> None:
        are_gradients_valid = self._prepare_session() and not has_overflowed
        gradients = self._get_gradients(scale) if are_gradients_valid else {}
        self._upload_modified_weights(gradients)
        if not are_gradients_valid:
            self._synchronizer.abstain()
            return
        if not gradients and not self._is_shared:
            self._synchronizer.counted = True
            return
        tensors = chain.from_iterable(self._groups.tensor_groups)
        try:
            self._push(gradients, weight, metrics)
        except Error:
            if self._synchronizer.runner.pending:  # It must be sent again unchanged, so the loop gets copies.
                for tensor in tensors:
                    tensor.grad = None if tensor.grad is None else tensor.grad.clone()
            raise
        if scale is not None:  # GradScaler's users expect unscaled gradients after the step.
            for tensor in tensors:
                if tensor.grad is not None:
                    tensor.grad.div_(float(scale))

    def _push(self, gradients: dict[str, Any], weight: float, metrics: Mapping[str, Any] | None) -> None:
        synchronizer, groups = self._synchronizer, self._synchronizer.groups
        rules = self._groups.get_step_rules(groups, is_shared=self._is_shared)
        try:
            synchronizer.push(gradients, rule=rules, weight=weight, clip_norm=self._clip_norm, metrics=metrics)
        except InvalidArgument:
            if not self._is_shared or len(synchronizer.session.info().settings.groups) == len(groups):
                raise
            self._push(gradients, weight, metrics)  # Another worker has added a group.

    def _get_gradients(self, scale: torch.Tensor | None) -> dict[str, Any]:
        """Return the gradients by name. In a shared session, None fetches a tensor that other workers may train."""
        groups = self._groups
        if scale is None and (flat_gradients := self._synchronizer.get_flat_gradients(groups.tracked_groups)):
            return flat_gradients
        gradients: dict[str, Any] = {}
        factor = None if scale is None else 1 / float(scale)
        for members, tensors, rule in zip(groups.tracked_groups, groups.tensor_groups, groups.rules, strict=True):
            for tracked, tensor in zip(members, tensors, strict=True):
                name, gradient = tracked.name, tensor.grad
                if gradient is None:
                    if self._is_shared and tensor.requires_grad:
                        gradients[name] = None
                    continue
                if factor is not None:  # Not in place, because a step that fails may be taken again.
                    gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) * factor
                is_dense = gradient.layout is torch.strided
                gradients[name] = to_array(gradient) if is_dense else convert_sparse_gradient(name, gradient, rule)
        return gradients

    def _prepare_session(self, *, is_publishing: bool = False) -> bool:
        """Give the session any checkpoint, groups and state edits. Return False if the gradients are now invalid."""
        self._checkpoints.refresh_groups()
        are_gradients_valid = self._checkpoints.prepare_step()
        self._regroup()
        self._checkpoints.upload_state_edits(is_publishing=is_publishing)
        return are_gradients_valid

    def _upload_modified_weights(self, gradients: dict[str, Any]) -> None:
        synchronizer = self._synchronizer
        tensors = list(chain(*self._groups.tracked_groups)) if self._is_shared else self._model.parameters
        modified = [
            each.name
            for each in synchronizer.find_possibly_modified(tensors, gradients, self._groups.addresses)
            if (
                each.is_modified_for_step(gradients.get(each.name))
                if type(each) is TrackedTable
                else each.is_modified()
            )
        ]
        if modified and not self._is_shared:
            synchronizer.upload_edits(modified)
        elif modified and (edited := share_renormalized_rows(synchronizer, modified)):
            raise Conflict(
                f"this worker has changed {format_names(edited)}, but other workers share {synchronizer}. "
                "Call publish() to give everyone these weights, or pull() to drop the change",
                "LOCAL_EDIT",
            )

    def _get_required_groups(self) -> list[Group] | None:
        """Return the optimized groups for a regrouping, or None if the session's groups and tensors need no change."""
        synchronizer, existing = self._synchronizer, self._synchronizer.groups
        required = self._groups.get_required_groups(existing)
        if required is None and self._model_generation != self._model.generation:
            spec = synchronizer.session.description.settings.model_spec
            if synchronizer.find_added_tensors() or synchronizer.build_model_spec().to_json() != spec:
                return list(existing[: len(self._groups.rules)])
        return required

    def _regroup(self) -> None:
        synchronizer, generation = self._synchronizer, self._model.generation
        if (groups := self._get_required_groups()) is not None and not self._is_shared:
            synchronizer.upload_edits(synchronizer.find_added_tensors(), self._get_state_for_regrouping(), groups)
        elif self._is_shared and (groups is not None or generation != self._model_generation):
            while True:  # Every worker tries this, and the first one succeeds.
                info = synchronizer.session.info()
                if (groups := self._get_required_groups()) is None:
                    break
                added, state = self._model.read(synchronizer.find_added_tensors()), self._get_state_for_regrouping()
                if synchronizer.try_assign(
                    added, state, groups=groups, expected_version=info.version, steps=info.steps
                ):
                    break
            synchronizer.advance_past_regrouping()
        self._model_generation = generation

    def _get_state_for_regrouping(self) -> SessionState:
        existing, state = self._synchronizer.groups, dict[str, dict[str, Any]]()
        if names := self._groups.find_changing_decay(existing):
            _, state = self._synchronizer.read_state(names)
        return state | {STEP: state.get(STEP, {}) | dict.fromkeys(self._groups.find_starting_momentum(existing), 0)}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. In a shared session, every worker gets the first worker's values for any new tensor."""
        self._wrapped.add_param_group(param_group)
        try:
            self._checkpoints.refresh_groups()
        except InvalidArgument:
            self.param_groups.pop()
            raise
        if self._is_shared and self._checkpoints.resume.state is not ResumeState.PENDING:
            self._regroup()

    def state_dict(self) -> dict[str, Any]:
        """Fetch the session's state, in the form that the wrapped optimizer would save it."""
        self._checkpoints.refresh_groups()
        if self._checkpoints.can_upload_edits():
            self._regroup()
            self._checkpoints.upload_state_edits()
            if not self._is_shared and (modified := self._model.find_modified()):
                self._synchronizer.upload_edits(modified)
        return self._checkpoints.save(super().state_dict)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Rewind the session to this state and the model's weights, in one change, by the next step at the latest.

        Loading what `state_dict` has just returned changes nothing.
        """
        self._checkpoints.load(state_dict, super().load_state_dict)

    def pull(self) -> None:
        """Load the session's weights into the model, and drop any edit or loaded checkpoint."""
        self._checkpoints.pull()

    def publish(self) -> None:
        """Replace the session's weights with the model's, for every worker. The state stays, apart from any edit."""
        self._checkpoints.resume.accept_model()
        self._prepare_session(is_publishing=True)
        self._synchronizer.publish()

    def leave(self) -> None:
        """Stop rounds from waiting for this worker."""
        self._synchronizer.session.leave()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._wrapped.__setstate__(state)
        self._checkpoints.mark_state_loaded()

    def __getstate__(self) -> NoReturn:
        hooks.refuse_copy()
