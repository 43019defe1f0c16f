"""`robench spectrum`."""

from typing import Any

import robench
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination


@takes(
    options.MODELS,
    options.LOADING,
    options.NAMING,
    group("Threat model", options.eps("4/255"), options.NORM),
    group("Attack", options.attacks("fgsm,pgd,cw for the features view, else pgd")),
    options.STEPS,
    group(
        "Analysis",
        Option("--view", "VIEW", "features, frequency, layers or all. Default: features.", list[str]),
        Option("--layer", "LAYER", "Name of a submodule. Default: the penultimate layer, or every stage.", list[str]),
        Option(
            "--cutoff", "N", "How many of the 64 DCT frequencies are low; several with commas. Default: 1.", list[str]
        ),
    ),
    options.OUTPUT_AND_PLOT,
    options.EXECUTION,
)
def spectrum(*, destination: Destination, **given: Any) -> None:
    """Analyse an attack by feature, frequency and layer."""
    results = robench.spectrum(**given)

    from robench.render.spectrum import spectrum_plots, spectrum_tables

    destination.emit_illustrated(results, spectrum_tables(results), lambda: spectrum_plots(results))
