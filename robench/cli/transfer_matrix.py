"""`robench transfer-matrix`."""

from typing import Annotated

from robench.cli import options
from robench.cli.analysis import InquiryOptions, attack_option, emit_illustrated, eps_option, with_inquiry
from robench.cli.options import option
from robench.cli.output import Destination
from robench.errors import unknown_name


@with_inquiry
def transfer_matrix(
    *,
    model: options.Models = [],  # noqa: B006
    sources: Annotated[
        list[str] | None, option("--sources", "The models to attack. Default: --models.", "MODEL", "--source")
    ] = None,
    targets: Annotated[
        list[str] | None, option("--targets", "The models to score. Default: --models.", "MODEL")
    ] = None,
    eps: Annotated[list[str] | None, eps_option("8/255")] = None,
    attack: Annotated[list[str] | None, attack_option("pgd")] = None,
    ensemble: Annotated[bool, option("--ensemble", "Also attack all the sources at once.")] = False,
    metric: Annotated[
        str, option("--metric", "accuracy, or success among images that the target got right.", "METRIC")
    ] = "accuracy",
    source: InquiryOptions,
    form: options.Format = None,
    output: options.Output = None,
    plot: options.Plot = None,
) -> None:
    """Measure how well one model's examples fool the others."""
    destination = Destination(form, output, plot)

    from robench.render.transfer import METRICS, heat_maps, transfer_tables

    if (metric := metric.lower()) not in METRICS:
        raise unknown_name("metric", metric, METRICS)

    from robench.api.transfer import transfer_matrix as run

    results = run(model, sources=sources, targets=targets, eps=eps, attack=attack or "pgd", ensemble=ensemble, **source)
    emit_illustrated(destination, results, transfer_tables(results, metric), lambda: heat_maps(results, metric))
