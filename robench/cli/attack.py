"""`robench attack`."""

from typing import TYPE_CHECKING, Annotated

import typer

from robench import progress
from robench.cli import options
from robench.cli.loading import LoadOptions, with_source
from robench.cli.options import option
from robench.cli.output import Destination
from robench.quantities import format_eps, parse_share

if TYPE_CHECKING:
    from robench.results.attack import AttackResult

ATTACKS_HELP = (
    "sieve, fgsm, pgd, cw, cw-l2, autoattack, autoattack-plus, autoattack-rand, apgd, apgd-t, fab, square, "
    "torchattacks:NAME or file.py:function; several with commas; parameters as pgd:steps=20. Default: sieve."
)


@with_source
def attack(
    *,
    model: options.Models = [],  # noqa: B006
    eps: options.Eps,
    source: LoadOptions,
    norm: options.Norm = "linf",
    attack: Annotated[list[str] | None, option("--attack", ATTACKS_HELP, "ATTACK")] = None,
    steps: options.Steps = None,
    step_size: options.StepSize = None,
    restarts: Annotated[int | None, option("--restarts", "Tries per image. Default: 1.", "N")] = None,
    random_start: Annotated[
        bool | None, option("--random-start/--no-random-start", "Where pgd and cw start. Default: at random.")
    ] = None,
    target: Annotated[str | None, option("--target", "Aim at this class: an index, a name or random.", "CLASS")] = None,
    surrogate: Annotated[
        str | None, option("--surrogate", "Take gradients from this substitute model; named as --model is.", "MODEL")
    ] = None,
    bpda: Annotated[
        list[str] | None,
        option("--bpda", "Give this submodule the gradient of the identity, or of NAME=file.py:function.", "NAME"),
    ] = None,
    eot_samples: Annotated[
        int | None, option("--eot-samples", "Draws behind each gradient of a random model. Default: 6.", "N")
    ] = None,
    reject_class: Annotated[
        str | None, option("--reject-class", "The output that means 'rejected', which counts as defended.", "CLASS")
    ] = None,
    per_class: Annotated[bool, option("--per-class", "Add figures for each class.")] = False,
    calibration: Annotated[bool, option("--calibration", "Add expected calibration error.")] = False,
    fail_under: Annotated[
        str | None, option("--fail-under", "Exit with status 1 below this robust accuracy, as 45% or 0.45.", "SHARE")
    ] = None,
    allow_suspect: options.AllowSuspect = False,
    save_adversarial: Annotated[
        str | None, option("--save-adversarial", "Save the examples as FILE.npz or a folder of PNGs.", "PATH")
    ] = None,
    form: options.Format = None,
    output: options.Output = None,
    plot: options.Plot = None,
    device: options.Devices = None,
    ray: options.Ray = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = 0,
) -> None:
    """Measure how much accuracy is left under attack."""
    floor = None if fail_under is None else parse_share(fail_under, "--fail-under")
    destination = Destination(form, output, plot)

    from robench.api.attack import attack as run
    from robench.errors import ExamplesNotSaved
    from robench.render.attack import attack_tables, robustness_curves

    unsaved = None
    try:
        results = run(
            model,
            eps=eps,
            norm=norm,
            attack=attack or "sieve",
            steps=steps,
            step_size=step_size,
            restarts=restarts,
            random_start=random_start,
            target=target,
            surrogate=surrogate,
            bpda=bpda,
            eot_samples=eot_samples,
            reject_class=reject_class,
            per_class=per_class,
            calibration=calibration,
            save_adversarial=save_adversarial,
            device=device,
            ray=ray,
            batch_size=batch_size,
            seed=seed,
            **source,
        )
    except ExamplesNotSaved as error:
        results, unsaved = error.results, error
    destination.emit(results, attack_tables(results), lambda: robustness_curves(results))
    if unsaved:
        raise unsaved
    if "dataset" not in source and results[0].dataset == "digits":
        progress.say(
            "These are scikit-learn's built-in digits. For other data add --dataset cifar10, or --dataset PATH."
        )
    if floor is not None:
        raise typer.Exit(_gate(results, floor, allow_suspect))


def _gate(results: list["AttackResult"], floor: float, allow_suspect: bool) -> int:
    from robench.results.attack import headline_rows
    from robench.results.gates import Gate, Outcome, overall

    outcomes = []
    for row in headline_rows(results):
        ruling = Gate(allow_suspect=allow_suspect).floor(row, floor)
        outcomes.append(ruling.outcome)
        if ruling.outcome is not Outcome.PASSED:
            progress.say(f"Gate {ruling.outcome}: {row.model} at ε = {format_eps(row.eps)}: {ruling.reason}.")
    return overall(outcomes).exit_status
