"""Adapts a recipe that was made for tens of thousands of updates to a small data set or a few epochs."""

from collections.abc import Callable
from typing import Any

from torch import nn

from robench.training.recipe import USUAL_LR, Recipe

MANY_UPDATES, MANY_IMAGES, MANY_EPOCHS = 5000, 5000, 20
ENOUGH_UPDATES = {"sgd": 300, "adam": 300, "muon": 50}
"""Muon needs fewer, and each of its updates costs more."""
SMALLEST_BATCH = 32
"""Below it, batch norm's statistics are too noisy."""


def _is_short(recipe: Recipe, images: int) -> bool:
    few_updates = _updates(recipe, images, recipe.batch_size) < MANY_UPDATES
    return few_updates and (images < MANY_IMAGES or recipe.epochs < MANY_EPOCHS)


def adaptations(recipe: Recipe, images: int, build: Callable[[], nn.Module]) -> dict[str, Any]:
    """The settings that change for a run on so many training images, of those that `recipe.adapt` leaves open."""
    if not _is_short(recipe, images):
        return {}
    # The rates of SGD are made for batch norm. Without it they leave a network near chance.
    to_adam = recipe.optimizer == "sgd" and "optimizer" in recipe.adapt and not _has_batch_norm(build())
    optimizer = "adam" if to_adam else recipe.optimizer
    suitable = {
        "batch_size": _batch_size(recipe, images),
        "optimizer": optimizer,
        "clip_norm": 1.0 if optimizer == "sgd" else recipe.clip_norm,  # Adam and Muon bound their own steps
        "schedule": "linear" if recipe.schedule in ("step", "constant") else recipe.schedule,
        # Large steps, an attack or a penalty push an untrained network to a constant output, which is slow to leave.
        "warmup": max(recipe.warmup, 0.2),
        "eps_warmup": recipe.eps_warmup if recipe.method == "standard" else max(recipe.eps_warmup, 0.3),
        "awp_start": max(recipe.awp_start, 0.5) if recipe.awp else recipe.awp_start,
        "fsr_warmup": float(recipe.epochs) if recipe.fsr else recipe.fsr_warmup,
        # Small shifts are enough against overfitting, and larger ones slow learning down.
        "shift": min(recipe.shift, 1 / 16),
    }
    changes: dict[str, Any] = {key: suitable[key] for key in recipe.adapt if suitable[key] != getattr(recipe, key)}
    return changes | {"lr": USUAL_LR["adam"]} if to_adam else changes


def _has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in network.modules())


def _batch_size(recipe: Recipe, images: int) -> int:
    size = recipe.batch_size
    while size > SMALLEST_BATCH and _updates(recipe, images, size) < ENOUGH_UPDATES[recipe.optimizer]:
        size = max(size // 2, SMALLEST_BATCH)
    return size


def _updates(recipe: Recipe, images: int, batch_size: int) -> int:
    replays = recipe.replays if recipe.method == "free" else 1
    return max(images // batch_size, 1) * recipe.epochs * replays
