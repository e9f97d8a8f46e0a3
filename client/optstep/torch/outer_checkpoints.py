"""`LocalSGD`'s `state_dict` and `load_state_dict`.

steps          The session's number of steps.
groups         The outer rules, each with the names of its tensors.
weights        The global weights, and
state          the outer rules' state, both at that step.
start_weights  What this worker last loaded, where that is not `weights`: it was rounded, or others have stepped.
local_weights  The model's tensors, where they have changed since.
streaming      With `sync_interval`, the position in the schedule of fragments.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from optstep import validation
from optstep.errors import InvalidArgument, format_names, quote
from optstep.rules import SGD, Rule
from optstep.settings import Group
from optstep.tensors.layout import STEP, Array, get_state_dtype
from optstep.tensors.parallel_copy import are_bitwise_equal, compute_digest
from optstep.torch.model_synchronizer import ModelSynchronizer
from optstep.torch.resume import Checkpoint, ResumeController, ResumePolicy, ResumeState
from optstep.torch.session_setup import build_outer_groups, get_rules_by_name, is_optimizer_rule
from optstep.torch.state_conversion import SessionState
from optstep.torch.tensor_conversion import to_array, to_tensor

_WEIGHT_KEYS = "weights", "start_weights", "local_weights"
_KEYS = {"steps", "groups", "state", *_WEIGHT_KEYS}
_NO_CHECKPOINT = Checkpoint({}, {}, 0)


class OuterCheckpoints:
    """Moves the outer optimizer's checkpoints between the session and the caller.

    Attributes:
        resume: The state machine that decides when a loaded checkpoint reaches the session.
    """

    def __init__(self, synchronizer: ModelSynchronizer, policy: ResumePolicy) -> None:
        self._synchronizer, self._model = synchronizer, synchronizer.model
        self._loaded = _NO_CHECKPOINT  # Until the next sync.
        self._saved_digest: object = None  # That of the last `save`, until the next sync or `load`.
        self.resume = ResumeController(synchronizer, policy, lambda: self._loaded, loads_weights=False)
        self.resume.start(always_loads_session=True)

    def get_steps(self) -> int:
        return self._loaded.steps if self.resume.state is ResumeState.PENDING else self._synchronizer.steps

    def prepare_step(self) -> bool:
        """Restore any loaded checkpoint. Return False if the model's local progress has been dropped."""
        is_progress_valid = self.resume.prepare_step()
        self._loaded, self._saved_digest = _NO_CHECKPOINT, None
        return is_progress_valid

    def save(self, extra_items: Mapping[str, Any]) -> dict[str, Any]:
        model, modified = self._model, self._model.find_modified()
        is_pending = self.resume.state is ResumeState.PENDING
        weights, state, steps, groups = self._loaded if is_pending else self._read_session(modified)
        start_weights = {
            each.name: each.baseline.copy()
            for each in model.parameters
            if each.name in weights
            and each.baseline is not None
            and not are_bitwise_equal(each.baseline, weights[each.name])
        }
        local_weights = {name: array.copy() for name, array in model.read(modified).items() if name in weights}
        state_dict = {
            "steps": steps,
            "groups": [
                {"names": list(names or ()), "rule": rule.to_json()}
                for names, rule in groups or self._synchronizer.groups
                if rule and is_optimizer_rule(rule)
            ],
            "weights": _convert_to_tensors(weights),
            "state": {slot: _convert_to_tensors(values) for slot, values in state.items()},
            "start_weights": _convert_to_tensors(start_weights),
            "local_weights": _convert_to_tensors(local_weights),
            **extra_items,
        }
        self._saved_digest = self._compute_saved_digest(state_dict)
        return state_dict

    def _read_session(self, modified: Sequence[str]) -> Checkpoint:
        """Download all but the frozen weights and constant buffers."""
        model, synchronizer = self._model, self._synchronizer
        frozen = [each.name for each in model.parameters if not each.tensor.requires_grad]
        constants = self._find_constant_buffers()
        skipped = {*frozen, *constants} - self._find_stepped(frozen) - set(modified)
        weights, state = synchronizer.read_state([n for n in model.tensors if n not in skipped], with_weights=True)
        return Checkpoint(weights | model.read(constants), state, synchronizer.last_outcome.steps)

    def _find_stepped(self, names: Sequence[str]) -> set[str]:
        counts = self._synchronizer.read_state(names, slot=STEP)[1].get(STEP, {})
        return {name for name, count in counts.items() if count}

    def _find_constant_buffers(self) -> set[str]:
        """Return the buffers that have changed neither in the session nor in the model, so need no transfer."""
        info = self._synchronizer.session.info()
        pairs = zip(info.parameters, info.tensor_versions, strict=True)
        unchanged = {spec.name for spec, version in pairs if version == 0}
        return {each.name for each in self._model.buffers if each.name in unchanged and not each.is_modified()}

    def _compute_saved_digest(self, state_dict: Mapping[str, Any]) -> object:
        """Return a value that identifies both a `state_dict` and the model's local progress."""
        return _compute_digest({"saved": state_dict, "local": self._model.read(self._model.find_modified())})

    def load(self, state_dict: Mapping[str, Any]) -> bool:
        """Return False if the checkpoint is the current state, so that there was nothing to load."""
        if missing := _KEYS - state_dict.keys():
            raise InvalidArgument(f"state_dict is not a LocalSGD's: it lacks {format_names(sorted(missing))}")
        weights, start_weights, local_weights = (self._read_weights(state_dict[key]) for key in _WEIGHT_KEYS)
        saved_digest, self._saved_digest = self._saved_digest, None
        if saved_digest == self._compute_saved_digest(state_dict):
            return False
        if self.resume.ignores_checkpoints:
            self.resume.pull()
            return True
        saved_groups = [Group(group["names"], Rule.from_json(group["rule"])) for group in state_dict["groups"]]
        groups = build_outer_groups(self._model, SGD(), saved_groups)
        rules, session_rules = get_rules_by_name(groups), get_rules_by_name(self._synchronizer.groups)
        state = self._read_state(state_dict["state"], rules, weights)
        for name in self._find_constant_buffers() & weights.keys():
            if are_bitwise_equal(weights[name], self._model.tensors[name].read()):
                del weights[name]
        has_other_rules = any(session_rules.get(name) != rule for name, rule in rules.items())
        self._loaded = Checkpoint(weights, state, int(state_dict["steps"]), groups if has_other_rules else None)
        self._synchronizer.inexact_names.update(weights)
        self._model.record_baselines(weights | start_weights)
        self._model.write(weights | start_weights | local_weights)
        self.resume.on_checkpoint_loaded()
        self.resume.restore_if_alone()
        return True

    def _read_weights(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
        validation.check_known_names(tensors, self._model.tensors)
        arrays = {name: np.array(to_array(tensor), order="C") for name, tensor in tensors.items()}
        for name, array in arrays.items():
            spec = self._model.tensors[name].spec
            validation.check_tensor_spec(spec._replace(dtype=array.dtype, shape=array.shape), spec, None, None)
        return arrays

    def _read_state(
        self, saved: Mapping[str, Mapping[str, Any]], rules: Mapping[str, Rule], weights: Mapping[str, Array]
    ) -> SessionState:
        """Check the saved state, and add initial state for tensors that were first stepped after it was saved."""
        state: SessionState = {
            slot: {name: int(value) if slot == STEP else to_array(value) for name, value in values.items()}
            for slot, values in saved.items()
        }
        stepped_since = self._find_stepped([name for name in rules if name not in weights])
        for name, rule in rules.items():
            if name in weights and (missing := [slot for slot in rule.slots if name not in state.get(slot, ())]):
                raise InvalidArgument(f"state_dict has no {missing[0]} for {quote(name)}, which {rule} needs")
            if name in stepped_since:
                spec = self._model.tensors[name].spec
                state.setdefault(STEP, {})[name] = 0
                for slot in rule.slots:
                    initial = getattr(rule, "initial_accumulator_value", 0) * (slot == rule.slots[0])
                    state.setdefault(slot, {})[name] = np.full(spec.shape, initial, get_state_dtype(spec.dtype))
        return state


def _convert_to_tensors(values: Mapping[str, Any]) -> dict[str, Any]:
    present = {name: value for name, value in values.items() if value is not None}
    return {name: to_tensor(value) if isinstance(value, np.ndarray) else value for name, value in present.items()}


def _compute_digest(value: Any) -> object:
    if isinstance(value, Mapping):
        return {key: _compute_digest(item) for key, item in value.items()}
    value = to_array(value) if torch.is_tensor(value) else value
    return compute_digest(np.ascontiguousarray(value)) if isinstance(value, np.ndarray) else value
