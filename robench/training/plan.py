"""Resolves the settings that a recipe leaves open, for one architecture, data set and length of run."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robench import progress
from robench.data.images import ImageSet, Parts
from robench.data.sampling import spread_order
from robench.data.sources import Data, dataset_key, divide, open_parts
from robench.errors import InputError, blaming
from robench.files import PathLike
from robench.models.architectures import check_architecture, is_backbone, takes_raw_pixels
from robench.models.dct import BLOCK, require_whole_blocks
from robench.models.exported import encode_model_file
from robench.models.factories import absolute_spec
from robench.registry.card import IN_MEMORY, Card
from robench.registry.weights import clean_accuracy, fresh_network, restore
from robench.runtime.seeding import seeded
from robench.training.adapt import adaptations, for_pretrained
from robench.training.recipe import Recipe
from robench.training.start import Start

PAPER_SIZES = {"cifar10": 96, "imagenette": 256, "flowers102": 320}
"""What the SF-CNN paper resizes each data set to for its backbones."""
DIGITS_SIZE = 32
PHOTOGRAPHS = ("cifar10", "cifar100", "imagenette", "flowers102")
"""Sets in which a mirrored image is known to keep its class."""
VALUES_FOR_STATISTICS = 2**23
TRAINING_PARTS = ("train", "validation", "test")


@dataclass(frozen=True)
class TrainingPlan:
    card: Card
    """Complete except for the epoch, the accuracy and the checksum."""
    recipe: Recipe
    seed: int
    train: ImageSet
    validation: ImageSet
    test: ImageSet
    start: Start | None = None
    """The model to begin with, unless it is a built-in architecture or the user's own with fresh weights."""

    def measured_card(self, weights: bytes, epoch: int, device: torch.device) -> Card:
        """The card of these weights, with their accuracy as they are stored."""
        classifier = self.start.with_weights(weights) if self.start else restore(self.card, weights)
        with seeded(0):
            accuracy = clean_accuracy(classifier, self.test, device)
        return self.card.model_copy(update={"epoch": epoch, "clean_accuracy": accuracy, "samples": len(self.test)})

    def stored(self, weights: bytes) -> bytes:
        """The file to register. A model that no code builds again is stored whole."""
        if not self.start or self.card.weights_format == "safetensors":
            return weights
        classifier = self.start.with_weights(weights)
        x = classifier.prepare(self.train.read([0]).to(next(classifier.parameters()).device))
        with blaming(f"{self.card.base} cannot be stored with torch.export: give it as file.py:factory"):
            return encode_model_file(classifier.network, x)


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
    whole = [divide(parts, recipe.split, part) for part in TRAINING_PARTS]
    size = recipe.image_size or _default_size(architecture, key, whole[0])
    channels = recipe.channels or (3 if key == "digits" else whole[0].transformed(size).shape[0])
    whole = [part.transformed(size, channels) for part in whole]
    train = _at_most(samples, whole[0])
    if takes_raw_pixels(architecture):
        require_whole_blocks(*train.shape[1:])
    require_two_classes(train)
    if min(train.shape[1:]) <= (16 if is_backbone(architecture) else 4):
        # A strided convolution would meet a map of one pixel, where oneDNN's bfloat16 weight gradient is garbage.
        recipe = recipe.model_copy(update={"precision": "float32"})
    mean, std = (None, None) if takes_raw_pixels(architecture) else _statistics(train)
    card = Card(
        name=name,
        architecture=architecture,
        dataset=key,
        data_options={"labels": str(Path(labels).expanduser().resolve())} if labels else {},
        size=train.shape[1:],
        channels=channels,
        mean=mean,
        std=std,
        classes=train.classes or max(part.class_count for part in whole),
    )
    return plan_run(card, recipe, parts, whole, seed, samples, own_code)


def plan_run(
    card: Card,
    recipe: Recipe,
    parts: Parts,
    whole: Sequence[ImageSet],
    seed: int,
    samples: int | None,
    model_identity: str,
    start: Start | None = None,
) -> TrainingPlan:
    """Completes the card of a model. `whole` are the `TRAINING_PARTS` of `parts`, as the model takes them."""
    train, validation, test = (_at_most(samples, part) for part in whole)
    require_two_classes(train)
    if start and recipe.fsr and not start.head:
        raise InputError("FSR needs the features before the head, and this model does not end in a linear layer")
    recipe = _adapted(recipe, card, len(train), start)
    recipe = recipe.model_copy(update={"flip": card.dataset in PHOTOGRAPHS}) if recipe.flip is None else recipe
    identity = (
        card.architecture + model_identity,
        recipe.model_dump(),
        seed,
        train.fingerprint,
        validation.fingerprint,
    )
    run: dict[str, Any] = {
        "split": recipe.split,
        "recipe": recipe.model_dump(exclude={"adapt"}, exclude_none=True),
        "seed": seed,
        "run": hashlib.sha256(repr(identity).encode()).hexdigest()[:16],
    }
    if "all" in parts:
        held_out = divide(parts, recipe.split, "test").transformed(card.size, card.channels)
        run |= {"split": "80/10/10", "held_out": held_out.fingerprint}
    validation = _at_most(recipe.validation_samples, validation)
    return TrainingPlan(card.model_copy(update=run), recipe, seed, train, validation, test, start)


def require_two_classes(train: ImageSet) -> None:
    if len(train.labels.unique()) < 2:
        raise InputError(f"training needs images of two classes or more, and those of {train.name} have one")


def _default_size(architecture: str, dataset: str, images: ImageSet) -> int | tuple[int, ...]:
    """The images' own shape is read only if needed, since photographs of many sizes have none."""
    if dataset == "digits":
        return DIGITS_SIZE
    if is_backbone(architecture) and dataset in PAPER_SIZES:
        return PAPER_SIZES[dataset]
    multiple = BLOCK if takes_raw_pixels(architecture) else 1
    return tuple(-(-side // multiple) * multiple for side in images.shape[1:])


def _adapted(recipe: Recipe, card: Card, images: int, start: Start | None) -> Recipe:
    """The recipe as it is run, and as the card records it, so that training from the card repeats the run."""

    def build() -> nn.Module:
        with seeded(0):
            return start.model if start else fresh_network(card)

    def changed(changes: dict[str, Any], reason: str) -> Recipe:
        if changes:
            progress.say(f"Adapted to {reason}: {', '.join(f'{key}={value}' for key, value in changes.items())}.")
        return recipe.model_copy(update=changes)

    if start and start.pretrained:
        recipe = changed(for_pretrained(recipe, start.weight_scale), "a pretrained network")
    if start and start.needs_float32:
        recipe = recipe.model_copy(update={"precision": "float32"})
    return changed(adaptations(recipe, images, build), "a short run").model_copy(update={"adapt": []})


def _at_most(count: int | None, images: ImageSet) -> ImageSet:
    return images if count is None or count >= len(images) else images.subset(spread_order(images.labels)[:count])


def _statistics(images: ImageSet) -> tuple[list[float], list[float]]:
    """The mean and standard deviation of each channel, over a sample."""
    sample = _at_most(max(1, VALUES_FOR_STATISTICS // torch.Size(images.shape).numel()), images).read(slice(None))
    std, mean = torch.std_mean(sample, (0, 2, 3))
    return [round(value, 3) for value in mean.tolist()], [round(max(value, 0.01), 3) for value in std.tolist()]
