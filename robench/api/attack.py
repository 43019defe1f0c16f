"""`robench.attack`: how much of a model's accuracy is left under attack."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Unpack

from robench.attacks.names import StepOptions
from robench.data.saving import reserved_for_examples
from robench.errors import InputError
from robench.evaluation.task import EvalConfig, EvalTask, parse_threats, session
from robench.execution.executor import Devices
from robench.files import PathLike
from robench.loading.adaptive import AdaptiveOptions, adapted
from robench.loading.model_and_data import LoadOptions, Model, load_model_and_data
from robench.quantities import listed
from robench.results.attack import AttackResult


class AttackOptions(LoadOptions, StepOptions, AdaptiveOptions, total=False):
    pass


def attack(
    model: Model | Sequence[Model] = None,
    *,
    eps: float | str | Sequence[float | str],
    norm: str = "linf",
    attack: str | Sequence[str] = "sieve",
    target: int | str | None = None,
    per_class: bool = False,
    calibration: bool = False,
    save_adversarial: PathLike | None = None,
    device: Devices = None,
    ray: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    store: bool = True,
    **options: Unpack[AttackOptions],
) -> list[AttackResult]:
    """Attacks each model with each attack at each ε, and returns a record for each.

    With several attacks, each model also gets `worst-case` records, in which an image stands only if it stood them all.
    Arguments have the names and meanings of the options of `robench attack`. `model` may also be an `nn.Module`, and
    `dataset` a pair of arrays. With `store=False` neither the result nor the state to resume from is kept.
    """
    source: dict[str, Any] = dict(options)
    tuning, adaptive = _taken(source, StepOptions), _taken(source, AdaptiveOptions)
    models, threats = listed(model) or [None], parse_threats(norm, eps)
    settings = EvalConfig(threats, listed(attack), tuning, target, per_class, calibration, batch_size, seed)
    if save_adversarial and len(models) * len(threats) > 1:
        raise InputError("--save-adversarial holds one example an image: give one model and one --eps")
    guard = reserved_for_examples(save_adversarial) if save_adversarial else nullcontext()
    with guard, session(device, ray, store) as work:
        where = work.site.device
        subjects = (adapted(load_model_and_data(one, device=where, **source), adaptive, where) for one in models)
        assignments = [EvalTask(loaded, settings, where) for loaded in subjects]
        return [row for assignment in assignments for row in work.run(assignment, save_adversarial)]


def _taken(options: dict[str, Any], kind: type) -> Any:
    return {key: options.pop(key) for key in kind.__annotations__ if key in options}
