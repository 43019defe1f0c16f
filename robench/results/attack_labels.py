"""What a paper's table calls an attack: `pgd:steps=20` is PGD-20."""

from robench.results.attack import RANDOM_SEARCH, WORST_CASE, AttackResult, TransferResult
from robench.results.corruptions import CORRUPTIONS

PGD_STEPS = 100
AUTOATTACK, WORST = "AutoAttack", "Worst case"
_FIXED = {
    "fgsm": "FGSM",
    "square": "Square",
    "sieve": "Sieve",
    RANDOM_SEARCH: "Random search",
    "autoattack": AUTOATTACK,
    "autoattack-plus": "AutoAttack (plus)",
    "autoattack-rand": "AutoAttack (rand)",
    CORRUPTIONS: "Corruptions",
    WORST_CASE: WORST,
}
_FOR_TRANSFER = ("mi-fgsm", "di-fgsm", "ti-fgsm", "mi-di-ti-fgsm", "vmi-fgsm", "sia", "bsr", "ops", "affine")
_ITERATIVE = ("pgd", "cw", "cw-l2", *_FOR_TRANSFER, "apgd", "apgd-t", "fab")


def attack_label(row: AttackResult) -> str:
    if isinstance(row, TransferResult) and row.source != row.model:
        return "Transfer"
    name, *parameters = row.attack.split(":")
    if name not in _FIXED and name not in _ITERATIVE:
        return row.attack
    label = _FIXED.get(name, name.upper())
    if name in _ITERATIVE:
        own = [one for one in parameters if one.startswith("steps=")]
        shared = getattr(row, "steps", None) or row.repeat.get("steps") or (PGD_STEPS if name == "pgd" else None)
        if steps := own[-1].removeprefix("steps=") if own else shared:
            label += f"-{steps}"
        parameters = [one for one in parameters if one not in own]
    return f"{label} ({', '.join(parameters)})" if parameters else label


def weakest_first(label: str) -> tuple[int, int, str]:
    """The order in which papers have their columns."""
    starts = ("Transfer", "FGSM", "PGD", "CW", "", "Sieve", AUTOATTACK, WORST)
    return starts.index(max(filter(label.startswith, starts), key=len)), len(label), label
