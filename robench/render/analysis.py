"""Words that the tables and plots of full-strength attacks share."""

from collections.abc import Sequence

from robench.quantities import format_eps
from robench.render.attack import NORM_NAMES
from robench.results.analysis import AnalysisRecord
from robench.results.transfer import TransferResult

Row = AnalysisRecord | TransferResult


def eps_text(row: Row) -> str:
    """A bound on DCT coefficients says little without the distance that it allows in pixels."""
    return format_eps(row.eps) + f" ({row.pixel_distance:.3f} a pixel)" * (row.norm == "dct")


def attack_text(row: Row) -> str:
    return row.attack + f" ({row.steps} steps)" * ((row.steps or 1) > 1 and "steps=" not in row.attack)


def attack_title(row: Row) -> str:
    return f"{attack_text(row)}, {NORM_NAMES[row.norm]} ε = {eps_text(row)}"


def caveats(rows: Sequence[Row], findings: Sequence[str] | None = None) -> list[str]:
    if findings is None:
        findings = [f"{row.model}: {finding}" for row in rows for finding in row.findings]
    suspect = any(row.verdict == "suspect" for row in rows)
    advice = "Suspect: the attack may have been too tame, so run robench attack before you trust these figures."
    return [*dict.fromkeys(findings), *[advice] * suspect]
