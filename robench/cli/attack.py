"""`robench attack`."""

from dataclasses import replace
from typing import Any

import typer

import robench
from robench import progress
from robench.cli import options
from robench.cli.options import Option, group, takes
from robench.cli.output import Destination, exit_by_gates
from robench.errors import NotAllSaved
from robench.quantities import parse_share
from robench.render.formats import SUBMISSION
from robench.render.views import attack_view

ATTACKS = f"sieve, autoattack, autoattack-plus, autoattack-rand, apgd, apgd-t, fab, square, cw-l2, {options.ATTACKS}"


@takes(
    options.MODELS,
    options.LOADING,
    options.NAMING,
    group(
        "Threat model",
        options.EPS,
        replace(options.NORM, help="linf, l2, l1, l0 or dct; several with commas, and an --eps each. Default: linf."),
        Option("--minimal", None, "Find each image's smallest perturbation, and so the accuracy at every eps.", bool),
        Option("--access", "KIND", "Only query the model, which may be any callable, for its scores or labels."),
        Option("--queries", "N", "The budget per image under --access, checks included. Default: 2000.", int),
        Option("--target", "CLASS", "Run a targeted attack on this class: an index, a name or random."),
    ),
    group("Attack", options.attacks("sieve", ATTACKS)),
    options.STEPS,
    group("Attack", Option("--restarts", "N", "Runs of the attack per image. Default: 1.", int)),
    group(
        "Adaptive attack",
        Option("--surrogate", "MODEL", "Take gradients from this surrogate model, given in any form of --model."),
        Option("--bpda", "NAME", "BPDA for this submodule: the identity, or NAME=file.py:function.", list[str]),
        Option("--eot-samples", "N", "EOT samples per gradient of a randomised model. Default: 6.", int),
        Option("--reject-class", "CLASS", "The output that means 'rejected'. A rejected example counts as defended."),
    ),
    group(
        "Gate",
        Option("--fail-under", "SHARE", "Exit with status 1 below this robust accuracy, as 45% or 0.45."),
        options.ALLOW_SUSPECT,
        options.EARLY_STOP,
    ),
    options.OUTPUT_AND_PLOT,
    [options.SUBMITTING_FORMAT],
    group(
        "Output",
        options.WIDE,
        options.PER_IMAGE,
        Option("--per-class", None, "Add the accuracy of each class.", bool),
        Option("--calibration", None, "Add the expected calibration error (ECE).", bool),
        Option("--save-adversarial", "PATH", "Save the adversarial examples as FILE.npz or a folder of PNGs."),
    ),
    options.EXECUTION,
)
def attack(
    *,
    destination: Destination,
    fail_under: str | None = None,
    allow_suspect: bool = False,
    wide: bool = False,
    **given: Any,
) -> None:
    """Measure clean and robust accuracy."""
    if "eps" not in given and not given.get("minimal"):
        raise typer.BadParameter("--eps is missing: give a perturbation budget, such as --eps 8/255")
    if "eps" not in given and fail_under:
        raise typer.BadParameter("--eps is missing: --fail-under is a floor on the accuracy at one ε, such as 8/255")
    floor = None if fail_under is None else parse_share(fail_under, "--fail-under")

    from robench.render.command import attack_commands
    from robench.results.attack import headline_rows
    from robench.results.gates import Gate

    if destination.form == SUBMISSION:
        given["submission"] = True
    if given.get("early_stop"):
        given["fail_under"] = fail_under
    unsaved = None
    try:
        results = robench.attack(**given)
    except NotAllSaved as error:
        results, unsaved = error.results, error
    gate = Gate("--fail-under", allow_suspect=allow_suspect)
    gates = [] if floor is None else [(row, gate.floor(row, floor)) for row in headline_rows(results)]
    flags = {"--wide": wide, f"--fail-under={fail_under}": fail_under, "--allow-suspect": allow_suspect}
    if given.get("early_stop"):  # the results then have the floor among their own arguments
        del flags[f"--fail-under={fail_under}"]
    commands = attack_commands(results, [flag for flag, is_given in flags.items() if is_given])
    destination.show(attack_view(results, wide, commands=commands, gates=gates))
    if unsaved:
        raise unsaved
    if "dataset" not in given and results[0].dataset == "digits":
        progress.say(
            "These are scikit-learn's built-in digits. For other data add --dataset cifar10, or --dataset PATH."
        )
    exit_by_gates(gates)
