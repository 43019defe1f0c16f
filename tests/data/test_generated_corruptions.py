"""Each corruption against a closed form, SciPy or Pillow. benchmarks/corruptions.py compares other generators."""

import colorsys
import io
import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats

from robench.data.corruptions import blur, digital, filters, generate, separable, weather
from robench.data.corruptions.constants import BY_SIDE, nearest_side
from robench.data.corruptions.generate import corrupt
from robench.data.corruptions.names import NAMES, SEVERITIES, Corruption
from robench.errors import InputError
from robench.runtime.seeding import seeded

DETERMINISTIC = ("defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression")


def speckled(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0)) / 255


def flat(level, *shape):
    return torch.full(shape, level / 255)


def levels(x, name, severity, side=None):
    return (corrupt(x, Corruption(name, severity), 0, side) * 255).round().double().numpy()


def assert_rounded_down(actual, exact):
    """Both in levels. Within float32's error of a whole level, either side will do."""
    lost = exact.clip(0, 255) - actual
    assert lost.min() > -0.01
    assert lost.max() < 1.01


def coordinates(count, height, width):
    """Images whose two channels are each pixel's column and row, so that a warp shows where it sampled."""
    down, across = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([across, down]).float().repeat(count, 1, 1, 1)


@pytest.mark.parametrize("name", NAMES)
def test_any_size_gives_8_bit_images_of_that_size(name):
    cases = [((2, 1, 8, 8), None, severity) for severity in SEVERITIES]
    cases += [((2, 3, 21, 34), side, 5) for side in BY_SIDE]
    cases += [((1, 3, 1, 1), 224, 2), ((2, 1, 3, 9), 224, 5), ((1, 1, 420, 130), None, 3)]
    for shape, side, severity in cases:
        x = speckled(*shape)
        corrupted = corrupt(x, Corruption(name, severity), 0, side)
        assert corrupted.shape == shape
        assert torch.equal(corrupted, (corrupted * 255).round().clamp(0, 255) / 255)
        assert torch.equal(x, speckled(*shape))
    assert not torch.equal(corrupted, x)


@pytest.mark.parametrize("name", NAMES)
def test_the_seed_alone_decides_and_each_image_has_its_own_draws(name, monkeypatch):
    monkeypatch.setattr(generate, "PIXELS_ON_A_CPU", 2 * 16**2)
    x = speckled(1, 3, 16, 16).expand(4, -1, -1, -1)
    first, other = (corrupt(x, Corruption(name, 5), seed, 224) for seed in (0, 1))
    torch.rand(1)
    assert torch.equal(corrupt(x, Corruption(name, 5), 0, 224), first)
    # From another seed, from the next image, and from the same place in the next part.
    differences = [first != other, first[::2] != first[1::2], first[:2] != first[2:]]
    assert [bool(one.any()) for one in differences] == [name not in DETERMINISTIC] * 3


def test_the_callers_random_state_is_untouched():
    def draws(names):
        with seeded(1):
            for name in names:
                levels(speckled(1, 3, 8, 8), name, 3)
            return torch.rand(1).item(), np.random.rand(), random.random()

    assert draws(NAMES) == draws([])


@pytest.mark.parametrize("name", NAMES)
def test_the_callers_modes_and_layout_change_nothing(name):
    x = speckled(2, 3, 8, 8)
    unusual = x.double().contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.inference_mode(), torch.autocast("cpu"):
        corrupted = corrupt(unusual, Corruption(name, 3), 0)
    assert torch.equal(corrupted, corrupt(x, Corruption(name, 3), 0))


@pytest.mark.parametrize("channels", [2, 4])
def test_other_channel_counts_are_refused(channels):
    with pytest.raises(InputError, match=f"grey or RGB images, but these have {channels} channels"):
        levels(speckled(1, channels, 8, 8), "contrast", 1)


