"""Adapts a built-in recipe to a short run, and to a pretrained network."""

from collections.abc import Callable
from typing import Any

from torch import nn

from robench.models.architectures.network import batch_norms
from robench.training.recipe import USUAL_LR, Recipe

MANY_UPDATES, MANY_IMAGES, MANY_EPOCHS = 5000, 5000, 20
"""Recipes are made for tens of thousands of updates. Below these, a run is short."""
ENOUGH_UPDATES = {"sgd": 300, "adam": 300, "muon": 50}
"""Muon needs fewer, and each of its updates costs more."""
SMALLEST_BATCH = 32
"""Below it, batch norm's statistics are too noisy."""
RELATIVE_LR = 0.005
"""Adam's steps have the size of its rate, whatever the weights', which differ tenfold between published networks."""


def for_pretrained(recipe: Recipe, weight_scale: float) -> dict[str, Any]:
    """The settings that change when the network is already trained. A rate for fresh weights would undo that."""
    suitable = {"optimizer": "adam", "warmup": max(recipe.warmup, 0.1)}
    changes: dict[str, Any] = {
        key: value for key, value in suitable.items() if key in recipe.adapt and value != getattr(recipe, key)
    }
    if "optimizer" in recipe.adapt:
        changes["lr"] = float(f"{RELATIVE_LR * weight_scale:.1e}") or USUAL_LR["adam"]
    return changes | {"init": "default"} if recipe.init != "default" else changes


def adaptations(recipe: Recipe, images: int, build: Callable[[], nn.Module]) -> dict[str, Any]:
    """The settings that change for a run on so many training images, of those that `recipe.adapt` leaves open."""
    many_updates = _updates(recipe, images, recipe.batch_size) >= MANY_UPDATES
    if many_updates or (images >= MANY_IMAGES and recipe.epochs >= MANY_EPOCHS):
        return {}
    # The rates of SGD are made for batch norm. Without it they leave a network near chance.
    to_adam = recipe.optimizer == "sgd" and "optimizer" in recipe.adapt and not batch_norms(build())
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


def _batch_size(recipe: Recipe, images: int) -> int:
    size = recipe.batch_size
    while size > SMALLEST_BATCH and _updates(recipe, images, size) < ENOUGH_UPDATES[recipe.optimizer]:
        size = max(size // 2, SMALLEST_BATCH)
    return size


def _updates(recipe: Recipe, images: int, batch_size: int) -> int:
    replays = recipe.replays if recipe.method == "free" else 1
    return max(images // batch_size, 1) * recipe.epochs * replays
