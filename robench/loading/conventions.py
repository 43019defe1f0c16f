"""The usual ways to preprocess images and to number classes, and the options that choose each."""

import shlex
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from robench.data.classes import RULES, mapped_classes

Preprocessing = dict[str, Any]
"""As `Classifier.preprocessing`."""
Normalisation = tuple[list[float] | None, list[float] | None]

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CIFAR10 = [0.4914, 0.4822, 0.4465], [0.247, 0.2435, 0.2616]
MNIST = [0.1307], [0.3081]
BYTES = [1 / 255]
SMALL = 64
"""Up to this side, CIFAR-10's constants are likelier than ImageNet's. Accuracy cannot tell the two apart."""
ALIKE = 0.25
"""Of two normalisations whose outputs differ by less than this share of their spread, only the first is tried."""


def other_arrangements(current: Preprocessing, channels: int, layouts: bool = True) -> Iterator[Preprocessing]:
    if channels == 3:
        yield current | {"channel_order": "bgr" if current["channel_order"] == "rgb" else "rgb"}
    if channels > 1 and layouts:
        yield current | {"layout": "nhwc" if current["layout"] == "nchw" else "nchw"}


def other_normalisations(current: Preprocessing, own: Preprocessing, pixels: Tensor) -> Iterator[Preprocessing]:
    """The likeliest first. `own` is what the model brings, and `pixels` are a few of its images."""
    spread, centre = torch.std_mean(pixels, (0, 2, 3), correction=0)
    spread = spread.clamp(min=0.01)
    # An affine map does to the images' mean and variance what it does to these two points.
    points = torch.stack([centre - spread, centre + spread])

    def distance(one: Normalisation, other: Normalisation) -> float:
        a, b = ((points - torch.tensor(mean or 0)) / torch.tensor(std or 1) for mean, std in (one, other))
        return float((a - b).square().mean().sqrt() / (a.diff(dim=0).mean() / 2))

    measured = [round(value, 3) for value in centre.tolist()], [round(value, 3) for value in spread.tolist()]
    published = (CIFAR10, IMAGENET, MNIST) if max(pixels.shape[2:]) <= SMALL else (IMAGENET, CIFAR10, MNIST)
    usual = [*(one for one in published if len(one[0]) in (1, len(centre))), measured]
    mean, std = current["mean"], current["std"]
    candidates: list[Normalisation] = [(own["mean"], own["std"]), (None, None)]
    if mean and std and min(mean) > 0 and max(std) <= 1:
        candidates.append((std, mean))
    elif bool(mean) != bool(std):
        halves = sorted(usual, key=lambda one: distance(one, (mean or one[0], std or one[1])))
        candidates += [(mean or halves[0][0], std or halves[0][1])]
    candidates += [*usual, ([0.5], [0.5]), (mean or usual[0][0], None), (None, std or usual[0][1])]
    candidates += [(None, BYTES), (mean or usual[0][0], BYTES)]
    tried = [(mean, std)]
    for candidate in candidates:
        if all(distance(candidate, other) > ALIKE for other in tried):
            tried.append(candidate)
            yield current | {"mean": candidate[0], "std": candidate[1]}


def preprocessing_options(wanted: Preprocessing, current: Preprocessing, own: Preprocessing) -> list[str]:
    """What to change on the command line, each as `with …` or `without …`."""
    options = []
    if (normalisation := (wanted["mean"], wanted["std"])) != (current["mean"], current["std"]):
        if normalisation == (own["mean"], own["std"]):
            options.append("without --mean and --std")
        else:
            options.append(f"with --mean {_numbers(wanted['mean'] or [0])} --std {_numbers(wanted['std'] or [1])}")
    changed = [key for key in ("channel_order", "layout") if wanted[key] != current[key]]
    return options + [f"with --{key.replace('_', '-')} {wanted[key]}" for key in changed]


def _numbers(values: list[float]) -> str:
    return "1/255" if values == BYTES else ",".join(f"{value:.6g}" for value in values)


def class_map_option(indices: dict[int, int], names: dict[int, str]) -> str:
    """`indices` has the model's class for each of the data's own labels, and `names` what the data calls them."""
    rules = RULES if any(label != index for label, index in indices.items()) else ()
    rule = next((rule for rule in rules if mapped_classes(names, rule, None) == indices), None)
    # A comma would end the pair, and names are matched without their punctuation.
    pairs = ",".join(f"{names[label].replace(',', '')}={index}" for label, index in sorted(indices.items()))
    return f"with --class-map {rule or shlex.quote(pairs)}"
