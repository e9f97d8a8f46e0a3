"""`python -m benchmarks.chart`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.harness import report
from benchmarks.harness.report import Row, Table, format_number
from benchmarks.suites import RESULTS_DIRECTORY, SUITES, common_targets, link, step

_PANEL_TITLES = (step.SAME_HOST_TITLE, step.TCP_TITLE, link.TITLE)
_OPTSTEP_COLORS = {
    "optstep": "#1f5fa8",
    step.SHARED_NAME: "#0b2d57",
    step.OUT_NAME: "#6fa8e0",
    link.BFLOAT16_NAME: "#2a9d8f",
}
_PEER_COLORS = {"torch RPC": "#e07b39", common_targets.TUNED_NAME: "#f0bd8f", "TensorFlow": "#8c8c8c", "Ray": "#b58db6"}
_COLORS = _OPTSTEP_COLORS | _PEER_COLORS


def _draw_row(axes: Any, row: Row) -> None:
    names = [name for name in _COLORS if name in row.seconds]
    times = [1e3 * row.seconds[name] for name in names]
    bars = axes.barh(names, times, color=[_COLORS[name] for name in names])
    axes.bar_label(bars, map(format_number, times), padding=3, fontsize=9)
    axes.set(xlim=(0, 1.35 * max(times)), xticks=[], yticks=[])
    axes.set_title(row.case, loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_chart(tables: Mapping[str, Table], path: Path) -> None:
    panels = [tables[title] for title in _PANEL_TITLES if title in tables]
    figure = Figure(figsize=(11, 0.6 + 1.9 * len(panels)), layout="constrained")
    *subfigures, legend = figure.subfigures(len(panels) + 1, height_ratios=[*[3] * len(panels), 1])
    column_count = max(len(table.rows) for table in panels)
    for subfigure, table in zip(subfigures, panels, strict=True):
        subfigure.suptitle(f"{table.title}, in ms (shorter is better)", x=0, ha="left", fontweight="bold")
        grid = subfigure.add_gridspec(1, column_count)
        for column, row in enumerate(table.rows):
            _draw_row(subfigure.add_subplot(grid[column]), row)
    plotted_names = {name for table in panels for row in table.rows for name in row.seconds}
    patches = [Patch(color=color, label=name) for name, color in _COLORS.items() if name in plotted_names]
    legend.legend(handles=patches, loc="center", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)


@click.command()
@click.argument("image_path", metavar="IMAGE", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--out",
    "output_directory",
    default=RESULTS_DIRECTORY,
    type=click.Path(path_type=Path),
    help="Directory of saved results.",
)
@click.option("--tables", "with_tables", is_flag=True, help="Also print every saved table.")
def main(image_path: Path, output_directory: Path, with_tables: bool) -> None:
    """Plot the saved results of the step and link suites to IMAGE, and print their hardware and versions."""
    results = [report.load_results(path) for name in SUITES if (path := output_directory / f"{name}.json").exists()]
    tables = {table.title: table for suite_tables, _ in results for table in suite_tables}
    if not tables.keys() & _PANEL_TITLES:
        raise click.ClickException(
            f"there are no results in {output_directory}; run `python -m benchmarks step link` first"
        )
    draw_chart(tables, image_path)
    for name, value in dict.fromkeys(item for _, environment in results for item in environment.items()):
        click.echo(f"- {name.capitalize()}: {value}")
    for table in tables.values() if with_tables else ():
        click.echo("\n" + table.to_markdown(), nl=False)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.chart")
