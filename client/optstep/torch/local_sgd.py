"""Many local steps, then one outer step on the server: DiLoCo and federated averaging."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from optstep.aggregation import Aggregation, Async, Buffered
from optstep.client import Client, Session
from optstep.errors import InvalidArgument
from optstep.metrics import validate_metrics
from optstep.options import optional, validate_positive
from optstep.rules import Rule
from optstep.torch import hooks, session_setup
from optstep.torch.model_synchronizer import ModelSynchronizer, WireFormats
from optstep.torch.outer_checkpoints import OuterCheckpoints
from optstep.torch.outer_gradients import (
    DILOCO,
    UNSYNCHRONIZED,
    check_no_added_tensors,
    compute_outer_gradients,
    discount_stale_gradients,
)
from optstep.torch.resume import ResumePolicy, validate_policy
from optstep.torch.streaming import FragmentStreamer, StreamingSchedule
from optstep.torch.tracked_model import TrackedModel


class LocalSGD:
    """Joins a model to a session, whose weights it loads. Train the model with any optimizer, and `sync` now and then.

    For Streaming DiLoCo, pass `sync_interval`, and call `step` after every inner step instead.

    Args:
        model: The session holds all its parameters and persistent buffers.
        client: From `optstep.connect` or `optstep.local`.
        session_id: The session to create or join.
        outer: The server's rule. `optstep.SGD(lr=1)` is federated averaging. The default is an existing session's rule,
            or else DiLoCo's, `SGD(lr=0.7, momentum=0.9, nesterov=True)`. That diverges with `Async` and `Buffered`, so
            there it is `SGD(lr=1)`, on each change divided by 1 + its staleness.
        aggregation: How the workers' pushes become steps. None is for a lone worker.
        durable: False keeps the session in the server's memory only. By default it is on disk if the server has one.
        resume: What `load_state_dict` does in a shared session that other workers are training. "local" rewinds it
            for everyone, and "server" ignores the checkpoint.
        worker: The name to push under. By default it is unique.
        clip_norm: Scales each outer gradient down to this global L2 norm, after the workers' mean is taken.
        clip_push_norm: The same for each worker's outer gradient, before the mean. It is a setting of the session,
            so an existing session must have this value. None accepts the session's.
        upload: "bfloat16", "int8" or "int4" compresses the changes on their way to the server.
        download: The same for the trained weights on their way back. The server's stay exact.
        sync_interval: Enables `step`, which syncs each tensor once in this many calls.
        fragments: The number of parts, of about equal size, that `step` syncs in turn. Use the same in all workers.
        overlap_steps: The number of inner steps that run while a fragment is in flight, up to
            sync_interval // fragments. With 0, `step` waits for the reply and loads it.
        mixing: After an overlap, a fragment becomes mixing·local + (1 − mixing)·global. It must be in [0, 1).
    """

    def __init__(
        self,
        model: torch.nn.Module,
        client: Client,
        session_id: str,
        outer: Rule | None = None,
        aggregation: Aggregation | None = None,
        durable: bool | None = None,
        *,
        resume: ResumePolicy = None,
        worker: str | None = None,
        clip_norm: float | None = None,
        clip_push_norm: float | None = None,
        upload: str | None = None,
        download: str | None = None,
        sync_interval: int | None = None,
        fragments: int = 1,
        overlap_steps: int = 0,
        mixing: float = 0.5,
    ) -> None:
        if sync_interval is None and (fragments, overlap_steps) != (1, 0):
            raise InvalidArgument("fragments and overlap_steps need sync_interval")
        schedule = None if sync_interval is None else StreamingSchedule(sync_interval, fragments, overlap_steps, mixing)
        formats, resume = WireFormats(upload, download).validate(), validate_policy(resume)
        self._clip_norm = optional(validate_positive)("clip_norm", clip_norm)
        if not isinstance(outer, Rule | None):
            type_name = f"{type(outer).__module__}.{type(outer).__qualname__}"
            raise InvalidArgument(f"outer must be a rule, such as optstep.SGD(lr=1), not {type_name}")
        existing = session_setup.find_session(client, session_id)
        names = session_setup.get_names_by_key(existing)
        self._model = TrackedModel(model, names, tracks_rows=False, keeps_baselines=True)
        trainable_count = sum(each.tensor.requires_grad for each in self._model.parameters)
        if fragments > max(trainable_count, 1):
            raise InvalidArgument(
                f"fragments ({fragments}) must not be above the model's {trainable_count} trainable tensors"
            )

        default = UNSYNCHRONIZED if isinstance(aggregation, Async | Buffered) else DILOCO
        inherited = existing.description.settings.groups if existing and outer is None else ()
        groups = session_setup.build_outer_groups(self._model, outer or default, inherited)
        settings: dict[str, Any] = {"aggregation": aggregation, "durable": durable, "clip_push_norm": clip_push_norm}
        session = session_setup.open_session(
            client, session_id, existing, self._model, groups, worker=worker, **settings
        )
        session_setup.check_rules(session.description, groups)
        self._synchronizer = ModelSynchronizer(self._model, session, formats)
        self._synchronizer.adopt_imported_session(groups)
        self._has_default_rule = outer is None
        self._checkpoints = OuterCheckpoints(self._synchronizer, resume)
        self._streamer = schedule and FragmentStreamer(
            self._synchronizer, self._checkpoints, schedule, has_default_rule=self._has_default_rule
        )

    @property
    def session(self) -> Session:
        """The session's handle. Reading through it does not affect the model, or the staleness of its changes."""
        return self._synchronizer.session

    @property
    def steps(self) -> int:
        """The session's number of outer steps behind the weights last loaded, by all workers and runs."""
        return self._checkpoints.get_steps()

    @property
    def counted(self) -> bool:
        """False if the last `sync` or fragment added nothing: it had weight 0, missed its round or was too stale."""
        return self._synchronizer.counted

    def sync(self, weight: float = 1.0, *, lr: float | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Send the weights as last loaded minus the local ones, and load the new global weights.

        If it raises, call it again or use the error's `retry()`. Neither can count the work twice.

        Args:
            weight: This worker's weight in the mean, such as the examples that it has seen. Zero abstains.
            lr: The outer learning rate, for this step only.
            metrics: Numbers by name, such as the loss, whose weighted means go into `session.last_step`.
        """
        self._run_step(self._sync, weight=weight, lr=lr, metrics=metrics)

    def step(self, weight: float = 1.0, *, lr: float | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Count one inner step, and send or merge a fragment if one is due. It needs `sync_interval`.

        An error in the background is raised by the call that was to merge the fragment. Call it again or use the
        error's `retry()`, as with `sync`.

        Args:
            weight: As in `sync`, for the fragment that this call sends, if any.
            lr: The same.
            metrics: The same.
        """
        if not self._streamer:
            raise InvalidArgument("step() needs LocalSGD(sync_interval=...); without it, call sync()")
        # This also copies the values, which the caller may change while the fragment is in flight.
        metrics = None if metrics is None else validate_metrics(metrics)
        self._run_step(self._streamer.step, weight=weight, lr=lr, metrics=metrics)

    @hooks.exclude_from_compilation
    def _run_step(self, step: Callable[[dict[str, Any]], None], **options: Any) -> None:
        self._synchronizer.run_step(partial(step, options | {"clip_norm": self._clip_norm}))

    def _sync(self, options: dict[str, Any]) -> None:
        synchronizer = self._synchronizer
        check_no_added_tensors(synchronizer)
        if self._streamer:
            self._streamer.flush()
        if not self._checkpoints.prepare_step() or options["weight"] == 0:
            synchronizer.abstain()
            return
        gradients = compute_outer_gradients(synchronizer, self._model.parameters)
        if self._has_default_rule:
            discount_stale_gradients(synchronizer, gradients.values())
        synchronizer.push(gradients, **options)

    def state_dict(self) -> dict[str, Any]:
        """Return the global weights, the outer rule and its state, and `steps`, with this worker's local progress.

        Frozen weights that the session has never stepped are left out. This waits for a fragment that is in flight,
        and the fragment is still merged when it is due.
        """
        check_no_added_tensors(self._synchronizer)
        if not self._streamer:
            return self._checkpoints.save({})
        self._streamer.receive()
        return self._checkpoints.save({"streaming": self._streamer.save_position()})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Rewind the session and the model, in one change. A shared session follows at the next sync.

        Args:
            state_dict: From `state_dict`. Loading what that has just returned changes nothing.
        """
        check_no_added_tensors(self._synchronizer)
        if self._streamer:
            self._streamer.wait_until_idle()
        if self._checkpoints.load(state_dict) and self._streamer:
            self._streamer.load_position(state_dict.get("streaming"))

    def pull(self) -> None:
        """Load the global weights, and drop the local work since the last `sync`, and any loaded checkpoint."""
        if self._streamer:
            self._streamer.discard()
        self._checkpoints.resume.pull()
        self._checkpoints.prepare_step()

    def publish(self) -> None:
        """Replace the global weights with the model's, for every worker. The outer rule's state stays."""
        synchronizer = self._synchronizer
        if self._streamer:
            self._streamer.discard()
        self._model.refresh()
        self._checkpoints.prepare_step()
        if self._streamer and synchronizer.inexact_names:  # A tensor is uploaded only if it differs from its baseline.
            self._model.record_baselines(self.session.pull(list(synchronizer.inexact_names)))
        synchronizer.publish(session_setup.build_outer_groups(self._model, DILOCO, synchronizer.groups))

    def leave(self) -> None:
        """Merge any fragment that is in flight, and stop rounds from waiting for this worker."""
        try:
            if self._streamer:
                self._streamer.flush(resends=False)
        finally:
            self.session.leave()
