"""Deletes sessions that have been idle for their `ttl`."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable

from optstep.errors import Error, NotFound
from optstep_server.sessions.context import ServerContext
from optstep_server.sessions.session import Session

logger = logging.getLogger(__name__)

_MIN_DELAY_SECONDS, _RETRY_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.01, 60.0, 3600.0


class ExpiryScheduler:
    """Keeps one timer for each session that has a `ttl`. A call does not reset it: it checks again when it fires."""

    def __init__(self, context: ServerContext, delete_if_idle: Callable[[Session], Awaitable[None]]) -> None:
        self._context, self._delete_if_idle = context, delete_if_idle
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def get_remaining_seconds(self, session: Session) -> float:
        ttl = session.state.settings.ttl
        if ttl is None:  # It was removed while an expiry waited for the lock.
            return math.inf
        return (
            ttl
            + session.expiry_delay
            - (0 if session.active_call_count else self._context.clock() - session.last_used_time)
        )

    def schedule(self, session: Session) -> None:
        """Expire the session if it has been idle for its `ttl`, and otherwise check again when it could have been."""
        if session.close_error or session.state.settings.ttl is None:
            return
        if (remaining_seconds := self.get_remaining_seconds(session)) > 0:
            self._start_timer(session, min(max(remaining_seconds, _MIN_DELAY_SECONDS), _MAX_DELAY_SECONDS))
        else:
            self._context.start_background_task(self._expire(session))

    def reschedule(self, session: Session) -> None:
        """Restart the session's timer after its `ttl` may have changed."""
        if not session.close_error and session.state.settings.ttl is not None:
            self._start_timer(session, session.state.settings.ttl)

    def cancel(self, session_id: str) -> None:
        if timer := self._timers.pop(session_id, None):
            timer.cancel()

    def cancel_all(self) -> None:
        for session_id in list(self._timers):
            self.cancel(session_id)

    def _start_timer(self, session: Session, seconds: float) -> None:
        self.cancel(session_id := session.state.session_id)
        self._timers[session_id] = asyncio.get_running_loop().call_later(seconds, self.schedule, session)

    async def _expire(self, session: Session) -> None:
        try:
            await self._delete_if_idle(session)
        except NotFound:
            pass  # A client deleted it first.
        except Error as error:
            details = {"session": session.state.session_id, "cause": str(error)}
            logger.warning("a session could not expire", extra=details)
            if not session.close_error:
                self._start_timer(session, _RETRY_DELAY_SECONDS)
