"""`optstep demo`."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import click

from optstep.client import Client
from optstep.embedded import local
from optstep.errors import quote
from optstep.tensors.layout import Array
from optstep_server.cli import formatting
from optstep_server.cli.flags import FILE
from optstep_server.cli.terminal import create_console, escape_name
from optstep_server.demo import quadratic


def _prepare_plot(file: Path) -> Callable[[Client, quadratic.Paths], None]:
    """Validate --plot before the demo runs, and return a function that draws to `file`."""
    if importlib.util.find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs matplotlib; install it with: pip install matplotlib")
    from optstep_server.demo import plot

    if file.suffix.lower().removeprefix(".") not in plot.FORMATS:
        raise click.UsageError("--plot needs a file name that has an image extension, such as .png, .svg or .pdf")
    if not file.parent.is_dir():
        raise click.UsageError(f"--plot cannot write into {quote(file.parent, 500)}: there is no such directory")
    return lambda client, paths: plot.save_plot(
        file, paths, quadratic.run_descent(client, plot.SMALL_LR_RULE, plot.KAPPA)
    )


@click.command(short_help="Show why momentum works.")
@click.option("--plot", type=FILE, help="Draw the paths, and steps against κ, to this .png, .svg or .pdf file.")
def demo(plot: Path | None) -> None:
    """Compare gradient descent, heavy ball and Nesterov on an ill-conditioned quadratic, using an embedded server."""
    draw = plot and _prepare_plot(plot)
    paths: dict[str, dict[int, Array]] = {name: {} for name in quadratic.METHODS}
    with (
        create_console(stderr=True).status("Starting a server (a first start compiles its kernels)") as status,
        local() as client,
    ):
        for name, create_rule in quadratic.METHODS.items():
            for kappa in quadratic.KAPPAS:
                status.update(f"Running {name} at κ = {kappa:,}")
                paths[name][kappa] = quadratic.run_descent(client, create_rule(kappa), kappa)
        if draw:
            status.update("Drawing")
            draw(client, paths)
    _print_report(paths)
    if plot:
        click.echo(f"Saved the plot to {escape_name(str(plot))}")


def _print_report(paths: quadratic.Paths) -> None:
    table = formatting.create_table(
        formatting.create_text_column(),
        *(formatting.create_number_column(f"κ = {kappa:,}") for kappa in quadratic.KAPPAS),
        formatting.create_text_column("grows as"),
    )
    for name, paths_by_kappa in paths.items():
        counts = quadratic.count_steps(paths_by_kappa)
        table.add_row(name, *(f"{count:,}" for count in counts), f"κ^{quadratic.fit_exponent(counts):.2f}")
    create_console().print(
        f"Steps to reach {quadratic.TOLERANCE:g} of the starting distance on the quadratic ½(w₁² + κ·w₂²):\n",
        table,
        "\nPlain descent needs steps in proportion to κ. Momentum needs about √κ.",
    )
