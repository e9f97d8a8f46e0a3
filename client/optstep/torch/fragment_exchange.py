"""One fragment's round trip to the session, which runs on a background thread and never touches the model."""

import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from optstep.errors import Error
from optstep.system.threads import Job
from optstep.tensors.layout import Array
from optstep.torch.model_synchronizer import ModelSynchronizer
from optstep.v1.session_pb2 import Outcome


class FragmentReply(NamedTuple):
    """The result of an exchange.

    Attributes:
        values: The global values of the fragment, and of other tensors that the session has changed.
        version: The base version of the worker's next push.
        steps: The session's number of steps at `version`.
        counted: Whether the push went into a step.
        inexact_names: The tensors for which the worker has rounded or outdated values, after this reply.
        is_superseded: Whether the session's weights were assigned or restored, which voids all local progress.
    """

    values: dict[str, Array]
    version: int
    steps: int
    counted: bool
    inexact_names: Collection[str] = ()
    is_superseded: bool = False


class FragmentExchange:
    """Pushes at most once, however often `wait_for_reply` fails or is interrupted.

    Args:
        names: The tensors that `send` returns.
        prepare: Runs before the push. It must not change the session.
        send: Pushes the fragment and returns its new values. None only downloads them.
        deferred_names: Tensors that are not downloaded when they are outdated, because their own exchange will be.

    Attributes:
        is_rejected: Whether `wait_for_reply` has raised an error after which the push is known not to have applied.
    """

    def __init__(
        self,
        synchronizer: ModelSynchronizer,
        names: list[str],
        prepare: Callable[[], None],
        send: Callable[[], dict[str, Array]] | None,
        deferred_names: Collection[str],
    ) -> None:
        self._synchronizer, self._session = synchronizer, synchronizer.session
        self._names, self._deferred_names = names, deferred_names
        self._prepare: Callable[[], None] | None = prepare
        self._send = send
        self._lock = threading.Lock()  # Only background threads take it, so Ctrl-C cannot leave it held.
        self._may_have_applied = self.is_rejected = False
        self._step_result: tuple[dict[str, Array], Outcome] | None = None
        self._reply: FragmentReply | None = None
        self._error: BaseException | None = None

    def start(self) -> None:
        Job(self._run)

    def wait_for_reply(self) -> FragmentReply:
        """Return the reply, or raise the exchange's error. The next call then continues the exchange."""
        if self._reply is None:
            Job(self._run).result()
        if self._reply is None:
            error, self._error, self.is_rejected = self._error, None, not self._may_have_applied
            assert error is not None
            try:
                raise error
            finally:
                del error  # Breaks a reference cycle: the traceback refers to this frame.
        return self._reply

    def _run(self) -> None:
        with self._lock:
            if self._reply is None and self._error is None and not self.is_rejected:
                try:
                    self._reply = self._exchange()
                except BaseException as error:
                    self._error = error

    def _exchange(self) -> FragmentReply:
        if self._prepare:
            self._prepare()
            self._prepare = None
        if self._send:
            self._push(self._send)
        if self._step_result is None:
            values = self._session.pull(self._names)
            return self._complete_reply(values, self._synchronizer.last_outcome, counted=False, rounded_names=())
        values, outcome = self._step_result
        rounded_names = self._names if self._synchronizer.formats.download else ()
        return self._complete_reply(values, outcome, counted=not outcome.missed, rounded_names=rounded_names)

    def _push(self, send: Callable[[], Any]) -> None:
        try:
            self._step_result = send(), self._synchronizer.last_outcome
        except Error as error:
            self._may_have_applied = error.may_have_applied and error.resend is not None
            self._send = error.resend
            was_restored = error.reason == "VERSION_MISMATCH" and self._synchronizer.was_restored()
            if not (was_restored or error.reason == "TOO_STALE"):
                raise
        else:
            self._may_have_applied = True
        self._send = None

    def _complete_reply(
        self, values: dict[str, Array], outcome: Outcome, *, counted: bool, rounded_names: Collection[str]
    ) -> FragmentReply:
        """Add the changes that the session has had outside the fragment, such as those of missed rounds."""
        synchronizer, version, steps = self._synchronizer, outcome.version, outcome.steps
        if counted and (synchronizer.aggregation is None or outcome.omitted_version <= synchronizer.version):
            return FragmentReply(values, version, steps, counted, rounded_names)
        info = self._session.info()
        if info.assigned_version > synchronizer.version:
            return FragmentReply({}, version, steps, counted=False, is_superseded=True)
        changed = synchronizer.find_remote_changes(info, values, version)
        deferred = [name for name in changed if name in self._deferred_names]
        if required := [name for name in changed if name not in self._deferred_names]:
            values = values | self._session.pull(required)
        if not self._deferred_names:
            version, steps = info.version, info.steps
        return FragmentReply(values, version, steps, counted, [*rounded_names, *deferred])
