"""When each worker was last heard from, and how far it lags. This is only reported, and is kept only in memory."""

from collections.abc import Callable, Container, Iterable
from itertools import islice

from optstep.settings import WorkerStatus

MAX_LISTED_WORKERS = 100
_MAX_TRACKED_WORKERS = 4096


class WorkerActivity:
    """An untracked worker counts as last heard from at construction, when the session was at `version`."""

    def __init__(self, clock: Callable[[], float], version: int) -> None:
        self._clock, self._default = clock, (clock(), version)
        # By name, from the least to the most recently active: the time, and the version that its reply has.
        self._entries: dict[str, tuple[float, int]] = {}

    def record_call(self, name: str, reply_version: int) -> None:
        self._entries.pop(name, None)
        self._entries[name] = self._clock(), reply_version
        if len(self._entries) > _MAX_TRACKED_WORKERS:
            self.remove(next(iter(self._entries)))

    def record_heartbeat(self, name: str) -> None:
        self.record_call(name, self._entries.get(name, self._default)[1])

    def remove(self, name: str) -> None:
        self._entries.pop(name, None)

    def get_recent_names(self) -> Iterable[str]:
        return reversed(self._entries)

    def get_statuses(self, names: Iterable[str], version: int, pushed: Container[str]) -> tuple[WorkerStatus, ...]:
        """Return the status of the first `MAX_LISTED_WORKERS` of `names`, sorted by name."""
        now, statuses = self._clock(), []
        for name in sorted(islice(names, MAX_LISTED_WORKERS)):
            time, reply_version = self._entries.get(name, self._default)
            statuses.append(WorkerStatus(name, now - time, max(version - reply_version, 0), name in pushed))
        return tuple(statuses)
