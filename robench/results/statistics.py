"""Error bars, the paired test and calibration."""

import math

import numpy as np
from numpy.typing import ArrayLike

Z_95 = 1.959963984540054
CHANCE = 0.05
"""A difference whose p-value is at least this may be chance."""
CALIBRATION_BINS = 15
FFT_ROUNDING = 1e-10
"""A smaller p-value cannot be told from this one."""


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a proportion."""
    centre = (successes + Z_95**2 / 2) / (trials + Z_95**2)
    half = Z_95 * math.sqrt(successes * (trials - successes) / trials + Z_95**2 / 4) / (trials + Z_95**2)
    return (0.0 if successes == 0 else centre - half, 1.0 if successes == trials else centre + half)


def paired_p_value(lost: int, gained: int, *, one_sided: bool = False) -> float:
    """McNemar's exact test on the images where two results differ. One-sided, it asks whether more were lost."""
    if not lost + gained:
        return 1.0
    from scipy.special import bdtr  # scipy.stats takes five times as long to import

    fewer = gained if one_sided else min(lost, gained)
    return min(float(bdtr(fewer, int(lost + gained), 0.5)) * (1 if one_sided else 2), 1.0)


def sign_flip_p_value(gains: np.ndarray, *, one_sided: bool = False) -> float:
    """The exact paired permutation test of a whole number gained on each image. For gains of ±1 it is McNemar's."""
    lost, gained = int(-gains[gains < 0].sum()), int(gains[gains > 0].sum())
    sizes, counts = np.unique(np.abs(gains[gains != 0]), return_counts=True)
    if sizes.max(initial=1) == 1:
        return paired_p_value(lost, gained, one_sided=one_sided)
    # The distribution of the total gained, if each sign is a coin's toss, from its characteristic function.
    length = 1 << (lost + gained).bit_length()
    angles, spectrum = -2j * np.pi * np.fft.rfftfreq(length), np.ones(length // 2 + 1, complex)
    for size, count in zip(sizes, counts, strict=True):
        spectrum *= ((1 + np.exp(size * angles)) / 2) ** count
    tail = np.fft.irfft(spectrum, length)[: 1 + (gained if one_sided else min(lost, gained))].sum()
    return float(np.clip(tail * (1 if one_sided else 2), FFT_ROUNDING, 1))


def paired_margin(gains: np.ndarray) -> float:
    """Half the 95% interval of a mean gain over images. As Agresti and Min do, it adds half an image either way."""
    return Z_95 * math.sqrt(np.square(gains - gains.mean()).sum() + 1) / len(gains)


def seed_margin(*groups: ArrayLike) -> float:
    """Half the 95% interval of one group's mean, or by Welch's rule of the difference of two. One seed tells none."""
    errors = [(np.var(group, ddof=1) / np.size(group), np.size(group) - 1) for group in groups if np.size(group) > 1]  # type: ignore[arg-type]
    if not (variance := sum(error for error, _ in errors)):
        return 0.0
    from scipy.special import stdtrit

    freedom = variance**2 / sum(error**2 / degrees for error, degrees in errors)
    return float(stdtrit(freedom, 1 - CHANCE / 2) * math.sqrt(variance))


def calibration_error(confidence: ArrayLike, correct: ArrayLike) -> float:
    """Expected calibration error over 15 bins of equal width."""
    confidence = np.asarray(confidence, dtype=float)
    gaps, _ = np.histogram(confidence, CALIBRATION_BINS, (0, 1), weights=confidence - np.asarray(correct))
    return float(np.abs(gaps).sum() / len(confidence))


def success_curve(broken_at: np.ndarray, budget: int) -> list[tuple[int, float]]:
    """The share of `broken_at` within 1, 2, 5, 10, 20 and so on queries, and within the whole budget."""
    steps = (step * 10**power for power in range(len(str(budget))) for step in (1, 2, 5))
    counts = [*(count for count in steps if count < budget), budget]
    return [(count, float((broken_at <= count).mean())) for count in counts] if len(broken_at) else []
