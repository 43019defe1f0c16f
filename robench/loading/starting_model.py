"""From the model that training starts from, and a data set, to the plan of the run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from robench import progress
from robench.data.images import ImageSet
from robench.data.sampling import spread_order
from robench.data.sources import divide, open_parts
from robench.data.transform import ImageTransform
from robench.errors import InputError
from robench.loading.cards import first_scores, input_fields, is_model_file, require_same_scores
from robench.loading.images import choose_images, dataset_of, transformed_for, unseen_parts
from robench.loading.model_check import ModelCheck, checking_model
from robench.loading.models import LoadedModel, Model, load_model
from robench.loading.new_classes import ClassMatch, match_to_model
from robench.loading.robustbench import entry_for, with_its_dataset
from robench.models.checksum import source_checksum
from robench.models.classifier import ExternalNetwork
from robench.models.head import replace_head
from robench.models.hubs import load_published
from robench.models.weights import Untrained
from robench.registry.card import IN_MEMORY, Card, DataOption
from robench.registry.weights import encode_weights
from robench.runtime.seeding import derive_seed, seeded
from robench.training import start as starting
from robench.training.plan import TRAINING_PARTS, TrainingPlan, plan_run, require_two_classes
from robench.training.recipe import Recipe

TRIAL_IMAGES = 4


@dataclass(frozen=True)
class OldModel:
    """The model as it was, for comparison."""

    name: str
    match: ClassMatch
    model: Model
    options: dict[str, Any]
    """With `model`, the arguments of `load_model_and_data` that put it on the run's held-out images."""
    data: dict[str, Any]
    """Those that find the whole data set."""


def plan_from_model(
    name: str, model: Model, given: dict[str, Any], recipe: Recipe, seed: int, device: torch.device
) -> tuple[TrainingPlan, OldModel]:
    """`given` comes from `checked_options`."""
    if entry := entry_for(model, given | {"norm": recipe.norm}):
        model, given = entry.spec, with_its_dataset(entry, given)
    with seeded(0):
        loaded = load_model(model, given, lambda: choose_images(given, ImageTransform())[0], device)
    if isinstance(loaded.classifier.network, ExternalNetwork):
        raise InputError(f"{loaded.name} is an ONNX model, which cannot be trained: start from its PyTorch original")
    return _plan(name, loaded, model, given, recipe, seed, device, pretrained=True)


def plan_from_hub(
    name: str, spec: str, given: dict[str, Any], recipe: Recipe, seed: int, device: torch.device
) -> TrainingPlan:
    """For a published architecture with fresh weights, and its own preprocessing."""
    parts = open_parts(dataset_of(given, None), given["data_root"], given.get("labels"))
    classes = max(divide(parts, recipe.split, part).class_count for part in TRAINING_PARTS)
    with seeded(derive_seed(seed, "weights")):
        classifier, transform = load_published(spec, Untrained(max(classes, 2), recipe.channels))
    if tuple(given.get("image_size", ())) not in ((), transform.size):
        transform = transform.plain()
    loaded = LoadedModel(spec, classifier, spec, transform)
    return _plan(name, loaded, spec, given, recipe, seed, device, pretrained=False)[0]


def _plan(
    name: str,
    loaded: LoadedModel,
    model: Model,
    given: dict[str, Any],
    recipe: Recipe,
    seed: int,
    device: torch.device,
    *,
    pretrained: bool,
) -> tuple[TrainingPlan, OldModel]:
    old, dataset = loaded.card, dataset_of(given, loaded.card)
    key = dataset if isinstance(dataset, str) else IN_MEMORY
    if old and key == old.dataset:
        given = {str(option): value for option, value in old.data_options.items() if option != "part"} | given
    parts, split, as_it_was = unseen_parts(given, recipe.split, old)
    sources = [divide(parts, split, part) for part in TRAINING_PARTS]
    require_two_classes(sources[0])
    if not loaded.transform.size and "image_size" not in given:
        given = given | {"image_size": list(loaded.classifier.size or sources[0].shape[1:])}
    train = transformed_for(sources[0], loaded.transform, given)

    count = max(part.class_count for part in sources)
    with seeded(0), checking_model(loaded.classifier, train, device) as check:
        train, outputs = _fit(check, train, count)
        match = ClassMatch({label: label for label in range(count)}, outputs, True, train.classes)
        if pretrained:
            match = match_to_model(check, train, outputs, given.get("class_map"))
    if recipe.channels not in (None, train.shape[0]):
        raise InputError(f"channels cannot be changed: {loaded.name} takes {train.shape[0]}")
    whole = [replace(part, transform=train.full_transform()) for part in sources]
    classes: list[str] | int = train.classes or count
    if match.keeps_head:
        whole, classes = [_relabelled(part, match) for part in whole], match.names or outputs
    start = _start(loaded, match, whole[0], count, seed, device, pretrained)

    remembered: tuple[DataOption, ...] = ("labels", "class_map") if match.keeps_head else ("labels",)
    card = Card(
        name=name,
        dataset=key,
        data_options={option: given[option] for option in remembered if option in given},
        classes=classes,
        **_origin_fields(loaded, given, pretrained),
        **input_fields(start.model.classifier, whole[0]),
    )
    recipe = recipe.model_copy(update={"split": split})
    plan = plan_run(card, recipe, parts, whole, seed, given.get("samples"), start.identity, start)
    weights = plan.stored(encode_weights(start.model.network.state_dict()))
    require_same_scores(plan.card, weights, loaded.name, start.model.classifier, plan.train, device)

    options = {option: value for option, value in given.items() if option != "samples"} | {"dataset": dataset}
    if plan.card.split != "official" and not as_it_was:  # `attack` would not divide the data set for this model
        options |= {"dataset": sources[-1], "labels": None}
    elif old and "part" in old.data_options:
        options["part"] = "test"
    data = {"dataset": dataset, "data_root": given["data_root"], "class_map": card.data_options.get("class_map")}
    return plan, OldModel(loaded.name, match, loaded.spec if old else model, options, data)


