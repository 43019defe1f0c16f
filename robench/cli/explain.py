"""`robench explain`."""

from typing import Annotated

from robench import progress
from robench.cli import options
from robench.cli.analysis import InquiryOptions, attack_option, emit_illustrated, eps_option, with_inquiry
from robench.cli.options import option
from robench.cli.output import Destination


@with_inquiry
def explain(
    *,
    model: options.Models = [],  # noqa: B006
    eps: Annotated[list[str] | None, eps_option("4/255,8/255,16/255")] = None,
    attack: Annotated[str | None, attack_option("pgd", several=False)] = None,
    attacked: Annotated[
        str | None, option("--source", "The model to attack. Default: each model itself.", "MODEL", "--sources")
    ] = None,
    layer: Annotated[str | None, option("--layer", "A module's path. Default: the last feature maps.", "LAYER")] = None,
    samples: Annotated[int | None, option("--samples", "How many images. Default: 4.", "N")] = None,
    source: InquiryOptions,
    form: options.Format = None,
    output: options.Output = None,
    plot: options.Plot = None,
) -> None:
    """Draw where a model looks as an attack grows."""
    destination = Destination(form, output, plot)

    from robench.api.explain import explain as run
    from robench.render.explanation import explanation_tables, picture_grid

    source["samples"] = samples
    results = run(model, eps=eps, attack=attack or "pgd", source=attacked, layer=layer, **source)
    emit_illustrated(destination, results, explanation_tables(results), lambda: picture_grid(results))
    if not plot and destination.form == "table":
        progress.say("For the pictures add --plot grid.png, or --output grid.html.")
