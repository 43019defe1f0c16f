"""L1 and L0. A linear model has an exact optimum in both, which is worked out here without robench's geometry."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from defences import stacked
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.optimize import linprog
from torch import nn
from victims import attack, linear, standing, wrapped

import robench
from robench.attacks.findings import Finding
from robench.attacks.sieve import attack as sieve
from robench.attacks.sieve import escalation, rounds
from robench.attacks.threats import L0, L1
from robench.evaluation.saving import to_eight_bits
from robench.runtime.seeding import seeded

RADII = {"l1": 1.0, "l0": 1}
each_norm = pytest.mark.parametrize("norm", RADII)


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch, short_recheck, short_escalation):
    """A linear model needs one step, and the long rounds would take most of the time."""
    monkeypatch.setattr(sieve, "SPARSE_ROUNDS", sieve.SPARSE_ROUNDS[:3])
    monkeypatch.setattr(sieve, "SWAPS", replace(sieve.SWAPS, queries=10))
    monkeypatch.setattr(escalation, "GRADIENT_ROUNDS", escalation.GRADIENT_ROUNDS[:1])
    for module in (escalation, rounds):
        monkeypatch.setattr(module, "SPARSE_EXTENSION", replace(rounds.SPARSE_EXTENSION, steps=10))


def largest_drop(slopes, x, eps, norm):
    """Of the sum of `slopes` × `x`, whose last three axes are an image's."""
    room = np.where(slopes > 0, x, 1 - x)
    if norm == "l0":
        drops = (abs(slopes) * room).sum(-3).reshape(*room.shape[:-3], -1)
        return -np.sort(-drops)[..., :eps].sum(-1)
    # By duality it is the least, over the prices of a unit of ε, of the budget's worth plus every value's profit.
    slopes, room = (one.reshape(*room.shape[:-3], 1, -1) for one in (abs(slopes), room))
    prices = np.concatenate([slopes, 0 * slopes[..., :1]], -1).swapaxes(-1, -2)
    return (prices[..., 0] * eps + ((slopes - prices).clip(0) * room).sum(-1)).min(-1)


@torch.no_grad()
def lowest_gaps(model, data, eps, norm):
    x, y = data
    slopes = (model[1].weight[y][:, None] - model[1].weight).unflatten(2, x.shape[1:])
    gaps = model(x).gather(1, y[:, None]) - model(x)
    drops = largest_drop(slopes.numpy(), x[:, None].numpy(), eps, norm)
    return (gaps - torch.from_numpy(drops)).scatter(1, y[:, None], torch.inf)


