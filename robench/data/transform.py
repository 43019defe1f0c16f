"""Brings images to the size and channels that a model takes. Bytes stay bytes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from robench.errors import InputError

Size = int | str | Sequence[int]
Transform = Callable[[Image.Image], Tensor]
"""From a picture to the network's normalised C×H×W input."""

MAX_SIDE = 4096
MAX_ELONGATION = 8
MAX_HUB_ELONGATION = 64
LUMA = np.array([0.299, 0.587, 0.114], np.float32)

TEST_SHAPES = ((500, 333), (37, 61))
MAX_ROUNDING_LEVELS = 2
"""How many levels two implementations of the same resizing differ by."""


@dataclass(frozen=True)
class ImageTransform:
    """What is left as None stays as the data has it."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    crop: float = 1.0
    """The fraction of the shorter side that the central crop keeps. 0 stretches the whole image instead."""
    interpolation: str = "bilinear"

    @property
    def method(self) -> str:
        """How images are resized. Fingerprints hold this, so it must never change."""
        return f"{self.crop:.6f} {self.interpolation}"

    @property
    def description(self) -> str:
        return f"{self.interpolation}, {f'crop {self.crop:.3g}' if self.crop else 'no crop'}"

    @property
    def stored_form(self) -> str:
        """What `source_checksum` hashes, so it must never change either."""
        return f"Framing({self._stored_fields()})"

    def _stored_fields(self) -> str:
        return f"size={self.size}, channels={self.channels}, crop={self.crop!r}, interpolation={self.interpolation!r}"

    def plain(self) -> "ImageTransform":
        """With nothing but these four fields, which can be stored and changed."""
        return ImageTransform(self.size, self.channels, self.crop, self.interpolation)

    def apply(self, images: np.ndarray) -> np.ndarray:
        """N×H×W×C to the same. An image that has the size already is untouched, so saved examples read back exactly."""
        if self.channels == 1 and images.shape[3] == 3:
            grey = (images @ LUMA)[..., None]
            images = grey.round().astype(np.uint8) if images.dtype == np.uint8 else grey.clip(0, 1)
        if self.size and images.shape[1:3] != self.size:
            images = self.resized(images, self.size)
        if self.channels and images.shape[3] not in (1, self.channels):
            raise InputError(f"the images have {images.shape[3]} channels, but the model takes {self.channels}")
        return np.broadcast_to(images, (*images.shape[:3], self.channels or images.shape[3]))

    def resized(self, images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        scaled = size
        if self.crop:
            images = _shortened(images, MAX_ELONGATION * -(-max(size) // min(size)))
            height, width = images.shape[1:3]
            tall, wide = (int(side / self.crop + 1e-6) for side in size)
            scaled = (max(tall, wide * height // width), max(wide, tall * width // height))
        batch = torch.from_numpy(np.require(images, requirements=["C", "W"])).permute(0, 3, 1, 2)
        batch = functional.interpolate(batch, scaled, mode=self.interpolation, antialias=True)
        if batch.is_floating_point():
            batch.clamp_(0, 1)
        return _centre(batch.permute(0, 2, 3, 1).numpy(), size)


@dataclass(frozen=True, kw_only=True)
class HubTransform(ImageTransform):
    """A published model's own library resizes, in `call`. `crop` and `interpolation` only approximate it."""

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
    def description(self) -> str:
        return f"{super().description}, resized by {self.name.split()[0]}"

    @property
    def stored_form(self) -> str:
        return f"HubFraming({self._stored_fields()}, transform=HubTransform(name={self.name!r}))"

    def resized(self, images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        if images.shape[3] not in (1, 3):
            return super().resized(images, size)
        images = _shortened(images, MAX_HUB_ELONGATION)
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


def _shortened(images: np.ndarray, elongation: int) -> np.ndarray:
    """Most of a long strip is cropped away in the end, and enlarging it first could take gigabytes."""
    longest = elongation * min(images.shape[1:3])
    return _centre(images, (min(images.shape[1], longest), min(images.shape[2], longest)))


def _centre(images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    top, left = (round((have - want) / 2) for have, want in zip(images.shape[1:3], size, strict=True))
    return images[:, top : top + size[0], left : left + size[1]]


def parse_size(size: Size) -> tuple[int, int]:
    """Reads 224, 96x128 or (96, 128), height first."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX×,]\s*(\d{1,9})\s*)?", text)
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise InputError(f"--image-size must be a side or HEIGHTxWIDTH, from 1 to {MAX_SIDE} pixels, not {size!r}")
    return height, width


def write_pixels(images: np.ndarray, out: np.ndarray) -> None:
    """Fills float32 N×C×H×W with N×H×W×C. A byte becomes exactly x/255."""
    out[...] = images.transpose(0, 3, 1, 2)
    if images.dtype == np.uint8:
        out /= 255
