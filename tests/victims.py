"""Models to attack: linear ones, whose robust accuracy has a closed form, and a small trained network."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn

import robench
from robench.results.attack import unpack_bits
from robench.runtime.seeding import seeded


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def wrapped(model, before=lambda x: x, after=lambda z: z):
    return nn.Sequential(Apply(before), model, Apply(after))


def linear(classes=5, shape=(3, 8, 8), count=60, seed=0, pixels=(0.0, 1.0)):
    """A random linear model, and images labelled as it sees them."""
    with seeded(seed):
        model = nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), classes))
        model[1].weight.data.normal_(0, 0.5)
        model[1].bias.data = -model[1].weight.data.sum(1) / 2
        x = torch.empty(count, *shape).uniform_(*pixels)
    return model, (x, model(x).argmax(1))


@torch.no_grad()
def lowest_linear_margins(model, data, eps, norm="linf"):
    """The exact optimum. For L2 it holds only while no pixel reaches 0 or 1."""
    x, y = data[0].flatten(1).double(), data[1]
    weight, bias = model[1].weight.double(), model[1].bias.double()
    slopes = weight[y][:, None] - weight
    gaps = (slopes * x[:, None]).sum(2) + bias[y][:, None] - bias
    if norm == "linf":
        room = torch.where(slopes > 0, x.clamp_max(eps)[:, None], (1 - x).clamp_max(eps)[:, None])
        gaps -= (slopes.abs() * room).sum(2)
    else:
        gaps -= eps * slopes.norm(dim=2)
    return gaps.scatter(1, y[:, None], torch.inf).amin(1)


@cache
def digits_net():
    """A trained ReLU network with batch norm, and 60 images that it has not seen."""
    digits = load_digits()
    x, y = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    x = (x * 255).round() / 255
    with seeded(0), torch.enable_grad():
        model = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
        )
        optimiser = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-3)
        for rows in torch.randint(60, len(x), (120, 64)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
    model.zero_grad()
    return model.eval(), (x[:60], y[:60])


def attack(model, data, eps, **options):
    """The one row of a run that is not stored."""
    (row,) = robench.attack(model, dataset=data, eps=eps, device="cpu", store=False, allow_low_accuracy=True, **options)
    return row


def standing(row):
    return torch.from_numpy(unpack_bits(row.robust_bits, row.samples))
