"""The state machine that decides whose weights and optimizer state a run continues from.

Frameworks load a checkpoint's two halves, the model and the optimizer, in any order and on either side of wrapping. So
a loaded checkpoint reaches the session only once both halves are known to be in place: at the latest, at the next step.

    event                               next state
    ----------------------------------  -------------------------------------------------------------------
    wrap, creating the session          RESTORED if the optimizer has state, otherwise TRAINING
    wrap, loading the session's weights JOINED, or DISCARDED if resume="server" drops the optimizer's state
    wrap with state, or resume="local"  PENDING
    wrap with other weights             UNDECIDED
    load_state_dict                     PENDING, or RESTORED for a lone worker whose model has been loaded;
                                        DISCARDED for a shared session with resume="server"
    step                                TRAINING, after restoring a PENDING checkpoint; raises if UNDECIDED
    pull                                TRAINING
"""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from optstep.aggregation import Sync
from optstep.errors import Conflict, DeadlineExceeded, InvalidArgument, format_names, quote
from optstep.settings import Group, SessionInfo
from optstep.tensors.layout import MASTER, STEP, Array
from optstep.tensors.parallel_copy import are_bitwise_equal, compute_digest
from optstep.torch.model_synchronizer import ModelSynchronizer
from optstep.torch.state_conversion import SessionState

type ResumePolicy = Literal["server", "local"] | None

_MAX_POLL_SECONDS = 0.5
# A client's streams outlive its adapters, so the server takes this process's earlier workers for running ones.
_workers_of_this_process: set[str] = set()


def validate_policy(policy: ResumePolicy) -> ResumePolicy:
    if policy not in (None, "server", "local"):
        raise InvalidArgument(f'resume must be "server", "local" or None, not {quote(policy)}')
    return policy


class ResumeState(Enum):
    TRAINING = auto()
    """The model continues from the session."""
    JOINED = auto()
    """The session's weights have replaced the model's, which are kept in case they are half of a checkpoint."""
    DISCARDED = auto()
    """The optimizer's half of a checkpoint has been dropped, so the model's half is dropped too if it is loaded."""
    UNDECIDED = auto()
    """The model differs from the session, and nothing says which is right."""
    PENDING = auto()
    """Optimizer state has been loaded, and the session does not have it yet."""
    RESTORED = auto()
    """The session has the loaded optimizer state, but the model's half may still be loaded."""


class Checkpoint(NamedTuple):
    """What a restore gives the session.

    Attributes:
        weights: The weights that belong to `state`, where they are not the model's.
        groups: New optimized groups, if the session needs them.
    """

    weights: Mapping[str, Array]
    state: SessionState
    steps: int
    groups: Sequence[Group] | None = None


class _LoadObserver:
    """A `load_state_dict` hook. It refers to nothing, so that a model that has it can still be copied."""

    was_called = False

    def __call__(self, *_: object) -> None:
        self.was_called = True


