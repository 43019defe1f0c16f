"""The attacks on transformed copies. tests/api/test_transfer_matrix.py has the others, and the matrix."""

from random import Random

import pytest
import torch
import torchattacks
from linear import Linear, as_dataset, mid_grey, worst_examples
from scipy import ndimage
from torch import nn

import robench
from robench.attacks.base import Problem
from robench.attacks.criterion import Criterion, log_odds
from robench.attacks.model import AttackModel
from robench.attacks.names import parse_attacks
from robench.attacks.threats import L2, Dct, Linf
from robench.attacks.transfer import transformations

TRANSFORMING = ["affine", "bsr", "sia", "ops"]
ALL = [*TRANSFORMING, "vmi-fgsm"]
EPS = 0.03


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    monkeypatch.setattr("robench.attacks.model.half_precision", lambda device: None)


def crafted(spec, model, x, labels, threat=None, seed=0):
    (attack,) = parse_attacks([spec], full_strength=True)
    model = model if isinstance(model, AttackModel) else AttackModel(model, x, 64)
    torch.manual_seed(seed)
    return attack.run(Problem(model, threat or Linf(EPS), x, Criterion(labels), torch.empty(0)))


class Curved(Linear):
    def forward(self, x):
        return super().forward(x + 0.1 * torch.sin(12 * x))


def test_what_only_the_source_sees_is_averaged_away():
    """The source sees brightness and, more strongly, a chequerboard. The best transfer changes the brightness alone."""
    shape = (1, 32, 32)
    (x, labels), source = mid_grey(2, shape), Linear(shape=shape)
    source.weight.data = (1 + 2 * (-1) ** (torch.arange(32) + torch.arange(32)[:, None])).flatten() / 100
    model = AttackModel(source, x, 64)

    def share_of_the_best(spec):
        return float(((crafted(spec, model, x, labels) - x).mean((1, 2, 3)) * (1 - 2 * labels)).mean() / EPS)

    assert share_of_the_best("pgd") == pytest.approx(0, abs=1e-3)
    assert min(map(share_of_the_best, TRANSFORMING)) > 0.9


def test_variance_tuning_finds_the_optimum_of_a_linear_model():
    x, labels = mid_grey(4)
    assert torch.allclose(crafted("vmi-fgsm", Linear(), x, labels), worst_examples(Linear(), x, labels, EPS), atol=1e-6)


def test_variance_tuning_takes_the_steps_of_torchattacks(monkeypatch):
    """Given the same loss, and noise that is always at its upper limit."""
    (x, labels), model = mid_grey(4), Curved()
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, low, high, **_: self.fill_(high))
    monkeypatch.setattr(nn, "CrossEntropyLoss", lambda: lambda scores, labels: -log_odds(scores, labels).sum())
    theirs = torchattacks.VMIFGSM(model, eps=0.1, alpha=0.025, steps=5, N=2)(x, labels)
    ours, plain = (
        crafted(f"{name}:steps=5:step_size=0.025", model, x, labels, Linf(0.1))
        for name in ("vmi-fgsm:copies=2", "mi-fgsm")
    )
    assert torch.allclose(ours, theirs, atol=1e-5) and not torch.allclose(ours, plain, atol=1e-2)


def test_a_rectangle_turns_as_in_scipy():
    x, _ = mid_grey(2, (3, 6, 11))
    expected = ndimage.rotate(x, 20, (2, 3), reshape=False, order=1, mode="grid-constant")
    assert torch.allclose(transformations._warped(x, 20), torch.from_numpy(expected), atol=1e-5)


def test_block_shuffle_moves_every_pixel_once_if_it_does_not_rotate(monkeypatch):
    monkeypatch.setattr(transformations, "_warped", lambda x, degrees: x)
    x = torch.arange(99.0).view(1, 1, 9, 11)
    shuffled = transformations.block_shuffle(x, Random(0), EPS)
    assert not torch.equal(shuffled, x) and torch.equal(shuffled.flatten().sort().values, x.flatten())


@pytest.mark.parametrize(
    ("threat", "shape"),
    [(Linf(0.1), (1, 5, 9)), (Linf(0.1), (1, 1, 2)), (L2(0.5), (3, 7, 4)), (Dct(0.003), (3, 8, 16))],
)
def test_the_seed_decides_the_examples_and_the_batch_size_only_bounds_the_batches(threat, shape):
    (x, labels), network, batches = mid_grey(5, shape), Curved(shape=shape), []
    network.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    model = AttackModel(network, x, 64)
    for name in ALL:
        found = []
        for size, seed in ((64, 0), (3, 0), (64, 1)):
            model.batcher.size = size
            batches.clear()
            found.append(crafted(f"{name}:steps=3:copies=4", model, x, labels, threat, seed))
            assert min(size, 4 * len(x)) <= max(batches) <= size
        assert torch.allclose(found[0], found[1], atol=1e-6) and threat.contains(found[0], x).all()
        assert shape == (1, 1, 2) or not torch.allclose(found[0], found[2], atol=1e-4)


def test_the_copies_of_one_image_go_on_in_smaller_batches_when_memory_runs_out():
    class Cramped(Curved):
        def forward(self, x):
            if len(x) > 4:
                raise torch.OutOfMemoryError
            return super().forward(x)

    x, labels = mid_grey(1)
    assert torch.equal(*(crafted("affine:steps=2", model, x, labels) for model in (Cramped(), Curved())))


@pytest.mark.parametrize("command", ["attack", "detect", "spectrum", "explain"])
def test_every_command_takes_them(command):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = torch.tensor([-4.0, 4]).view(2, 1, 1, 1).repeat(1, 3, 1, 1)
    model[0].bias.data = torch.tensor([6.0, -6])
    options = {"dataset": as_dataset(*mid_grey(24)), "eps": 0.1, "attack": "affine:steps=2:copies=2"}
    row = getattr(robench, command)(model, **options)[-1]
    assert (row.attack, row.verdict) == (options["attack"], "ok") and row.pixel_distance == pytest.approx(0.1)


def test_the_number_of_copies_is_checked():
    with pytest.raises(robench.InputError, match="copies"):
        parse_attacks(["bsr:copies=0"])
