"""The simulator refuses float64 here, and the kernels that MPS lacks. On CUDA these are ordinary runs."""

import pytest
import simulator
import torch
from helpers import attack, linear_truth, same_as_on_the_cpu, train
from linear import Linear, mid_grey
from torch import nn

from robench.models.classifier import Classifier
from robench.runtime.cpu_fallback import add_cpu_fallback


@pytest.fixture(autouse=True)
def like_mps(gpu, device):
    gpu.like_mps = True
    if device.type == simulator.NAME:
        add_cpu_fallback(simulator.KEY)


def test_picking_mps_adds_the_fallback(pick_device, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with torch.library._scoped_library("_", "IMPL") as library:
        if not torch.backends.mps.is_built():  # a Mac's torch has such a fallback, which raises
            library.fallback(lambda *args: None, "MPS")
        assert pick_device("mps") == torch.device("mps", 0)
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::_upsample_bicubic2d_aa_backward", "MPS")


def test_antialiased_resizing_and_uneven_pooling():
    model = Classifier(nn.Sequential(nn.AdaptiveAvgPool2d(8), Linear(), nn.Softmax(1)), size=(11, 11))
    same_as_on_the_cpu(model, 0.035, (3, 16, 16))


def test_diverse_inputs():
    row = attack(Linear(), mid_grey(16), 0.03, "di-fgsm:steps=4")
    assert row.verdict == "ok" and sum(linear_truth(mid_grey(16), 0.03)) <= row.robust_correct < row.clean_correct


def test_fsr():
    first, second = train(fsr=0.01).history
    assert second.loss < first.loss
