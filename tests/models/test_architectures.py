import numpy as np
import pytest
import torch
import torchvision
from scipy.fft import dctn

from robench.errors import InputError
from robench.models.architectures import ARCHITECTURES, build_architecture
from robench.models.architectures.spatial_frequency import Interpolation, SFLayer, Substitution
from robench.models.dct import dct_kernels, inverse_block_dct

ZIGZAG_START = [(0, 0), (0, 1), (1, 0), (2, 0), (1, 1), (0, 2), (0, 3), (1, 2), (2, 1), (3, 0)]


def build(name, classes=10, channels=3, size=32):
    return build_architecture(name, classes=classes, channels=channels, size=size).eval()


def count(network):
    return sum(weight.numel() for weight in network.parameters())


@pytest.mark.parametrize("name", [name if name != "wideresnet" else "wrn-10-2" for name in ARCHITECTURES])
def test_every_architecture_exposes_its_features_and_stages(name):
    network, seen = build(name, classes=3, channels=1, size=(16, 24)), []
    for stage, module in network.stages().items():
        module.register_forward_hook(lambda _, __, output, stage=stage: seen.append((stage, output.ndim)))
    x = torch.rand(2, 1, 16, 24)
    with torch.no_grad():
        scores = network(x)
        *maps, last = seen
        features = network.penultimate(x)
    assert [stage for stage, _ in maps] == ["init", *(f"conv{n}" for n in range(1, len(maps)))]
    assert {rank for _, rank in maps} == {4} and last == ("fc", 2)
    assert scores.shape == (2, 3) and torch.equal(network.head(features), scores)
    widths = {"efficientnet": 1792, "sf-efficientnet": 1792, "densenet": 1024, "sf-densenet": 1040, "sf-vgg11": 4096}
    assert features.shape[1] == widths.get(name, features.shape[1])


@pytest.mark.parametrize(
    ("name", "millions"),
    [("sf-resnet18", 10.66), ("cifar-resnet18", 11.17), ("preact-resnet18", 11.17), ("wrn-28-4", 5.85)],
)
def test_sizes_are_the_published_ones(name, millions):
    assert round(count(build(name)) / 1e6, 2) == millions


@pytest.mark.parametrize(("name", "theirs"), [("resnet18", "resnet18"), ("densenet", "densenet121")])
def test_torchvision_checkpoints_give_torchvision_scores(name, theirs):
    reference, network = torchvision.models.get_model(theirs, num_classes=10).eval(), build(name)
    network.load_state_dict(reference.state_dict())
    x = torch.rand(1, 3, 32, 32)
    with torch.no_grad():
        torch.testing.assert_close(network(x), reference(x))


def test_sf_layer_is_scipys_dct_in_zigzag_order_and_inverts():
    x = torch.rand(2, 3, 16, 24, generator=torch.Generator().manual_seed(0))
    coefficients = SFLayer(3)(x)
    truth = dctn(x[1, :, 8:, 16:].double().numpy() * 255 - 128, axes=(1, 2), norm="ortho")
    block = coefficients[1, :, 1, 2].view(64, 3).numpy()
    np.testing.assert_allclose(block[:10], [truth[:, row, column] for row, column in ZIGZAG_START], atol=1e-3)
    np.testing.assert_allclose(np.sort(block, 0), np.sort(truth.reshape(3, 64).T, 0), atol=1e-3)
    torch.testing.assert_close((inverse_block_dct(coefficients) + 128) / 255, x, atol=2e-6, rtol=0)


def test_mixtures_follow_the_papers_equations():
    dct = dct_kernels(3)
    mixed = Interpolation(3, 0.25)
    torch.testing.assert_close(mixed.kernels(), 0.25 * dct + 0.75 * mixed.weight)
    lowest, highest = Substitution(3, 1 / 64, "lowest"), Substitution(3, 1 / 4, "highest")
    assert torch.equal(lowest.kernels(), torch.cat([dct[:3], lowest.weight]))
    assert torch.equal(highest.kernels(), torch.cat([highest.weight, dct[144:]]))
    assert torch.equal(Substitution(3, 1, "lowest").kernels(), dct)


def test_options_can_be_part_of_the_name():
    layer = build("Substitution:beta=1/16, frequencies=highest").sf
    assert (layer.fixed, layer.lowest) == (12, False)
    assert count(build("WRN-16-2")) == count(build("wideresnet:depth=16,width=2"))


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("sf-resnet18", 28, "multiples of 8"),
        ("sf-resnet", 32, "did you mean 'sf-resnet18'"),
        ("wrn-30-10", 32, "depth"),
        ("wideresnet:width=2.5", 32, "whole number"),
        ("interpolation:alpha=2", 32, "between 0 and 1"),
        ("interpolation:alfa=1", 32, "did you mean 'alpha'"),
    ],
)
def test_mistakes_are_named(name, size, cause):
    with pytest.raises(InputError, match=cause):
        build(name, size=size)


def test_sf_layer_never_drops_the_edge_of_an_image_in_silence():
    with pytest.raises(InputError, match="multiples of 8"):
        SFLayer(3)(torch.rand(1, 3, 32, 30))
