"""`robench corruptions`."""

from dataclasses import replace
from typing import Any

import robench
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination, exit_by_gates
from robench.quantities import parse_share
from robench.render.views import corruptions_view


@takes(
    options.MODELS,
    options.LOADING,
    options.NAMING,
    group(
        "Corruptions",
        Option(
            "--corruption", "NAME", "As fog, or a group: noise, blur, weather or digital. Default: all 15.", list[str]
        ),
        Option("--severity", "N", "From 1 to 5. Both take several with commas. Default: all five.", list[str]),
    ),
    group("Gate", Option("--fail-under", "SHARE", "Exit with status 1 below this mean accuracy, as 45% or 0.45.")),
    options.OUTPUT_AND_PLOT,
    group("Output", replace(options.WIDE, help="A paper's table: a row for each model, a column for each corruption.")),
    options.EXECUTION,
)
def corruptions(*, destination: Destination, fail_under: str | None = None, wide: bool = False, **given: Any) -> None:
    """Measure accuracy under common corruptions, such as noise, blur and fog."""
    floor = None if fail_under is None else parse_share(fail_under, "--fail-under")
    rows = robench.corruptions(**given)

    from robench.results.corruption_rows import means_of
    from robench.results.gates import Gate

    gates = [] if floor is None else [(mean, Gate("--fail-under").floor(mean, floor)) for mean in means_of(rows)]
    destination.show(corruptions_view(rows, wide, gates))
    exit_by_gates(gates)
