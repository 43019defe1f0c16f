"""`robench spectrum`."""

from typing import Annotated

from robench.cli import options
from robench.cli.analysis import InquiryOptions, attack_option, emit_illustrated, eps_option, with_inquiry
from robench.cli.options import option
from robench.cli.output import Destination


@with_inquiry
def spectrum(
    *,
    model: options.Models = [],  # noqa: B006
    eps: Annotated[list[str] | None, eps_option("4/255")] = None,
    attack: Annotated[list[str] | None, attack_option("fgsm,pgd,cw for features, else pgd")] = None,
    view: Annotated[
        list[str] | None, option("--view", "features, frequency, layers or all. Default: features.", "VIEW")
    ] = None,
    layer: Annotated[
        list[str] | None, option("--layer", "A module's path. Default: the penultimate, or every stage.", "LAYER")
    ] = None,
    cutoff: Annotated[
        list[str] | None,
        option("--cutoff", "How many of 64 frequencies are low; several with commas. Default: 1.", "N"),
    ] = None,
    source: InquiryOptions,
    form: options.Format = None,
    output: options.Output = None,
    plot: options.Plot = None,
) -> None:
    """Show an attack in features, frequencies and layers."""
    destination = Destination(form, output, plot)

    from robench.api.spectrum import spectrum as run
    from robench.render.spectrum import spectrum_plots, spectrum_tables

    results = run(model, eps=eps, attack=attack, view=view, layer=layer, cutoff=cutoff, **source)
    emit_illustrated(destination, results, spectrum_tables(results), lambda: spectrum_plots(results))
