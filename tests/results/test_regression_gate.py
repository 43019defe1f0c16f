from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binom

from robench.results.attack import AttackResult, pack_bits
from robench.results.gates import Gate, Outcome
from robench.results.statistics import wilson_interval


def result_with(bits):
    bits = np.array(bits, bool)
    return AttackResult.model_construct(
        model="m",
        dataset="d",
        threat="linf 8/255",
        samples=len(bits),
        robust_accuracy=bits.mean(),
        interval=wilson_interval(bits.sum(), len(bits)),
        robust_bits=pack_bits(bits),
        verdict="ok",
        weak=False,
    ).with_images(SimpleNamespace(index=np.arange(len(bits)) * 2, file=[None] * len(bits)))


@pytest.mark.parametrize(
    ("kept", "lost", "gained", "tolerance", "outcome"),
    [
        (500, 5, 0, 0, Outcome.FAILED),  # far inside the unpaired interval
        (500, 4, 0, 0, Outcome.PASSED),
        (500, 30, 25, 0, Outcome.PASSED),
        (500, 0, 30, 0, Outcome.PASSED),
        (500, 5, 0, 0.01, Outcome.PASSED),
        (0, 4, 0, 0, Outcome.INCONCLUSIVE),
    ],
)
def test_the_regression_test_is_paired_and_one_sided(kept, lost, gained, tolerance, outcome):
    now, before = ([1] * kept + [flag] * lost + [1 - flag] * gained + [0] * 300 for flag in (0, 1))
    decision = Gate("no regression").no_regression(result_with(now), result_with(before), 0.05, tolerance)
    assert decision.outcome is outcome
    if outcome is Outcome.FAILED:
        assert [image.index for image in decision.lost] == [1000, 1002, 1004, 1006, 1008]
    assert decision.p_value == pytest.approx(binom.sf(lost - 1, lost + gained, 0.5))
