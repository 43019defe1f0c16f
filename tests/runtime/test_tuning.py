import gc
import subprocess
import sys

import pytest
import torch
from torch import nn

from robench.evaluation import judge
from robench.extras import import_quickly
from robench.runtime.tuning import HalfPrecision, InnerLayer, streamlined

CPU = torch.device("cpu")


def gradient(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).float().square().sum(), x)[0]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_on_tiny_maps_is_the_same_as_a_matrix(stride):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(6, 5, 3, stride, 1), nn.ReLU(inplace=True)).double()
    quick = streamlined(model, CPU)
    assert isinstance(quick[0], InnerLayer)
    for size in [(1, 1), (2, 2), (1, 4), (3, 3)]:
        x = torch.rand(3, 6, *size).double()
        torch.testing.assert_close(quick(x), model(x))
        torch.testing.assert_close(gradient(quick, x), gradient(model, x))


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), nn.Linear(144, 3)

    def forward(self, x):
        return self.head(self.body(x).view(x.size(0), -1))


def test_maps_that_are_flattened_either_way_can_lie_channels_last():
    torch.manual_seed(0)
    viewing, x = Viewing().eval(), torch.rand(2, 3, 8, 8)
    for model in (viewing, nn.Sequential(viewing.body, nn.Flatten(), viewing.head).eval()):
        torch.testing.assert_close(gradient(streamlined(model, CPU), x), gradient(model, x))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 16, 8, 8), nn.Linear(16, 4)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).mT[:, None]
        return self.head(nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).mean((1, 2)))


def test_attention_in_16_bits_gives_the_same_gradient_and_leaves_torchs_switches_alone():
    torch.manual_seed(0)
    model, x = Attending(), torch.rand(2, 3, 64, 64)
    quick = gradient(HalfPrecision(streamlined(model, CPU), torch.bfloat16), x)
    assert torch.cosine_similarity(quick.flatten(), gradient(model, x).flatten(), 0) > 0.999
    assert torch.backends.cuda.flash_sdp_enabled() and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()


def test_a_pooled_stem_in_a_16_bit_copy_still_tells_close_values_apart():
    torch.manual_seed(0)
    body = [nn.Conv2d(3, 8, 7, 2, 3), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8 * 14**2, 3)]
    model, nearly_flat = nn.Sequential(*body), 0.9 + 0.002 * torch.rand(2, 3, 64, 64)
    quick = gradient(HalfPrecision(streamlined(model, CPU), torch.bfloat16), nearly_flat)
    assert torch.cosine_similarity(quick.flatten(), gradient(model, nearly_flat).flatten(), 0) > 0.99


def test_an_example_that_is_right_less_often_is_worse_however_often_the_other_hits():
    correct, hit = torch.tensor([[1, 0], [1 / judge.SAMPLES, 0], [1 / judge.SAMPLES, 0.9], [0, 0], [0, 1]]).T
    assert (judge.harm(correct, hit).diff() > 0).all()


def test_a_quick_import_leaves_the_collector_as_it_was():
    with pytest.raises(ImportError):
        import_quickly("no_such_module")
    assert gc.isenabled()


def test_attacking_a_resnet_imports_no_library_that_it_can_do_without():
    script = """
import sys, torch, robench
from robench.models.architectures import build_architecture
model = build_architecture("sf-resnet18", classes=2, channels=1, size=8).eval()
x = torch.rand(2, 1, 8, 8)
robench.attack(model, dataset=(x, model(x).argmax(1)), eps=1, norm="l2", attack="fgsm,cw-l2:steps=1", store=False)
print(*{"torchvision", "torch._dynamo", "sympy", "scipy.stats", "sklearn", "matplotlib"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
