"""Streaming DiLoCo (Douillard et al., 2025): `LocalSGD.step` syncs one fragment at a time, in the background.

A fragment's sync has three stages:

    send     Compute its outer gradient, and start a `FragmentExchange`.
    receive  Wait for the reply, and record the global values as the fragment's baselines. The model does not change.
    merge    Move the model's values towards those baselines.

`step` runs the last two together, `overlap_steps` after the first. `state_dict` runs only `receive`, so saving a
checkpoint does not change the training run. Each stage can be repeated after an error or a KeyboardInterrupt.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from optstep.aggregation import Async, Buffered
from optstep.errors import Error, InvalidArgument
from optstep.options import Options, Validator, make_integer_validator, validate_decay_rate
from optstep.tensors.layout import Array, get_state_dtype
from optstep.tensors.parallel_copy import are_bitwise_equal
from optstep.torch.fragment_exchange import FragmentExchange
from optstep.torch.model_synchronizer import ModelSynchronizer
from optstep.torch.outer_checkpoints import OuterCheckpoints
from optstep.torch.outer_gradients import check_no_added_tensors, compute_outer_gradients, discount_stale_gradients
from optstep.torch.tracked_tensor import TrackedBuffer, TrackedTensor


@dataclass(frozen=True)
class StreamingSchedule(Options):
    """The arguments of `LocalSGD` that have these names."""

    sync_interval: int
    fragments: int
    overlap_steps: int
    mixing: float

    CHECKS: ClassVar[Mapping[str, Validator]] = {
        "sync_interval": make_integer_validator(1),
        "fragments": make_integer_validator(1),
        "overlap_steps": make_integer_validator(0),
        "mixing": validate_decay_rate,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fragments > self.sync_interval:
            raise InvalidArgument(
                f"fragments ({self.fragments}) must not be above sync_interval ({self.sync_interval})"
            )
        if self.overlap_steps > (limit := self.sync_interval // self.fragments):
            raise InvalidArgument(
                f"overlap_steps ({self.overlap_steps}) must not be above sync_interval // fragments ({limit}), "
                "because one fragment is in flight at a time"
            )

    def count_sends(self, step_count: int) -> int:
        """Return the number of fragments that the first `step_count` inner steps send."""
        return step_count * self.fragments // self.sync_interval


def partition_by_size(tensors: Sequence[TrackedTensor], fragment_count: int) -> list[list[TrackedTensor]]:
    """Give each tensor, largest first, to the smallest fragment. So equal layers are strided across the fragments."""
    fragments: list[list[TrackedTensor]] = [[] for _ in range(fragment_count)]
    sizes = [0] * fragment_count
    for tracked in sorted(tensors, key=lambda each: (-each.tensor.numel(), each.name)):
        index = sizes.index(min(sizes))
        fragments[index].append(tracked)
        sizes[index] += max(tracked.tensor.numel(), 1)
    return fragments


class _SentFragment(NamedTuple):
    """An exchange. `stored` has the values that it sent for buffers that the session stores without averaging."""

    exchange: FragmentExchange
    abstains: bool
    stored: dict[str, Array]


@dataclass
class _PendingMerge:
    """What a reply has still to change in the model.

    Attributes:
        parameter_names: The parameters to mix with their new baselines.
        values: The values to write.
        is_superseded: Whether the whole model must be reloaded instead.
    """

    parameter_names: list[str]
    values: dict[str, Array] = field(default_factory=dict)
    is_superseded: bool = False


class FragmentStreamer:
    """Runs one worker's schedule. `has_default_rule` enables `discount_stale_gradients`."""

    def __init__(
        self,
        synchronizer: ModelSynchronizer,
        checkpoints: OuterCheckpoints,
        schedule: StreamingSchedule,
        *,
        has_default_rule: bool,
    ) -> None:
        self._synchronizer, self._model, self._checkpoints = synchronizer, synchronizer.model, checkpoints
        self._schedule, self._has_default_rule = schedule, has_default_rule
        self._push_options: dict[str, Any] = {}
        self._step_count = self._last_send_step = 0
        self._sent: _SentFragment | None = None
        self._merge: _PendingMerge | None = None

    @property
    def _is_asynchronous(self) -> bool:
        return isinstance(self._synchronizer.aggregation, Async | Buffered)

    @property
    def _has_barrier(self) -> bool:
        return self._synchronizer.aggregation is not None and not self._is_asynchronous

    def step(self, push_options: dict[str, Any]) -> None:
        """Count one inner step. If this raises, the next call completes the same step."""
        schedule, step_number = self._schedule, self._step_count + 1
        self._push_options = push_options
        if step_number >= self._last_send_step + schedule.overlap_steps:
            self.flush()
        if schedule.count_sends(step_number) > schedule.count_sends(self._last_send_step):
            self._send(step_number)
            if not schedule.overlap_steps:
                self.flush()
        self._step_count = step_number

    def flush(self, *, resends: bool = True) -> None:
        """Receive and merge the fragment that is in flight, if any. `resends` is as for `receive`."""
        self.receive(resends=resends)
        if not (merge := self._merge):
            return
        if merge.is_superseded:
            self._synchronizer.pull()
        else:
            # The mixed values are complete before any is written, so that a repeated merge cannot mix twice.
            mixed = {name: self._mix(self._model.tensors[name]) for name in merge.parameter_names}
            merge.values, merge.parameter_names = merge.values | mixed, []
            self._model.write(merge.values)
        self._merge = None

    def receive(self, *, resends: bool = True) -> None:
        """Wait for the fragment that is in flight, if any. With `resends`, one that was rejected is sent again."""
        if resends and self._sent and self._sent.exchange.is_rejected:
            self._send(self._last_send_step)
        if not self._sent or self._sent.exchange.is_rejected:
            return
        synchronizer, tensors, stored = self._synchronizer, self._model.tensors, self._sent.stored
        reply = self._sent.exchange.wait_for_reply()
        merge = _PendingMerge([], is_superseded=reply.is_superseded)
        synchronizer.counted = reply.counted and not self._sent.abstains
        if not reply.is_superseded:
            for name, values in reply.values.items():
                if not isinstance(tensors[name], TrackedBuffer):
                    merge.parameter_names.append(name)
                # A counter that has advanced since it was sent must not go back.
                elif name not in stored or are_bitwise_equal(tensors[name].read(), stored[name]):
                    merge.values[name] = values
            self._model.record_baselines(stored | reply.values)
            synchronizer.inexact_names.difference_update(reply.values)
            synchronizer.inexact_names.update(reply.inexact_names)
            synchronizer.version, synchronizer.steps = reply.version, reply.steps
        self._merge, self._sent = merge, None

    def wait_until_idle(self) -> None:
        """Receive the fragment that is in flight, if any. After an error, the next `receive` tries again."""
        with contextlib.suppress(Error):
            self.receive(resends=False)

    def discard(self) -> None:
        """Wait until idle, and merge nothing."""
        self.wait_until_idle()
        # The other workers still wait for a rejected fragment, so the next `step` sends it again.
        if not (self._has_barrier and self._sent and self._sent.exchange.is_rejected):
            self._sent = None
        self._merge = None

    def _send(self, step_number: int) -> None:
        synchronizer, options = self._synchronizer, dict(self._push_options)
        check_no_added_tensors(synchronizer)
        abstains = not self._checkpoints.prepare_step() or options["weight"] == 0
        trainable_names = synchronizer.get_trainable_names()
        parameters, buffers = self._select_fragment(step_number, trainable_names)
        gradients = compute_outer_gradients(synchronizer, parameters)
        if abstains:
            request, stored = synchronizer.build_push(dict.fromkeys(gradients), (), options)
        else:
            request, stored = synchronizer.build_push(gradients, buffers, options)
        send = partial(synchronizer.session.step, request, download=synchronizer.formats.download, **options)
        is_discounted = self._has_default_rule and not abstains
        exchange = FragmentExchange(
            synchronizer,
            list(request),
            partial(discount_stale_gradients, synchronizer, gradients.values()) if is_discounted else lambda: None,
            None if abstains and not self._has_barrier else send,
            frozenset(trainable_names if self._is_asynchronous else ()),
        )
        self._sent, self._last_send_step = _SentFragment(exchange, abstains, stored), step_number
        exchange.start()

    def _select_fragment(
        self, step_number: int, trainable_names: Sequence[str]
    ) -> tuple[list[TrackedTensor], list[TrackedTensor]]:
        """Return the parameters and buffers to send. The last fragment has all tensors that are not trainable."""
        fragment_count = max(1, min(self._schedule.fragments, len(trainable_names)))
        # With a barrier, the session's step count keeps workers that join late or miss rounds on the same fragment.
        send_index = self._synchronizer.steps if self._has_barrier else self._schedule.count_sends(step_number) - 1
        index = send_index % fragment_count
        parameters = partition_by_size([self._model.tensors[name] for name in trainable_names], fragment_count)[index]
        if index < fragment_count - 1:
            return parameters, []
        trainable = set(trainable_names)
        return parameters + [each for each in self._model.parameters if each.name not in trainable], self._model.buffers

    def _mix(self, tracked: TrackedTensor) -> Array:
        """Return mixing·local + (1 − mixing)·global. With no overlap there is no newer local progress to keep."""
        baseline = tracked.baseline
        assert baseline is not None
        if not (self._schedule.overlap_steps and self._schedule.mixing and tracked.tensor.requires_grad):
            return baseline
        mixed = np.asarray(np.subtract(tracked.read(), baseline, dtype=get_state_dtype(baseline.dtype)))
        mixed *= self._schedule.mixing
        mixed += baseline
        return mixed.astype(baseline.dtype, copy=False)

    def save_position(self) -> dict[str, Any]:
        """Return the position in the schedule. `receive` must have been called."""
        return {
            "inner_steps": self._step_count,
            "last_send_step": self._last_send_step,
            "unmerged_names": list(self._merge.parameter_names) if self._merge else [],
        }

    def load_position(self, position: Mapping[str, Any] | None) -> None:
        """Continue from the result of `save_position`, or from the start of the schedule."""
        self._step_count = int(position["inner_steps"]) if position else 0
        self._last_send_step = int(position["last_send_step"]) if position else 0
        names = [name for name in position["unmerged_names"] if name in self._model.tensors] if position else []
        self._sent, self._merge = None, _PendingMerge(names) if names else None
