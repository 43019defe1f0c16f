import itertools

import numpy as np
import pytest
from scipy import stats

from robench.results.statistics import paired_margin, seed_margin


def test_the_margin_over_seeds_is_students_and_welchs():
    one, two = [0.41, 0.44, 0.40], [0.35, 0.36, 0.42, 0.39]
    assert seed_margin(one) == pytest.approx(np.ptp(stats.ttest_1samp(one, 0).confidence_interval()) / 2)
    welch = stats.ttest_ind(one, two, equal_var=False).confidence_interval()
    assert seed_margin(one, two) == pytest.approx(np.ptp(welch) / 2)
    assert seed_margin([0.4], [0.5]) == seed_margin([0.4, 0.4]) == 0


@pytest.mark.parametrize(("count", "lost"), list(itertools.product([30, 1000], [0.001, 0.1])))
def test_the_paired_interval_covers_the_truth(count, lost):
    gained = 0.05
    gains = np.random.default_rng(0).choice([1, -1, 0], (2000, count), p=[gained, lost, 1 - gained - lost])
    covered = [abs(one.mean() - (gained - lost)) <= paired_margin(one) for one in gains]
    assert np.mean(covered) > 0.93
    assert count < 1000 or np.mean(covered) < 0.97
