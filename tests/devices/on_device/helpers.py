import copy

import torch
from linear import Linear, mid_grey, right, worst_examples
from torch.nn import functional

import robench
from robench.results.attack import unpack_bits


class Convolution(Linear):
    """Decides as `Linear` does, but by a convolution whose two filters share a large part that TF32 cannot spare."""

    def forward(self, x):
        filters = 32 + torch.stack([-self.weight, self.weight])
        return functional.conv2d((x - 0.5).reshape(len(x), -1, 1, 1), filters[..., None, None]).flatten(1)


class Product(Linear):
    """The same by a matrix product, which uses TF32 only if the caller has asked for it."""

    def forward(self, x):
        return (x.flatten(1) - 0.5) @ (32 + torch.stack([-self.weight, self.weight], 1))


@torch.no_grad()
def with_margins(margins):
    """Images and labels on which `Linear` is right by these margins."""
    (x, _), weight = mid_grey(len(margins)), Linear().weight
    labels = torch.arange(len(x)) % 2
    missing = margins * (2 * labels - 1) - Linear()(x).diff()[:, 0]
    return x + (missing[:, None] * weight / (2 * weight @ weight)).view_as(x), labels


def linear_truth(data, eps):
    x, labels = data
    return (right(Linear(), x, labels) & right(Linear(), worst_examples(Linear(), x, labels, eps), labels)).tolist()


def attack(model, data, eps, attack="fgsm", **options):
    options |= {"store": False, "allow_low_accuracy": True}
    (row,) = robench.attack(model, dataset=data, eps=eps, attack=attack, **options)
    return row


def robust(row):
    return unpack_bits(row.robust_bits, row.samples).tolist()


def train(name="mine", **settings):
    brief = {"image_size": 8, "samples": 32, "batch_size": 32, "epochs": 2, "steps": 1, "validation_steps": 1}
    return robench.train("wrn-10-1", "digits", "digits", name=name, **brief | settings)


def same_as_on_the_cpu(model, eps, shape=(3, 8, 8), **options):
    """FGSM breaks the same images, some but not all, with the same findings and under the same checksum."""
    x, _ = mid_grey(16, shape)
    data = x, copy.deepcopy(model).eval()(x).argmax(1)
    row, expected = (attack(model, data, eps, device=device, **options) for device in (None, "cpu"))
    assert 0 < expected.robust_correct < expected.clean_correct
    assert (robust(row), row.finding_codes) == (robust(expected), expected.finding_codes)
    assert (row.model_checksum, row.source_checksum) == (expected.model_checksum, expected.source_checksum)
