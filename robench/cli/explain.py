"""`robench explain`."""

from dataclasses import replace
from typing import Any

import robench
from robench import progress
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination


@takes(
    options.MODELS,
    options.LOADING,
    options.NAMING,
    group("Data", replace(options.SAMPLES, help="Number of images. Default: 4, or all that --index lists.")),
    group("Threat model", options.eps("4/255,8/255,16/255"), options.NORM),
    group(
        "Attack",
        Option("--attack", "ATTACK", f"sieve, {options.ATTACKS}. Default: pgd, or sieve with --index."),
        Option("--source", "MODEL", "Craft the examples on this model. Default: each model itself.", alias="--sources"),
    ),
    options.STEPS,
    group("Grad-CAM", Option("--layer", "LAYER", "Name of a submodule. Default: the last feature maps.")),
    options.OUTPUT_AND_PLOT,
    options.EXECUTION,
)
def explain(*, destination: Destination, **given: Any) -> None:
    """Show Grad-CAM maps as the perturbation grows."""
    results = robench.explain(**given)

    from robench.render.explanation import explanation_tables, picture_grid

    destination.emit_illustrated(results, explanation_tables(results), lambda: picture_grid(results))
    if not destination.plot and destination.form == "table":
        progress.say("To see the maps add --plot grid.png, or --output grid.html.")
