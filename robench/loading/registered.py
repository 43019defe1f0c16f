"""From a registered name to a model that is ready to use."""

from pathlib import Path

import torch
from safetensors.torch import load
from torch import nn

from robench import progress
from robench.data.corruptions.official import corrupted_folder
from robench.data.images import Parts
from robench.data.named import DEFAULT, READERS
from robench.data.sources import Data, dataset_key, open_parts, own_part
from robench.data.transform import ImageTransform
from robench.errors import InputError
from robench.files import PathLike
from robench.models.architectures import Task, is_architecture
from robench.models.classifier import Classifier, access_of
from robench.models.exported import load_model_file
from robench.models.factories import build_from_factory
from robench.models.hubs import HUBS, load_published
from robench.models.onnx_network import load_onnx
from robench.models.weights import Checkpoint
from robench.registry import Card, store
from robench.registry.store import Entry
from robench.registry.weights import as_classifier, clean_accuracy, restore, with_weights
from robench.runtime.device import pick_device
from robench.runtime.seeding import seeded
from robench.runtime.working_copy import duplicate

IMAGES_TO_TRY = 64


def load_registered(
    name: str, dataset: Data = None, *, data_root: PathLike | None = None, device: str | torch.device | None = None
) -> tuple[Card, Classifier, ImageTransform]:
    """The card, its classifier and the input that it takes. A quick zoo entry is trained at first use, and kept."""
    entry, where = choose_entry(name, dataset, data_root=data_root), pick_device(device)
    return _loaded(entry if entry.weights else _built(entry.card, data_root, where), where)


def _loaded(entry: Entry, device: torch.device) -> tuple[Card, Classifier, ImageTransform]:
    entry, weights = store.read_weights(entry)
    assert entry.weights
    return entry.card, *model_of(entry.card, weights, entry.weights, device)


def model_of(card: Card, weights: bytes, file: Path, device: torch.device) -> tuple[Classifier, ImageTransform]:
    """`weights` are the contents of `file`."""
    transform = ImageTransform(card.size, card.channels, card.crop, card.interpolation)
    if card.weights_format == "onnx":
        return as_classifier(load_onnx(file, card.layout)[0].network, card).eval(), transform
    if card.weights_format == "pt":
        return as_classifier(load_model_file(file, device, card.layout)[0], card).eval(), transform
    if is_architecture(card.architecture):
        return restore(card, weights), transform
    with seeded(0):
        if card.architecture.partition(":")[0] in HUBS:
            published, its_transform = load_published(card.architecture, Checkpoint(file, any_head=True))
            return as_classifier(published.network, card).eval(), its_transform if card.hub_transform else transform
        network = build_from_factory(card.architecture, Task(card.class_count, card.channels, card.size))[0]
    access = access_of(network)
    network = duplicate(_as_stored(network, weights))
    return as_classifier(with_weights(network, card, weights), card).preprocessing_with(access=access).eval(), transform


def _as_stored(network: nn.Module, weights: bytes) -> nn.Module:
    """Without the wrappers that were dropped when it was loaded, such as DataParallel's and torch.compile's."""
    if isinstance(network, Classifier):
        return network.network
    name, inner = next(network.named_children(), ("", network))
    if name in ("module", "_orig_mod") and network.state_dict().keys() != load(weights).keys():
        return _as_stored(inner, weights)
    return network


def choose_entry(name: str, dataset: Data = None, *, data_root: PathLike | None = None) -> Entry:
    """The entry that a user means by `name`, or by `name@dataset`, when they have `dataset` at hand."""
    name, pinned, own_dataset = name.partition("@")
    entries = store.entries_named(name)
    if pinned:
        dataset = own_dataset
    known = dataset is None or (isinstance(dataset, str) and any(entry.card.dataset == dataset for entry in entries))
    key = dataset if known else dataset_key(dataset, data_root)
    if exact := [entry for entry in entries if entry.card.dataset == key]:
        return exact[0]
    own = [entry for entry in entries if entry.location == "user"]
    if pinned or (key in READERS and len(own) != 1):
        raise store.no_entry(name, key, entries)
    candidates = own or [entry for entry in entries if entry.usable] or entries
    if len(candidates) > 1 and dataset is None:
        candidates = [entry for entry in candidates if entry.card.dataset == DEFAULT] or candidates
    elif len(candidates) > 1:
        candidates = _fitting(candidates, dataset, data_root) or candidates
    if len(candidates) > 1:
        choices = " or ".join(f"{name}@{entry.card.dataset}" for entry in candidates)
        raise InputError(f"{name} is registered for several data sets: say which, as --model {choices}")
    if dataset is not None and len(entries) > 1:
        progress.say(f"Taking {name}@{candidates[0].card.dataset}, which fits these images best.")
    return candidates[0]


def _fitting(entries: list[Entry], dataset: Data, data_root: PathLike | None) -> list[Entry]:
    """Those that know these images: that classify most of a few, or else (adversarial images) take their very shape."""
    folder, cpu = corrupted_folder(dataset_key(dataset, data_root)), pick_device("cpu")
    parts: Parts = {"all": folder.images} if folder else open_parts(dataset, data_root)
    images = own_part(parts, "all" if "all" in parts else "test")
    images = images.subset(torch.linspace(0, len(images) - 1, min(IMAGES_TO_TRY, len(images))).long())

    def knows(entry: Entry) -> bool:
        if entry.weights is None or images.shape[0] not in (1, entry.card.channels):
            return False
        card, classifier, _ = _loaded(entry, cpu)
        return clean_accuracy(classifier, images.transformed(card.size, card.channels), cpu) > 0.5

    return list(filter(knows, entries)) or [e for e in entries if (e.card.channels, *e.card.size) == images.shape]


def _built(card: Card, data_root: PathLike | None, device: torch.device) -> Entry:
    if not card.on_first_use:
        raise InputError(
            f"{card.name} has no weights for {card.dataset} yet: `{card.build_command}` builds them ({card.cost})"
        )
    from robench.training.distributed import Distributed
    from robench.training.plan import make_plan, recipe_of
    from robench.training.recipe import load_recipe
    from robench.training.trainer import Trainer

    with store.locked(store.work_lock(card.name, card.dataset, "built")):
        entry = choose_entry(f"{card.name}@{card.dataset}")
        if entry.weights:  # another command built it while this one waited
            return entry
        progress.say(f"Training {card.name} on {card.dataset}, this once ({card.cost}).")
        recipe = load_recipe(recipe_of(card))
        plan = make_plan(card.name, card.architecture, card.dataset, recipe, seed=card.seed or 0, data_root=data_root)
        trainer = Trainer(plan, Distributed(device))
        with progress.task(f"Training {card.name}", trainer.steps) as advance:
            for _ in range(recipe.epochs):
                trainer.train_epoch(advance)
        weights = trainer.weights()
        built = plan.measured_card(weights, recipe.epochs, device).model_copy(update={"description": card.description})
        return store.save_entry(built, weights, location="built")
