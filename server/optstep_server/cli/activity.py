"""What `optstep top` derives from successive session listings."""

from collections import deque
from collections.abc import Sequence

from optstep.aggregation import Elastic
from optstep.settings import SessionInfo, StepSummary

# Rates are averaged over this many intervals, so that a session that steps every few seconds does not flicker.
_RATE_WINDOW_INTERVALS = 5
_MAX_SAMPLED_STEPS, _MAX_DEPARTED_WORKERS = 256, 4


class SessionHistory:
    """What earlier listings have shown of one session.

    Attributes:
        steps: The latest step of each listing that had a new one, oldest first.
        departed_names: The most recent workers that have left an `Elastic` session or expired, and not rejoined.
    """

    def __init__(self) -> None:
        self.steps: deque[StepSummary] = deque(maxlen=_MAX_SAMPLED_STEPS)
        self.departed_names: list[str] = []
        self._member_names: list[str] = []

    def record(self, info: SessionInfo) -> None:
        if info.last_step and not (self.steps and self.steps[-1].version == info.last_step.version):
            self.steps.append(info.last_step)
        names = [worker.name for worker in info.workers]
        known_names = (
            [*self.departed_names, *self._member_names] if isinstance(info.settings.aggregation, Elastic) else []
        )
        self.departed_names = [name for name in known_names if name not in names][-_MAX_DEPARTED_WORKERS:]
        self._member_names = names


class ActivityTracker:
    """The most recent session listing, and each session's history and rate in versions per second."""

    def __init__(self) -> None:
        self.sessions: Sequence[SessionInfo] = ()
        self.rates: dict[str, float] = {}  # Keyed by incarnation, so that a recreated session has a new rate.
        self.histories: dict[str, SessionHistory] = {}  # By incarnation too.
        self._samples: deque[tuple[float, dict[str, int]]] = deque(maxlen=_RATE_WINDOW_INTERVALS)

    def record(self, sessions: Sequence[SessionInfo], now: float) -> None:
        versions = {info.incarnation: info.version for info in sessions if not (info.damage or info.load_error)}
        self.sessions, self.rates = sessions, {}
        for sample_time, sample_versions in reversed(self._samples):
            for incarnation in versions.keys() & sample_versions.keys():
                version_count = max(versions[incarnation] - sample_versions[incarnation], 0)
                self.rates[incarnation] = version_count / (now - sample_time)
        self._samples.append((now, versions))
        self.histories = {key: self.histories.get(key) or SessionHistory() for key in versions}
        for info in sessions:
            if history := self.histories.get(info.incarnation):
                history.record(info)

    def get_sorted_sessions(self) -> list[SessionInfo]:
        """Return damaged sessions first, then those with an open round, then the others by descending rate."""
        return sorted(
            self.sessions,
            key=lambda info: (not info.damage, not info.round_pushes, -self.rates.get(info.incarnation, 0)),
        )
