"""The minimal attack, on linear models, whose smallest perturbations are known exactly."""

from dataclasses import replace

import pytest
import torch
from defences import Around, stacked
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from victims import attack, digits_net, linear, standing, wrapped

from robench.attacks.base import AttackLog, Problem
from robench.attacks.criterion import Criterion
from robench.attacks.findings import SUSPECT, Finding
from robench.attacks.minimal import attack as minimal
from robench.attacks.model import AttackModel
from robench.attacks.threats import COEFFICIENT_RANGE, NORMS
from robench.errors import InputError
from robench.models.dct import block_dct
from robench.runtime.seeding import seeded


@torch.no_grad()
def exact_radii(model, x, labels, norm):
    """Images × classes: the least that lets each class overtake the label, with pixels in [0, 1]."""
    weight, scores = model[1].weight.double(), model(x).double()
    gaps = (scores.gather(1, labels[:, None]) - scores)[..., None]
    slopes, pixels = weight[labels][:, None] - weight, x.double().flatten(1)[:, None]
    room, slopes = torch.where(slopes > 0, pixels, 1 - pixels), slopes.abs()
    if norm == "l0":
        gains = (slopes * room).unflatten(2, (x.shape[1], -1)).sum(2).sort(descending=True).values
        radii = (gains.cumsum(2) <= gaps).sum(2) + 1.0
    elif norm == "l1":
        slopes, order = slopes.sort(descending=True)
        room = room.gather(2, order)
        left = gaps - (slopes * room).cumsum(2) + slopes * room
        radii = (left / slopes).clamp_min(0).minimum(room).sum(2)
    else:
        low, high = torch.zeros_like(gaps), torch.ones_like(gaps)
        for _ in range(40):
            middle = (low + high) / 2
            delta = (middle * slopes if norm == "l2" else middle).minimum(room)
            enough = (delta * slopes).sum(2, keepdim=True) > gaps
            low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
        radii = delta.norm(2 if norm == "l2" else torch.inf, dim=2)
    return radii.float().scatter(1, labels[:, None], torch.inf)


def run(model, x, criterion, norm, batch_size=None, rechecks=0):
    """The distances, once each example has fooled the model in a batch of its own, and the findings."""
    threat = NORMS[norm](1)
    threat = replace(threat, eps=float(threat.distance(torch.ones_like(x[:1]), torch.zeros_like(x[:1]))))
    attacked, shares = AttackModel(model, x[:8], batch_size), []
    log = AttackLog(set(attacked.diagnostics.findings), rechecks)
    with seeded(0):
        found = minimal.Minimal().run(Problem(attacked, threat, x, criterion, attacked.exact(x), log, shares.append))
    distances = threat.distance(found, x)
    assert threat.contains(found, x).all() and 0.5 < sum(shares) <= 1
    fooled = criterion.is_reached(torch.cat([attacked.exact(one) for one in found.split(1)]).argmax(1))
    assert torch.equal(fooled, distances > 0)
    return distances, log.findings


def is_exact(distances, radii):
    return bool(((distances >= radii * 0.999) & (distances <= radii * 1.005 + 1e-4)).all())


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
@pytest.mark.parametrize("classes", [2, 30])
def test_a_linear_model_gets_its_exact_radii(norm, classes):
    model, (x, labels) = linear(classes, count=16)
    distances, findings = run(model, x, Criterion(labels), norm)
    assert is_exact(distances, exact_radii(model, x, labels, norm).amin(1)) and not findings


def test_l1_finds_the_nearest_class_where_steps_towards_another_hide_it():
    digits = load_digits()
    fitted = LogisticRegression(max_iter=200).fit(digits.data[:500] / 16, digits.target[:500])
    model, x = linear(10, (1, 8, 8))[0], torch.tensor(digits.data[500:700] / 16).float().view(-1, 1, 8, 8)
    model[1].weight.data, model[1].bias.data = (
        torch.tensor(fitted.coef_).float(),
        torch.tensor(fitted.intercept_).float(),
    )
    labels = model(x).argmax(1)
    assert is_exact(run(model, x, Criterion(labels), "l1")[0], exact_radii(model, x, labels, "l1").amin(1))


