"""The properties that the blocking and asyncio session handles have in common."""

from optstep.errors import quote
from optstep.operations.session import SessionOperations
from optstep.settings import SessionInfo, StepSummary


class SessionBase:
    """The properties of a session handle. Reading them sends no request."""

    def __init__(self, operations: SessionOperations) -> None:
        self._operations = operations

    @property
    def id(self) -> str:
        """The session's ID."""
        return self._operations.id

    @property
    def version(self) -> int:
        """The highest version that this handle has seen. `info()` asks the server."""
        return self._operations.version

    @property
    def steps(self) -> int:
        """The session's number of optimizer steps at `version`. It decreases when a checkpoint is restored."""
        return self._operations.steps

    @property
    def last_step(self) -> StepSummary | None:
        """The gradient norm, contributors and metrics of the latest step that this handle has seen, if any."""
        return self._operations.last_step

    @property
    def durable(self) -> bool:
        """Whether steps reach the disk before they are acknowledged."""
        return self._operations.description.settings.durable

    @property
    def description(self) -> SessionInfo:
        """The session as it was when this handle was created, or at the last `info()`."""
        return self._operations.description

    @property
    def created(self) -> bool:
        """Whether the call that returned this handle created the session."""
        return self._operations.created

    @property
    def worker(self) -> str:
        """The name that this handle pushes under."""
        return self._operations.worker

    @property
    def counted(self) -> bool:
        """False if this handle's last push missed its round, or was computed from replaced weights."""
        return self._operations.counted

    def __repr__(self) -> str:
        return f"<optstep session {quote(self.id)} at version {self.version}>"
