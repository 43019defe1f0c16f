"""From a study's measurements to its tables and figures."""

from collections.abc import Iterator, Mapping
from typing import Any

from robench.results.report import Comparison, Series, StudyFigure, StudyTable
from robench.studies.estimates import are_paired, difference, estimate, stood
from robench.studies.file import FigureEntry, TableEntry
from robench.studies.plan import Cell, Planned
from robench.studies.runner import StudyRunner
from robench.studies.work import Measurement

Records = Mapping[Measurement, list[Any]]
STOOD = "robust_accuracy"


def table(planned: Planned, records: Records, pairs: list[tuple[str, str]]) -> StudyTable:
    assert isinstance(planned.entry, TableEntry)
    by_model = {model: [cell for cell in planned.cells if cell.model == model] for model in planned.entry.models}
    rows = {model: list(_figures(planned, cells, records)) for model, cells in by_model.items()}
    differences = [
        _difference(*both, records)
        for model, other in pairs
        if model in rows and other in rows
        for both in zip(rows[model], rows[other], by_model[model], by_model[other], strict=True)
    ]
    figures, heading = [row for own in rows.values() for row in own], _heading(planned)
    heading["notes"] += dict.fromkeys(finding for row in differences for finding in row.findings)
    return StudyTable(**heading, rows=[*figures, *(row for row in differences if row.measured or row.sieve)])


def _heading(planned: Planned) -> dict[str, Any]:
    entry, dataset = planned.entry, planned.dataset or planned.entry.dataset
    stand_in = [f"The paper has this on {entry.dataset}, for which {dataset} stands in."] * (dataset != entry.dataset)
    title = f"{planned.name}{f': {entry.title}' if entry.title else ''}, on {dataset}"
    return {"name": planned.name, "title": title, "notes": [*stand_in, *entry.notes]}


def _rows(cell: Cell, records: Records) -> tuple[list[Any], list[Any], str]:
    """Each seed's record under the paper's attack and under sieve, and the field to read from the first."""
    measured, sieve = ([records[one][0] for one in side] for side in (cell.measured, cell.sieve))
    return measured, sieve, cell.column.read.partition(".")[2]


def _figures(planned: Planned, cells: list[Cell], records: Records) -> Iterator[Comparison]:
    for cell in cells:
        paper = planned.published.get((cell.model, cell.column.subject))
        measured, sieve, field = _rows(cell, records)
        findings = [finding for row in (*measured, *sieve) if row.verdict == "suspect" for finding in row.findings]
        yield Comparison(
            table=planned.name,
            dataset=planned.dataset or planned.entry.dataset,
            model=cell.model,
            measure=cell.column.measure,
            norm=cell.column.options.norm,
            eps=cell.column.options.eps,
            paper=paper and paper[0],
            paper_deviation=paper and paper[1],
            measured=estimate(measured, field),
            sieve=estimate(sieve, STOOD),
            findings=[*dict.fromkeys(findings), *_missed_by_sieve(cell, measured, sieve)],
        )


def _missed_by_sieve(cell: Cell, measured: list[Any], sieve: list[Any]) -> list[str]:
    if not are_paired(measured, sieve, STOOD):
        return []
    missed = stood(sieve, STOOD) & ~stood(measured, STOOD)
    return [f"{cell.column.measure} broke {missed.sum():,} of {missed.size:,} that sieve left."] * bool(missed.any())


def _difference(row: Comparison, other: Comparison, cell: Cell, its: Cell, records: Records) -> Comparison:
    (measured, sieve, field), (their_measured, their_sieve, _) = _rows(cell, records), _rows(its, records)
    unpaired = f"{row.model} and {other.model} were attacked on different images, so there is no paired difference."
    changes: dict[str, Any] = {
        "against": other.model,
        "paper": None if row.paper is None or other.paper is None else round(row.paper - other.paper, 12),
        "paper_deviation": None,
        "measured": difference(measured, their_measured, field),
        "sieve": difference(sieve, their_sieve, STOOD),
        "findings": [unpaired] * bool(sieve and their_sieve and not are_paired(sieve, their_sieve, STOOD)),
    }
    return row.model_copy(update=changes)


def figure(planned: Planned, records: Records, bench: StudyRunner) -> StudyFigure:
    assert isinstance(planned.entry, FigureEntry)
    series, heading = [], _heading(planned)
    for model, seeds in planned.learners.items():
        measured = [one for cell in planned.cells if cell.model == model for one in cell.measured]
        for learner in seeds:
            label = f"{model}, seed {learner.seed}" if len(seeds) > 1 else model
            own = [_named(row, label, one) for one in measured if one.model == learner for row in records[one]]
            own += [] if planned.cells else bench.history(learner)
            if own:
                series.append(Series(model=model, records=own))
            else:
                heading["notes"].append(f"{label} is left out, since it has no training log.")
    return StudyFigure(**heading, plot=planned.entry.plot, series=series)


def _named(row: Any, label: str, measurement: Measurement) -> Any:
    """As the study calls its models, not as the registry does."""
    source = {"source": measurement.source.label if measurement.source else label} if hasattr(row, "source") else {}
    return row.model_copy(update={"model": label, **source})
