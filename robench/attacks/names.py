"""From the names and options that users give to attacks that can run."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, TypedDict, Unpack

from robench.attacks.adapters import torchattacks
from robench.attacks.adapters.autoattack import AutoAttack
from robench.attacks.adapters.custom import CustomAttack
from robench.attacks.base import Attack
from robench.attacks.carlini_wagner import CarliniWagner
from robench.attacks.pgd import Pgd
from robench.attacks.sieve.attack import Sieve
from robench.errors import InputError, unknown_name
from robench.models.factories import is_own_code, parse_arguments
from robench.quantities import parse_number, require_positive

Tunables = Mapping[str, tuple[str, ...]]
"""The parameters that each attack lets a user set."""

ATTACKS: dict[str, Attack] = {
    attack.name: attack
    for attack in (
        Sieve(),
        Pgd("fgsm", steps=1, random_start=False),
        Pgd(),
        Pgd("cw", on_margin=True),
        CarliniWagner(),
        AutoAttack(),
        AutoAttack("autoattack-plus", "plus"),
        AutoAttack("autoattack-rand", "rand"),
        AutoAttack("apgd", part="apgd-ce"),
        AutoAttack("apgd-t", part="apgd-t"),
        AutoAttack("fab", part="fab-t"),
        AutoAttack("square", part="square"),
    )
}
_TUNABLE = {
    "pgd": ("steps", "step_size", "restarts", "random_start"),
    "cw": ("steps", "step_size", "restarts", "random_start"),
    "cw-l2": ("steps", "step_size", "searches"),
    "apgd": ("steps", "restarts"),
    "apgd-t": ("steps", "restarts"),
    "fab": ("steps",),
    "square": ("queries", "restarts"),
}
_TORCHATTACKS_NAMES = {"step_size": "alpha", "restarts": "n_restarts"}


class StepOptions(TypedDict, total=False):
    steps: int | None
    step_size: str | float | None
    restarts: int | None
    random_start: bool | None


def parse_attacks(
    specs: list[str],
    known: Mapping[str, Attack] = ATTACKS,
    tunables: Tunables = _TUNABLE,
    **options: Unpack[StepOptions],
) -> list[Attack]:
    """Each spec is a name with optional parameters, such as `pgd:steps=20` or `torchattacks:MIFGSM:decay=0.9`."""
    shared = _checked({key: value for key, value in options.items() if value is not None})
    attacks = {attack.name: attack for attack in (_parse(spec, shared, known, tunables) for spec in specs)}
    if not attacks:
        raise InputError("--attack names no attack")
    takers = [name for name, keys in tunables.items() if shared.keys() & set(keys)]
    if shared and takers and all(name in known and name not in takers for name in attacks):
        option = next(iter(shared)).replace("_", "-")
        raise InputError(f"--{option} has no effect on {', '.join(attacks)}: it is for --attack {', '.join(takers)}")
    return list(attacks.values())


def _parse(spec: str, shared: dict[str, Any], known: Mapping[str, Attack], tunables: Tunables) -> Attack:
    if not isinstance(spec, str):
        raise InputError(f"an attack is a name or file.py:function, not a {type(spec).__name__}")
    name, *rest = (part.strip() for part in spec.split(":"))
    if is_own_code(spec):
        return CustomAttack.named(":".join([name, *rest[:1]]), parse_arguments(rest[1:]), shared)
    name = name.lower()
    if f"{name}:" == torchattacks.PREFIX and rest:
        renamed = {_TORCHATTACKS_NAMES.get(key, key): value for key, value in shared.items()}
        return torchattacks.Torchattack.named(rest[0], parse_arguments(rest[1:]), renamed)
    if name not in known:
        raise unknown_name("attack", name, [*known, f"{torchattacks.PREFIX}NAME", "file.py:function"])
    tunable, given = tunables.get(name, ()), parse_arguments(rest)
    for key in given.keys() - tunable:
        raise unknown_name(f"parameter of {name}", key, tunable)
    settings = {key: value for key, value in shared.items() if key in tunable} | _checked(given)
    return replace(known[name], name=":".join([name, *rest]), **settings)  # type: ignore[type-var]


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    for key, value in settings.items():
        if key == "step_size":
            settings[key] = parse_number(value, "--step-size")
        elif isinstance(value, Integral):
            settings[key] = value if isinstance(value, bool) else int(value)
        else:
            raise InputError(
                f"{key} must be {'true or false' if key == 'random_start' else 'a whole number'}, not {value!r}"
            )
    require_positive(**{key: value for key, value in settings.items() if key != "random_start"})
    return settings
