import torch

from robench.data.corruptions.generate import corrupt
from robench.data.corruptions.names import NAMES, Corruption

DETERMINISTIC = ("defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression")


def test_every_corruption_repeats_on_the_device_and_the_deterministic_ones_match_the_cpu(device):
    x = torch.randint(256, (2, 3, 12, 16), generator=torch.Generator().manual_seed(0)) / 255
    for name in NAMES:
        corrupted, again = (corrupt(x.to(device), Corruption(name, 3), 0, 224) for _ in range(2))
        assert corrupted.device == device, name
        assert torch.equal(corrupted, again), name
        assert 0.005 < (corrupted.cpu() - x).abs().mean() < 0.5, name
        if name in DETERMINISTIC:
            gaps = ((corrupted.cpu() - corrupt(x, Corruption(name, 3), 0, 224)) * 255).round().abs()
            assert gaps.max() <= 1 and gaps.mean() < 0.01, name
