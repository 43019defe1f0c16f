"""`robench detect`."""

from pathlib import Path
from typing import Annotated

from robench.cli import options
from robench.cli.analysis import InquiryOptions, attack_option, emit_illustrated, eps_option, with_inquiry
from robench.cli.options import option
from robench.cli.output import Destination
from robench.errors import InputError


@with_inquiry
def detect(
    *,
    model: options.Models = [],  # noqa: B006
    eps: Annotated[list[str] | None, eps_option("8/255")] = None,
    attack: Annotated[list[str] | None, attack_option("pgd")] = None,
    test_attack: Annotated[
        list[str] | None, option("--test-attack", "Attacks to test on without fitting. Default: fgsm.", "ATTACK")
    ] = None,
    test_eps: Annotated[
        list[str] | None, option("--test-eps", "Radii to test on without fitting. Default: half of --eps.", "EPS")
    ] = None,
    save_detector: Annotated[Path | None, option("--save-detector", "Save the detector as JSON.", "FILE")] = None,
    detector: Annotated[Path | None, option("--detector", "Apply this saved detector to --images.", "FILE")] = None,
    images: Annotated[Path | None, option("--images", "A folder of images, or one image.", "PATH")] = None,
    source: InquiryOptions,
    form: options.Format = None,
    output: options.Output = None,
    plot: options.Plot = None,
) -> None:
    """Fit a detector of attacked images, or apply a saved one."""
    destination = Destination(form, output, plot)
    if (detector or images) and not (detector and images):
        raise InputError("a saved detector is applied with both --detector FILE and --images FOLDER")
    if detector and any((model, eps, attack, test_attack, test_eps, save_detector, source)):
        raise InputError("--detector is fitted already: it takes only --images, --format, --output and --plot")

    from robench.api.detect import apply_detector
    from robench.api.detect import detect as run
    from robench.render.detection import detection_tables, histogram_plots, score_plot, verdict_tables

    if detector and images:
        verdicts = apply_detector(detector, images)
        emit_illustrated(destination, verdicts, verdict_tables(verdicts), lambda: score_plot(verdicts))
        return
    results = run(
        model,
        eps=eps,
        attack=attack or "pgd",
        test_attack=test_attack,
        test_eps=test_eps,
        save_detector=save_detector,
        **source,
    )
    emit_illustrated(destination, results, detection_tables(results), lambda: histogram_plots(results))
