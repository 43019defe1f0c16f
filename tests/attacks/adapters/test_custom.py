from pathlib import Path

import numpy as np
import pytest
import torch
from linear import Linear, as_dataset, mid_grey, right, worst_examples
from toys import striped

import robench
from robench import InputError
from robench.attacks.findings import Finding
from robench.attacks.names import parse_attacks
from robench.models.architectures import build_architecture
from robench.training.plan import make_plan
from robench.training.recipe import load_recipe

ATTACKS = """
import torch

def step(model, x, y, eps, share=1, steps=1, targets=None):
    scores = model(x.requires_grad_())
    loss = torch.nn.functional.cross_entropy(scores, y if targets is None else targets)
    sign = torch.autograd.grad(loss, x)[0].sign()
    return x + steps * share * eps * (sign if targets is None else -sign)

def careless(model, x, y, eps):
    model.train()
    assert not any(module.training for module in model.modules())
    y.copy_(1 - y)
    return x.copy_(1 - x)

def scores(model, x, y, eps):
    return model(x)

def broken(model, x, y, eps):
    return 1 / 0

def short(model, x):
    return x
"""
NETS = """
from torch import nn

def tiny(task):
    relu = nn.ReLU()
    width = 4 * task.size[0] * task.size[1]
    body = nn.Conv2d(task.channels, 4, 1), relu, nn.Flatten(), nn.Linear(width, 16), relu
    return nn.Sequential(*body, nn.Linear(16, task.classes))

def headless(task):
    return tiny(task)[:-1]

def ten_classes():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(10))

def other_size(task):
    return nn.Sequential(nn.Flatten(), nn.Linear(5, task.classes))
"""
X, LABELS = mid_grey()
EPS = 0.03


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(ATTACKS)
    Path("nets.py").write_text(NETS)
    np.savez("stripes.npz", **dict(zip("xy", striped(200), strict=True)))


def attacked(attack, **options):
    return robench.attack(Linear(), dataset=as_dataset(X, LABELS), eps=EPS, attack=attack, **options)[0]


def standing(eps):
    return int(right(Linear(), worst_examples(Linear(), X, LABELS, eps), LABELS).sum())


@pytest.mark.parametrize(
    ("attack", "options", "eps"),
    [
        ("mine.py:step", {}, EPS),
        ("mine.py:step", {"target": "random", "batch_size": 7}, EPS),
        ("mine.py:step:share=1/2", {}, EPS / 2),
        ("mine.py:step:share=1/4", {"steps": 3}, EPS * 3 / 4),
    ],
)
def test_an_own_attack_reaches_the_known_optimum(attack, options, eps):
    row = attacked(attack, **options)
    assert row.robust_correct == standing(eps) < row.clean_correct
    assert row.weak and row.backward_passes >= row.clean_correct


def test_an_own_attack_cannot_change_what_it_is_judged_by():
    row = attacked("mine.py:careless")
    assert row.robust_correct == row.clean_correct and Finding.OUTSIDE.value in row.findings
    assert row.verdict == "suspect"


def test_an_attack_that_did_nothing_is_no_result():
    row = attacked("mine.py:step:share=0.01")
    assert Finding.IDLE.value in row.findings and row.verdict == "suspect"


def test_an_own_attack_serves_transfer():
    cells = robench.transfer_matrix([Linear()], dataset=as_dataset(X, LABELS), eps=EPS, attack="mine.py:step")
    assert cells[0].robust_correct == standing(EPS)


def test_an_edited_attack_is_another_attack():
    before = parse_attacks(["mine.py:step"])
    Path("mine.py").write_text(ATTACKS.replace("share=1", "share=0"))
    assert parse_attacks(["mine.py:step"]) != before
    assert attacked("mine.py:step").robust_correct == standing(0)


@pytest.mark.parametrize(
    ("attack", "options", "cause"),
    [
        ("absent.py:step", {}, "does not exist"),
        ("mine.py", {}, "mine.py:NAME"),
        ("mine.py:stepp", {}, "did you mean 'step'"),
        ("mine.py:step:shar=1", {}, "did you mean 'share'"),
        ("mine.py:short", {}, r"function of \(model, x, y, eps\)"),
        ("mine.py:scores", {}, "shape of x"),
        ("mine.py:broken", {}, "ZeroDivisionError"),
        ("mine.py:careless", {"target": 1}, "no parameter named targets"),
        (print, {}, "file.py:function"),
    ],
)
def test_mistakes_in_an_own_attack_are_named(attack, options, cause):
    with pytest.raises(InputError, match=cause):
        attacked(attack, **options)


def test_an_own_architecture_trains_and_loads_from_any_folder(tmp_path, monkeypatch):
    result = robench.train(
        "nets.py:tiny", "stripes.npz", "quick", name="tiny", epochs=8, batch_size=20, shift=0, fsr=1e-4
    )
    weights = robench.show_model("tiny")[0].weights
    given = {"arch": "nets.py:tiny", "weights": weights, "dataset": "stripes.npz", "allow_low_accuracy": True}
    robench.add_model("again", **given)
    (unregistered,) = robench.attack(eps=0, attack="fgsm", **given)
    monkeypatch.chdir(tmp_path.parent)
    assert robench.attack("tiny", eps=0, attack="fgsm")[0].clean_accuracy == result.clean_accuracy == 1
    assert robench.attack("again", eps=0, attack="fgsm")[0].clean_bits == unregistered.clean_bits


def test_an_own_architecture_keeps_a_layer_that_it_uses_twice():
    network = build_architecture("nets.py:tiny", classes=3, channels=3, size=12)
    assert network.penultimate(torch.rand(20, 3, 12, 12)).min() == 0


def test_training_does_not_resume_across_an_edit():
    def run():
        return make_plan("tiny", "nets.py:tiny", "stripes.npz", load_recipe("quick")).card.run

    before = run()
    assert run() == before
    Path("nets.py").write_text(NETS.replace("ReLU", "SiLU"))
    assert run() != before


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("headless", "ends in an nn.Linear"),
        ("ten_classes", "there are 3 classes"),
        ("other_size", "3×12×12"),
        ("tiny:width=3", "unknown argument of tiny"),
    ],
)
def test_mistakes_in_an_own_architecture_are_named(cli, function, cause):
    ran = cli("train", "--arch", f"nets.py:{function}", "--dataset", "stripes.npz")
    assert ran.status == 2 and cause in ran.err
