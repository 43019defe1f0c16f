"""`robench leaderboard`."""

from dataclasses import replace
from typing import Any

import robench
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination
from robench.render.formats import SUBMISSION
from robench.render.views import leaderboard_view


@takes(
    group(
        "Filter",
        Option("--model", "MODEL", "Only these models, by name.", list[str], "--models"),
        Option("--dataset", "NAME|PATH", "Only this data set."),
        Option("--norm", "NORM", "Only this norm, or corruptions."),
        Option("--eps", "EPS", "Only these perturbation budgets.", list[str]),
    ),
    options.OUTPUT_AND_PLOT,
    [options.SUBMITTING_FORMAT],
    group("Output", options.WIDE, Option("--published", None, "Add RobustBench's published results.", bool)),
)
def leaderboard(*, destination: Destination, wide: bool = False, published: bool = False, **given: Any) -> None:
    """Rank models by their worst case over stored results."""
    view = leaderboard_view(robench.leaderboard(**given, published=published), wide)
    if destination.form == SUBMISSION:
        from robench.api.leaderboard import StoredResults

        view = replace(view, submitted=StoredResults(**given).rows())
    destination.show(view)
