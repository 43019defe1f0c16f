"""Two-class linear models, for which every attack's best example is known exactly."""

import numpy as np
import torch
from torch import nn

SHAPE = (3, 8, 8)


def mid_grey(count=200, shape=SHAPE):
    """Images that no attack here clips, as N×C×H×W, in classes that differ in brightness. A few are mislabelled."""
    labels = torch.arange(count) % 2
    noise = torch.rand(count, *shape, generator=torch.Generator().manual_seed(0)) - 0.5
    x = 0.5 + 0.4 * noise + 0.04 * (2 * labels.view(-1, 1, 1, 1) - 1)
    labels[7::25] ^= 1
    return x, labels


def as_dataset(x, labels):
    return x.permute(0, 2, 3, 1).numpy(), labels.numpy()


def saved(folder, x, labels):
    np.savez(folder / "images.npz", **dict(zip("xy", as_dataset(x, labels), strict=True)))
    return folder / "images.npz"


class Linear(nn.Module):
    """Says class 1 for bright images. Each seed gives other weights, a fifth of them negative."""

    def __init__(self, seed=0, shape=SHAPE):
        super().__init__()
        weight = 1 + 1.2 * torch.randn(np.prod(shape), generator=torch.Generator().manual_seed(seed))
        self.weight = nn.Parameter(weight * 30 / len(weight))

    def forward(self, x):
        return (x.flatten(1) - 0.5) @ torch.stack([-self.weight, self.weight], 1)


class Misleading(Linear):
    """Decides as `Linear` does, but its gradient is noise, and no trace can show that."""

    def forward(self, x):
        return super().forward(x + 1e-6 * torch.sin(1e10 * x))


class Rounding(Linear):
    def forward(self, x):
        return super().forward((x * 255).round() / 255)


def worst_examples(model, x, labels, eps):
    return x - eps * (2 * labels.view(-1, 1, 1, 1) - 1) * model.weight.detach().sign().view(x.shape[1:])


def right(model, x, labels):
    return model(x).argmax(1) == labels
