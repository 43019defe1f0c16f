"""Gradient-free random search over square patches or single pixels, after the Square attack and Sparse-RS."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from robench.attacks.state import CandidateBatch
from robench.attacks.threats import TINY, Ball, Linf, Sparse, per_image

WAVE_NORM = 0.6
"""The L2 norm of a sine-wave patch that covers the whole image, in units of ε."""
NEARBY_SHARE, NEARBY_PIXELS = 0.7, 2
"""In a sparse ball, this share of the queries tries only pixels this close to a changed one."""
BATCH_WANTED = 96
MAX_PATCHES_AT_ONCE = 4
"""When few images remain, each tries several patches at a time: a tiny batch costs nearly as much as a larger one."""


@dataclass(frozen=True)
class SearchRound:
    """A round of random search, with one candidate per image."""

    queries: int
    cutoff: float
    patch_sides: tuple[float, float]
    """At the first and the last query, as shares of the image's side, or in a sparse ball of the changed pixels."""
    from_stripes: bool = False
    """Otherwise it goes on from the image's best point."""


@torch.no_grad()
def search(batch: CandidateBatch, round_: SearchRound) -> None:
    state, threat, rows = batch.state, batch.state.threat, batch.candidates
    widest, narrowest = round_.patch_sides
    if round_.from_stripes and isinstance(threat, Sparse):
        start = threat.sample(batch.x_clean)
    elif round_.from_stripes:  # as Square does, since convolutional networks are sensitive to vertical stripes
        signs = torch.randn_like(batch.x_clean[:, :, :1]).sign_().expand_as(batch.x_clean)
        start = threat.step(batch.x_clean, signs, 1, batch.x_clean)
    else:
        start = state.best[batch.images]
    score = state.model.scorer(threat, precise=state.precise)
    batch.see(rows, start, score(start))
    queried = 0
    while queried < round_.queries and len(rows := batch.unfinished(rows)):
        tries = min(max(BATCH_WANTED // len(rows), 1), MAX_PATCHES_AT_ONCE)
        side = widest * (narrowest / widest) ** math.log(1 + queried / 10, 1 + round_.queries / 10)
        repeated = rows.repeat_interleave(tries)
        x = _patched(threat, batch.points.index_select(0, repeated), batch.x_clean.index_select(0, repeated), side)
        values, choice = batch.values_at(repeated, score(x)).view(-1, tries).min(1)
        chosen = x if tries == 1 else x.index_select(0, choice + tries * batch.candidates[: len(rows)])
        batch.keep_better(rows, chosen, values)
        queried += tries
    batch.unfinished(rows)
    batch.finish()


def _patched(threat: Ball, x: Tensor, x_clean: Tensor, side: float) -> Tensor:
    if isinstance(threat, Sparse):
        return _swapped(threat, x, x_clean, side)
    count, channels, height, width = x.shape
    (down, row), (across, column) = _window(x, height, side), _window(x, width, side)
    signs = torch.randn(count, channels, device=x.device).sign_()
    if isinstance(threat, Linf):
        # One channel always flips its current sign, so that no query is spent on an unchanged image.
        pixel = (torch.arange(count, device=x.device), torch.randint_like(row, channels), row, column)
        signs[pixel[:2]] = torch.where((x[pixel] > x_clean[pixel]) | (x[pixel] == 1), -1.0, 1.0)
        return threat.project(x.add_(_outer(signs, down, across), alpha=2 * threat.eps), x_clean)
    # Other norms share their budget between pixels, so a patch is a sine wave added to the perturbation.
    patch = _outer(signs, _waves(down), _waves(across))
    strength = WAVE_NORM * math.sqrt(side) * threat.eps / threat.distance(patch + x_clean, x_clean).clamp_min(TINY)
    return threat.project(x.addcmul_(patch, per_image(strength)), x_clean)


def _swapped(threat: Sparse, x: Tensor, x_clean: Tensor, share: float) -> Tensor:
    """Restores about `share` of the changed pixels, at least one, and spends what that frees on random others."""
    changed = (x != x_clean).any(1, keepdim=True).float()
    lots = torch.rand_like(changed).mul_(changed)
    restored = lots >= lots.amax((2, 3), keepdim=True).clamp_max(1 - share)
    x = torch.where(restored, x_clean, x)
    nearby = functional.max_pool2d(changed, 2 * NEARBY_PIXELS + 1, 1, NEARBY_PIXELS)
    anywhere = torch.rand(len(x), device=x.device) > NEARBY_SHARE
    free = nearby.add_(per_image(anywhere)).clamp_max_(1).sub_(changed * ~restored)
    return threat.vertex(torch.randn_like(x).mul_(free), x, (threat.eps - threat.distance(x, x_clean)).clamp_min(0))


def _outer(channels: Tensor, down: Tensor, across: Tensor) -> Tensor:
    return (channels[:, :, None] * down[:, None])[..., None] * across[:, None, None]


def _waves(window: Tensor) -> Tensor:
    """One to three half-waves across each window."""
    half_waves = torch.randint_like(window[:, :1], 1, 4)
    return window * torch.sin(torch.pi * half_waves * (window.cumsum(1) - 0.5) / window.sum(1, keepdim=True))


def _window(x: Tensor, extent: int, side: float) -> tuple[Tensor, Tensor]:
    """For each image, a random run of ones along one axis, and its middle."""
    run = max(round(side * extent), 1)
    first = torch.randint(extent - run + 1, (len(x), 1), device=x.device)
    offset = torch.arange(extent, device=x.device) - first
    return ((offset >= 0) & (offset < run)).to(x.dtype), first[:, 0] + run // 2
