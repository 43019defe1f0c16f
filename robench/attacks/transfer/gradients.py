"""Gradients that transfer better than a model's own. Each is a GradFn made out of others."""

from collections.abc import Callable, Sequence
from random import Random

import torch
from torch import Tensor
from torch.nn import functional

from robench.attacks.descent import GradFn
from robench.attacks.threats import TINY, length, per_image
from robench.attacks.transfer.transformations import Transformation
from robench.runtime.batching import Batcher
from robench.runtime.seeding import derive_seed

DIVERSE_SHARE = 0.5
SMALLEST_SCALE = 0.9
SIDE_PER_BLUR_RADIUS = 32
"""Gives the usual 15×15 kernel on 224 pixels, and 3×3 on 32."""


def summed(grad_fns: Sequence[GradFn]) -> GradFn:
    """Each gradient is scaled to the same length, so no member of an ensemble drowns the others."""

    def grad_fn(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.zeros_like(x)
        for member in grad_fns:
            scores, gradient = member(x, rows)
            gradient = gradient.nan_to_num(0, 0, 0)
            total.addcdiv_(gradient, per_image(length(gradient, 1).clamp_min(TINY)))
        return scores, total

    return grad_fn if len(grad_fns) > 1 else grad_fns[0]


def diversified(grad_fn: GradFn, steps: int, x_clean: Tensor) -> GradFn:
    """All random numbers are drawn beforehand, so that the result does not depend on the batch size."""
    chance, scale, *shift = torch.rand(4, steps, len(x_clean), device=x_clean.device)
    zoom = torch.where(chance < DIVERSE_SHARE, 1 / (1 - scale * (1 - SMALLEST_SCALE)), 1)
    across, down = ((2 * share - 1) * (zoom - 1) for share in shift)
    maps = torch.stack([zoom, 0 * zoom, across, 0 * zoom, zoom, down], 2).unflatten(2, (2, 3))
    taken = torch.zeros(len(x_clean), dtype=torch.int64, device=x_clean.device)

    def diverse(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        grid = functional.affine_grid(maps[taken[rows], rows], list(x.shape), align_corners=False)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            moved = functional.grid_sample(x, grid, align_corners=False).clamp(0, 1)
        scores, gradient = grad_fn(moved.detach(), rows)
        (gradient,) = torch.autograd.grad(moved, x, gradient.nan_to_num(0, 0, 0))
        taken[rows] += 1
        return scores, gradient

    return diverse


def blurred(grad_fn: GradFn, x_clean: Tensor) -> GradFn:
    channels, radius = x_clean.shape[1], max(1, round(min(x_clean.shape[2:]) / SIDE_PER_BLUR_RADIUS))
    bell = torch.exp(-1.5 * torch.linspace(-1, 1, 2 * radius + 1, device=x_clean.device) ** 2)
    row = (bell / bell.sum()).expand(channels, 1, 1, -1)

    def blur(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        scores, gradient = grad_fn(x, rows)
        gradient = functional.conv2d(gradient.nan_to_num(0, 0, 0), row, padding="same", groups=channels)
        return scores, functional.conv2d(gradient, row.mT, padding="same", groups=channels)

    return blur


def averaged(
    grad_fn: GradFn, transforms: Sequence[Transformation], eps: float, batcher: Batcher, step: Callable[[], int]
) -> GradFn:
    """The mean gradient through a random copy of each image by each of `transforms`, with the first copy's scores.

    A copy's random numbers follow from the step and its number, so the result does not depend on the batch size.
    """
    seed = int(torch.randint(2**62, ()))

    def transformed(x: Tensor, number: int) -> Tensor:
        return transforms[number](x, Random(derive_seed(seed, step(), number)), eps)

    def mean(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        count, total, first_scores = len(x), torch.zeros_like(x), []

        def add_copies(part: slice) -> None:
            numbers = range(part.start // count, (part.stop - 1) // count + 1)
            spans = [slice(max(part.start - number * count, 0), part.stop - number * count) for number in numbers]
            originals = [x[span].detach().requires_grad_() for span in spans]
            with torch.enable_grad():
                copies = torch.cat([*map(transformed, originals, numbers)])
            scores, gradient = grad_fn(copies.detach().clamp(0, 1), torch.cat([rows[span] for span in spans]))
            gradients = torch.autograd.grad(copies, originals, gradient.nan_to_num(0, 0, 0))
            for span, one in zip(spans, gradients, strict=True):
                total[span] += one
            if part.start < count:
                first_scores.append(scores)

        # All copies of all images are in one queue, so batches are full however few the images, and never larger.
        batcher.run(len(transforms) * count, add_copies)
        return torch.cat(first_scores)[:count], total.div_(len(transforms))

    return mean
