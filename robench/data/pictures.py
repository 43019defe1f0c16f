"""Image files such as JPEG and PNG: finding them, and decoding them as they are read."""

import io
import os
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageMode, ImageOps, UnidentifiedImageError

from robench import progress
from robench.data.arrays import MAX_PIXELS, checked_pixels
from robench.data.images import Store
from robench.data.transform import ImageTransform, write_pixels
from robench.errors import InputError, blaming

MAX_FILE_BYTES = 2**28
MAX_THREADS = 16
HEADERS_SAMPLED = 128
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
# The last of these cannot be decoded. They are listed so that such an image is reported, not skipped as a stray file.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".jp2", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".nef"),
)


class PictureStore(Store):
    channels_are_convertible = True

    def __init__(self, name: str, count: int) -> None:
        self.name, self.count = name, count

    @abstractmethod
    def encoded(self, row: int) -> bytes: ...

    @abstractmethod
    def describe(self, row: int) -> str:
        """How a message names the image."""

    @cached_property
    def size(self) -> tuple[int, int]:  # type: ignore[override]
        sizes = Counter(size for size, _ in self._sampled_headers)
        (height, width), count = sizes.most_common(1)[0]
        if count * 2 <= sizes.total():
            raise InputError(f"the images of {self.name} differ in size: give the model's with --image-size")
        if len(sizes) > 1:
            progress.say(f"Most images of {self.name} are {height}×{width}, so the rest are brought to that size.")
        return height, width

    @cached_property
    def channels(self) -> int:  # type: ignore[override]
        return 1 if all(grey for _, grey in self._sampled_headers) else 3

    def read(self, rows: np.ndarray, transform: ImageTransform, out: np.ndarray) -> None:
        def decode(place: int) -> None:
            with self._opened(rows[place]) as picture:
                pixels = picture_pixels(picture, self.describe(rows[place]))
            write_pixels(transform.apply(pixels[None]), out[place : place + 1])

        self._each(rows, decode)

    def contents(self, rows: np.ndarray) -> Iterator[Any]:
        return map(self.encoded, rows)

    def verify(self, rows: np.ndarray) -> None:
        def decode(place: int) -> None:
            with self._opened(rows[place]) as picture:
                picture.draft("L", (1, 1))  # a JPEG is then read to its end at a fraction of the cost
                picture.load()

        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            self._each(rows, decode)

    def _each(self, rows: np.ndarray, work: Callable[[int], None]) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        with ThreadPoolExecutor(min(cores, MAX_THREADS)) as pool:
            list(pool.map(work, range(len(rows))))

    @cached_property
    def _sampled_headers(self) -> list[tuple[tuple[int, int], bool]]:
        """From images all over the set."""
        return [self.header(row) for row in np.random.RandomState(0).permutation(self.count)[:HEADERS_SAMPLED]]

    def header(self, row: int) -> tuple[tuple[int, int], bool]:
        """An image's upright size, and whether it is grey."""
        with warnings.catch_warnings(action="ignore"), self._opened(row) as picture:
            sideways = picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return picture.size if sideways else picture.size[::-1], _is_grey(picture)

    @contextmanager
    def _opened(self, row: int) -> Iterator[Image.Image]:
        name = self.describe(row)
        too_large = InputError(f"{name} is larger than the limit of {MAX_PIXELS:,} pixels")
        with blaming(f"cannot read the image {name}"):
            try:
                picture = Image.open(io.BytesIO(self.encoded(row)), formats=FORMATS)
            except UnidentifiedImageError:
                raise InputError(f"cannot read the image {name}: it is not in any of {', '.join(FORMATS)}") from None
            except Image.DecompressionBombError:
                raise too_large from None
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            yield picture


class FileStore(PictureStore):
    def __init__(self, name: str, folder: Path, files: Sequence[str]) -> None:
        super().__init__(name, len(files))
        self.folder, self.files = folder, files

    def encoded(self, row: int) -> bytes:
        return read_picture_file(self.folder / self.files[row])

    def describe(self, row: int) -> str:
        return self.file(row)

    def file(self, row: int) -> str:
        return os.path.join(self.folder, self.files[row])  # noqa: PTH118 (several times faster)


def is_picture(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """In order of name, without what operating systems and notebooks leave behind."""
    with blaming(f"cannot read {folder}"), os.scandir(folder) as found:
        visible = [entry for entry in found if entry.name[0] != "." and entry.name not in ("__MACOSX", "__pycache__")]
    return sorted(visible, key=lambda entry: entry.name)


def files_under(folder: Path, prefix: str = "", above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Paths relative to `folder`. `above` holds the folders on the way here, so that no link leads in a circle."""
    if (real := folder.resolve()) in above:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from files_under(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def read_picture_file(path: Path) -> bytes:
    with blaming(f"cannot read the image {path}"):
        if not path.is_file():
            raise InputError(f"cannot read the image {path}: no such file")
        require_small(path.stat().st_size, path)
        return path.read_bytes()


def require_small(size: int, name: object) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name} has {size:,} bytes, beyond the limit of {MAX_FILE_BYTES:,} for one image")


def picture_pixels(picture: Image.Image, name: str) -> np.ndarray:
    """Upright H×W×C, grey or RGB. Alpha is dropped, as torchvision's loader drops it in training."""
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):
        # Pillow's own conversion would clip 16 bits to white.
        pixels = checked_pixels(np.asarray(picture) / 65535, name)
    elif picture.mode in ("F", "L", "RGB"):
        pixels = checked_pixels(np.asarray(picture), name)
    else:
        picture.info.pop("transparency", None)
        pixels = np.asarray(picture.convert("L" if _is_grey(picture) else "RGB"))
    return pixels.reshape(picture.height, picture.width, -1)


def _is_grey(picture: Image.Image) -> bool:
    return ImageMode.getmode(picture.mode).basemode == "L"
