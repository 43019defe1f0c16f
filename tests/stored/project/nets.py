"""A user's models. Stored checksums hold a digest of this file, so it must never change."""

import torch
from torch import nn


def linear():
    """Of torch's own layers alone, so that its checksum holds no bytecode."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def any_size():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10))


class Noisy(nn.Sequential):
    def __init__(self):
        super().__init__(*linear())

    def forward(self, x):
        return super().forward(x + 0.3 * torch.randn_like(x))


def soften(scores, by=2.0):
    return scores / by


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.finish, self.gain = nn.Linear(64, 10), soften, 1.5

    def forward(self, x):
        return self.finish(self.gain * self.head(x.flatten(1)))
