"""`RemoteOptimizer`'s `state`, `state_dict` and `load_state_dict`."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.optim import Optimizer

from optstep.errors import Conflict, Error, format_names
from optstep.rules import Adagrad
from optstep.tensors.layout import STEP, Array, Key
from optstep.tensors.parallel_copy import are_bitwise_equal, compute_digest
from optstep.torch.model_synchronizer import ModelSynchronizer
from optstep.torch.parameter_groups import Member, ParameterGroups
from optstep.torch.resume import Checkpoint, ResumeController, ResumePolicy, ResumeState
from optstep.torch.session_setup import get_rules_by_name, is_optimizer_rule
from optstep.torch.state_cache import StateCache, compute_state_digests
from optstep.torch.state_conversion import (
    SessionState,
    convert_from_torch,
    convert_to_torch,
    get_highest_step_count,
    get_step_count,
)
from optstep.torch.tensor_conversion import to_array, to_tensor

# The key for what torch's form cannot express. It is absent if there is nothing. It is in the first parameter group,
# where a local optimizer keeps it. Before the first step it is beside "param_groups", because the state_dict may then
# be the template that torch.distributed.checkpoint loads into, whose keys must all be in the checkpoint.
#   extra_steps    The session's number of steps, less the highest step count of a parameter.
#   weights        The session's weights that belong to the state, where the model had others.
#   model_digests  Digests of what the model had in their place. Another model is loaded as it is.
SUPPLEMENT = "optstep"


class OptimizerCheckpoints:
    """Moves optimizer state between the session and the wrapped optimizer.

    Attributes:
        resume: The state machine that decides when a loaded checkpoint reaches the session.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        groups: ParameterGroups,
        synchronizer: ModelSynchronizer,
        policy: ResumePolicy,
        has_state: bool,
    ) -> None:
        self._optimizer, self._groups, self._synchronizer = optimizer, groups, synchronizer
        self._model, self._is_shared = synchronizer.model, synchronizer.aggregation is not None
        self._cache = StateCache(optimizer)
        # That of the loaded checkpoint.
        self._supplement: dict[str, Any] = optimizer.param_groups[0].pop(SUPPLEMENT, {})
        self._has_stepped = False
        self._saved_digests: dict[Key, int] | None = None  # Those of the last `save`, until the next step or `load`.
        self.resume = ResumeController(synchronizer, policy, self._build_checkpoint, loads_weights=True)
        self.resume.start(has_state=has_state)
        if not self.resume.holds_checkpoint:
            self._cache.clear()

    def get_steps(self) -> int:
        if self.resume.state is not ResumeState.PENDING:
            return self._synchronizer.steps
        return self._get_loaded_steps()

    def _get_loaded_steps(self) -> int:
        return get_highest_step_count(self._optimizer.state) + int(self._supplement.get("extra_steps", 0))

    def refresh_groups(self) -> None:
        """Follow the model and the optimizer. State belongs to a tensor, so it moves if the tensor's name changes."""
        if previous_members := self._groups.refresh():
            self._fill_cache(previous_members)

    def get_state(self) -> Any:
        self._fill_cache(self._groups.get_members())
        return self._optimizer.state

    def _fill_cache(self, members: list[Member]) -> None:
        if not self._cache.is_filled:
            _, state = self._read_state(members)
            self._cache.fill(convert_to_torch(state, members, for_checkpoint=False), self._with_session_rules(members))

    def _with_session_rules(self, members: list[Member]) -> list[Member]:
        """Return the members with rules that have all their slots in the session, including those turned off."""
        rules = get_rules_by_name(self._synchronizer.groups)
        return [
            member._replace(rule=rule) if (rule := rules.get(member.tracked.name)) and rule.SLOTS is member.rule.SLOTS
            else member
            for member in members
        ]  # fmt: skip

    def _find_unused_frozen(self, members: list[Member]) -> set[str]:
        """Return the frozen members that the session has never stepped, whose state need not be transferred."""
        rules = get_rules_by_name(self._synchronizer.groups)
        frozen = [each.tracked.name for each in members if not each.tensor.requires_grad and each.tracked.name in rules]
        counts = self._synchronizer.read_state(frozen, slot=STEP)[1].get(STEP, {}) if frozen else {}
        return {name for name in frozen if not counts.get(name)}

    def _read_state(
        self, members: list[Member], *, with_weights: bool = False
    ) -> tuple[dict[str, Array], SessionState]:
        synchronizer, rules = self._synchronizer, get_rules_by_name(self._synchronizer.groups)
        skipped = self._find_unused_frozen([each for each in members if not isinstance(each.rule, Adagrad)])
        names = [name for member in members if (name := member.tracked.name) in rules and name not in skipped]
        result = synchronizer.read_state(names, with_weights=with_weights)
        has_moved_on = synchronizer.last_outcome.version != synchronizer.version
        if has_moved_on and not self._is_shared and not synchronizer.was_restored():
            raise Conflict(f"{synchronizer} has moved on from the model; call pull() first", "VERSION_MISMATCH")
        return result

    def can_upload_edits(self) -> bool:
        return self.resume.continues_session and not self._synchronizer.runner.pending

    def upload_state_edits(self, *, is_publishing: bool = False) -> None:
        """Upload what has changed in `optimizer.state`, and drop the local copy."""
        if not self._cache.is_filled:
            return
        synchronizer = self._synchronizer
        if edits := self._cache.find_edits(self._with_session_rules(self._groups.get_members())):
            if not self._is_shared:
                synchronizer.upload_edits((), edits)
            elif not is_publishing:
                names = {name for values in edits.values() for name in values}
                raise Conflict(
                    f"this worker has changed the optimizer's state for {format_names(sorted(names))}, or replaced "
                    f"those tensors, but other workers share {synchronizer}. Call publish() to give everyone the "
                    "change, or pull() to drop it",
                    "LOCAL_EDIT",
                )
            else:
                self._publish_state(edits)
        self._cache.clear()

    def _publish_state(self, edits: SessionState) -> None:
        """Assign the edits, unless another worker has: a second assignment would void that worker's next push."""
        synchronizer, info = self._synchronizer, self._synchronizer.session.info()
        while not synchronizer.has_state(edits):
            is_conditional = info.steps == synchronizer.steps
            if synchronizer.try_assign(
                {}, edits, expected_version=info.version if is_conditional else None, steps=info.steps
            ):
                return
            info = synchronizer.session.info()

    def prepare_step(self) -> bool:
        """Restore any loaded checkpoint. Return False if the model's gradients are now invalid."""
        self._saved_digests, self._has_stepped = None, True
        are_gradients_valid = self.resume.prepare_step()
        self._supplement = {}
        return are_gradients_valid

    def pull(self) -> None:
        self.resume.pull()
        self._cache.clear()
        self._supplement, self._saved_digests = {}, None

    def _build_checkpoint(self) -> Checkpoint:
        self._groups.refresh()
        synchronizer, state = self._synchronizer, self._optimizer.state
        groups = self._groups.get_required_groups(synchronizer.groups)
        # Groups that were added after the checkpoint was saved must lose their state.
        has_later_groups = any(is_optimizer_rule(rule) for _, rule in synchronizer.groups[len(self._groups.rules) :])
        if groups is None and (has_later_groups or synchronizer.find_added_tensors()):
            groups = list(synchronizer.groups[: len(self._groups.rules)])
        members = self._groups.get_members(groups or synchronizer.groups)
        skipped = self._find_unused_frozen([each for each in members if not get_step_count(state.get(each.tensor, {}))])
        converted = convert_from_torch(state, members, skipped)
        model_digests, tensors = self._supplement.get("model_digests", {}), self._model.tensors
        weights = {
            name: np.asarray(to_array(tensor), order="C")
            for name, tensor in self._supplement.get("weights", {}).items()
            if name in tensors and _format_digest(tensors[name].read()) == model_digests[name]
        }
        return Checkpoint(weights, converted, self._get_loaded_steps(), groups)

    def _add_supplement(self, state_dict: dict[str, Any], supplement: dict[str, Any]) -> dict[str, Any]:
        if supplement:
            (state_dict["param_groups"][0] if self._has_stepped else state_dict)[SUPPLEMENT] = supplement
        return state_dict

    def save(self, pack: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return a `state_dict`. `pack` is torch's, which reads the optimizer's `state` and runs the hooks."""
        if self.resume.holds_checkpoint:
            return self._add_supplement(pack(), self._supplement)
        synchronizer, members = self._synchronizer, self._groups.get_members()
        is_undecided = self.resume.state is ResumeState.UNDECIDED
        may_differ = is_undecided or (self._is_shared and not synchronizer.is_lockstep)
        with_weights = may_differ or synchronizer.formats.download is not None
        weights, state = self._read_state(members, with_weights=with_weights)
        if not with_weights and synchronizer.last_outcome.version != synchronizer.version:
            weights, state = self._read_state(members, with_weights=True)
        steps, torch_state = synchronizer.last_outcome.steps, convert_to_torch(state, members, for_checkpoint=True)

        extra_steps = steps - get_highest_step_count(torch_state)
        supplement: dict[str, Any] = {"extra_steps": extra_steps} if extra_steps else {}
        for name, array in weights.items():
            tracked = self._model.tensors[name]
            if not are_bitwise_equal(current := tracked.read(), array) and (is_undecided or not tracked.is_modified()):
                supplement.setdefault("weights", {})[name] = to_tensor(array)
                supplement.setdefault("model_digests", {})[name] = _format_digest(current)
        self._cache.clear()
        self._cache.fill(torch_state)
        try:
            self._saved_digests = compute_state_digests(torch_state, members)
            return self._add_supplement(pack(), supplement)
        finally:
            self._cache.clear()

    def mark_state_loaded(self) -> None:
        """Called as torch installs the loaded state, so that a `load_state_dict` hook finds it and fetches none."""
        self._cache.mark_loaded()

    def load(self, state_dict: dict[str, Any], unpack: Callable[[dict[str, Any]], None]) -> None:
        """Load a `state_dict`. `unpack` is torch's, which replaces the optimizer's `state` and runs the hooks."""
        optimizer = self._optimizer
        self.refresh_groups()
        previous = optimizer.param_groups, optimizer.state, copy.copy(self._cache)
        unpack(state_dict)
        try:
            self._groups.refresh()
            digests = compute_state_digests(optimizer.state, self._groups.get_members())
        except Error:
            optimizer.param_groups, optimizer.state, self._cache = previous
            raise
        supplement = optimizer.param_groups[0].pop(SUPPLEMENT, None) or state_dict.get(SUPPLEMENT, {})
        saved_digests, self._saved_digests = self._saved_digests, None
        if digests != saved_digests:
            self._supplement = supplement
            self.resume.on_checkpoint_loaded()
        if not self.resume.holds_checkpoint:
            self._cache.clear()


def _format_digest(array: Array) -> str:
    return f"{compute_digest(array):x}"
