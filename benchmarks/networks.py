"""Models for the benchmarks, as `--model benchmarks/networks.py:NAME`."""

import os
from importlib.resources import files
from pathlib import Path

import torch
from torch import nn

INPUTS = Path(os.environ.get("BENCHMARK_INPUTS", Path(__file__).parents[1] / "build/benchmark-inputs"))
"""Where inputs.py caches the files that it creates once."""


def example_resnet() -> nn.Module:
    """The undefended CIFAR-10 ResNet-18 that comes with pyautoattack."""
    from pyautoattack.examples.resnet import ResNet18

    model = ResNet18()
    with (files("pyautoattack") / "examples/model_test.pt").open("rb") as weights:
        model.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    return model.eval()


def untrained_hundred() -> nn.Module:
    def unit(before: int, width: int) -> list[nn.Module]:
        return [nn.Conv2d(before, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]

    body = [*unit(3, 32), *unit(32, 64), *unit(64, 128), nn.Flatten()]
    return nn.Sequential(*body, nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, 100))


def hundred() -> nn.Module:
    """A small 100-class network, which inputs.py trains on the same images that it is then evaluated on."""
    model = untrained_hundred()
    model.load_state_dict(torch.load(INPUTS / "hundred.pt", weights_only=True))
    return model.eval()
