"""A project with a linear model, on enough images for several chunks, that can be made to fail part-way."""

import numpy as np
import pytest
import torch

from robench.execution.runner import CHUNK_IMAGES

NETS = """
import os
import signal
from pathlib import Path

import torch

import layers


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = layers.Head()

    def forward(self, x):
        # MISHAP is "SIGNAL PATTERN": it is raised once, as soon as a file in the project matches the pattern.
        name, _, pattern = os.environ.get("MISHAP", "").partition(" ")
        project = Path(__file__).parent
        if name and str(os.getpid()) != os.environ.get("SPARED") and any(project.glob(pattern)):
            try:
                (project / "happened").touch(exist_ok=False)
            except FileExistsError:
                pass
            else:
                signal.raise_signal(signal.Signals[name])
        return self.head(x)


def louder():
    net = Net()
    net.head.weight.data[0] *= 1.5
    return net
"""
LAYERS = """
import torch


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 16, generator=torch.Generator().manual_seed(0)))

    def forward(self, x):
        return (x.flatten(1) - 0.5) @ self.weight.T
"""
A_CHUNK_IS_KEPT = "home/unfinished/*/*.pt"
_COMMON = ["--dataset", "data.npz", "--eps", "0.05", "--attack", "pgd:steps=3", "--format", "json"]
ANALYSES = {
    "transfer-matrix": ["transfer-matrix", "--models", "nets.py:Net,nets.py:louder", "--ensemble", *_COMMON],
    "detect": ["detect", "--model", "nets.py:Net", *_COMMON],
    "spectrum": ["spectrum", "--model", "nets.py:Net", "--view", "all", *_COMMON],
    "explain": ["explain", "--model", "nets.py:Net", "--samples", "64", *_COMMON],
}


def weights():
    return torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


def linear_images(count, seed=0):
    """N×H×W×C, labelled as the project's model labels them."""
    x = np.random.default_rng(seed).random((count, 4, 4, 1), np.float32)
    return x, ((x.reshape(count, -1) - 0.5) @ weights().numpy().T).argmax(1)


def write_images(path, count, seed=0):
    x, y = linear_images(count, seed)
    np.savez(path, x=x, y=y)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with nets.py:Net and the 120 images of data.npz, which make three chunks."""
    (tmp_path / "nets.py").write_text(NETS)
    (tmp_path / "layers.py").write_text(LAYERS)
    write_images(tmp_path / "data.npz", 120)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(CHUNK_IMAGES, "cpu", 40)
    return tmp_path


def without(rows, *keys):
    """JSON rows without their times."""
    return [{key: value for key, value in row.items() if key not in ("seconds", "created", *keys)} for row in rows]
