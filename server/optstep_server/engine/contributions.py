"""The workers and metrics of the pushes in one step. Their size does not grow with the number of pushes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from optstep.metrics import MAX_METRIC_COUNT, MAX_METRIC_NAME_LENGTH, check_metric_count, validate_metrics
from optstep.options import validate_positive, validate_string
from optstep.settings import StepSummary

_MAX_CONTRIBUTOR_COUNT, _MAX_CONTRIBUTOR_CHARACTERS = 100, 8192
# The limit on the size of a step's contributions in a snapshot, whose nested JSON has up to 18 bytes per character.
MAX_CONTRIBUTION_BYTES = 18 * (_MAX_CONTRIBUTOR_CHARACTERS + MAX_METRIC_COUNT * MAX_METRIC_NAME_LENGTH) + 16_384


class Contribution(NamedTuple):
    """What one push adds to the summary of its step."""

    worker_name: str = ""
    metrics: Mapping[str, float] = {}

    def summarize(self, version: int, gradient_norm: float) -> StepSummary:
        """Return the summary of a step that has only this push."""
        is_listed = 0 < len(self.worker_name) <= _MAX_CONTRIBUTOR_CHARACTERS
        return StepSummary(version, gradient_norm, (self.worker_name,) if is_listed else (), 1, self.metrics)


ANONYMOUS_CONTRIBUTION = Contribution()


class RoundContributions:
    """The sum of the contributions in a round."""

    def __init__(self) -> None:
        self._worker_names: set[str] = set()
        self._character_count = 0
        self._metric_sums: dict[str, tuple[float, float]] = {}  # The weighted sum and the total weight, by name.

    def check(self, contribution: Contribution) -> None:
        """Raise if the round would have too many metrics."""
        if contribution.metrics:
            check_metric_count(self._metric_sums.keys() | contribution.metrics.keys())

    def add(self, contribution: Contribution, weight: float) -> None:
        self._add_worker(contribution.worker_name)
        for name, value in contribution.metrics.items():
            weighted_sum, total_weight = self._metric_sums.get(name, (0.0, 0.0))
            self._metric_sums[name] = weighted_sum + weight * value, total_weight + weight

    def _add_worker(self, name: str) -> None:
        names, character_count = self._worker_names, self._character_count + len(name)
        has_capacity = len(names) < _MAX_CONTRIBUTOR_COUNT and character_count <= _MAX_CONTRIBUTOR_CHARACTERS
        if name and has_capacity and name not in names:
            names.add(name)
            self._character_count = character_count

    def summarize(self, version: int, gradient_norm: float, push_count: int) -> StepSummary:
        means = {name: weighted_sum / weight for name, (weighted_sum, weight) in self._metric_sums.items()}
        return StepSummary(version, gradient_norm, tuple(sorted(self._worker_names)), push_count, means)

    def to_json(self) -> dict[str, Any]:
        return {"contributors": sorted(self._worker_names), "metrics": dict(sorted(self._metric_sums.items()))}

    def restore(self, values: Mapping[str, Any]) -> None:
        """Load a result of `to_json`, which a client can supply. Format 1 stores neither key."""
        for name in values.get("contributors", ()):
            self._add_worker(validate_string("a contributor", name))
        metrics = values.get("metrics", {})
        sums = validate_metrics({name: weighted_sum for name, (weighted_sum, _) in metrics.items()})
        self._metric_sums = {name: (sums[name], validate_positive("weight", metrics[name][1])) for name in sums}
