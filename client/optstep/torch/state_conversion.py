"""Conversion of optimizer state between a session's form and torch's."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from optstep.errors import InvalidArgument, quote
from optstep.rules import Adagrad, SparseAdam
from optstep.tensors.layout import FLOATS, MASTER, STEP, Array, get_state_dtype
from optstep.tensors.parallel_copy import are_bitwise_equal
from optstep.torch.parameter_groups import Member
from optstep.torch.rule_conversion import RULES
from optstep.torch.tensor_conversion import to_array, to_tensor

type SessionState = dict[str, dict[str, Any]]  # For each slot, its value under each tensor's name.
type TorchState = dict[Any, Any]

# Loading a checkpoint casts each state tensor to its parameter's dtype. So a half-precision parameter also has the bits
# of its float32 master weights and state, split over three finite elements of that dtype, under keys with this prefix.
_BITS_PREFIX = "float32_bits_"
_BIT_SHIFTS, _BIT_MASK, _FINITE_EXPONENT = (0, 11, 22), 0x7FF, 0x3000
# Checkpoints of version 0.1.0 have those tensors under this key of the state, by parameter index.
_FLOAT32_STATE = "float32"

_SLOTS = {slot for rule in RULES.values() for slot in rule.SLOTS}
# The keys of a parameter's state that belong to the optimizer. Any other is the user's own.
_OPTIMIZER_KEYS = {STEP, *_SLOTS, *(_BITS_PREFIX + slot for slot in (*_SLOTS, MASTER))}


def _encode_bits(values: Array, dtype: torch.dtype) -> torch.Tensor:
    parts = [(values.view(np.uint32) >> shift & _BIT_MASK | _FINITE_EXPONENT).astype(np.int16) for shift in _BIT_SHIFTS]
    return torch.from_numpy(np.stack(parts)).view(dtype)


def _decode_bits(encoded: torch.Tensor | None) -> Array | None:
    if encoded is None or encoded.element_size() != 2:
        return None
    parts = zip(to_array(encoded).view(np.uint16), _BIT_SHIFTS, strict=True)
    return np.asarray(sum((part & _BIT_MASK).astype(np.uint32) << shift for part, shift in parts)).view(np.float32)


def convert_to_torch(state: SessionState, members: Sequence[Member], *, for_checkpoint: bool) -> TorchState:
    """Return what `Optimizer.state` would hold after local steps.

    For a checkpoint it is on the host, in the parameters' dtypes. Otherwise it is on their devices, in full precision.
    """
    result: TorchState = {}
    for tracked, tensor, rule in members:
        arrays = {slot: values[tracked.name] for slot, values in state.items() if values.get(tracked.name) is not None}
        step = arrays.pop(STEP, 0)
        if not step and not isinstance(rule, Adagrad):  # The others have no state until their first step.
            continue
        count = torch.tensor(step, dtype=torch.float32 if step < 2**24 else torch.float64)
        own = result[tensor] = {STEP: step if isinstance(rule, SparseAdam) else count}
        for slot, array in arrays.items():
            if slot != MASTER:
                own[slot] = to_tensor(array, tensor).to(tensor.dtype if for_checkpoint else tensor.device)
            if for_checkpoint and MASTER in arrays and not tensor.is_complex():
                own[_BITS_PREFIX + slot] = _encode_bits(array, tensor.dtype)
    return result


def get_step_count(parameter_state: Mapping[str, Any]) -> int:
    """Torch's SGD has a momentum buffer, but does not count its steps."""
    return int(parameter_state.get(STEP, any(parameter_state.get(slot) is not None for slot in _SLOTS)))


def get_highest_step_count(state: TorchState) -> int:
    return max((get_step_count(own) for key, own in state.items() if isinstance(key, torch.Tensor)), default=0)


def convert_from_torch(
    state: TorchState, members: Sequence[Member], skipped_names: Container[str] = (), *, with_master: bool = True
) -> SessionState:
    """Return every slot of every member that is not skipped, with initial values for those that `state` lacks."""
    result: SessionState = {STEP: {}}
    for index, (tracked, tensor, rule) in enumerate(members):
        if tracked.spec.dtype not in FLOATS or tracked.name in skipped_names:
            continue
        own, (_, name, weight_dtype, shape) = state.get(tensor, {}), tracked.spec
        exact = {slot: to_array(value) for slot, value in state.get(_FLOAT32_STATE, {}).get(index, {}).items()}
        result[STEP][name], dtype = get_step_count(own), get_state_dtype(weight_dtype)
        for slot in (*rule.slots, *[MASTER] * (with_master and dtype != weight_dtype)):
            if slot == MASTER or own.get(slot) is not None:
                rounded = tracked.read() if slot == MASTER else to_array(own[slot])
                array = _restore_precision(rounded, exact.get(slot, _decode_bits(own.get(_BITS_PREFIX + slot))))
            else:
                array = np.full(shape, getattr(rule, "initial_accumulator_value", 0), dtype)
            if array.shape != shape:
                raise InvalidArgument(
                    f"the loaded {slot} of {quote(name)} has shape {array.shape}, but the parameter has shape {shape}",
                    "SHAPE_MISMATCH",
                )
            result.setdefault(slot, {})[name] = array.astype(dtype, copy=False)
    return result


def _restore_precision(rounded: Array, exact: Array | None) -> Array:
    """Return `exact` where it still rounds to `rounded`. Elsewhere, local steps or edits have made it obsolete."""
    if exact is None or exact.shape != rounded.shape:
        return rounded
    with np.errstate(over="ignore", invalid="ignore"):
        rounded_again = exact.astype(rounded.dtype)
    if are_bitwise_equal(rounded_again, rounded):
        return exact
    return np.where(rounded_again == rounded, exact, rounded.astype(exact.dtype))


def extract_user_state(state: TorchState) -> TorchState:
    """Return what users keep in a state beside the optimizer's own, such as Lookahead's slow weights."""
    result = {key: own for key, own in state.items() if not isinstance(key, torch.Tensor) and key != _FLOAT32_STATE}
    for key, own in state.items():
        if isinstance(key, torch.Tensor) and own.keys() - _OPTIMIZER_KEYS:
            result[key] = {name: value for name, value in own.items() if name not in _OPTIMIZER_KEYS}
    return result


def merge_user_state(state: TorchState, user_state: TorchState) -> TorchState:
    return state | {key: state[key] | own if key in state else own for key, own in user_state.items()}
