"""`robench.attack`: how much of a model's accuracy is left under attack."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Unpack

from robench.api.adaptive import AdaptiveOptions, adapted
from robench.api.assignment import Assignment, Settings, parse_threats, session
from robench.api.site import Devices
from robench.api.subjects import Model, Source, load_subject
from robench.attacks.names import StepOptions
from robench.data.saving import reserved_for_examples
from robench.errors import InputError
from robench.files import PathLike
from robench.quantities import listed
from robench.results.attack import AttackResult


class AttackOptions(Source, StepOptions, AdaptiveOptions, total=False):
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
    settings = Settings(threats, listed(attack), tuning, target, per_class, calibration, batch_size, seed)
    if save_adversarial and len(models) * len(threats) > 1:
        raise InputError("--save-adversarial holds one example an image: give one model and one --eps")
    guard = reserved_for_examples(save_adversarial) if save_adversarial else nullcontext()
    with guard, session(device, ray, store) as work:
        where = work.site.device
        subjects = (adapted(load_subject(one, device=where, **source), adaptive, where) for one in models)
        assignments = [Assignment(subject, settings, where) for subject in subjects]
        return [row for assignment in assignments for row in work.run(assignment, save_adversarial)]


def _taken(options: dict[str, Any], kind: type) -> Any:
    return {key: options.pop(key) for key in kind.__annotations__ if key in options}