class ResumeController:
    """Runs the state machine for one adapter.

    Args:
        build_checkpoint: Returns the loaded checkpoint, with any edits that have been made to it.
        loads_weights: Whether a checkpoint's own `weights` go into the model when it is restored.
    """

    def __init__(
        self,
        synchronizer: ModelSynchronizer,
        policy: ResumePolicy,
        build_checkpoint: Callable[[], Checkpoint],
        *,
        loads_weights: bool,
    ) -> None:
        self._synchronizer, self._model, self._policy = synchronizer, synchronizer.model, policy
        self._build_checkpoint, self._loads_weights = build_checkpoint, loads_weights
        self._is_shared = synchronizer.aggregation is not None
        self.state = ResumeState.TRAINING
        self._replaced_weights: dict[str, Array] = {}  # In JOINED.
        self._observer = _LoadObserver()  # In JOINED, DISCARDED and UNDECIDED.
        self._remove_observer: Callable[[], None] = lambda: None
        self._info_at_load = synchronizer.session.description  # In PENDING.
        self._restored_id = ""  # In RESTORED.
        _workers_of_this_process.add(synchronizer.session.worker)

    @property
    def holds_checkpoint(self) -> bool:
        return self.state in (ResumeState.PENDING, ResumeState.RESTORED)

    @property
    def continues_session(self) -> bool:
        """Whether the model's weights belong with the session's state, apart from the user's edits."""
        is_decided = self.state in (ResumeState.TRAINING, ResumeState.JOINED, ResumeState.DISCARDED)
        return is_decided and not self._observer.was_called

    @property
    def ignores_checkpoints(self) -> bool:
        return self._is_shared and self._policy == "server"

    def _enter(self, state: ResumeState, replaced_weights: dict[str, Array] | None = None) -> None:
        self._remove_observer()
        self.state, self._replaced_weights, self._observer = state, replaced_weights or {}, _LoadObserver()
        if state in (ResumeState.JOINED, ResumeState.DISCARDED, ResumeState.UNDECIDED):
            module: Any = self._model.module
            self._remove_observer = module.register_load_state_dict_post_hook(self._observer).remove
        elif state is ResumeState.PENDING and self._is_shared:
            self._info_at_load = self._synchronizer.session.info()

    def _find_modified_parameters(self) -> list[str]:
        return self._model.find_modified(self._model.parameters)

    def start(self, *, has_state: bool = False, always_loads_session: bool = False) -> None:
        """Handle wrapping. With `always_loads_session`, the model takes the session's weights under any policy."""
        model, policy = self._model, self._policy
        if self._synchronizer.session.created:
            model.record_baselines(model.read())
            if has_state:
                checkpoint = self._build_checkpoint()
                self._restored_id = self._compute_id(checkpoint)
                is_complete = not checkpoint.weights and checkpoint.steps == self._synchronizer.steps
                self._enter(ResumeState.RESTORED if is_complete else ResumeState.PENDING)
            return
        values = self._synchronizer.read_all()
        if always_loads_session:
            model.load(values)
        elif policy == "server" or (self._is_shared and policy is None and not has_state):
            current = model.read()
            replaced = {
                name: array.copy() for name, array in current.items() if not are_bitwise_equal(array, values[name])
            }
            model.load(values)
            self._enter(ResumeState.DISCARDED if has_state else ResumeState.JOINED, replaced)
        else:
            model.record_baselines(values)
            if has_state or policy == "local":
                self._enter(ResumeState.PENDING)
            elif self._find_modified_parameters():
                self._enter(ResumeState.UNDECIDED)
            if policy == "local" and not has_state:
                self.restore_if_alone()

    def on_checkpoint_loaded(self) -> None:
        """Handle `load_state_dict` of a checkpoint."""
        if self.ignores_checkpoints:
            self._synchronizer.pull()
            self._enter(ResumeState.DISCARDED)
            return
        was_model_loaded = self._observer.was_called or (
            self.state in (ResumeState.TRAINING, ResumeState.JOINED) and bool(self._find_modified_parameters())
        )
        if self._replaced_weights and not was_model_loaded and not self._belongs_to_session_weights():
            self._model.write(self._replaced_weights)
        self._enter(ResumeState.PENDING)
        if was_model_loaded and not self._is_shared and not self._build_checkpoint().weights:
            self.restore_if_alone()

    def _belongs_to_session_weights(self) -> bool:
        """Return whether the loaded state is the session's own, and the session's weights are those of its step."""
        info = self._synchronizer.session.info()
        were_weights_replaced = info.version == info.assigned_version != info.restored_version
        return not were_weights_replaced and self._session_has_state(self._build_checkpoint())

    def restore_if_alone(self) -> None:
        """Restore a PENDING checkpoint now, unless other workers could see it before the model's half is loaded."""
        if self.state is ResumeState.PENDING and not self._is_shared:
            self._restore(self._build_checkpoint())

    def prepare_step(self) -> bool:
        """Enter TRAINING. Return False if the model's weights were replaced, which invalidates its gradients."""
        if self.state is ResumeState.TRAINING:
            return True
        if self.state is ResumeState.UNDECIDED and (modified := self._find_modified_parameters()):
            raise Conflict(
                f"{self._synchronizer} is at step {self._synchronizer.steps:,}, and its weights differ from the "
                f'model\'s ({format_names(modified)}). Pass resume="server" to continue from the session, or '
                'resume="local" to replace it with this model; or load an optimizer checkpoint',
                "RESUME_UNDECIDED",
            )
        is_valid = True
        if self.state is ResumeState.DISCARDED and self._observer.was_called and self._find_modified_parameters():
            self._synchronizer.pull()
            is_valid = False
        elif self.holds_checkpoint:
            checkpoint = self._build_checkpoint()
            if self.state is ResumeState.PENDING or self._has_changed_since_restore(checkpoint):
                is_valid = self._restore(checkpoint)
        self._enter(ResumeState.TRAINING)
        return is_valid

    def _has_changed_since_restore(self, checkpoint: Checkpoint) -> bool:
        frozen = [each for each in self._model.parameters if not each.tensor.requires_grad]
        was_frozen_loaded = any(name not in checkpoint.weights for name in self._model.find_modified(frozen))
        return was_frozen_loaded or self._compute_id(checkpoint) != self._restored_id

    def accept_model(self) -> None:
        """Handle `publish`, which settles that the model's weights are right."""
        if self.state in (ResumeState.UNDECIDED, ResumeState.DISCARDED):
            self._enter(ResumeState.TRAINING)

    def pull(self) -> None:
        self._synchronizer.pull()
        self._enter(ResumeState.TRAINING)

    def _compute_id(self, checkpoint: Checkpoint) -> str:
        """Return a digest that is equal in all workers that have loaded the same checkpoint and run `forward`."""
        stepped = {name for name, count in checkpoint.state.get(STEP, {}).items() if count}
        digests = [
            (slot, name, compute_digest(np.ascontiguousarray(value)))
            for slot, values in checkpoint.state.items()
            for name, value in values.items()
            if name in stepped and slot != MASTER
        ]
        for tracked in self._model.parameters:
            is_trained = tracked.tensor.requires_grad or tracked.name in stepped
            if is_trained and not (self._is_shared and tracked.name in self._model.max_norm_embeddings):
                values = checkpoint.weights.get(tracked.name)
                digests.append(("", tracked.name, compute_digest(tracked.read() if values is None else values)))
        return xxhash.xxh3_128_hexdigest(repr((checkpoint.steps, sorted(digests))).encode())

    def _session_has_state(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.groups is not None or self._synchronizer.session.info().steps != checkpoint.steps:
            return False
        return self._synchronizer.has_state(checkpoint.state)

    def _session_has_checkpoint(self, checkpoint: Checkpoint, info: SessionInfo) -> bool:
        # A push that a dead worker left in the round would take a restarted worker's place.
        has_orphaned_push = self._synchronizer.is_lockstep and info.round_pushes > len(info.active_workers)
        if has_orphaned_push or not self._session_has_state(checkpoint):
            return False
        # `forward` has already changed the buffers and renormalized rows.
        parameters = {tracked.name for tracked in self._model.parameters} - self._model.max_norm_embeddings.keys()
        return parameters.isdisjoint(self._synchronizer.find_differences(checkpoint.weights, info))

    def _restore(self, checkpoint: Checkpoint) -> bool:
        """Give the session the checkpoint, and enter RESTORED. Return False if the session's run goes on instead."""
        synchronizer, checkpoint_id = self._synchronizer, self._compute_id(checkpoint)
        if not self._is_shared:
            self._overwrite(checkpoint, checkpoint_id, synchronizer.session.info(), is_conditional=False)
        elif not self._restore_shared(checkpoint, checkpoint_id):
            self.pull()
            return False
        model = self._model
        # In a shared session, buffers stay modified so that the next push averages them with the other workers'.
        uploaded = model.find_modified(model.parameters if self._is_shared else None)
        model.record_baselines(model.read(name for name in uploaded if name not in checkpoint.weights))
        if self._loads_weights:
            model.load(checkpoint.weights)
            if self._is_shared and model.max_norm_embeddings:
                model.record_baselines(synchronizer.session.pull(list(model.max_norm_embeddings)))
        self._restored_id = checkpoint_id
        self._enter(ResumeState.RESTORED)
        return True

    def _overwrite(
        self, checkpoint: Checkpoint, checkpoint_id: str, info: SessionInfo, *, is_conditional: bool
    ) -> bool:
        weights, state, steps, groups = checkpoint
        options = {"groups": groups, "steps": steps, "restore": True, "checkpoint_id": checkpoint_id}
        return self._synchronizer.overwrite(info, weights, state, is_conditional=is_conditional, **options)

    def _restore_shared(self, checkpoint: Checkpoint, checkpoint_id: str) -> bool:
        """Restore once for all workers. By default, never discard the progress of workers that are still running."""
        synchronizer, at_load = self._synchronizer, self._info_at_load
        aggregation = synchronizer.aggregation
        sync = aggregation if isinstance(aggregation, Sync) and synchronizer.is_lockstep else None
        started_at, poll_seconds, compared_case = time.monotonic(), 0.005, None
        while True:
            info = synchronizer.announce_checkpoint(checkpoint_id) if sync else synchronizer.session.info()
            is_same_id = info.restored_checkpoint_id == checkpoint_id
            has_advanced = (info.steps, info.restored_version) != (at_load.steps, at_load.restored_version)
            is_being_restored = info.restored_version > info.version  # Only some shards have the change yet.
            if not is_being_restored:
                if is_same_id and info.restored_version > at_load.restored_version:
                    synchronizer.version, synchronizer.steps = info.restored_version, checkpoint.steps
                    return True
                if (case := (info.version, info.round_pushes)) != compared_case:
                    compared_case = case
                    if self._session_has_checkpoint(checkpoint, info):
                        if synchronizer.session.version > info.version:  # The comparison read a later version.
                            continue
                        synchronizer.version, synchronizer.steps = info.version, info.steps
                        return True
                others = set(info.active_workers) - (
                    {synchronizer.session.worker} if sync else _workers_of_this_process
                )
                if self._policy is None and (others or has_advanced):
                    return self._yield_to_running_workers(info, checkpoint, is_quiet=is_same_id)
                if self._policy or not sync or info.requested_checkpoint_ids.count(checkpoint_id) >= sync.workers:
                    is_contended = self._policy == "local" and not sync and has_advanced
                    if self._overwrite(checkpoint, checkpoint_id, info, is_conditional=not is_contended):
                        return True
                    continue
            if sync:
                self._check_can_agree(info, checkpoint_id, sync, time.monotonic() - started_at)
            time.sleep(poll_seconds := min(2 * poll_seconds, _MAX_POLL_SECONDS))

    def _yield_to_running_workers(self, info: SessionInfo, checkpoint: Checkpoint, *, is_quiet: bool) -> bool:
        message = (
            f"this worker's checkpoint is at step {checkpoint.steps:,}, but other workers are training "
            f'{self._synchronizer} at step {info.steps:,}. Pass resume="server" to continue from the session, or '
            'resume="local" to rewind it for everyone'
        )
        if self._synchronizer.is_lockstep:  # This worker's data and schedule would be out of step with the others'.
            raise Conflict(message, "RESUME_UNDECIDED")
        if not is_quiet:
            warnings.warn(f"the loaded checkpoint is not used: {message}", stacklevel=2)
        return False

    def _check_can_agree(self, info: SessionInfo, checkpoint_id: str, sync: Sync, waited_seconds: float) -> None:
        requested = info.requested_checkpoint_ids
        summary = (
            f"only {requested.count(checkpoint_id)} of the {sync.workers} workers of {self._synchronizer} have loaded "
            'this checkpoint. Load the same one in all, or pass resume="local" to rewind the session without them'
        )
        if waited_seconds > sync.timeout:
            raise DeadlineExceeded(f"after {sync.timeout:g} s, {summary}", "RESUME_UNDECIDED")
