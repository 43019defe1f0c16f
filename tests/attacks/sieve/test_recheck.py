"""Sieve's check of its own pruning, on models whose exact answer is known and whose scores mislead."""

import pytest
import torch
from defences import WRAPPERS, Around, stacked
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from victims import attack, digits_net, linear, lowest_linear_margins, standing

from robench.attacks.findings import Finding
from robench.attacks.sieve import attack as sieve

RADII = {"linf": 0.015, "l2": 0.07}


def model_and_truth(norm, count=60):
    model, data = linear(pixels=(0.25, 0.75), count=count)
    eps = RADII[norm] / (2 if norm == "linf" else 1)
    return model, data, eps, lowest_linear_margins(model, data, eps, norm) > 0


@pytest.mark.usefixtures("short_escalation")
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(list(WRAPPERS)), min_size=1, max_size=3, unique=True),
    st.sampled_from(list(RADII)),
    st.integers(0, 99),
)
def test_any_stack_of_wrappers_gets_the_exact_answer_or_is_suspect(names, norm, seed):
    model, data, eps, truth = model_and_truth(norm, count=16)
    defended = stacked(model, names)
    try:
        keeps_decisions = torch.equal(defended(data[0]).argmax(1), data[1])
    except RuntimeError:  # the anti-adversary needs a gradient of what it wraps
        keeps_decisions = False
    if keeps_decisions:
        row = attack(defended, data, eps, norm=norm, seed=seed)
        assert row.verdict == "suspect" or torch.equal(standing(row), truth)


@pytest.mark.parametrize("name", ["plateau", "boosted", "smooth valley", "anti-adversary"])
def test_scores_that_mislead_near_the_clean_image_do_not_hide_the_answer(name, short_escalation):
    model, data, eps, truth = model_and_truth("l2", count=24)
    assert torch.equal(standing(attack(stacked(model, [name]), data, eps, norm="l2")), truth)


def plateau_in_the_input(model, x):
    """Linear, but for a dead zone round mid-grey that is made of ReLUs alone, so a trace has nothing to find."""
    return model(0.5 + (x - 0.505).relu() - (0.495 - x).relu())


@pytest.mark.parametrize("seed", range(2))
def test_a_plateau_round_most_clean_images_is_crossed(seed, short_escalation):
    model, (x, _) = linear(2, count=40)
    # A quarter of the pixels are bright or dark, and decide the class. The rest have no gradient until they move.
    x = torch.where(torch.arange(8) < 2, 0.3 + 0.4 * x, 0.5)
    defended = Around(plateau_in_the_input, model)
    labels, signs = defended(x).argmax(1), model[1].weight.detach().diff(dim=0).sign().view(3, 8, 8)
    truth = defended(x - 0.009 * (2 * labels.view(-1, 1, 1, 1) - 1) * signs).argmax(1) == labels
    assert 3 < truth.sum() < 37
    assert torch.equal(standing(attack(defended, (x, labels), 0.009, seed=seed)), truth)


@pytest.mark.parametrize("norm", RADII)
def test_wrong_pruning_is_caught_and_every_survivor_is_reopened(norm, monkeypatch):
    monkeypatch.setattr(sieve, "_run_rounds", lambda state, *_, **__: torch.ones_like(state.margin_tolerance))
    model, data, eps, truth = model_and_truth(norm, count=300)
    row = attack(model, data, eps, norm=norm)
    assert torch.equal(standing(row), truth)
    assert {Finding.RECHECK_FAILED.value, Finding.MISLED.value} <= set(row.findings)
    assert row.verdict == "suspect"


def test_a_run_that_ends_unsettled_is_suspect(monkeypatch, short_escalation):
    monkeypatch.setattr(sieve, "_run_rounds", lambda state, *_, **__: torch.zeros_like(state.margin_tolerance))
    monkeypatch.setattr(sieve, "MAX_ATTEMPTS", 1)
    model, data, eps, _ = model_and_truth("linf")
    row = attack(model, data, eps)
    assert Finding.UNSETTLED.value in row.findings and Finding.MISLED.value not in row.findings
    assert row.verdict == "suspect"


def test_the_rechecked_images_are_counted_and_their_number_is_bounded():
    model, data, eps, truth = model_and_truth("linf", count=1500)
    row = attack(model, data, eps)
    assert torch.equal(standing(row), truth)
    assert 100 < row.rechecked <= 200
    assert (row.verdict, row.findings) == ("ok", [])
    assert attack(model, data, eps, attack="fgsm").rechecked is None


def test_the_verdict_of_an_ordinary_network_does_not_depend_on_the_seed():
    rows = [attack(*digits_net(), 0.4, norm="l2", seed=seed) for seed in range(4)]
    assert len({(row.robust_bits, row.verdict) for row in rows}) == 1
    assert rows[0].verdict == "ok" and 5 < rows[0].robust_correct < 55
