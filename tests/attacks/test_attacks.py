"""The attacks other than sieve, against their references, and what every attack owes its caller."""

import copy
import random

import numpy as np
import pyautoattack
import pytest
import torch
import torchattacks
from scipy.optimize import linprog
from torch import nn
from victims import attack, digits_net, linear, lowest_linear_margins, standing

import robench
from robench.attacks.findings import Finding
from robench.attacks.threats import Dct
from robench.models.dct import block_dct


def saved(path):
    return torch.from_numpy(np.load(path)["x"]).permute(0, 3, 1, 2)


def left_by(model, data, x):
    return (model(x).argmax(1) == data[1]) & (model(data[0]).argmax(1) == data[1])


def test_fgsm_is_torchattacks_fgsm():
    model, data = digits_net()
    expected = left_by(model, data, torchattacks.FGSM(model, 0.1)(*data))
    assert torch.equal(standing(attack(model, data, 0.1, attack="fgsm")), expected)


@pytest.mark.parametrize(("norm", "eps", "peer"), [("linf", 0.1, torchattacks.PGD), ("l2", 0.5, torchattacks.PGDL2)])
def test_pgd_is_as_strong_as_torchattacks(norm, eps, peer):
    model, data = digits_net()
    expected = left_by(model, data, peer(model, eps, eps / 4, 100, random_start=False)(*data))
    row = attack(model, data, eps, norm=norm, attack="pgd", random_start=False)
    assert 0 < row.robust_correct <= expected.sum() < row.clean_correct


@pytest.mark.parametrize("name", ["fgsm", "pgd", "cw"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.1)])
def test_two_class_linear_optimum(name, norm, eps):
    model, data = linear(2, pixels=(0.25, 0.75))
    row = attack(model, data, eps, norm=norm, attack=name)
    assert torch.equal(standing(row), lowest_linear_margins(model, data, eps, norm) > 0)


def test_carlini_wagner_finds_the_distance_to_the_boundary(tmp_path):
    model, (x, y) = linear(2, count=20, pixels=(0.25, 0.75))
    row = attack(model, (x, y), 0.5, norm="l2", attack="cw-l2", save_adversarial=tmp_path / "out.npz")
    exact = lowest_linear_margins(model, (x, y), 0) / (model[1].weight[0] - model[1].weight[1]).norm().item()
    assert row.robust_correct == 0
    assert (saved(tmp_path / "out.npz") - x).flatten(1).norm(dim=1).tolist() == pytest.approx(
        exact.tolist(), rel=0.05, abs=0.003
    )
    assert row.median_distance == pytest.approx(exact.median().item(), rel=0.05)
    assert row.backward_passes < 400 * row.samples  # of 700, had every image gone through every search


@pytest.mark.parametrize("name", ["sieve", "pgd"])
def test_frequency_attack_reaches_the_linear_optimum(name, tmp_path):
    model, (x, y) = linear(2, pixels=(0.25, 0.75))
    slope = block_dct((model[1].weight[0] - model[1].weight[1]).view(1, 3, 8, 8))
    truth = lowest_linear_margins(model, (x, y), 0) > 0.001 * 2048 / 255 * slope.abs().sum()
    row = attack(model, (x, y), 0.001, norm="dct", attack=name, save_adversarial=tmp_path / "out.npz")
    assert 5 < truth.sum() < 55
    assert torch.equal(standing(row), truth)
    assert Dct(0.001).contains(saved(tmp_path / "out.npz"), x).all()
    assert row.pixel_distance == pytest.approx((saved(tmp_path / "out.npz") - x).abs().max())


def test_frequency_attack_on_saturated_pixels_matches_linear_programming():
    model, (x, _) = linear(2, (1, 8, 8), count=40, pixels=(-1.0, 2.0))
    x = x.clamp(0, 1)
    y = model(x).argmax(1)
    basis, limit = block_dct(torch.eye(64).view(64, 1, 8, 8)).flatten(1).T.numpy(), 0.005 * 2048 / 255
    slope = (model[1].weight[0] - model[1].weight[1]).detach().numpy()
    drops = [
        linprog(
            slope * (1 - 2 * label), np.r_[basis, -basis], np.full(128, limit), bounds=np.c_[-pixels, 1 - pixels]
        ).fun
        for pixels, label in zip(x.flatten(1).numpy(), y.tolist(), strict=True)
    ]
    truth = lowest_linear_margins(model, (x, y), 0) + torch.tensor(drops) > 0
    row = attack(model, (x, y), 0.005, norm="dct")
    assert 5 < truth.sum() < 35
    assert torch.equal(standing(row), truth)
    assert row.verdict == "ok"


def test_l2_examples_survive_being_saved_as_pngs(tmp_path):
    model, data = digits_net()
    row = attack(model, data, 0.5, norm="l2", save_adversarial=tmp_path / "pictures")
    assert attack(model, tmp_path / "pictures", 0).clean_correct == row.robust_correct < row.clean_correct


