"""Result tables, in Markdown and JSON."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


def format_number(value: float) -> str:
    """Format with three significant digits, or with all integer digits if there are more."""
    return f"{value:,.{max(2 - math.floor(math.log10(abs(value) or 100)), 0)}f}"


@dataclass(frozen=True)
class Metric:
    """A measured or derived value. `minimum` or `maximum`, if set, is its goal."""

    value: float
    unit: str = "×"
    minimum: float | None = None
    maximum: float | None = None

    @property
    def meets_goal(self) -> bool:
        return (self.minimum is None or self.value >= self.minimum) and (
            self.maximum is None or self.value <= self.maximum
        )

    def __str__(self) -> str:
        text = format_number(self.value) + self.unit
        if self.minimum is None and self.maximum is None:
            return text
        goal = f"≥ {self.minimum:g}" if self.maximum is None else f"≤ {self.maximum:g}"
        return f"{text} ({goal}: {'met' if self.meets_goal else '**missed**'})"


def compute_speedup(
    times: Mapping[str, float], subject: str, baselines: Iterable[str], minimum: float | None = None
) -> Metric | None:
    """Return the speedup of `subject` over the fastest of `baselines`, or None if none of them ran."""
    baseline_times = [times[name] for name in baselines if name in times]
    return Metric(min(baseline_times) / times[subject], minimum=minimum) if baseline_times else None


@dataclass(frozen=True)
class Row:
    case: str
    seconds: dict[str, float]
    metrics: dict[str, Metric]


@dataclass(frozen=True)
class Table:
    """One row per case, with its times followed by its other metrics."""

    title: str
    note: str
    heading: str = "workload"
    rows: list[Row] = field(default_factory=list)

    def add(self, case: str, seconds: Mapping[str, float], metrics: Mapping[str, Metric | None] | None = None) -> None:
        self.rows.append(Row(case, dict(seconds), {name: metric for name, metric in (metrics or {}).items() if metric}))

    def to_markdown(self) -> str:
        times = [
            {f"{name}, ms": format_number(1e3 * seconds) for name, seconds in row.seconds.items()} for row in self.rows
        ]
        metrics = [{name: str(metric) for name, metric in row.metrics.items()} for row in self.rows]
        columns = list(dict.fromkeys(name for cells in times + metrics for name in cells))
        grid = [[self.heading, *columns]]
        for row, time_cells, metric_cells in zip(self.rows, times, metrics, strict=True):
            grid.append([row.case, *((time_cells | metric_cells).get(name, "") for name in columns)])
        first_width, *widths = (max(3, *map(len, column)) for column in zip(*grid, strict=True))
        grid.insert(1, ["-" * first_width, *("-" * (width - 1) + ":" for width in widths)])
        lines = [
            " | ".join([case.ljust(first_width), *map(str.rjust, cells, widths, strict=True)]) for case, *cells in grid
        ]
        return "\n".join([f"### {self.title}", "", self.note, "", *(f"| {line} |" for line in lines), ""])

    def list_missed_goals(self) -> list[str]:
        return [
            f"{self.title}: {row.case}, {name}: {metric}"
            for row in self.rows
            for name, metric in row.metrics.items()
            if not metric.meets_goal
        ]


def save_results(path: Path, tables: Iterable[Table], environment: Mapping[str, Any]) -> None:
    path.write_text(json.dumps({"environment": environment, "tables": [asdict(table) for table in tables]}, indent=1))


def load_results(path: Path) -> tuple[list[Table], dict[str, Any]]:
    results = json.loads(path.read_text())
    tables = []
    for saved_table in results["tables"]:
        tables.append(table := Table(saved_table["title"], saved_table["note"], saved_table["heading"]))
        for row in saved_table["rows"]:
            table.add(row["case"], row["seconds"], {name: Metric(**fields) for name, fields in row["metrics"].items()})
    return tables, results["environment"]
