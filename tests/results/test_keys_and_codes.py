"""Threat keys and finding codes are stored, so these values may be added to but never changed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robench.attacks.findings import Finding, codes
from robench.attacks.threats import parse_threat
from robench.results.attack import RANDOM_MODEL, threat_key

CODES = """
probabilities odd_scale ensemble still_gaining cut_short random batch_dependent stateful rounding threshold argmax
quantised inner_gradient detached untraced branches shattered saturated zero_gradient bad_gradient no_gradient
bad_output bpda user_gradient transfer_only unbreakable recheck_failed escalated misled unsettled few_classes outside
idle blinded underused transfer_won training_images not_converted conversion_differs queries_only
unconfirmed
"""


@pytest.mark.parametrize(
    ("norm", "eps", "key"),
    [
        ("Linf", "8/255", "linf 8/255"),
        ("linf", "16/510", "linf 8/255"),
        ("linf", "0.5/255", "linf 0.5/255"),
        ("linf", "0.031", "linf 0.031"),
        ("linf", "0.0313725", "linf 0.0313725"),
        ("linf", "51/255", "linf 0.2"),
        ("l2", "3", "l2 3"),
        ("dct", "0", "dct 0"),
    ],
)
def test_the_key_of_a_threat_model(norm, eps, key):
    assert parse_threat(norm, eps).key == key


@given(st.floats(0, 100))
def test_a_key_reads_back_as_its_threat_model(eps):
    assert parse_threat(*threat_key("l2", eps).split()).eps == pytest.approx(eps, rel=1e-11, abs=1e-12)


def test_no_finding_has_lost_its_code():
    assert set(CODES.split()) <= set(codes(set(Finding)))
    assert codes({Finding.RANDOM}) == [RANDOM_MODEL]
