"""Resolves the settings that a recipe leaves open, for one architecture, data set and length of run."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robench import progress
from robench.data.images import ImageSet
from robench.data.sampling import spread_order
from robench.data.sources import Data, dataset_key, divide, open_parts
from robench.errors import InputError
from robench.files import PathLike
from robench.models.architectures import build_architecture, check_architecture, is_backbone, takes_raw_pixels
from robench.models.architectures.network import batch_norms
from robench.models.dct import BLOCK, require_whole_blocks
from robench.models.factories import absolute_spec
from robench.registry.card import IN_MEMORY, Card
from robench.registry.weights import clean_accuracy, restore
from robench.runtime.seeding import seeded
from robench.training.recipe import USUAL_LR, Recipe

PAPER_SIZES = {"cifar10": 96, "imagenette": 256, "flowers102": 320}
"""What the SF-CNN paper resizes each data set to for its backbones."""
DIGITS_SIZE = 32
PHOTOGRAPHS = ("cifar10", "cifar100", "imagenette", "flowers102")
"""Sets in which a mirrored image is known to keep its class."""
VALUES_FOR_STATISTICS = 2**23

MANY_UPDATES, MANY_IMAGES, MANY_EPOCHS = 5000, 5000, 20
"""Recipes are made for tens of thousands of updates. Below these, a run is short."""
ENOUGH_UPDATES = {"sgd": 300, "adam": 300, "muon": 50}
"""Muon needs fewer, and each of its updates costs more."""
SMALLEST_BATCH = 32
"""Below it, batch norm's statistics are too noisy."""


@dataclass(frozen=True)
class TrainingPlan:
    card: Card
    """Complete except for the epoch, the accuracy and the checksum."""
    recipe: Recipe
    seed: int
    train: ImageSet
    validation: ImageSet
    test: ImageSet

    def measured_card(self, weights: bytes, epoch: int, device: torch.device) -> Card:
        """The card of these weights, with their accuracy as they are stored."""
        accuracy = clean_accuracy(restore(self.card, weights), self.test, device)
        return self.card.model_copy(update={"epoch": epoch, "clean_accuracy": accuracy, "samples": len(self.test)})


def recipe_of(card: Card) -> dict[str, Any]:
    """The settings that build a card's model."""
    if card.recipe is None:
        raise InputError(f"robench did not train {card.name}, so its card has no recipe")
    return {"image_size": card.size, "channels": card.channels, "split": card.split} | card.recipe


def make_plan(
    name: str,
    architecture: str,
    dataset: Data,
    recipe: Recipe,
    *,
    seed: int = 0,
    samples: int | None = None,
    data_root: PathLike | None = None,
    labels: PathLike | None = None,
) -> TrainingPlan:
    own_code, architecture = check_architecture(architecture), absolute_spec(architecture)
    key = dataset_key(dataset, data_root) or IN_MEMORY
    parts = open_parts(dataset, data_root, labels)
    whole = [divide(parts, recipe.split, part) for part in ("train", "validation", "test")]
    size = recipe.image_size or _default_size(architecture, key, whole[0])
    channels = recipe.channels or (3 if key == "digits" else whole[0].transformed(size).shape[0])
    train, validation, test = (_at_most(samples, part).transformed(size, channels) for part in whole)
    if takes_raw_pixels(architecture):
        require_whole_blocks(*train.shape[1:])
    if len(train.labels.unique()) < 2:
        raise InputError(f"training needs images of two classes or more, and those of {train.name} have one")
    classes = train.classes or max(part.class_count for part in whole)
    recipe = _adapted(recipe, architecture, train, classes if isinstance(classes, int) else len(classes))
    recipe = recipe.model_copy(update={"flip": key in PHOTOGRAPHS}) if recipe.flip is None else recipe
    if min(train.shape[1:]) <= (16 if is_backbone(architecture) else 4):
        # A strided convolution would meet a map of one pixel, where oneDNN's bfloat16 weight gradient is garbage.
        recipe = recipe.model_copy(update={"precision": "float32"})
    mean, std = (None, None) if takes_raw_pixels(architecture) else _statistics(train)
    identity = (architecture + own_code, recipe.model_dump(), seed, train.fingerprint, validation.fingerprint)
    card = Card(
        name=name,
        architecture=architecture,
        dataset=key,
        split="80/10/10" if "all" in parts else recipe.split,
        held_out=whole[2].transformed(size, channels).fingerprint if "all" in parts else None,
        data_options={"labels": str(Path(labels).expanduser().resolve())} if labels else {},
        size=train.shape[1:],
        channels=channels,
        mean=mean,
        std=std,
        classes=classes,
        recipe=recipe.model_dump(exclude={"adapt"}, exclude_none=True),
        seed=seed,
        run=hashlib.sha256(repr(identity).encode()).hexdigest()[:16],
    )
    return TrainingPlan(card, recipe, seed, train, _at_most(recipe.validation_samples, validation), test)


def _default_size(architecture: str, dataset: str, images: ImageSet) -> int | tuple[int, ...]:
    """The images' own shape is read only if needed, since photographs of many sizes have none."""
    if dataset == "digits":
        return DIGITS_SIZE
    if is_backbone(architecture) and dataset in PAPER_SIZES:
        return PAPER_SIZES[dataset]
    multiple = BLOCK if takes_raw_pixels(architecture) else 1
    return tuple(-(-side // multiple) * multiple for side in images.shape[1:])


def _adapted(recipe: Recipe, architecture: str, train: ImageSet, classes: int) -> Recipe:
    """The recipe as it is run, and as the card records it, so that training from the card repeats the run."""

    def build() -> nn.Module:
        with seeded(0):
            return build_architecture(architecture, classes=classes, channels=train.shape[0], size=train.shape[1:])

    if changes := adaptations(recipe, len(train), build):
        settings = ", ".join(f"{key}={value}" for key, value in changes.items())
        progress.say(f"Adapted to a short run: {settings}.")
    return recipe.model_copy(update=changes | {"adapt": []})


def _at_most(count: int | None, images: ImageSet) -> ImageSet:
    return images if count is None or count >= len(images) else images.subset(spread_order(images.labels)[:count])


def _statistics(images: ImageSet) -> tuple[list[float], list[float]]:
    """The mean and standard deviation of each channel, over a sample."""
    sample = _at_most(max(1, VALUES_FOR_STATISTICS // torch.Size(images.shape).numel()), images).read(slice(None))
    std, mean = torch.std_mean(sample, (0, 2, 3))
    return [round(value, 3) for value in mean.tolist()], [round(max(value, 0.01), 3) for value in std.tolist()]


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
