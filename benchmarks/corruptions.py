"""Generated corruptions beside `imagecorruptions-imaug`, or beside the scripts that made the official sets.

    python benchmarks/corruptions.py speed --dataset photos --image-size 224
    python benchmarks/corruptions.py pixels --dataset photos --image-size 224
    python benchmarks/corruptions.py accuracy --dataset photos --model timm:resnet18.a1_in1k
    python benchmarks/corruptions.py accuracy --dataset cifar10 --model small-cnn --authors robustness

It needs `pip install imagecorruptions-imaug`. That has only ImageNet-C's constants, so robench takes those too. With
`--authors`, a clone of github.com/hendrycks/robustness, both sides take the constants for the images' size.
The peer's elastic transform is not the official one, so compare that corruption with `--authors`.
"""

import argparse
import ast
import contextlib
import io
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2
import imagecorruptions
import numpy as np
import scipy.ndimage
import skimage
import torch
from PIL import Image
from tabulate import tabulate

from robench.data.corruptions.constants import nearest_side
from robench.data.corruptions.generate import corrupt
from robench.data.corruptions.names import NAMES, SEVERITIES, Corruption
from robench.data.sampling import subset_rows
from robench.data.sources import open_parts, own_part
from robench.loading.model_and_data import load_model_and_data
from robench.runtime.allocator import keep_freed_memory

DETERMINISTIC = ("defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression")
SCRIPTS = {32: "make_cifar_c.py", 64: "make_tinyimagenet_c.py", 224: "make_imagenet_c.py"}


def peer(image, name, severity):
    return imagecorruptions.corrupt(image, severity, name)


class MotionImage:
    """In place of ImageMagick, which the authors call for motion blur and snow: the peer's port of it."""

    def __init__(self, blob):
        self.pixels = np.array(Image.open(io.BytesIO(blob)))

    def motion_blur(self, radius, sigma, angle):
        self.pixels = imagecorruptions.corruptions._motion_blur(self.pixels, radius, sigma, angle).round()

    def make_blob(self):
        Image.fromarray(self.pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()


def authors(clone, side):
    """The functions of their script, with today's names for what NumPy and scikit-image have since removed."""
    folder = Path(clone, "ImageNet-C", "create_c").resolve()
    functions = [one for one in ast.parse((folder / SCRIPTS[side]).read_text()).body if type(one) is ast.FunctionDef]

    def gaussian(image, sigma, multichannel=False, **options):
        return skimage.filters.gaussian(image, sigma, channel_axis=-1 if multichannel else None, **options)

    numpy = SimpleNamespace(**vars(np) | {"float_": float, "fromstring": np.frombuffer, "random": np.random})
    names = {"np": numpy, "sk": skimage, "cv2": cv2, "gaussian": gaussian, "BytesIO": io.BytesIO, "PILImage": Image}
    names |= {"scizoom": scipy.ndimage.zoom, "map_coordinates": scipy.ndimage.map_coordinates}
    names |= {"MotionImage": MotionImage, "IMSIZE": side}
    exec(compile(ast.Module(functions, []), SCRIPTS[side], "exec"), names)

    def corrupted(image, name, severity):
        with contextlib.chdir(folder):  # where the photographs of frost are
            return np.uint8(names[name](Image.fromarray(image), severity))

    return corrupted


def as_bytes(x):
    return (x * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


def as_pixels(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 255


def speed(x, ours, theirs, names):
    """CPU time on one thread, over the five severities. Each side first runs untimed, to compile and cache."""
    rows, images = [], as_bytes(x)
    for name in names:
        seconds = np.zeros(2)
        for severity in SEVERITIES:
            ours(x, Corruption(name, severity))
            theirs(images[0], name, severity)
            started = time.process_time()
            ours(x, Corruption(name, severity))
            between = time.process_time()
            for image in images:
                theirs(image, name, severity)
            seconds += between - started, time.process_time() - between
        rows.append([name, *seconds * 1000 / len(SEVERITIES) / len(x)])
    rows.append(["all", *np.sum([row[1:] for row in rows], 0)])
    headers = ["per image", "robench ms", "other ms", "ratio"]
    print(tabulate([[*row, row[2] / row[1]] for row in rows], headers, floatfmt=("", ".3f", ".3f", ".1f")))


def pixels(x, ours, theirs, names):
    rows = []
    for name in (name for name in names if name in DETERMINISTIC):
        own = np.stack([as_bytes(ours(x, Corruption(name, severity))) for severity in SEVERITIES])
        other = np.array([[theirs(image, name, severity) for image in as_bytes(x)] for severity in SEVERITIES])
        gaps = np.abs(own.astype(int) - other)
        rows.append([name, gaps.max(), f"{(gaps > 0).mean():.3%}", f"{(gaps > 1).mean():.3%}"])
    print(tabulate(rows, ["", "largest gap in levels", "values that differ", "by more than 1"]))


def accuracy(x, ours, theirs, names, loaded):
    """Image i has severity i mod 5 + 1, so each accuracy estimates the mean over the severities.

    Both sides corrupt the same images, so the 95% interval is that of the paired differences.
    """
    parts = [(severity, x[severity - 1 :: len(SEVERITIES)]) for severity in SEVERITIES]
    labels = torch.cat([loaded.images.labels[severity - 1 :: len(SEVERITIES)] for severity in SEVERITIES])

    @torch.no_grad()
    def correct(images):
        return 100.0 * (torch.cat([*map(loaded.classifier.eval(), images.split(16))]).argmax(1) == labels)

    def report(name, own, other):
        gaps = own - other
        margin = 1.96 * gaps.std() / len(gaps) ** 0.5
        print(f"{name:18}{own.mean():10.1f}{other.mean():10.1f}{gaps.mean():+8.1f} ± {margin:.1f}", flush=True)

    print(f"{'':18}{'robench %':>10}{'other %':>10}{'gap':>8}")
    results = []
    for name in (name for name in names if name not in DETERMINISTIC):
        own = torch.cat([ours(part, Corruption(name, severity)) for severity, part in parts])
        other = as_pixels([theirs(image, name, severity) for severity, part in parts for image in as_bytes(part)])
        results.append(torch.stack([correct(own), correct(other)]))
        report(name, *results[-1])
    report("mean", *torch.stack(results).mean(0))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "pixels", "accuracy"])
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--image-size")
    parser.add_argument("--model", help="for accuracy")
    parser.add_argument("--corruption", nargs="+", default=NAMES)
    parser.add_argument("--authors")
    given = parser.parse_args()
    if given.what == "accuracy" and not given.model:
        parser.error("accuracy needs --model")
    keep_freed_memory()  # as the command line does, and for both sides
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    np.random.seed(0)
    options = {"dataset": given.dataset, "samples": given.samples, "image_size": given.image_size}
    loaded = load_model_and_data(given.model, device="cpu", **options) if given.model else None
    if loaded:
        x = loaded.images.read(slice(None))
    else:
        images = own_part(open_parts(given.dataset), "test").transformed(given.image_size)
        x = images.read(subset_rows(images, given.samples))
    side = nearest_side(x.shape[2:]) if given.authors else 224
    compare = {"speed": speed, "pixels": pixels, "accuracy": partial(accuracy, loaded=loaded)}[given.what]
    theirs = authors(given.authors, side) if given.authors else peer
    compare(x, partial(corrupt, seed=0, side=side), theirs, given.corruption)


if __name__ == "__main__":
    main()
