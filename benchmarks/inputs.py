"""Creates a case's input files before timing starts. robench and its peers read the same files."""

import io
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import HUNDRED, Case
from networks import INPUTS, untrained_hundred
from PIL import Image

import robench
from robench.data.images import ImageSet
from robench.data.sampling import spread_order
from robench.data.sources import open_parts, own_part
from robench.loading.model_and_data import load_model_and_data
from robench.quantities import listed
from robench.registry import store
from robench.results.attack import pack_bits, unpack_bits
from robench.results.record import store_run

PHOTOGRAPH = (500, 375)
FITTED_IMAGES, FITTED_EPOCHS = 2000, 12
SMALLEST_TRAINING_SIDE, LARGEST_TRAINING_SIDE = 32, 224


def prepare(case: Case, scratch: Path) -> dict[str, Any]:
    """Writes the input files to `scratch`, and returns the arguments of the case's function."""
    options = dict(case.options)
    count, source = options.pop("samples"), options.pop("dataset")
    if case.function == "train":
        images = own_part(open_parts(source), "train")
        side = max(images.store.size[0], SMALLEST_TRAINING_SIDE) if not case.folder else LARGEST_TRAINING_SIDE
        images = images.transformed(side, 3)
        images = images.subset(spread_order(images.labels))
        options |= {"image_size": side, "name": "timed", "replace": True}
    else:
        if options["model"] == HUNDRED["model"]:
            fit_hundred(source)
        # Every model is loaded, so that none is downloaded or trained while it is timed.
        loaded = [load_model_and_data(model, dataset=source, samples=count) for model in listed(options["model"])]
        images = loaded[0].images
        if options["model"] == HUNDRED["model"]:
            images = images.subset(slice(FITTED_IMAGES))
    dataset = scratch / ("images" if case.folder else "images.npz")
    (write_folder if case.folder else write_npz)(dataset, images, count)
    options["dataset"] = str(dataset)
    if case.function == "explain":  # by default it takes only a few images
        options["samples"] = count
    return ARRANGERS[case.function](options, count) if case.function in ARRANGERS else options


def fit_hundred(dataset: str) -> None:
    if (path := INPUTS / "hundred.pt").exists():
        return
    images = own_part(open_parts(dataset), "test").subset(slice(FITTED_IMAGES))
    torch.manual_seed(0)
    x, y, model = images.read(slice(None)), images.labels, untrained_hundred()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(FITTED_EPOCHS):
        for rows in torch.randperm(len(y)).split(100):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    INPUTS.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), path)


def as_bytes(images: ImageSet, count: int) -> np.ndarray:
    return (images.read(slice(count)) * 255).round().byte().permute(0, 2, 3, 1).numpy()


def write_npz(path: Path, images: ImageSet, count: int) -> None:
    rows = np.arange(count) % len(images)
    np.savez(path, x=as_bytes(images, count)[rows], y=images.labels.numpy()[rows])


def jpegs(images: ImageSet, count: int, size: tuple[int, int]) -> list[bytes]:
    files = []
    for pixels in as_bytes(images, count):
        Image.fromarray(pixels).resize(size).save(content := io.BytesIO(), "JPEG", quality=90)
        files.append(content.getvalue())
    return files


def write_folder(path: Path, images: ImageSet, count: int, size: tuple[int, int] = PHOTOGRAPH) -> None:
    """Class folders are named by class index. Repeated images are hard links."""
    files, labels = jpegs(images, count, size), images.labels.tolist()
    for row in range(count):
        first = row % len(files)
        file = path / f"{labels[first]}/{row}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        if row == first:
            file.write_bytes(files[row])
        else:
            file.hardlink_to(file.with_stem(str(first)))


def suite(options: dict[str, Any], count: int) -> dict[str, Any]:
    attack = options.get("attack", "sieve") + (f":steps={options['steps']}" if "steps" in options else "")
    gates = [{"accuracy": "clean", "floor": "10%"}, {"floor": "1%", "bound": "lower"}]
    given = {"models": options["model"], "data": options["dataset"], "threats": options["eps"], "attacks": attack}
    (path := Path(options["dataset"]).with_name("suite.yaml")).write_text(json.dumps(given | {"gates": gates}))
    return options | {"suite": str(path)}


def registry(options: dict[str, Any], count: int) -> dict[str, Any]:
    """Creates `count` registry entries."""
    card = robench.add_model("model", **options, allow_low_accuracy=True)
    first = store.card_path(card.name, card.dataset)
    for number in range(1, count):
        path = store.card_path(f"model-{number}", card.dataset)
        shutil.copytree(first.parent, path.parent, copy_function=lambda old, new: Path(new).symlink_to(old))
        path.unlink()
        path.write_text(first.read_text().replace("name: model\n", f"name: model-{number}\n"))
    return {}


def results(options: dict[str, Any], count: int) -> dict[str, Any]:
    """Stores `count` runs, five per model. In each, the attack succeeds on a random tenth of the images."""
    (row,) = robench.attack(**options, eps="1/255", attack="fgsm", store=False, allow_low_accuracy=True)
    random, correct = np.random.default_rng(0), unpack_bits(row.clean_bits, row.samples)
    for number in range(count):
        name, bits = f"model-{number // 5}", pack_bits(correct & (random.random(row.samples) < 0.9))
        changes = {"model": name, "model_checksum": name, "robust_bits": bits, "repeat": {"model": None}}
        store_run("attack", [row.model_copy(update=changes)])
    return {}


ARRANGERS = {
    "run": suite,
    "list_models": registry,
    "leaderboard": results,
    "add_model": lambda options, count: options | {"name": "timed", "replace": True},
}
