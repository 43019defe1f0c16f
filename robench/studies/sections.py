"""From a study's measurements to its tables and figures."""

from collections.abc import Mapping
from typing import Any

from robench.results.report import Comparison, Series, StudyFigure, StudyTable
from robench.studies.estimates import are_paired, correct_bits, difference, estimate
from robench.studies.plan import RowPlan, SectionPlan
from robench.studies.runner import StudyRunner
from robench.studies.work import Measurement

Records = Mapping[Measurement, list[Any]]
ROBUST_FIELD = "robust_accuracy"


def table(section: SectionPlan, records: Records, pairs: list[tuple[str, str]]) -> StudyTable:
    by_model = {model: [row for row in section.rows if row.model == model] for model in section.entry.models}
    comparisons = [_comparison(section, row, records) for rows in by_model.values() for row in rows]
    differences = [
        _difference(section, row, other_row, records)
        for model, other in pairs
        if model in by_model and other in by_model
        for row, other_row in zip(by_model[model], by_model[other], strict=True)
    ]
    heading = _heading(section)
    heading["notes"] += dict.fromkeys(finding for row in differences for finding in row.findings)
    return StudyTable(**heading, rows=[*comparisons, *(row for row in differences if row.measured or row.sieve)])


def _heading(section: SectionPlan) -> dict[str, Any]:
    entry, notes = section.entry, list(section.entry.notes)
    if section.dataset != entry.dataset:
        notes.insert(0, f"The paper uses {entry.dataset} here, and this size uses {section.dataset}.")
    title = f"{section.name}: {entry.title}" if entry.title else section.name
    return {"name": section.name, "title": f"{title}, on {section.dataset}", "notes": notes}


def _records_of(row: RowPlan, records: Records) -> tuple[list[Any], list[Any]]:
    """Each seed's record under the paper's attack, and under sieve."""
    return [records[one][0] for one in row.measured], [records[one][0] for one in row.sieve]


def _comparison(section: SectionPlan, row: RowPlan, records: Records) -> Comparison:
    measured, sieve = _records_of(row, records)
    findings = [finding for one in (*measured, *sieve) if one.verdict == "suspect" for finding in one.findings]
    if are_paired(measured, sieve, ROBUST_FIELD):
        missed = correct_bits(sieve, ROBUST_FIELD) & ~correct_bits(measured, ROBUST_FIELD)
        if missed.any():
            findings.append(
                f"{row.column.measure} broke {missed.sum():,} of {missed.size:,} images that sieve did not."
            )
    return Comparison(
        table=section.name,
        dataset=section.dataset,
        model=row.model,
        measure=row.column.measure,
        norm=row.column.settings.norm,
        eps=row.column.settings.eps,
        paper=row.paper and row.paper[0],
        paper_deviation=row.paper and row.paper[1],
        measured=estimate(measured, row.column.field),
        sieve=estimate(sieve, ROBUST_FIELD),
        findings=list(dict.fromkeys(findings)),
    )


def _difference(section: SectionPlan, row: RowPlan, other: RowPlan, records: Records) -> Comparison:
    measured, sieve = _records_of(row, records)
    other_measured, other_sieve = _records_of(other, records)
    unpaired = f"{row.model} and {other.model} were attacked on different images, so there is no paired difference."
    changes: dict[str, Any] = {
        "against": other.model,
        "paper": round(row.paper[0] - other.paper[0], 12) if row.paper and other.paper else None,
        "paper_deviation": None,
        "measured": difference(measured, other_measured, row.column.field),
        "sieve": difference(sieve, other_sieve, ROBUST_FIELD),
        "findings": [unpaired] if sieve and other_sieve and not are_paired(sieve, other_sieve, ROBUST_FIELD) else [],
    }
    return _comparison(section, row, records).model_copy(update=changes)


def figure(section: SectionPlan, records: Records, runner: StudyRunner) -> StudyFigure:
    assert section.plot
    series, heading = [], _heading(section)
    for name, seeds in section.models.items():
        measured = [one for row in section.rows if row.model == name for one in row.measured]
        for model in seeds:
            label = f"{name}, seed {model.seed}" if len(seeds) > 1 else name
            if section.rows:
                own = [_named(record, label, one) for one in measured if one.model == model for record in records[one]]
            else:
                own = runner.history(model)
            if own:
                series.append(Series(model=name, records=own))
            else:
                heading["notes"].append(f"{label} is left out, since it has no training log.")
    return StudyFigure(**heading, plot=section.plot, series=series)


def _named(record: Any, label: str, measurement: Measurement) -> Any:
    """The record with the study's names for its models, in place of the registry's."""
    names = {"model": label}
    if hasattr(record, "source"):
        names["source"] = measurement.source.label if measurement.source else label
    return record.model_copy(update=names)
