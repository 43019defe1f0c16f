"""Resizing and cropping by a published model's own library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image
from torch import Tensor

from robench.data.transform import ImageTransform, centre

Transform = Callable[[Image.Image], Tensor]
"""From a picture to the network's normalised C×H×W input."""

MAX_ELONGATION = 64
"""A longer strip is cut first, since enlarging it could take gigabytes."""
TEST_SHAPES = ((500, 333), (37, 61))
MAX_ROUNDING_LEVELS = 2
"""How many levels two implementations of the same resizing differ by."""


@dataclass(frozen=True, kw_only=True)
class HubTransform(ImageTransform):
    """`call` does the resizing. The inherited `crop` and `interpolation` only approximate it."""

    name: str
    """The settings that decide its output. It goes into checksums and fingerprints."""
    call: Transform = field(repr=False, compare=False)
    mean: Sequence[float] = field(repr=False, compare=False)
    std: Sequence[float] = field(repr=False, compare=False)
    mode: str = field(repr=False)

    @property
    def method(self) -> str:
        return self.name

    @property
    def stored_form(self) -> str:
        return f"HubFraming({self._stored_fields()}, transform=HubTransform(name={self.name!r}))"

    def plain(self) -> ImageTransform:
        return ImageTransform(self.size, self.channels, self.crop, self.interpolation)

    def resized(self, images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        if images.shape[3] not in (1, 3):
            return super().resized(images, size)
        longest = MAX_ELONGATION * min(images.shape[1:3])
        images = centre(images, (min(images.shape[1], longest), min(images.shape[2], longest)))
        images = images if images.dtype == np.uint8 else (images * 255).round().astype(np.uint8)
        done = np.stack([self._called(image) for image in images])[..., : self.channels]
        # A processor that does not crop leaves each image its own proportions.
        return done if done.shape[1:3] == size else replace(self.plain(), crop=1).resized(done, size)

    def _called(self, image: np.ndarray) -> np.ndarray:
        """H×W×C bytes to the same. The normalisation is undone, since it belongs inside the classifier."""
        picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).convert(self.mode)
        normalised = self.call(picture).permute(1, 2, 0).numpy()
        return ((normalised * self.std + self.mean) * 255).round().clip(0, 255).astype(np.uint8)


def hub_transform(
    nearest: ImageTransform, name: str, call: Transform, mean: Sequence[float], std: Sequence[float]
) -> ImageTransform:
    """The library's transform, unless `nearest` gives the same pixels: that is faster, and other models share it."""
    assert nearest.size
    mode = "L" if nearest.channels == 1 else "RGB"
    exact = HubTransform(**vars(nearest), name=name, call=call, mean=mean, std=std, mode=mode)
    coarse = Image.fromarray(np.random.default_rng(0).integers(64, 192, (24, 24, 3), np.uint8))
    # Libraries round the position of a crop in different ways, which shows at one of four widths in a row.
    side = int(nearest.size[0] / (nearest.crop or 1) + 1e-6)
    for height, width in (*TEST_SHAPES, *((side, side + more) for more in range(40, 44))):
        image = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))[None]
        if np.abs(exact.apply(image).astype(int) - nearest.apply(image)).max() > MAX_ROUNDING_LEVELS:
            return exact
    return nearest
