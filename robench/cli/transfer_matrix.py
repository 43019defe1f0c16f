"""`robench transfer-matrix`."""

from typing import Any

import robench
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination
from robench.errors import unknown_name


@takes(
    options.MODELS,
    group(
        "Model",
        Option("--sources", "MODEL", "Models to craft the examples on. Default: --models.", list[str], "--source"),
        Option("--targets", "MODEL", "Models to evaluate on them. Default: --models.", list[str]),
    ),
    options.LOADING,
    options.NAMING,
    group("Threat model", options.eps("8/255 (32/255 for the demonstration)"), options.NORM),
    group("Attack", options.attacks("affine"), Option("--ensemble", None, "Also attack the sources' ensemble.", bool)),
    options.STEPS,
    group("Output", Option("--metric", "METRIC", "accuracy (the default), or success for the attack success rate.")),
    options.OUTPUT_AND_PLOT,
    options.EXECUTION,
)
def transfer_matrix(
    *, destination: Destination, model: list[str] | None = None, metric: str = "accuracy", **given: Any
) -> None:
    """Measure how adversarial examples transfer between models."""
    from robench.render.transfer import METRICS, heat_maps, transfer_tables

    if (metric := metric.lower()) not in METRICS:
        raise unknown_name("metric", metric, METRICS)
    results = robench.transfer_matrix(model, **given)
    destination.emit_illustrated(results, transfer_tables(results, metric), lambda: heat_maps(results, metric))
