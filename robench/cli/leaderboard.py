"""`robench leaderboard`."""

from typing import Annotated

from robench.cli import options
from robench.cli.options import option
from robench.cli.output import Destination


def leaderboard(
    model: Annotated[list[str] | None, option("--model", "Only these, by name.", "MODEL", "--models")] = None,
    dataset: Annotated[str | None, option("--dataset", "Only this data set.", "NAME|PATH")] = None,
    norm: Annotated[str | None, option("--norm", "Only this norm.", "NORM")] = None,
    eps: Annotated[list[str] | None, option("--eps", "Only these radii.", "EPS")] = None,
    form: options.Format = None,
    output: options.Output = None,
    plot: options.Plot = None,
) -> None:
    """Rank the stored results by each model's worst case."""
    destination = Destination(form, output, plot)

    from robench.api.leaderboard import leaderboard as rank
    from robench.render.leaderboard import leaderboard_page, leaderboard_tables, ranking_plots

    standings = rank(model, dataset=dataset, norm=norm, eps=eps)
    tables = leaderboard_tables(standings)
    destination.emit(standings, tables, lambda: ranking_plots(standings), lambda: leaderboard_page(standings))
