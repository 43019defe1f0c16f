import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn
from scipy.stats import binomtest

from robench import InputError
from robench.attacks.threats import L2, Dct, Linf, parse_threat
from robench.evaluation.saving import to_eight_bits
from robench.quantities import format_eps, parse_share
from robench.results.statistics import calibration_error, wilson_interval
from robench.runtime.seeding import seeded

threats = (
    st.builds(Linf, st.floats(1e-4, 0.5)) | st.builds(L2, st.floats(0.01, 5)) | st.builds(Dct, st.floats(1e-4, 0.05))
)


def saturated_images():
    return (torch.rand(5, 3, 8, 16) * 400 - 70).round().clamp(0, 255) / 255


def distance_by_numpy(threat, x, origin):
    delta = (x.double() - origin.double()).numpy()
    if threat.norm == "dct":
        return np.abs(dctn(delta.reshape(5, 3, 1, 8, 2, 8), axes=(3, 5), norm="ortho")).max() * 255 / 2048
    return np.linalg.norm(delta.reshape(5, -1), np.inf if threat.norm == "linf" else 2, axis=1).max()


@given(threats, st.integers(0, 1000), st.floats(0.01, 3))
def test_samples_steps_and_roundings_stay_inside(threat, seed, size):
    with seeded(seed):
        origin = saturated_images()
        start = threat.sample(origin)
        stepped = threat.step(start, torch.randn_like(origin), size, origin)
    rounded = to_eight_bits(threat, stepped, origin)
    for x in (start, stepped, rounded):
        assert distance_by_numpy(threat, x, origin) <= threat.eps * (1 + 1e-4) + 1e-6
        assert x.min() >= 0 and x.max() <= 1
        assert threat.contains(x, origin).all()
    assert torch.equal(rounded, (rounded * 255).round() / 255)


@pytest.mark.parametrize("threat", [Linf(0.1), L2(0.5), Dct(0.003)])
def test_points_outside_are_not_contained(threat):
    origin = torch.full((1, 3, 8, 8), 0.5)
    edge = threat.direction(torch.linspace(-1, 2, 192).view_as(origin)) * threat.eps
    assert threat.contains(origin + edge, origin)
    assert not threat.contains(origin + 1.001 * edge, origin)
    assert not threat.contains(origin * torch.nan, origin)
    assert not threat.contains(origin * 0 - 1e-4, origin * 0)


def test_l2_projection_spends_what_clipping_frees():
    with seeded(0):
        origin = (torch.rand(4, 1, 16, 16) > 0.5).float()
        x = L2(1.0).project(origin + torch.randn_like(origin), origin)
    assert L2(1.0).distance(x, origin).tolist() == pytest.approx([1] * 4, abs=1e-4)


def test_fractions_parse_and_print():
    assert parse_threat("Linf", " 8/255") == Linf(8 / 255)
    assert [format_eps(eps) for eps in (8 / 255, 0.031, 0.2, 0)] == ["8/255", "0.031", "0.2", "0"]
    assert parse_threat("l2", 3) == L2(3)


@pytest.mark.parametrize(
    ("eps", "message"),
    [("8", "8/255"), ("1", "1/255"), ("-0.1", "negative"), ("nan", "number"), ("1/0", "number"), ("big", "number")],
)
def test_bad_radii_are_refused(eps, message):
    with pytest.raises(InputError, match=message):
        parse_threat("linf", eps)


def test_shares():
    assert parse_share("45%", "x") == parse_share("0.45", "x") == parse_share(" 45 %", "x") == 0.45
    for bad, message in (("45", "45% or 0.45"), ("120%", "between"), ("-1", "between")):
        with pytest.raises(InputError, match=message):
            parse_share(bad, "x")


@given(st.integers(1, 10_000), st.floats(0, 1))
def test_interval_is_scipys_wilson(trials, share):
    successes = round(share * trials)
    assert wilson_interval(successes, trials) == pytest.approx(
        binomtest(successes, trials).proportion_ci(method="wilson")
    )


def test_calibration_error_weighs_each_bin():
    assert calibration_error([0.9, 0.9, 0.5, 1.0], [1, 0, 1, 1]) == pytest.approx(2 / 4 * 0.4 + 1 / 4 * 0.5)
