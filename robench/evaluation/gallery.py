"""A few examples from every chunk, so that a report can show some without keeping all or attacking again."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from robench.data.sampling import GOLDEN_RATIO
from robench.execution.chunk import Columns, Gallery
from robench.results.per_image import Example

SHOWN, CANDIDATES = 6, 24
LONGEST_SIDE = 224


def share_of_each(chunks: int) -> int:
    return math.ceil(CANDIDATES / chunks)


def _spread(rows: list[int], count: int) -> list[int]:
    """From all over a data set that may be sorted by class, and the same in whatever order chunks finish."""
    return sorted(rows, key=lambda row: row * GOLDEN_RATIO % 1)[:count]


def amplified(x: Tensor, x_clean: Tensor) -> Tensor:
    """The perturbation around grey, with its largest change at black or white."""
    change = x - x_clean
    return 0.5 + change / (2 * change.abs().amax((-3, -2, -1), keepdim=True).clamp_min(1e-12))


def pick(rows: Tensor, x: Tensor, x_clean: Tensor, broken: Tensor, count: int) -> Gallery:
    """`x` holds the examples of `rows`, of which some are `broken`."""
    places = {row: at for at, (row, fell) in enumerate(zip(rows.tolist(), broken.tolist(), strict=True)) if fell}
    return {row: _pictures(x[places[row]], x_clean[places[row]]) for row in _spread(list(places), count)}


def _pictures(x: Tensor, x_clean: Tensor) -> Tensor:
    pictures = torch.stack([x_clean, amplified(x, x_clean), x]).cpu()
    if len(x) != 3:
        pictures = pictures.mean(1, keepdim=True)
    if (scale := LONGEST_SIDE / max(x.shape[1:])) < 1:
        # Not averaged, which would turn the perturbation grey.
        pictures = functional.interpolate(pictures, [math.ceil(side * scale) for side in x.shape[1:]])
    return (pictures * 255).round().byte()


def updated(gallery: Gallery, replaced: Tensor, new: Gallery, count: int = CANDIDATES) -> Gallery:
    """After the results of the rows `replaced` have given way to those that `new` is a sample of."""
    rows = set(replaced.tolist())
    both = {row: one for row, one in gallery.items() if row not in rows} | {row: new[row] for row in rows & new.keys()}
    return {row: both[row] for row in _spread(list(both), count)}


def examples(gallery: Gallery, labels: Tensor, attacked: Columns) -> list[Example]:
    """Of as many classes as there can be."""
    rows = list(gallery)
    classes = labels[rows].tolist()
    places = sorted(range(len(rows)), key=lambda at: classes[:at].count(classes[at]))[:SHOWN]
    shown = []
    for row in (rows[at] for at in places):
        clean, perturbation, adversarial = gallery[row].permute(0, 2, 3, 1).numpy()
        distance = float(attacked["pixel_distance"][row])
        shown.append(Example(row, clean, perturbation, adversarial, 0.5 / distance if distance else 1))
    return shown
