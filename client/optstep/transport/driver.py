"""The handling of results and errors that the blocking and asyncio drivers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from optstep.errors import Error
from optstep.rpc.call import Operation
from optstep.system.tracebacks import clear_error_frames


class Driver(ABC):
    """Runs operations, by performing the actions that they yield.

    Args:
        wrap_result: Converts an operation's result to its public type. It also receives this driver.

    Attributes:
        transport: How the last successful call transferred its tensors. See `Client.transport`.
    """

    transport: str | None = None

    def __init__(self, wrap_result: Callable[[Any, Self], Any]) -> None:
        self._wrap_result: Callable[[Any, Any], Any] = wrap_result

    @abstractmethod
    def run(self, operation: Operation[Any]) -> Any:
        """Run `operation` to its end, and return its wrapped result."""

    def _prepare_error(self, error: BaseException, outer_error: BaseException | None) -> None:
        """Make `error.retry()` run on this driver, and free the buffers in the traceback's frames.

        `outer_error` is the exception that the caller was already handling, whose frames are left intact.
        """
        if isinstance(error, Error) and (create_operation := error.resend):
            error.resend = lambda: self.run(create_operation())
        clear_error_frames(error, stop_at=outer_error)