def test_the_dct_radii_are_exact_where_no_pixel_is_clipped():
    model, (x, labels) = linear(2, count=8, pixels=(0.4, 0.6))
    slope = block_dct(model[1].weight.detach().diff(dim=0).view(1, 3, 8, 8)).abs().sum() * COEFFICIENT_RANGE
    radii = model(x).detach().diff()[:, 0].abs() / slope
    assert run(model, x, Criterion(labels), "dct")[0].tolist() == pytest.approx(radii.tolist(), rel=0.005)


def test_a_target_must_win_and_the_reject_class_must_not():
    model, (x, labels) = linear(4, count=16)
    x, labels = x[labels != 3], labels[labels != 3]
    radii, targets = exact_radii(model, x, labels, "l2"), (labels + 1) % 3
    to_target = run(model, x, Criterion(labels, targets), "l2")[0] / radii.gather(1, targets[:, None])[:, 0]
    past_reject = run(model, x, Criterion(labels, reject=3), "l2")[0] / radii[:, :3].amin(1)
    # Overtaking the label is enough only where no third class is in the way.
    for ratios in (to_target, past_reject):
        assert ratios.min() > 0.999 and ratios.median() < 1.01 and ratios.max() < 3


@pytest.mark.parametrize("name", ["scaled", "softmax", "plateau", "smooth valley", "reversed"])
def test_misleading_scores_and_gradients_do_not_hide_the_radii(name, monkeypatch):
    monkeypatch.setattr(minimal, "ESCALATION_QUANTILES", ())
    model, (x, labels) = linear(count=8)
    distances, _ = run(stacked(model, [name]), x, Criterion(labels), "l2")
    assert is_exact(distances, exact_radii(model, x, labels, "l2").amin(1))


def test_a_plateau_round_the_clean_image_is_crossed():
    model, (x, _) = linear(2, count=8)
    x = torch.full_like(x, 0.5).index_copy(3, torch.tensor([0]), 0.3 + 0.4 * x[..., :1])
    defended = Around(lambda model, x: model(0.5 + (x - 0.505).relu() - (0.495 - x).relu()), model)
    scores, slopes = defended(x).detach(), model[1].weight.detach().diff(dim=0).abs().view(3, 8, 8)
    radii = (scores.diff()[:, 0].abs() + 0.005 * slopes[..., 1:].sum()) / slopes.sum()
    distances, _ = run(defended, x, Criterion(scores.argmax(1)), "linf")
    assert (distances <= radii * 1.02).all()


def test_distances_that_are_too_large_are_caught_by_the_recheck(monkeypatch, short_recheck):
    model, (x, labels) = linear(count=12)
    rounds = minimal.run_rounds

    def overshoots_at_first(problem, nearest):
        found = rounds(problem, nearest)
        return problem.x_clean.lerp(found, 3).clamp(0, 1) if len(nearest) == len(x) else found

    monkeypatch.setattr(minimal, "run_rounds", overshoots_at_first)
    monkeypatch.setattr(minimal, "ESCALATION_QUANTILES", (0.25,))
    distances, findings = run(model, x, Criterion(labels), "linf", rechecks=4)
    assert {Finding.RECHECK_FAILED, Finding.ESCALATED, Finding.MISLED} <= findings
    assert (distances < 1.005 * exact_radii(model, x, labels, "linf").amin(1)).sum() > 4


def test_an_image_without_an_example_stays_clean_and_makes_the_run_suspect(monkeypatch):
    monkeypatch.setattr(minimal, "ESCALATION_QUANTILES", ())
    model, (x, _) = linear(2, count=2)
    model[1].bias.data[0] += 1000
    distances, findings = run(model, x, Criterion(torch.zeros(2).long()), "linf")
    assert not distances.any() and findings & SUSPECT


def test_the_batch_size_changes_nothing():
    model, (x, labels) = linear(count=6)
    whole, split = (run(model, x, Criterion(labels), "l1", batch_size)[0] for batch_size in (64, 4))
    assert split.tolist() == pytest.approx(whole.tolist(), rel=1e-3)


def test_a_random_model_is_refused():
    model, data = linear(count=8)
    with pytest.raises(InputError, match="random"):
        attack(wrapped(model, before=lambda x: x + 0.1 * torch.randn_like(x)), data, 0.01, minimal=True)


def test_a_trained_network_has_the_robust_images_that_sieve_finds(short_recheck):
    row, sieve = (attack(*digits_net(), 0.4, norm="l2", minimal=minimal) for minimal in (True, False))
    assert torch.equal(standing(row), standing(sieve)) and row.verdict == "ok"
