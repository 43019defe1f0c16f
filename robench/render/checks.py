"""The checks behind a verdict, and what each found."""

from collections.abc import Mapping, Sequence

from robench.attacks.findings import HIDES_GRADIENT, OF_THE_CONVERSION, SUSPECT, Finding
from robench.render.table import Cell, Table, grouped
from robench.results.attack import WORST_CASE, AttackResult

CHECKS = {
    "Determinism": (
        {Finding.RANDOM, Finding.BATCH_DEPENDENT, Finding.STATEFUL},
        "The output is not random, and depends neither on the batch nor on earlier calls.",
    ),
    "Scores": (
        {Finding.PROBABILITIES, Finding.ODD_SCALE, Finding.ENSEMBLE, Finding.BAD_OUTPUT},
        "The model returns logits of a usual scale, and no NaN.",
    ),
    "Gradient masking": (
        {*HIDES_GRADIENT, *OF_THE_CONVERSION, Finding.SATURATED, Finding.BAD_GRADIENT, Finding.BPDA},
        "Nothing was found that blocks, shatters or saturates the gradient.",
    ),
    "Threat model": ({Finding.OUTSIDE}, "Every example lies within ε, and was scored on the unmodified model."),
}
"""The findings of each, and what it means that there are none."""
OF_QUERIES = {
    "Access": ({Finding.QUERIES_ONLY}, ""),
    "Answers": (
        {Finding.RANDOM, Finding.UNCONFIRMED, Finding.BAD_OUTPUT},
        "The model gave the same answers when it was asked again, and no NaN.",
    ),
    "Threat model": CHECKS["Threat model"],
}
RECHECK = {Finding.RECHECK_FAILED, Finding.ESCALATED, Finding.MISLED, Finding.UNSETTLED, Finding.UNBREAKABLE}


def checks_tables(by_model: Mapping[str, Sequence[AttackResult]]) -> list[Table]:
    """Models on which the checks found the same share a table."""
    lines = {model: _lines(rows) for model, rows in by_model.items()}
    return [
        Table("; ".join(models), ["Check", "Outcome", "What it found"], lines[models[0]])
        for models in grouped(lines, lambda model: repr(lines[model])).values()
    ]


def _lines(rows: Sequence[AttackResult]) -> list[list[str | Cell]]:
    codes = {code for row in rows for code in row.finding_codes}
    found = [finding for finding in Finding if finding.name.lower() in codes]
    if rows[0].access:
        return [_line(check, [one for one in found if one in its], fine) for check, (its, fine) in OF_QUERIES.items()]
    lines = [_line(check, [one for one in found if one in its], fine) for check, (its, fine) in CHECKS.items()]
    counts = [row.rechecked for row in rows if row.rechecked is not None and row.attack != WORST_CASE]
    own = [one for one in found if one in RECHECK]
    if own or any(counts):
        nothing = "Independent attacks broke none of a sample of the images that sieve had pruned as robust."
        lines.append(_line("Sieve's recheck", own, nothing))
    else:
        why = "No pruned image was rechecked." if counts else "Only sieve has it."
        lines.append(["Sieve's recheck", Cell("not run", "dim"), why])
    if others := [one for one in found if one not in RECHECK.union(*(its for its, _ in CHECKS.values()))]:
        lines.append(_line("The attack itself", others, ""))
    return lines


def _line(check: str, findings: list[Finding], fine: str) -> list[str | Cell]:
    if not findings:
        return [check, Cell("passed", "green"), fine]
    outcome = Cell("suspect", "red") if SUSPECT.intersection(findings) else Cell("handled", "yellow")
    return [check, outcome, " ".join(finding.value for finding in findings)]