def _origin_fields(loaded: LoadedModel, given: dict[str, Any], pretrained: bool) -> dict[str, Any]:
    """The fields of a card that say what builds the network, and where its first weights came from."""
    if loaded.card:
        architecture, weights_format = loaded.card.architecture, loaded.card.weights_format
    else:
        spec = given.get("arch") or loaded.spec
        architecture, weights_format = spec or loaded.name, "safetensors" if spec and not is_model_file(spec) else "pt"
    base = (loaded.spec or architecture) + (f" ({Path(given['weights']).name})" if "weights" in given else "")
    return {"architecture": architecture, "weights_format": weights_format, "base": base if pretrained else None}


def _fit(check: ModelCheck, images: ImageSet, classes: int) -> tuple[ImageSet, int]:
    """As `check.fit`, but the scores may be fewer than the data's classes, so a wider output is no likelier."""
    with progress.shown(False):
        outputs = check.fit(images, classes)[1]
    check.model.output = None
    return check.fit(images, classes if outputs == classes else 1)


def _relabelled(images: ImageSet, match: ClassMatch) -> ImageSet:
    if unknown := set(images.labels.tolist()) - match.indices.keys():
        label = images.classes[min(unknown)] if images.classes else min(unknown)
        raise InputError(f"the class {label} of {images.name} has held-out images but no training images")
    labels = torch.tensor([match.indices[label] for label in images.labels.tolist()])
    return replace(images, labels=labels, classes=match.names)


def _start(
    loaded: LoadedModel,
    match: ClassMatch,
    train: ImageSet,
    count: int,
    seed: int,
    device: torch.device,
    pretrained: bool,
) -> starting.Start:
    """A copy of the model with a head for `count` classes, unless it keeps its own."""
    model = starting.trainable_copy(loaded.classifier, loaded.name, device)
    model.classifier.size = None  # the images have the size that the card will record
    sample = train.subset(spread_order(train.labels)[:TRIAL_IMAGES])
    x, y = sample.read(slice(None)).to(device), sample.labels.to(device)
    rows = [match.indices.get(label) for label in range(count)]
    identity = source_checksum(model.classifier, repr((loaded.code, match.indices)))
    with seeded(derive_seed(seed, "head")):
        head = starting.find_head(model, x)
        if not match.keeps_head:
            _replace_head(model, head, rows, loaded.name, sample, device)
        model.activation = starting.find_activation(model, x)
        if pretrained:  # fresh weights may begin with a head of zeros
            starting.require_gradients(model, loaded.name, x, y)
        needs_float32 = starting.needs_float32(model, x)
    return starting.Start(model, head, identity, pretrained, not match.complete, needs_float32)


def _replace_head(
    model: starting.Trainable,
    head: list[str],
    rows: list[int | None],
    name: str,
    images: ImageSet,
    device: torch.device,
) -> None:
    cannot = f"the head of {name} cannot be replaced with one for the {len(rows)} classes of {images.name}"
    if not head:
        raise InputError(f"{cannot}: its scores must come from a linear layer or a convolution with a row per class")
    if len(model.network.state_dict()[head[0]]) == 1:  # a single logit is the row of neither class
        rows = [None] * len(rows)
    replace_head(model.network, head, rows)
    model.classifier.single_probability = False
    try:
        width = first_scores(model.classifier, images, device).shape[1]
    except InputError as error:
        raise InputError(f"{cannot}: {error}") from error
    if width != len(rows):
        raise InputError(f"{cannot}: its code fixes the number of scores")
    known = len(rows) - rows.count(None)
    progress.say(f"Replacing the head of {name} with one for {len(rows)} classes, {known} of which it knows.")