@pytest.fixture
def short_reference(monkeypatch):
    """The reference with a tenth of its iterations or fewer, and the objects that were made of it."""
    made = []

    class Short(pyautoattack.AutoAttack):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.apgd.n_iter = self.apgd_targeted.n_iter = self.fab.n_iter = self.square.n_queries = 10
            for part in (self.apgd, self.apgd_targeted, self.fab):
                part.n_restarts = min(part.n_restarts, 2)
            made.append(self)

    monkeypatch.setattr(pyautoattack, "AutoAttack", Short)
    return made


@pytest.mark.parametrize(
    ("name", "version", "classes"),
    [("autoattack", "standard", 2), ("autoattack-plus", "plus", 5), ("autoattack-rand", "rand", 3)],
)
def test_reference_runs_with_few_classes(short_reference, name, version, classes):
    model, data = linear(classes, count=20)
    row = attack(model, data, 0.015, attack=name)
    truth = lowest_linear_margins(model, data, 0.015) > 0
    # The rand version has no targeted part, so it may miss a rival.
    assert standing(row)[truth].all() and row.robust_correct <= truth.sum() + (2 if version == "rand" else 0)
    assert [reference.version for reference in short_reference] == [version]
    assert (Finding.FEW_CLASSES.value in row.findings) == (classes < 4)


def test_l1_goes_through_the_reference(short_reference):
    model, data = linear(count=20)
    row = attack(model, data, 1.0, norm="l1", attack="autoattack")
    assert 0 < row.robust_correct < 20
    assert row.median_distance <= 1.001 and not row.findings
    assert not (standing(attack(model, data, 1.0, norm="l1")) & ~standing(row)).any()


def test_torchattacks_take_their_parameters():
    model, data = digits_net()
    row = attack(model, data, 0.1, attack="torchattacks:mifgsm:decay=0.5:alpha=8/255", steps=5)
    expected = torchattacks.MIFGSM(model, 0.1, alpha=8 / 255, steps=5, decay=0.5)(*data)
    assert torch.equal(standing(row), left_by(model, data, expected))
    assert row.attack.startswith("torchattacks:MIFGSM") and row.weak


def test_minimum_norm_examples_beyond_eps_do_not_count():
    row = attack(*digits_net(), 1e-4, attack="torchattacks:DeepFool", norm="l2", samples=8)
    assert row.robust_correct == row.clean_correct
    assert Finding.OUTSIDE.value not in row.findings


def test_worst_case_is_taken_image_by_image(tmp_path):
    model, data = digits_net()
    names = ["torchattacks:TPGD:steps=2", "pgd:steps=1", "fgsm"]
    *rows, worst = robench.attack(model, dataset=data, eps=0.1, attack=names, save_adversarial=tmp_path / "out.npz")
    assert worst.attack == "worst-case"
    assert torch.equal(standing(worst), torch.stack([standing(row) for row in rows]).all(0))
    assert torch.equal(standing(worst), left_by(model, data, saved(tmp_path / "out.npz")))
    assert worst.forward_passes == sum(row.forward_passes for row in rows)


@pytest.mark.parametrize("name", ["sieve", "pgd", "autoattack", "torchattacks:PGD"])
def test_callers_model_and_random_state_are_untouched(short_reference, name):
    model, data = digits_net()
    model = nn.Sequential(nn.Dropout(0.5), copy.deepcopy(model)).train()
    model[1][4].eval()
    weights = copy.deepcopy(model.state_dict())

    def state():
        flags = [module.training for module in model.modules()], [p.requires_grad for p in model.parameters()]
        return flags, torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    with torch.inference_mode():
        row = attack(model, data, 0.1, attack=name, samples=20)
    assert state() == before
    assert all(torch.equal(value, weights[key]) for key, value in model.state_dict().items())
    assert row.verdict == "ok" and row.robust_correct < row.clean_correct


def test_per_class_figures_and_calibration(tmp_path):
    model, (x, y) = digits_net()
    row = attack(model, (x, y), 0.1, per_class=True, calibration=True, save_adversarial=tmp_path / "out.npz")
    assert [one.robust_correct for one in row.per_class] == y[standing(row)].bincount(minlength=10).tolist()
    assert [one.samples for one in row.per_class] == y.bincount().tolist()
    for images, reported in (
        (x, row.clean_calibration_error),
        (saved(tmp_path / "out.npz"), row.robust_calibration_error),
    ):
        confidence, predicted = model(images).softmax(1).detach().max(1)
        gaps = (confidence * 15).long().clamp_max(14).bincount(confidence - (predicted == y).float())
        assert reported == pytest.approx(gaps.abs().sum().item() / len(y), abs=1e-4)
