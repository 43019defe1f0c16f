"""From a study's measurements to its tables, with their estimates over seeds, and to its figures."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from robench.results.attack import unpack_bits
from robench.results.report import Comparison, Estimate, Series, StudyFigure, StudyTable
from robench.results.statistics import paired_margin, seed_margin, wilson_interval
from robench.results.training import Epoch
from robench.studies.plan import RowPlan, SectionPlan
from robench.studies.work import Measurement, StudyModel

Records = Mapping[Measurement, list[Any]]
ROBUST_FIELD = "robust_accuracy"
BITS = {"clean_accuracy": "clean_bits", "robust_accuracy": "robust_bits"}


def table(section: SectionPlan, records: Records, pairs: list[tuple[str, str]]) -> StudyTable:
    by_model = {model: [row for row in section.rows if row.model == model] for model in section.entry.models}
    comparisons = [_model_row(section, row, records) for rows in by_model.values() for row in rows]
    differences = [
        _difference_row(section, row, other_row, records)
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
        notes.insert(0, f"This size uses {section.dataset} in place of {entry.dataset}.")
    title = f"{section.name}: {entry.title}" if entry.title else section.name
    return {"name": section.name, "title": f"{title}, on {section.dataset}", "notes": notes}


def _records_of(row: RowPlan, records: Records) -> tuple[list[Any], list[Any]]:
    """Each seed's record under the paper's attack, and under sieve."""
    return [records[one][0] for one in row.measured], [records[one][0] for one in row.sieve]


def _model_row(section: SectionPlan, row: RowPlan, records: Records) -> Comparison:
    measured, sieve = _records_of(row, records)
    findings = [finding for one in (*measured, *sieve) if one.verdict == "suspect" for finding in one.findings]
    if _are_paired(measured, sieve, ROBUST_FIELD):
        missed = _correct_bits(sieve, ROBUST_FIELD) & ~_correct_bits(measured, ROBUST_FIELD)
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
        measured=_estimate(measured, row.column.field),
        sieve=_estimate(sieve, ROBUST_FIELD),
        findings=list(dict.fromkeys(findings)),
        read=row.column.read,
        attack=row.column.settings.attack if row.column.settings.eps else None,
    )


def _difference_row(section: SectionPlan, row: RowPlan, other: RowPlan, records: Records) -> Comparison:
    measured, sieve = _records_of(row, records)
    other_measured, other_sieve = _records_of(other, records)
    unpaired = f"{row.model} and {other.model} were attacked on different images, so there is no paired difference."
    changes: dict[str, Any] = {
        "against": other.model,
        "paper": round(row.paper[0] - other.paper[0], 12) if row.paper and other.paper else None,
        "paper_deviation": None,
        "measured": _difference(measured, other_measured, row.column.field),
        "sieve": _difference(sieve, other_sieve, ROBUST_FIELD),
        "findings": [unpaired] if sieve and other_sieve and not _are_paired(sieve, other_sieve, ROBUST_FIELD) else [],
    }
    return _model_row(section, row, records).model_copy(update=changes)


def _estimate(records: Sequence[Any], field: str) -> Estimate | None:
    if not records:
        return None
    values = [getattr(record, field) for record in records]
    mean, count = fmean(values), getattr(records[0], "held_out", records[0].samples)
    margin = seed_margin(values)
    low, high = wilson_interval(mean * count, count)
    interval = max(0, mean - math.hypot(mean - low, margin)), min(1, mean + math.hypot(high - mean, margin))
    return Estimate(
        value=mean,
        interval=None if field.endswith("calibration_error") else interval,
        deviation=stdev(values) if len(values) > 1 else None,
        seeds=values,
        samples=count,
        **_caveats(records),
    )


def _are_paired(records: Sequence[Any], others: Sequence[Any], field: str) -> bool:
    """Whether both sides have per-image results, on the same images."""
    if not (records and others and hasattr(records[0], BITS.get(field, ""))):
        return False
    return len({(record.data_fingerprint, record.samples) for record in (*records, *others)}) == 1


def _difference(records: Sequence[Any], others: Sequence[Any], field: str) -> Estimate | None:
    if not _are_paired(records, others, field):
        return None
    ours, theirs = (_correct_bits(side, field) for side in (records, others))
    gains = ours.mean(0) - theirs.mean(0)
    mean, margin = gains.mean(), math.hypot(paired_margin(gains), seed_margin(ours.mean(1), theirs.mean(1)))
    interval = max(-1, mean - margin), min(1, mean + margin)
    return Estimate(
        value=mean, interval=interval, deviation=None, seeds=[], samples=len(gains), **_caveats([*records, *others])
    )


def _correct_bits(records: Sequence[Any], field: str) -> np.ndarray:
    """Which images each seed classified correctly, as seeds × images."""
    return np.array([unpack_bits(getattr(record, BITS[field]), record.samples) for record in records])


def _caveats(records: Sequence[Any]) -> dict[str, Any]:
    return {
        "pixel_distance": max(record.pixel_distance for record in records),
        "verdict": "suspect" if any(record.verdict == "suspect" for record in records) else "ok",
    }


def figure(section: SectionPlan, records: Records, history: Callable[[StudyModel], list[Epoch]]) -> StudyFigure:
    assert section.plot
    series, heading = [], _heading(section)
    for name, seeds in section.models.items():
        measured = [one for row in section.rows if row.model == name for one in row.measured]
        for model in seeds:
            label = f"{name}, seed {model.seed}" if len(seeds) > 1 else name
            if section.rows:
                own = [_named(record, label, one) for one in measured if one.model == model for record in records[one]]
            else:
                own = history(model)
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
