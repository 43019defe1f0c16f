"""`robench leaderboard`."""

from typing import Any

import robench
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination


@takes(
    group(
        "Filter",
        Option("--model", "MODEL", "Only these models, by name.", list[str], "--models"),
        Option("--dataset", "NAME|PATH", "Only this data set."),
        Option("--norm", "NORM", "Only this norm."),
        Option("--eps", "EPS", "Only these perturbation budgets.", list[str]),
    ),
    options.OUTPUT_AND_PLOT,
)
def leaderboard(*, destination: Destination, **given: Any) -> None:
    """Rank models by their worst case over stored results."""
    entries = robench.leaderboard(**given)

    from robench.render.leaderboard import leaderboard_page, leaderboard_tables, ranking_plots

    tables = leaderboard_tables(entries)
    destination.emit(entries, tables, lambda: ranking_plots(entries), lambda: leaderboard_page(entries))
