"""The demo's plot. This is the only module that needs matplotlib."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from optstep.rules import Momentum
from optstep.tensors.layout import Array
from optstep_server.demo import quadratic

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())
KAPPA = 100
# With the optimal learning rates, every step overshoots along w₂. This small one gives a smooth trajectory.
SMALL_LR_RULE = Momentum(lr=0.002, momentum=0.9)
_COLORS = {"plain descent": "#d55e00", "heavy ball": "#0072b2", "Nesterov": "#009e73", "small lr": "#7b52ab"}


def _draw_path(axes: Axes, name: str, path: Array, color: str) -> None:
    y_limit = 1.15 * np.abs(path[:, 1]).max()
    x_grid, y_grid = np.meshgrid(np.linspace(-0.15, 1.1, 200), np.linspace(-y_limit, y_limit, 200))
    axes.contour(x_grid, y_grid, np.sqrt(x_grid**2 + KAPPA * y_grid**2), 8, colors="0.87", linewidths=0.7)
    axes.plot(*path.T, ".-", color=color, linewidth=0.9, markersize=2.5)
    axes.plot(*path[0], "o", color=color)
    axes.plot(0, 0, "k*", markersize=9)
    axes.set_title(f"{name}: {len(path) - 1} steps", fontsize=10)
    axes.set(xlabel="$w_1$", ylabel="$w_2$")


def _draw_step_counts(axes: Axes, paths: quadratic.Paths) -> None:
    for name, by_kappa in paths.items():
        step_counts = quadratic.count_steps(by_kappa)
        axes.loglog(
            quadratic.KAPPAS,
            step_counts,
            "o-",
            color=_COLORS[name],
            label=f"{name}: slope {quadratic.fit_exponent(step_counts):.2f}",
        )
    axes.set_title("Steps to reach $10^{-6}$ of the starting distance", fontsize=10)
    axes.set(xlabel=r"condition number $\kappa$", ylabel="steps")
    axes.grid(color="0.9")
    axes.legend(frameon=False)


def save_plot(file: Path, paths: quadratic.Paths, small_step_path: Array) -> None:
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    panels = figure.subplot_mosaic(
        [["plain descent", "small lr", "steps"], ["heavy ball", "Nesterov", "steps"]], width_ratios=(1, 1, 1.15)
    )
    figure.suptitle(
        rf"The quadratic $\frac{{1}}{{2}}(w_1^2 + \kappa w_2^2)$, from (1, 1). Paths are for $\kappa$ = {KAPPA}."
    )
    for name, by_kappa in paths.items():
        _draw_path(panels[name], f"{name}, tuned", by_kappa[KAPPA], _COLORS[name])
    _draw_path(panels["small lr"], f"heavy ball, lr = {SMALL_LR_RULE.lr}", small_step_path, _COLORS["small lr"])
    _draw_step_counts(panels["steps"], paths)
    figure.savefig(file, dpi=130)
