"""From the records of several seeds to one estimate, or one difference, with its interval."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from robench.results.attack import unpack_bits
from robench.results.report import Estimate
from robench.results.statistics import paired_margin, seed_margin, wilson_interval

BITS = {"clean_accuracy": "clean_bits", "robust_accuracy": "robust_bits"}


def estimate(records: Sequence[Any], field: str) -> Estimate | None:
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


def are_paired(records: Sequence[Any], others: Sequence[Any], field: str) -> bool:
    """Whether both sides have per-image results, on the same images."""
    if not (records and others and hasattr(records[0], BITS.get(field, ""))):
        return False
    return len({(record.data_fingerprint, record.samples) for record in (*records, *others)}) == 1


def difference(records: Sequence[Any], others: Sequence[Any], field: str) -> Estimate | None:
    if not are_paired(records, others, field):
        return None
    ours, theirs = (correct_bits(side, field) for side in (records, others))
    gains = ours.mean(0) - theirs.mean(0)
    mean, margin = gains.mean(), math.hypot(paired_margin(gains), seed_margin(ours.mean(1), theirs.mean(1)))
    interval = max(-1, mean - margin), min(1, mean + margin)
    return Estimate(
        value=mean, interval=interval, deviation=None, seeds=[], samples=len(gains), **_caveats([*records, *others])
    )


def correct_bits(records: Sequence[Any], field: str) -> np.ndarray:
    """Which images each seed classified correctly, as seeds × images."""
    return np.array([unpack_bits(getattr(record, BITS[field]), record.samples) for record in records])


def _caveats(records: Sequence[Any]) -> dict[str, Any]:
    return {
        "pixel_distance": max(record.pixel_distance for record in records),
        "verdict": "suspect" if any(record.verdict == "suspect" for record in records) else "ok",
    }
