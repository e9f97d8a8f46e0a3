"""The screen of `optstep top`: a table of sessions, and then each one's sparklines and workers."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from rich.cells import set_cell_size
from rich.console import Group
from rich.table import Column
from rich.text import Text

from optstep.aggregation import Elastic
from optstep.settings import SessionInfo, WorkerStatus
from optstep_server.cli import formatting
from optstep_server.cli.activity import ActivityTracker, SessionHistory
from optstep_server.cli.sparkline import ASCII_LEVELS, UNICODE_LEVELS, format_sparkline
from optstep_server.cli.terminal import escape_name, truncate_middle

_MAX_METRIC_LINES = 4
_LABEL_WIDTH, _VALUE_WIDTH, _WORKER_NAME_WIDTH = 16, 12, 36
_STATE_STYLES = {"alive": "green", "pushed": "cyan", "silent": "red", "gone": "dim", "-": ""}


class Screen(NamedTuple):
    """The space for the view. A `height` of None is unlimited."""

    width: int
    height: int | None
    is_ascii_only: bool = False


def _build_row(info: SessionInfo, rate: float | None, id_width: int) -> list[str]:
    counts = (
        ["-", "-"] if info.damage or info.load_error else [formatting.format_size(info.size_bytes), f"{info.version:,}"]
    )
    return [
        truncate_middle(escape_name(info.session_id), id_width),
        *counts,
        "-" if rate is None else f"{rate:,.1f}",
        formatting.format_status(info),
    ]


def _create_line(*parts: str | Text | tuple[str, str], style: str = "") -> Text:
    return Text.assemble(*parts, style=style, no_wrap=True, overflow="ellipsis")


def _fit_name(name: str, width: int) -> str:
    return set_cell_size(truncate_middle(escape_name(name), width), width)


def _build_series_lines(history: SessionHistory, screen: Screen) -> Iterator[Text]:
    """Yield a sparkline for the first few metrics, starting with "loss", and for the gradient norm."""
    steps = list(history.steps)[-max(screen.width - _LABEL_WIDTH - _VALUE_WIDTH - 4, 1) :]
    names = sorted({name for step in steps for name in step.metrics}, key=lambda name: (name != "loss", name))
    series = [
        (name, [step.metrics[name] for step in steps if name in step.metrics]) for name in names[:_MAX_METRIC_LINES]
    ]
    for label, values in [*series, ("gradient norm", [step.gradient_norm for step in steps])] if steps else ():
        sparkline = format_sparkline(values, ASCII_LEVELS if screen.is_ascii_only else UNICODE_LEVELS)
        yield _create_line(
            "  ", _fit_name(label, _LABEL_WIDTH), f"{values[-1]:{_VALUE_WIDTH}.4g}  ", (sparkline, "cyan")
        )


def _get_worker_state(info: SessionInfo, worker: WorkerStatus) -> str:
    """Only the workers of an `Elastic` session send heartbeats, so only their liveness is known."""
    if isinstance(aggregation := info.settings.aggregation, Elastic):
        if worker.silent_seconds > aggregation.heartbeat_timeout / 2:
            return "silent"
        return "pushed" if worker.has_pushed else "alive"
    return "pushed" if worker.has_pushed else "-"


def _build_worker_lines(info: SessionInfo, history: SessionHistory) -> Iterator[Text]:
    """Yield the workers that need attention first, since the screen may not have room for all."""
    rows = [
        (worker.name, _get_worker_state(info, worker), f"{worker.silent_seconds:,.1f} s ago", f"{worker.lag:,}")
        for worker in sorted(info.workers, key=lambda worker: -worker.lag)
    ]
    rows.sort(key=lambda row: row[1] != "silent")
    rows += [(name, "gone", "-", "-") for name in history.departed_names]
    if rows:
        yield _create_line(f"  {'WORKER':{_WORKER_NAME_WIDTH}}  {'STATE':6}{'LAST SEEN':>18}{'LAG':>12}", style="dim")
    for name, state, last_seen, lag in rows:
        styled_state = f"  {state:6}", _STATE_STYLES[state]
        yield _create_line("  ", _fit_name(name, _WORKER_NAME_WIDTH), styled_state, f"{last_seen:>18}{lag:>12}")


def _build_detail_lines(activity: ActivityTracker, screen: Screen) -> Iterator[Text]:
    for info in activity.get_sorted_sessions():
        if (history := activity.histories.get(info.incarnation)) and (history.steps or info.workers):
            aggregation = info.settings.aggregation
            description = f"  {formatting.format_options(aggregation)}" if aggregation else ""
            yield Text()
            session_id = truncate_middle(escape_name(info.session_id), screen.width - 1)
            yield _create_line((session_id, "bold"), (description, "dim"))
            yield from _build_series_lines(history, screen)
            yield from _build_worker_lines(info, history)


def build_view(address: str, activity: ActivityTracker, screen: Screen, error_message: str = "") -> Group:
    sessions, rates, height = activity.get_sorted_sessions(), activity.rates, screen.height
    totals = (
        f"{len(sessions):,} session{'s' * (len(sessions) != 1)}",
        formatting.format_size(sum(info.size_bytes for info in sessions)),
        f"{sum(rates.values()):,.1f} steps/s",
    )
    title = _create_line("   ".join([f"optstep at {escape_name(address)}", *totals]), style="bold")
    notice = _create_line("q quits" * (height is not None), style="dim")
    if error_message:
        notice = _create_line(f"Not answering; trying again: {error_message}", style="red")
    details = list(islice(_build_detail_lines(activity, screen), height))
    row_count = len(sessions)
    if height is not None:
        # The title, the notice and the header take three lines. The details get up to half of the screen, or the rest.
        table_height = max(height - 3 - min(len(details), height // 2), 1)
        detail_height = max(height - 3 - min(row_count, table_height), 0)
        row_count = row_count if row_count <= table_height else table_height - 1
        if len(details) > detail_height:
            details = [*details[: detail_height - 1], _create_line("  more on a taller terminal", style="dim")]
    id_width = screen.width // 3
    rows = [_build_row(info, rates.get(info.incarnation), id_width) for info in sessions[:row_count]]
    # Each session gets one line. On a narrow terminal, the status is truncated and the numbers are not.
    id_column = Column("ID", no_wrap=True, max_width=id_width)
    number_columns = map(formatting.create_number_column, ("SIZE", "VERSION", "STEPS/S"))
    table = formatting.create_table(
        id_column, *number_columns, Column("STATUS", no_wrap=True, ratio=1), rows=rows, expand=height is not None
    )
    footer = [Text(f"and {len(sessions) - row_count:,} more", "dim")] * (row_count < len(sessions))
    return Group(title, notice, table, *footer, *details)
