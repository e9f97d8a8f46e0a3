"""Interleaved timing of several targets, so that drift in the machine's speed affects all of them equally."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.process_group import BenchmarkCase, BenchmarkTarget, ProcessGroup

# The cold CPU caches at the start of a batch have a negligible effect on steps longer than this.
_LONG_STEP_SECONDS = 0.02


@dataclass(frozen=True)
class Timing:
    """The duration in seconds of each step of each batch."""

    batches: list[list[float]]

    @property
    def median(self) -> float:
        return statistics.median(map(statistics.median, self.batches))

    @property
    def mean(self) -> float:
        return statistics.fmean(seconds for batch in self.batches for seconds in batch)

    @property
    def step_count(self) -> int:
        return sum(map(len, self.batches))


@dataclass(frozen=True)
class BenchmarkRun:
    """The command-line options, and the measurement procedure that they configure."""

    scratch_directory: Path
    seconds: float
    quick: bool
    peers: bool
    workloads: tuple[str, ...]
    flower_python: str

    def select_workloads(self, *defaults: str) -> Sequence[str]:
        """Return the requested workloads, or else `defaults`. A quick run uses only the first default."""
        return self.workloads or defaults[: 1 if self.quick else None]

    @contextmanager
    def start_targets(self, *targets: BenchmarkTarget) -> Iterator[dict[str, ProcessGroup]]:
        with ExitStack() as stack:
            groups = {
                target.name: ProcessGroup(stack, target, self.scratch_directory)
                for target in targets
                if self.peers or not target.is_peer
            }
            for group in groups.values():
                group.wait_until_started()
            yield groups

    def collect_timings(
        self,
        cases: Mapping[str, BenchmarkCase],
        *,
        time_factor: float = 1.0,
        batch_count: int = 5,
        min_batch_steps: int = 1,
    ) -> dict[str, Timing]:
        """Warm up the cases, then time them in interleaved batches. Results are verified before and after.

        Args:
            time_factor: Each case is timed for `time_factor * seconds`.
            min_batch_steps: The minimum number of steps in a batch.
        """
        seconds, batch_count = self.seconds * time_factor, 2 if self.quick else batch_count
        batch_steps = {}
        for name, case in cases.items():
            step_seconds = self._warm_up(case, seconds / 3)
            batch_steps[name] = max(
                math.ceil(seconds / batch_count / step_seconds),
                min_batch_steps,
                3 if step_seconds < _LONG_STEP_SECONDS else 1,
            )
        timings = {name: Timing([]) for name in cases}
        order = list(cases)
        for _ in range(batch_count):
            for name in order:
                timings[name].batches.append(cases[name].call("run", batch_steps[name]))
            order.reverse()
        for case in cases.values():
            case.call("verify")
        return timings

    def measure_interleaved(
        self,
        cases: Mapping[str, BenchmarkCase],
        *,
        persistent_cases: Mapping[str, BenchmarkCase] | None = None,
        time_factor: float = 1.0,
        batch_count: int = 5,
    ) -> dict[str, float]:
        """Return each case's median step time in seconds. Then unload `cases`, but not `persistent_cases`."""
        with ExitStack() as stack:
            for case in cases.values():
                stack.enter_context(case)
            timings = self.collect_timings(
                {**cases, **(persistent_cases or {})}, time_factor=time_factor, batch_count=batch_count
            )
        return {name: timing.median for name, timing in timings.items()}

    def _warm_up(self, case: BenchmarkCase, seconds: float) -> float:
        """Step until the step time stops decreasing, and return that time in seconds."""
        step_seconds = min(case.call("run", 2))
        # After so few steps, an extra or missing step far exceeds the rounding tolerance.
        case.call("verify")
        required_stable_count = 1 if self.quick else case.group.target.warm_up_count
        stable_count = 0
        while stable_count < required_stable_count:
            previous_seconds, step_seconds = (
                step_seconds,
                statistics.median(case.call("run", math.ceil(seconds / 2 / step_seconds))),
            )
            stable_count = stable_count + 1 if self.quick or step_seconds > 0.85 * previous_seconds else 0
        return step_seconds