def test_the_shorter_side_picks_the_constants():
    sizes = [(8, 8), (28, 28), (32, 500), (48, 48), (96, 96), (128, 128), (1000, 600)]
    assert [nearest_side(size) for size in sizes] == [32, 32, 32, 64, 64, 224, 224]


@pytest.mark.parametrize(("side", "sigma"), [(32, 0.04), (64, 0.04), (224, 0.08)])
def test_gaussian_noise_is_normal(side, sigma):
    noisy = levels(flat(128, 1, 1, side, side), "gaussian_noise", 1).ravel()
    assert stats.kstest(noisy + 0.5, stats.norm(128, 255 * sigma).cdf).statistic < 0.06


@pytest.mark.parametrize(
    ("side", "severity", "photons", "level"), [(32, 1, 500, 200), (224, 1, 60, 9), (224, 5, 3, 99)]
)
def test_shot_noise_is_poisson(side, severity, photons, level):
    noisy = levels(flat(level, 8, 3, 32, 32), "shot_noise", severity, side)
    counts = np.arange(5 * photons + 20)
    expected = np.bincount((counts * 255 // photons).clip(max=255), stats.poisson.pmf(counts, level / 255 * photons))
    actual = np.bincount(noisy.astype(int).ravel(), minlength=256) / noisy.size
    assert np.abs((actual - expected).cumsum()).max() < 0.012


def test_impulse_noise_hits_each_channel_by_itself():
    noisy = levels(flat(100, 8, 3, 32, 32), "impulse_noise", 5, 224)
    values, counts = np.unique(noisy, return_counts=True)
    assert values.tolist() == [0, 100, 255]
    assert counts / noisy.size == pytest.approx([0.135, 0.73, 0.135], abs=0.01)
    assert (noisy != 100).all(1).mean() == pytest.approx(0.27**3, abs=0.006)


@pytest.mark.parametrize(("border", "mode"), [("edge", "nearest"), ("symmetric", "reflect")])
@pytest.mark.parametrize("sigma", [0, 0.05, 1.1, 20])
def test_gaussian_filter_is_scipys(sigma, border, mode):
    x = speckled(2, 3, 7, 12)
    expected = ndimage.gaussian_filter(x.numpy(), (0, 0, sigma, sigma), mode=mode, truncate=3)
    assert np.allclose(separable.gaussian(x, sigma, 3, border), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("side", "severity", "radius", "sigma"), [(32, 1, 0.3, 0.4), (32, 5, 1.5, 0.1), (224, 4, 8, 0.5), (224, 5, 10, 0.5)]
)
def test_defocus_blur_is_a_smoothed_disk(side, severity, radius, sigma):
    x, reach = speckled(1, 3, 9, 30), max(int(radius), 8)
    disk = 1.0 * (np.hypot(*np.mgrid[-reach : reach + 1, -reach : reach + 1]) <= radius)
    kernel = ndimage.gaussian_filter(disk / disk.sum(), sigma, mode="mirror", radius=1 if radius <= 8 else 2)
    exact = ndimage.correlate(255 * x.double().numpy(), kernel[None, None], mode="mirror")
    assert_rounded_down(levels(x, "defocus_blur", severity, side), exact)


def test_glass_blur_copies_pixels_as_a_loop_from_the_last_would():
    places = np.arange(300)
    offsets = (places + np.random.RandomState(0).randint(-2, 6, 300)).clip(0, 299) - places
    for place in range(299, -1, -1):
        places[place] = places[place + offsets[place]]
    assert blur.copied_from(torch.from_numpy(offsets)).tolist() == places.tolist()


def test_glass_blur_copies_from_above_and_the_left_in_each_round():
    x = coordinates(100, 6, 9)
    with seeded(0):
        once, twice = ((blur.glass_blur(x / 255, 0, 1, rounds) * 255 - x).round() for rounds in (1, 2))
    assert not once[:, :, :2].any() and not once[..., :2].any()
    moves, counts = once[:, :, 2:, 2:].movedim(1, 3).reshape(-1, 2).unique(dim=0, return_counts=True)
    assert moves.tolist() == [[-1, -1], [-1, 0], [0, -1], [0, 0]]
    assert (counts / counts.sum()).tolist() == pytest.approx([0.25] * 4, abs=0.03)
    assert twice[:, :, 3:, 3:].mean() == pytest.approx(-1, abs=0.05)


@pytest.mark.parametrize("degrees", [-133, -90, -44, 0, 20])
def test_a_streak_is_half_a_gaussian_along_a_line(degrees):
    x, weights = speckled(2, 3, 9, 30), stats.norm.pdf(np.arange(21), scale=3)
    direction = np.array([0, 0, np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])
    shifted = [ndimage.shift(x.numpy(), -(step * direction).round(), order=0, mode="nearest") for step in range(21)]
    assert np.allclose(filters.streak(x, 10, 3, (degrees, degrees)), np.average(shifted, 0, weights), atol=1e-5)


def test_motion_blur_is_within_45_degrees_of_the_horizontal():
    x = torch.zeros(100, 1, 41, 41)
    x[..., 20, 30] = 1
    trails = levels(x, "motion_blur", 3, 224)
    down, across = ((trails * places).sum((1, 2, 3)) for places in (20 - np.arange(41)[:, None], 30 - np.arange(41)))
    assert stats.kstest(np.degrees(np.arctan2(down, across)), stats.uniform(-45, 90).cdf).pvalue > 0.001


@pytest.mark.parametrize(("side", "severity", "end", "step"), [(32, 1, 1.06, 0.01), (224, 5, 1.31, 0.03)])
def test_zoom_blur_is_the_mean_of_scipys_zooms(side, severity, end, step):
    def centre(image, size):
        top, left = (np.array(image.shape) - size) // 2
        return image[top : top + size[0], left : left + size[1]]

    x = speckled(1, 1, 25, 32)
    image = 255 * x[0, 0].double().numpy()
    crops = [(centre(image, np.ceil(image.shape / by).astype(int)), by) for by in np.arange(1, end, step)]
    zooms = [centre(ndimage.zoom(crop, by, order=1, mode="nearest"), image.shape) for crop, by in crops]
    assert_rounded_down(levels(x, "zoom_blur", severity, side), np.mean([image, *zooms], 0))


def test_snow_without_flakes_whitens():
    x = speckled(2, 3, 8, 8) / 2
    luma = 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]
    expected = 0.7 * x + 0.3 * torch.maximum(x, 1.5 * luma + 0.5)
    assert torch.allclose(weather.snow(x, 0, 0.01, 2, 0.5, 10, 4, 0.7), expected, atol=1e-6)


def test_snow_adds_the_tail_of_a_normal_twice():
    flakes = levels(flat(0, 30, 1, 32, 32), "snow", 2) + 0.5 - 255 * 0.1 * 0.5
    tail = stats.norm(0.1, 0.2).expect(lambda value: min(value, 1), lb=0.5)
    assert flakes.mean() == pytest.approx(2 * 255 * tail, rel=0.15)
    assert np.abs(flakes - flakes[..., ::-1, ::-1]).max() == 0


def test_frost_adds_a_texture_as_bright_as_the_official_photographs():
    on_black, on_grey = (levels(flat(level, 400, 3, 8, 8), "frost", 5) for level in (0, 100))
    assert np.abs(on_grey - on_black - 75).max() <= 1
    assert on_black.mean((0, 2, 3)) / 0.45 == pytest.approx([146, 167, 178], abs=6)


def test_fog_spans_from_no_cloud_to_the_brightest_pixel():
    foggy = levels(flat(200, 4, 3, 32, 32), "fog", 4)
    assert_rounded_down(foggy.min((1, 2, 3)), np.array(200 * 200 / (200 + 255)))
    assert foggy.max((1, 2, 3)).tolist() == [200] * 4


def test_each_point_of_the_plasma_is_near_the_mean_of_its_four_neighbours():
    """The last doubling's noise is then all that remains, and it is 1/decay² of that of the doubling before."""

    def noise(cloud):
        straight = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / 4
        diagonal = np.array([[1, 0, 1], [0, 0, 0], [1, 0, 1]]) / 4
        edges, centres = (cloud - ndimage.correlate(cloud, kernel, mode="wrap") for kernel in (straight, diagonal))
        return np.array([np.abs(part).max() for part in (centres[1::2, 1::2], edges[::2, 1::2], edges[1::2, ::2])])

    with seeded(0):
        cloud = weather.plasma(torch.zeros(1), 6, 1.5)[0, 0].numpy()
    assert noise(cloud[::2, ::2]) / noise(cloud)[::-1] == pytest.approx([1.5**2] * 3, rel=0.03)


def test_brightness_adds_to_the_value_of_hsv():
    x = speckled(1, 3, 8, 8)
    x[..., 0, 0] = 0
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in x[0].flatten(1).T.tolist()]
    exact = [colorsys.hsv_to_rgb(hue, saturation, min(value + 0.3, 1)) for hue, saturation, value in hsv]
    assert_rounded_down(levels(x, "brightness", 5), 255 * np.array(exact).T.reshape(x.shape))


