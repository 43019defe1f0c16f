"""TF32, kernel noise and the caller's settings change no result."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import Convolution, Product, attack, linear_truth, robust, with_margins
from linear import Linear, mid_grey
from torch import nn
from torch.backends import cuda, cudnn

from robench.models import dct
from robench.runtime.numerics import reproducible
from robench.runtime.seeding import seeded

WEIGHT = Linear().weight.detach()
EPS = 0.02


def close_calls(count=16, spread=1):
    """Every other pair of images is robust at EPS. The rest are not, the first by less than TF32's error."""
    is_robust = torch.arange(count) // 2 % 2 == 0
    left = torch.where(is_robust, 3, -1e-3 * spread ** torch.linspace(0, 1, count))
    return with_margins(2 * EPS * WEIGHT.abs().sum() + left)


def test_fgsm_is_exact():
    assert robust(attack(Convolution(), close_calls(), EPS)) == [True, True, False, False] * 4


def test_sieve_is_exact_and_meets_few_batch_shapes(gpu):
    row = attack(Convolution(), close_calls(100, spread=1000), EPS, "sieve")
    assert (robust(row), row.verdict) == ([True, True, False, False] * 25, "ok")
    assert len(gpu.batch_sizes) <= 8  # which only the simulator counts


def test_carlini_wagner_is_exact():
    distances = torch.tensor([0.6, 0.7, 0.8, 0.9, 1.02, 1.5]).repeat(2)
    data = with_margins(2 * 0.02 * distances * WEIGHT.norm())
    row = attack(Convolution(), data, 0.02, "cw-l2:steps=20:searches=2", norm="l2")
    assert robust(row) == (distances > 1).tolist()


def settings():
    return (
        torch.get_float32_matmul_precision(),
        cudnn.allow_tf32,
        cudnn.benchmark,
        cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )


@pytest.fixture
def hasty_caller(monkeypatch):
    monkeypatch.setattr(cudnn, "benchmark", True)
    torch.set_float32_matmul_precision("high")
    yield settings()
    torch.set_float32_matmul_precision("highest")


def dct_data():
    """Half of the images are robust at ε = 0.001."""
    reach = 0.001 * 2048 / 255 * dct.block_dct(2 * WEIGHT.view(1, 3, 8, 8)).abs().sum()
    return with_margins(reach * torch.tensor([0.99, 1.01]).repeat(8))


def test_the_callers_settings_change_nothing_and_are_put_back(hasty_caller, device):
    with torch.autocast(device.type, torch.bfloat16):
        assert robust(attack(Product(), dct_data(), 0.001, norm="dct")) == [False, True] * 8
        assert torch.is_autocast_enabled(device.type)
    assert settings() == hasty_caller


def test_cuda_is_told_to_pick_the_same_kernels_every_time(hasty_caller):
    with reproducible(torch.device("cuda")):
        assert settings() == ("highest", False, False, True, True)
    assert settings() == hasty_caller


def test_tf32_turned_on_by_the_newer_switches_changes_nothing(request):
    request.addfinalizer(partial(setattr, cuda.matmul, "fp32_precision", cuda.matmul.fp32_precision))
    cuda.matmul.fp32_precision = "tf32"
    assert robust(attack(Product(), close_calls(), EPS)) == [True, True, False, False] * 4
    assert cuda.matmul.fp32_precision == "tf32"


def test_the_dct_basis_is_copied_to_the_device_once(counters):
    dct._basis_on.cache_clear()
    attack(Linear(), dct_data(), 0.001, "pgd:steps=3", norm="dct")
    assert counters.uploads[64, 64] == 1


def test_a_model_may_use_cudnn_flags():
    class WithFlags(Linear):
        def forward(self, x):
            with cudnn.flags(enabled=False):
                return super().forward(x)

    assert robust(attack(WithFlags(), mid_grey(16), 0.03)) == linear_truth(mid_grey(16), 0.03)


def network():
    with seeded(0):
        return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 2)).eval()


def test_kernel_noise_is_no_sign_of_a_random_or_batch_dependent_model(gpu):
    gpu.noisy = True
    row = attack(network(), mid_grey(16), 0.01)
    assert row.verdict == "ok" and not {"random", "batch_dependent"} & set(row.finding_codes)


def test_the_same_seed_gives_the_same_examples(tmp_path):
    def examples(seed, name):
        attack(
            network(), mid_grey(8), 0.002, "pgd:steps=2:step_size=0.0005", seed=seed, save_adversarial=tmp_path / name
        )
        return np.load(tmp_path / name)["x"].tobytes()

    assert examples(0, "first.npz") == examples(0, "again.npz") != examples(1, "other.npz")
