"""Labels and notes that the tables and plots of several commands share."""

from collections.abc import Sequence

from robench.quantities import format_eps
from robench.render.command import nearby
from robench.results.analysis import AnalysisRecord
from robench.results.attack import UNION, WORST_CASE, AttackResult, TransferResult
from robench.results.corruptions import CORRUPTIONS
from robench.results.leaderboard import LeaderboardEntry

Row = AnalysisRecord | TransferResult


def norm_name(norm: str) -> str:
    names = {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0", "dct": "DCT"}
    return " + ".join(names.get(one, one) for one in norm.split(UNION))


def radius_text(row: AttackResult | LeaderboardEntry) -> str:
    """ε, or under several norms that of each."""
    if not row.has_several_norms:
        return format_eps(row.eps)
    return ", ".join(part.split()[1] for part in row.threat.split(f" {UNION} "))


def budget_text(row: AttackResult | LeaderboardEntry) -> str:
    """To follow the norm or ε, if there is a query budget."""
    surrogate = f", surrogate {nearby(row.surrogate)}" if row.surrogate else ""
    return f", {row.access} only, {row.queries:,} queries{surrogate}" if row.access else ""


def family_text(row: AttackResult | LeaderboardEntry) -> str:
    """The threat model without its ε."""
    return norm_name(row.norm) + budget_text(row)


def threat_text(row: AttackResult | LeaderboardEntry) -> str:
    if row.norm != CORRUPTIONS:
        return f"{norm_name(row.norm)} ε = {radius_text(row)}{budget_text(row)}"
    _, source, *chosen = row.threat.split()
    what = "generated corruptions" if source == "generated" else "corruptions from files"
    return f"{what} ({' '.join(chosen).replace(' severity', '; severity').replace(',', ', ')})" if chosen else what


def first_synonym(class_name: str) -> str:
    """ImageNet's names list several, as in `tench, Tinca tinca`."""
    return class_name.partition(", ")[0]


def magnification(factor: float) -> str:
    return f"×{float(f'{factor:.2g}'):g}"


def images_text(count: int) -> str:
    return "1 image" if count == 1 else f"{count:,} images"


def weak_note(rows: Sequence[AttackResult]) -> list[str]:
    if any(row.target is not None for row in rows):
        return ["A targeted attack aims at one class only, so an untargeted one would leave less accuracy."]
    weak = dict.fromkeys(row.attack for row in rows if row.weak and row.attack != WORST_CASE)
    verb = "is" if len(weak) == 1 else "are"
    return (
        [f"{', '.join(weak)} {verb} usually weaker than the default, sieve, and may overstate robustness."]
        if weak
        else []
    )


def early_stop_note(rows: Sequence[AttackResult]) -> list[str]:
    """Of results on the same images."""
    if (row := next((row for row in rows if row.sampled_from), None)) is None:
        return []
    return [f"The run stopped early, after a random {row.samples:,} of the {row.sampled_from:,} images."]


def eps_text(row: Row) -> str:
    """A bound on DCT coefficients says little without the distance that it allows in pixels."""
    eps = format_eps(row.eps)
    return f"{eps} ({row.pixel_distance:.3f} per pixel)" if row.norm == "dct" else eps


def attack_text(row: Row) -> str:
    if (row.steps or 1) > 1 and "steps=" not in row.attack:
        return f"{row.attack} ({row.steps} steps)"
    return row.attack


def attack_title(row: Row) -> str:
    return f"{attack_text(row)}, {norm_name(row.norm)} ε = {eps_text(row)}"


def caveats(rows: Sequence[Row], findings: Sequence[str] | None = None) -> list[str]:
    if findings is None:
        findings = [f"{row.model}: {finding}" for row in rows for finding in row.findings]
    notes = list(dict.fromkeys(findings))
    if any(row.verdict == "suspect" for row in rows):
        notes.append("Suspect: the attack may have been too weak. Check the model with `robench attack`.")
    return notes
