"""The rules on which the other tests rely. Where there is CUDA, these show that the simulator has them right."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from robench.runtime.numerics import true_float32


def test_cpu_tensors_and_generators_are_refused(device):
    x = torch.ones(3, device=device)
    assert (x * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3)[x.long()]
    with pytest.raises(RuntimeError, match="generator"):
        x.uniform_(generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


def test_convolutions_use_tf32_unless_it_is_turned_off(device):
    x = torch.full((64, 64, 16, 16), 1 + 2**-13, device=device)
    weight = torch.ones(64, 64, 3, 3, device=device)
    assert functional.conv2d(x, weight).max().item() == pytest.approx(576, abs=0.01)
    with true_float32(device):
        assert functional.conv2d(x, weight).max().item() == pytest.approx(576.07, abs=0.01)


def test_autocast_gives_bfloat16(device):
    x = torch.ones(4, 4, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert functional.linear(x, x).dtype == torch.bfloat16


def test_a_recurrent_layer_has_no_gradient_in_evaluation_mode(device):
    output, _ = nn.GRU(2, 2).to(device).eval()(torch.ones(3, 1, 2, device=device))
    with pytest.raises(RuntimeError, match="training mode"):
        output.sum().backward()
