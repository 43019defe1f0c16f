"""Weights and images that are the same on every machine. Stored checksums go by these rules."""

import math

import numpy as np
import torch


def weights(shapes):
    """Small whole numbers over powers of two. Each tensor varies along its first axis alone, so its file is small."""
    state = {}
    for place, (key, shape) in enumerate(shapes.items()):
        if not shape:
            state[key] = torch.tensor(1)
            continue
        values = (torch.arange(shape[0]) * 3 + place) % 7 + 1
        values = values / (8 << (math.prod(shape[1:]) - 1).bit_length())
        state[key] = values.reshape(-1, *[1] * (len(shape) - 1)).expand(shape)
    return state


def images():
    """Twenty in colour, of 40×48 pixels, and their labels."""
    pixels = np.arange(20 * 40 * 48 * 3) * 37 % 251
    return pixels.astype(np.uint8).reshape(20, 40, 48, 3), np.arange(20) * 3 % 10


def unchanged(model, x, y, eps):
    """An attack that costs nothing, for a run that is made only for its checksums."""
    return x