def test_contrast_shrinks_each_channel_towards_its_own_mean():
    x = speckled(2, 3, 8, 8)
    means = x.mean((2, 3), keepdim=True)
    assert_rounded_down(levels(x, "contrast", 5), 255 * (means + 0.15 * (x - means)).numpy())


def test_the_affine_map_moves_three_corners_of_a_square_by_up_to_the_shift():
    with seeded(0):
        sources = digital.elastic_transform(coordinates(100, 30, 40), 0, 0, 0.08)[:, :, 10:20, 15:25]
    targets = coordinates(1, 30, 40)[0, :, 10:20, 15:25].flatten(1).T.double()
    inputs = torch.cat([sources, torch.ones(100, 1, 10, 10)], 1).flatten(2).mT.double()
    maps = torch.linalg.lstsq(inputs, targets.expand(100, -1, -1)).solution
    corners = torch.tensor([[30, 25, 1], [30, 5, 1], [10, 5, 1]]).double()
    moves = corners @ maps - corners[:, :2]
    assert torch.allclose(moves.abs().amax(0), torch.tensor(2.3).double(), atol=0.101)


def test_the_elastic_displacement_is_smoothed_uniform_noise():
    x = coordinates(30, 30, 40)
    with seeded(0):
        moves = (digital.elastic_transform(x, 6, 1.5, 0) - x)[..., 5:-5, 5:-5]
    expected = (6 / np.sqrt(3)) / (2 * np.sqrt(np.pi) * 1.5)
    assert moves.std((0, 2, 3)).tolist() == pytest.approx([expected] * 2, rel=0.06)


def pillows(x, operation):
    images = (x * 255).round().byte().permute(0, 2, 3, 1).squeeze(3).numpy()
    return np.stack([np.atleast_3d(operation(Image.fromarray(image))) for image in images]).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("side", "severity", "scale"), [(32, 1, 0.95), (32, 5, 0.65), (224, 2, 0.5), (224, 4, 0.3)])
def test_pixelate_is_pillows(channels, side, severity, scale):
    def pixelated(image):
        small = image.resize((int(45 * scale), int(32 * scale)), Image.Resampling.BOX)
        return small.resize(image.size, Image.Resampling.BOX)

    x = speckled(2, channels, 32, 45)
    assert np.array_equal(levels(x, "pixelate", severity, side), pillows(x, pixelated))


@pytest.mark.parametrize(("channels", "side", "quality"), [(1, 32, 40), (3, 64, 25), (3, 224, 7)])
def test_jpeg_compression_is_pillows(channels, side, quality):
    def compressed(image):
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file)

    x = speckled(2, channels, 19, 34)
    assert np.array_equal(levels(x, "jpeg_compression", 5, side), pillows(x, compressed))
