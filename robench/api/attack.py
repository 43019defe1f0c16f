"""`robench.attack`: how much of a model's accuracy is left under attack."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Unpack

from robench.api.per_image import reserved_for_per_image, write_per_image
from robench.attacks.queries.budget import parse_budget
from robench.data.saving import reserved_for_examples
from robench.errors import InputError
from robench.evaluation.config import EvalOptions, Models, Radii, parse_options, take, take_models
from robench.evaluation.early_stop import can_stop_early, evaluate_until_settled
from robench.evaluation.robustness import evaluate
from robench.evaluation.task import EvalTask
from robench.files import PathLike
from robench.loading.adaptive import AdaptiveOptions, adapted
from robench.loading.names import distinctly_named
from robench.quantities import listed, parse_share
from robench.results.attack import MINIMAL, AttackResult, headline_rows, with_means
from robench.results.gates import EARLY_STOP_RISK, Gate
from robench.results.submission import require_submittable


class AttackOptions(EvalOptions, AdaptiveOptions, total=False):
    pass


def attack(
    model: Models = None,
    *,
    eps: Radii = None,
    attack: str | Sequence[str] = "sieve",
    minimal: bool = False,
    access: str | None = None,
    queries: int | None = None,
    target: int | str | None = None,
    per_class: bool = False,
    calibration: bool = False,
    save_adversarial: PathLike | None = None,
    per_image: PathLike | None = None,
    submission: bool = False,
    early_stop: bool = False,
    fail_under: float | str | None = None,
    **options: Unpack[AttackOptions],
) -> list[AttackResult]:
    """Attacks each model with each attack at each ε, and returns a record for each.

    With several attacks, each model also gets `worst-case` records, in which an image is robust only if all failed.
    Arguments have the names and meanings of the options of `robench attack`. `model` may also be an `nn.Module`, and
    `dataset` a pair of arrays. With `store=False` neither the result nor the state to resume from is kept.
    With `minimal`, it finds each image's smallest perturbation, and `eps` defaults to the norm's usual one.
    With `access` as "scores" or "labels", the model may be any callable, and is sent at most `queries` per image.
    With `early_stop`, a model's run ends once a sample shows on which side of `fail_under` its accuracy lies.
    With `submission`, a run that `--format robustbench` could not write is refused before any attack.
    """
    settings: dict[str, Any] = {"target": target, "per_class": per_class, "calibration": calibration}
    settings["budget"] = parse_budget(access, queries)
    if minimal and listed(attack) not in (["sieve"], [MINIMAL]):
        raise InputError(f"--minimal runs only its own attack: leave it out, and list {MINIMAL} under --attack")
    attack = MINIMAL if minimal else attack
    usual = [1] if listed(attack) == [MINIMAL] else []
    config, executor, loading = parse_options(attack, eps, options, usual, **settings)
    adaptive: Any = take(loading, AdaptiveOptions.__annotations__)
    models, device = take_models(model, loading), executor.device
    if save_adversarial and len(models) * len(config.as_arguments()["eps"]) > 1:
        raise InputError("--save-adversarial holds one example per image: give one model and one --eps")
    if submission and len(models) > 1:
        raise InputError("--format robustbench needs one model")
    if early_stop != (fail_under is not None):
        raise InputError("--early-stop needs --fail-under" if early_stop else "fail_under is only for early_stop")
    if early_stop and (save_adversarial or submission or not can_stop_early(config)):
        raise InputError("--early-stop does not go with --save-adversarial, --format robustbench or several norms")
    evaluation = partial(evaluate, save_to=save_adversarial, beyond_eps=eps is None)
    if fail_under is not None:
        gate = Gate("--fail-under", risk=EARLY_STOP_RISK / (len(models) * len(config.threats)))
        floor = parse_share(fail_under, "--fail-under")
        evaluation = partial(
            evaluate_until_settled,
            gates_of=lambda rows: [gate.floor(row, floor) for row in headline_rows(rows)],
            early_stop=True,
            fail_under=floor,
        )
    guard = reserved_for_examples(save_adversarial) if save_adversarial else nullcontext()
    with guard, reserved_for_per_image(per_image), executor:
        loaded = distinctly_named([adapted(one.load(device, loading), adaptive, device) for one in models])
        tasks = [EvalTask(one, config) for one in loaded]
        if submission:
            require_submittable(loaded[0].origin | config.as_arguments(), loaded[0].test_set, len(loaded[0].images))
        rows = with_means([row for task in tasks for row in evaluation(task, executor)])
        write_per_image(per_image, rows, rows)
    return rows
