"""`robench detect`."""

from pathlib import Path
from typing import Any

import robench
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination
from robench.errors import InputError


@takes(
    options.MODELS,
    options.LOADING,
    options.NAMING,
    group("Threat model", options.eps("8/255"), options.NORM),
    group("Attack", options.attacks("pgd")),
    options.STEPS,
    group(
        "Detector",
        Option("--test-attack", "ATTACK", "Unseen attacks to test the detector on. Default: fgsm.", list[str]),
        Option("--test-eps", "EPS", "Unseen budgets to test it on. Default: half of --eps.", list[str]),
        Option("--save-detector", "FILE", "Save the detector as JSON.", Path),
        Option("--detector", "FILE", "Apply this saved detector to --images, instead of fitting one.", Path),
        Option("--images", "PATH", "A folder of images, or one image.", Path),
    ),
    options.OUTPUT_AND_PLOT,
    options.EXECUTION,
)
def detect(*, destination: Destination, detector: Path | None = None, images: Path | None = None, **given: Any) -> None:
    """Fit or apply a detector of adversarial examples."""
    if (detector or images) and not (detector and images):
        raise InputError("a saved detector is applied with both --detector FILE and --images FOLDER")
    if detector and given:
        raise InputError("a saved --detector takes no model and no option but --images, --format, --output and --plot")

    from robench.render.detection import detection_tables, histogram_plots, score_plot, verdict_tables

    if detector and images:
        verdicts = robench.apply_detector(detector, images)
        destination.emit_illustrated(verdicts, verdict_tables(verdicts), lambda: score_plot(verdicts))
    else:
        results = robench.detect(**given)
        destination.emit_illustrated(results, detection_tables(results), lambda: histogram_plots(results))