def model_and_truth(norm, classes=5, shape=(3, 8, 8), count=20):
    """Half of the images are robust."""
    model, (x, y) = linear(classes, shape, 150)
    truth = lowest_gaps(model, (x, y), RADII[norm], norm).amin(1) > 0
    rows = torch.cat([side.nonzero()[: count // 2, 0] for side in (truth, ~truth)])
    assert len(rows) == count
    return model, (x[rows], y[rows]), truth[rows]


def saturated_images():
    return (torch.rand(4, 3, 4, 6) * 400 - 70).round().clamp(0, 255) / 255


def distances(norm, x, x_clean):
    delta = (x.double() - x_clean.double()).abs()
    return (delta if norm == "l1" else delta.amax(1, keepdim=True) > 0).sum((1, 2, 3))


threats = st.builds(L1, st.floats(0, 100)) | st.builds(L0, st.integers(0, 30))


@given(threats, st.integers(0, 1000), st.floats(0.01, 2))
def test_samples_steps_projections_and_roundings_stay_inside(threat, seed, size):
    with seeded(seed):
        x_clean, gradient = saturated_images(), torch.randn(4, 3, 4, 6)
        start = threat.sample(x_clean)
    stepped = threat.step(start, gradient, size, x_clean)
    rounded = to_eight_bits(threat, stepped, x_clean)
    radii = threat.eps * torch.tensor([0, 0.3, 0.7, 1])
    narrower = threat.step_within(start, gradient, size, x_clean, radii)
    projected = threat.project_within(x_clean + gradient, x_clean, radii)
    for x in (start, stepped, rounded, narrower, projected):
        assert threat.contains(x, x_clean).all()
        radius = radii if x is narrower or x is projected else threat.eps
        assert (distances(threat.norm, x, x_clean) <= radius + 1e-4).all()
    assert torch.equal(rounded, (rounded * 255).round() / 255)


@given(threats, st.integers(0, 1000))
def test_the_vertex_is_the_optimum_of_a_linear_loss(threat, seed):
    with seeded(seed):
        x_clean, gradient = saturated_images(), torch.randn(4, 3, 4, 6)
    drops = ((x_clean - threat.vertex(gradient, x_clean, threat.eps)) * gradient).sum((1, 2, 3))
    exact = largest_drop(gradient.numpy(), x_clean.numpy(), threat.eps, threat.norm)
    assert drops.tolist() == pytest.approx(exact, abs=1e-4)


def test_the_l1_vertex_spends_its_budget_where_values_have_little_room():
    x_clean, gradient = torch.full((1, 1, 20, 20), 1 / 255), torch.linspace(0.1, 1, 400).view(1, 1, 20, 20)
    best = linprog(-gradient.numpy().ravel(), A_ub=np.ones((1, 400)), b_ub=[1], bounds=(0, 1 / 255))
    assert (x_clean - L1(1).vertex(gradient, x_clean, 1)).flatten().tolist() == pytest.approx(best.x, abs=1e-5)


@pytest.mark.parametrize("threat", [L1(3), L0(3)])
def test_rounding_keeps_the_perturbation_of_an_image_that_is_not_in_eight_bits(threat):
    with seeded(0):
        x_clean = torch.rand(2, 3, 64, 64)
        rounded = to_eight_bits(threat, threat.sample(x_clean), x_clean)
    assert distances(threat.norm, rounded, (x_clean * 255).round() / 255).tolist() == pytest.approx(
        [2.99] * 2, abs=0.011
    )


@each_norm
@pytest.mark.parametrize(("classes", "shape"), [(2, (3, 8, 8)), (12, (1, 10, 16))], ids=str)
def test_linear_model_gets_its_exact_accuracy(norm, classes, shape):
    model, data, truth = model_and_truth(norm, classes, shape)
    row = attack(model, data, RADII[norm], norm=norm)
    assert torch.equal(standing(row), truth)
    assert (row.verdict, row.findings, row.weak) == ("ok", [], False)


@each_norm
def test_several_radii_are_exact(norm):
    model, data = linear(2, count=30)
    for row in robench.attack(model, dataset=data, norm=norm, eps=[0, 1, 2, 1000], store=False):
        assert torch.equal(standing(row), lowest_gaps(model, data, int(row.eps), norm).amin(1) > 0)


@each_norm
def test_a_target_is_reached_wherever_it_can_be(norm):
    model, data, truth = model_and_truth(norm, classes=2)
    others = data[1] == 0
    row = attack(model, data, RADII[norm], norm=norm, target=1)
    assert row.target_success_rate == pytest.approx(int((others & ~truth).sum()) / int(others.sum()))


@each_norm
def test_a_reject_class_defends(norm):
    model, data, truth = model_and_truth(norm, classes=2, count=40)
    # The third class wins near the boundary, and so moves it away from both of the others.
    rejecting = wrapped(model, after=lambda z: torch.cat([z, z.mean(1, keepdim=True) + 0.4], 1))
    row = attack(rejecting, data, RADII[norm], norm=norm, reject_class=2)
    answered = rejecting(data[0]).argmax(1) == data[1]
    expected = answered & (lowest_gaps(model, data, RADII[norm], norm).amin(1) > -0.8)
    assert torch.equal(standing(row), expected) and (expected & ~truth).any()


@each_norm
@pytest.mark.parametrize("name", ["plateau", "boosted"])
def test_masking_does_not_hide_the_answer(norm, name):
    model, data, truth = model_and_truth(norm, count=12)
    assert torch.equal(standing(attack(stacked(model, [name]), data, RADII[norm], norm=norm)), truth)


@each_norm
def test_random_search_finds_the_answer_without_gradients(norm):
    model, data, truth = model_and_truth(norm, classes=2, shape=(1, 4, 5), count=10)
    row = attack(stacked(model, ["scores through NumPy"]), data, RADII[norm], norm=norm)
    assert torch.equal(standing(row), truth) and row.verdict == "suspect"


@each_norm
def test_a_random_model_is_attacked_through_its_noise(norm):
    model, data, truth = model_and_truth(norm, classes=2)
    row = attack(wrapped(model, before=lambda x: x + 0.002 * torch.randn_like(x)), data, RADII[norm], norm=norm)
    assert abs(row.robust_correct - truth.sum()) <= 1 and Finding.RANDOM.value in row.findings


@each_norm
def test_wrong_pruning_is_caught(norm, monkeypatch):
    monkeypatch.setattr(sieve, "_run_rounds", lambda state, *_, **__: torch.ones_like(state.margin_tolerance))
    model, data, truth = model_and_truth(norm)
    row = attack(model, data, RADII[norm], norm=norm)
    assert torch.equal(standing(row), truth)
    assert Finding.RECHECK_FAILED.value in row.findings and row.verdict == "suspect"


@each_norm
def test_saved_images_stay_inside_and_fool_the_model(norm, tmp_path):
    model, (x, y), _ = model_and_truth(norm, shape=(1, 10, 16), count=12)
    x = (x * 255).round() / 255
    row = attack(model, (x, y), 1, norm=norm, save_adversarial=tmp_path / "out", batch_size=5)
    assert 0 < row.robust_correct < row.clean_correct
    files = sorted((tmp_path / "out").glob("*/*.png"), key=lambda file: file.name)
    saved = torch.tensor(np.stack([Image.open(file) for file in files]))[:, None] / 255
    assert (distances(norm, saved, x) <= 1 + 1e-4).all()
    assert torch.equal(model(saved).argmax(1) == y, standing(row))


@each_norm
@pytest.mark.parametrize("name", ["pgd", "fgsm", "mi-fgsm", "cw-l2", "torchattacks:OnePixel"])
def test_attacks_for_other_norms_refuse(norm, name):
    with pytest.raises(robench.InputError, match=r"--norm|L0 attack"):
        attack(nn.Flatten(), linear()[1], 1, norm=norm, attack=name)


@each_norm
def test_projected_steps_alone_find_the_answer(norm, monkeypatch):
    only = rounds.GradientRound(steps=30, cutoff=10, restarts=1, projected=True, untargeted=True)
    monkeypatch.setattr(sieve, "SPARSE_ROUNDS", [only])
    monkeypatch.setattr(rounds.Rounds, "warm_up", lambda self: None)
    monkeypatch.setattr(rounds.Rounds, "extend", lambda self: None)
    monkeypatch.setattr(sieve, "SWAPS", replace(sieve.SWAPS, cutoff=0))
    monkeypatch.setattr(sieve, "_recheck_and_escalate", lambda state: torch.zeros_like(state.broken))
    model, data, truth = model_and_truth(norm, classes=2)
    assert torch.equal(standing(attack(model, data, RADII[norm], norm=norm)), truth)
