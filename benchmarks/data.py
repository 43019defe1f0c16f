"""Measures decoding speed against a torchvision DataLoader, and peak memory by the number of images.

    python benchmarks/data.py rate [--dataset FOLDER]
    python benchmarks/data.py memory [--counts 5000,50000] [--forms folder,npz,parquet]

Without --dataset, the images are crops of scikit-learn's two sample photographs, as 500×375 JPEGs.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from inputs import PHOTOGRAPH, jpegs, write_folder, write_npz
from PIL import Image
from tabulate import tabulate

from robench.data.arrays import from_arrays
from robench.data.images import ImageSet, row_chunks
from robench.loading.model_and_data import load_model_and_data

SIDE, CROP, CLASSES = 224, 0.875, 10


def photographs() -> ImageSet:
    from sklearn.datasets import load_sample_images

    originals, corners = load_sample_images().images, np.random.default_rng(0).integers(0, 50, (100, 2))
    crops = [
        originals[row % 2][top:, left:][: PHOTOGRAPH[1], : PHOTOGRAPH[0]] for row, (top, left) in enumerate(corners)
    ]
    return from_arrays(np.stack(crops), np.arange(len(crops)) % CLASSES)


def write_parquet(path: Path, images: ImageSet, count: int) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    files = jpegs(images, count, (SIDE, SIDE))
    group = pa.table({"image": [{"bytes": file} for file in files], "label": images.labels.numpy()})
    with parquet.ParquetWriter(path, group.schema) as writer:
        for _ in range(count // len(files)):
            writer.write_table(group)


WRITERS = {"folder": partial(write_folder, size=(SIDE, SIDE)), "npz": write_npz, "parquet": write_parquet}


def opened(dataset: Path) -> ImageSet:
    """Loads the data set with the checks that every command makes, including one pass over the files."""
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 1000))
    return load_model_and_data(model, dataset=dataset, image_size=SIDE, crop=CROP, allow_low_accuracy=True).images


def read_all(images: ImageSet) -> int:
    return sum(len(images.read(rows)) for rows in row_chunks(np.arange(len(images)), images.shape))


def rate(dataset: Path) -> None:
    from torchvision import datasets, transforms

    steps = transforms.Compose(
        [transforms.Resize(round(SIDE / CROP)), transforms.CenterCrop(SIDE), transforms.ToTensor()]
    )
    theirs, ours = datasets.ImageFolder(dataset, steps), opened(dataset)

    def loader(workers: int) -> Callable[[], int]:
        return lambda: sum(len(x) for x, _ in torch.utils.data.DataLoader(theirs, 32, num_workers=workers))

    def check() -> int:
        ours.verify()
        return len(ours)

    cores = os.cpu_count() or 1

    def decode() -> int:
        with ThreadPoolExecutor(cores) as pool:
            return len(list(pool.map(lambda sample: Image.open(sample[0]).load() and None, theirs.samples)))

    readers = {
        "Pillow's decoding alone": decode,
        "robench": lambda: read_all(ours),
        "robench, the check of every file before a run": check,
        "DataLoader, no workers": loader(0),
        f"DataLoader, {cores} workers": loader(cores),
    }
    best = dict.fromkeys(readers, 0.0)
    for name, read in list(readers.items()) * 3:
        started = time.perf_counter()
        best[name] = max(best[name], read() / (time.perf_counter() - started))
    print(tabulate(best.items(), ["Reader", "Images per second, best of 3"], floatfmt=",.0f"))


def memory(scratch: Path, forms: list[str], counts: list[int]) -> None:
    images, rows = photographs().transformed(SIDE), []
    for form in forms:
        rows.append([form])
        for count in counts:
            WRITERS[form](path := scratch / f"{count}.{form}", images, count)
            rows[-1].append(subprocess.check_output([sys.executable, __file__, "peak", "--dataset", path], text=True))
            if path.is_file():
                path.unlink()
    print(tabulate(rows, ["Form", *(f"Peak MB, {count:,} images" for count in counts)]))


def peak(dataset: Path) -> None:
    read_all(opened(dataset))
    if sys.platform == "linux":  # on Linux, ru_maxrss includes the parent's peak
        print(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024)
    else:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["rate", "memory", "peak"])
    parser.add_argument("--dataset", type=Path, help="a folder of class folders")
    parser.add_argument("--counts", default="5000,50000")
    parser.add_argument("--forms", default=",".join(WRITERS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "memory":
            memory(Path(scratch), arguments.forms.split(","), [int(count) for count in arguments.counts.split(",")])
            return
        if not arguments.dataset:
            write_folder(Path(scratch), photographs(), 2000)
        {"rate": rate, "peak": peak}[arguments.what](arguments.dataset or Path(scratch))


if __name__ == "__main__":
    main()
