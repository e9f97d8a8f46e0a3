"""The local copy of a session's optimizer state, which users read and edit as `optimizer.state`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.optim import Optimizer
from xxhash import xxh3_64_intdigest

from optstep.tensors.layout import Key
from optstep.torch.parameter_groups import Member
from optstep.torch.state_conversion import (
    SessionState,
    TorchState,
    convert_from_torch,
    extract_user_state,
    merge_user_state,
)


def _iter_values(state: TorchState, members: Sequence[Member]) -> Iterator[tuple[Key, Any]]:
    for slot, values in convert_from_torch(state, members, with_master=False).items():
        yield from (((slot, name), value) for name, value in values.items())


def _compute_digest(value: Any) -> int:
    return xxh3_64_intdigest(np.ascontiguousarray(value))


def compute_state_digests(state: TorchState, members: Sequence[Member]) -> dict[Key, int]:
    """Return the digest of each slot of each member that has any state."""
    stateful = [member for member in members if state.get(member.tensor)]
    return {key: _compute_digest(value) for key, value in _iter_values(state, stateful)}


class StateCache:
    """The copy lives in the wrapped optimizer's `state`, which is empty while there is none.

    Attributes:
        is_filled: Whether there is a copy. At first, the optimizer's own state counts as one.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.is_filled = True
        self._user_state: TorchState = {}  # The user's own keys, which stay in this process while there is no copy.
        self._session_digests: dict[Key, int] | None = None

    def fill(self, state: TorchState, members: Sequence[Member] | None = None) -> None:
        """Hold `state`, which is the session's. With `members`, later edits to it can be found."""
        self._optimizer.state.update(merge_user_state(state, self._user_state))
        self._session_digests = None if members is None else compute_state_digests(state, members)
        self.is_filled = True

    def mark_loaded(self) -> None:
        """Record that `load_state_dict` has replaced the optimizer's state."""
        self.is_filled, self._session_digests = True, None

    def clear(self) -> None:
        if self.is_filled:
            self._user_state = extract_user_state(self._optimizer.state)
            self._optimizer.state, self.is_filled, self._session_digests = defaultdict(dict), False, None

    def find_edits(self, members: Sequence[Member]) -> SessionState:
        """Return the slots that differ from what `fill` was given. Removed state counts as reset."""
        state, digests = self._optimizer.state, self._session_digests
        if digests is None:
            return {}
        had_state = {name for _, name in digests}
        edits: SessionState = {}
        candidates = [member for member in members if state.get(member.tensor) or member.tracked.name in had_state]
        for (slot, name), value in _iter_values(state, candidates):
            if digests.get((slot, name)) != _compute_digest(value):
                edits.setdefault(slot, {})[name] = value
        return edits
