"""Builds the networks of league.yaml, from pixels in [0, 1] to logits. Widths and kernels come from the weights."""

import re
from pathlib import Path
from typing import Any

import torch
from scipy.io import loadmat
from torch import Tensor, nn

from robench.models.checkpoints import read_checkpoint

ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid}


class Normalise(nn.Module):
    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def from_torch(path: Path) -> list[tuple[Tensor, Tensor]]:
    state = next(iter(read_checkpoint(path).values()))  # of a cascade of networks, only the first is used
    return [(state[key], state[key.removesuffix("weight") + "bias"]) for key in state if key.endswith(".weight")]


def from_matlab(path: Path) -> list[tuple[Tensor, Tensor]]:
    """Converts from TensorFlow's layout: the output dimension is last, and feature maps are flattened channels last."""
    arrays, pairs = loadmat(path), []
    for name in sorted(key.removeprefix("weights_") for key in arrays if key.startswith("weights_")):
        weight, bias = (torch.tensor(arrays[f"{part}_{name}"]) for part in ("weights", "biases"))
        weight = weight.permute(3, 2, 0, 1) if weight.ndim == 4 else weight.T
        if weight.ndim == 2 and pairs and pairs[-1][0].ndim == 4:
            weight = weight.unflatten(1, (-1, len(pairs[-1][0]))).transpose(1, 2).flatten(1)
        pairs.append((weight, bias.flatten()))
    return pairs


def weighted(word: str, weight: Tensor, bias: Tensor) -> nn.Module:
    if word == "fc":
        layer = nn.Linear(weight.shape[1], len(weight))
    elif match := re.fullmatch(r"s(\d)p(\d)", word):
        layer = nn.Conv2d(weight.shape[1], len(weight), weight.shape[2:], int(match[1]), int(match[2]))
    else:
        raise ValueError(f"Unknown layer {word!r}")
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def build(entry: dict[str, Any], weights: Path) -> nn.Module:
    path, words = weights / entry["repository"] / entry["path"], entry["layers"].split()
    pairs = from_matlab(path) if path.suffix == ".mat" else from_torch(path)
    if len(pairs) != len(words) - words.count("pool"):
        raise ValueError(f"{path} has {len(pairs)} layers, which does not fit {entry['layers']!r}")
    layers: list[nn.Module] = [Normalise(**entry["normalisation"])] if entry["normalisation"] else []
    for place, word in enumerate(words):
        if word == "pool":
            layers.append(nn.MaxPool2d(2))
            continue
        if place == words.index("fc"):
            layers.append(nn.Flatten())
        layers += [weighted(word, *pairs.pop(0)), ACTIVATIONS[entry.get("activation", "relu")]()]
    return nn.Sequential(*layers[:-1]).eval().requires_grad_(False)
