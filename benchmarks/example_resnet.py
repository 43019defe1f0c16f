"""The undefended CIFAR-10 ResNet-18 that pyautoattack carries, as `--model benchmarks/example_resnet.py:build`."""

from importlib.resources import files

import torch
from pyautoattack.examples.resnet import ResNet18


def build():
    model = ResNet18()
    with (files("pyautoattack") / "examples/model_test.pt").open("rb") as weights:
        model.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    return model.eval()
