"""From the names and options that users give to attacks that can run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from robench.attacks.adapters import torchattacks
from robench.attacks.adapters.autoattack import AutoAttack
from robench.attacks.adapters.custom import CustomAttack
from robench.attacks.base import Attack
from robench.attacks.carlini_wagner import CarliniWagner
from robench.attacks.minimal.attack import Minimal
from robench.attacks.pgd import Pgd
from robench.attacks.sieve.attack import Sieve
from robench.attacks.transfer.attack import FullStrength, ManyCopies, VarianceTuning
from robench.attacks.transfer.transformations import affine, block_operators, block_shuffle, operator_chain
from robench.errors import InputError, unknown_name
from robench.models.factories import is_own_code, parse_arguments
from robench.quantities import parse_number, positive_count, require_positive

ATTACKS: dict[str, Attack] = {
    attack.name: attack
    for attack in (
        Sieve(),
        Pgd("fgsm", steps=1, random_start=False),
        Pgd(),
        Pgd("cw", on_margin=True),
        FullStrength("mi-fgsm", random_start=False, momentum=1.0),
        FullStrength("di-fgsm", random_start=False, diverse=True),
        FullStrength("ti-fgsm", random_start=False, blurred=True),
        FullStrength("mi-di-ti-fgsm", random_start=False, momentum=1.0, diverse=True, blurred=True),
        VarianceTuning("vmi-fgsm"),
        ManyCopies("sia", transformation=block_operators),
        ManyCopies("bsr", transformation=block_shuffle),
        ManyCopies("ops", transformation=operator_chain, with_original=True),
        ManyCopies("affine", transformation=affine, with_original=True, copies=8),
        CarliniWagner(),
        Minimal(),
        AutoAttack(),
        AutoAttack("autoattack-plus", "plus"),
        AutoAttack("autoattack-rand", "rand"),
        AutoAttack("apgd", part="apgd-ce"),
        AutoAttack("apgd-t", part="apgd-t"),
        AutoAttack("fab", part="fab-t"),
        AutoAttack("square", part="square"),
    )
}
FULL_STRENGTH = {name: FullStrength.of(attack) for name, attack in ATTACKS.items() if isinstance(attack, Pgd)}
"""The forms in which they take every step on every image."""


class StepOptions(TypedDict, total=False):
    steps: int | None
    step_size: str | float | None
    restarts: int | None
    random_start: bool | None


def parse_attacks(specs: list[str], *, full_strength: bool = False, **options: Unpack[StepOptions]) -> list[Attack]:
    """Each spec is a name with optional parameters, such as `pgd:steps=20` or `torchattacks:MIFGSM:decay=0.9`."""
    known: Mapping[str, Attack] = FULL_STRENGTH if full_strength else ATTACKS
    shared = {key: _checked(key, value) for key, value in options.items() if value is not None}
    if full_strength and "restarts" in shared:
        raise InputError("restarts are for `robench attack`: this command needs one example per image")
    attacks = {attack.name: attack for attack in (_parse(spec, shared, known) for spec in specs)}
    if not attacks:
        raise InputError("--attack names no attack")
    takers = [name for name, attack in known.items() if shared.keys() & set(attack.tunable)]
    if takers and all(name in known and name not in takers for name in attacks):
        option = next(iter(shared)).replace("_", "-")
        raise InputError(f"--{option} has no effect on {', '.join(attacks)}: it is for --attack {', '.join(takers)}")
    return list(attacks.values())


def _parse(spec: str, shared: dict[str, Any], known: Mapping[str, Attack]) -> Attack:
    if not isinstance(spec, str):
        raise InputError(f"an attack is a name or file.py:function, not a {type(spec).__name__}")
    name, *rest = (part.strip() for part in spec.split(":"))
    if is_own_code(spec):
        return CustomAttack.named(":".join([name, *rest[:1]]), parse_arguments(rest[1:]), shared)
    name = name.lower()
    if f"{name}:" == torchattacks.PREFIX and rest:
        return torchattacks.Torchattack.named(rest[0], parse_arguments(rest[1:]), shared)
    if name in ATTACKS and name not in known:
        raise InputError(
            f"{name} stops at barely adversarial examples, so it is for `robench attack` only: "
            f"choose from {', '.join(known)} or {torchattacks.PREFIX}NAME"
        )
    if name not in known:
        raise unknown_name("attack", name, [*known, f"{torchattacks.PREFIX}NAME", "file.py:function"])
    tunable, given = known[name].tunable, parse_arguments(rest)
    if unknown := given.keys() - tunable:
        raise unknown_name(f"parameter of {name}", min(unknown), tunable)
    try:
        settings = {key: _checked(key, value) for key, value in (shared | given).items() if key in tunable}
    except InputError as error:  # the shared options are checked already, so this is about a parameter
        raise InputError(f"in {spec}, {str(error).removeprefix('--')}") from error
    return replace(known[name], name=":".join([name, *rest]), **settings)  # type: ignore[type-var]


def _checked(key: str, value: Any) -> float:
    if key == "random_start":
        if value not in (True, False):
            raise InputError(f"random_start must be true or false, not {value!r}")
        return bool(value)
    if key == "step_size":
        size = parse_number(value, "--step-size")
        require_positive(step_size=size)
        return size
    return positive_count(value, key)
