"""`robench models add`."""

import tempfile
from pathlib import Path
from typing import Any, Unpack, get_args

import torch
from torch import Tensor

from robench.api.models import describe
from robench.errors import InputError, writing
from robench.loading.model_and_data import LoadOptions, ModelAndData, load_model_and_data
from robench.loading.models import Model
from robench.loading.registered import choose_entry, model_of
from robench.models.architectures import Network, is_architecture
from robench.models.classifier import Classifier
from robench.registry import Card, store
from robench.registry.card import IN_MEMORY, DataOption, Registered, check_name
from robench.registry.weights import clean_accuracy, encode_weights
from robench.runtime.device import pick_device, true_float32
from robench.runtime.seeding import seeded
from robench.runtime.working_copy import working_copy


def add_model(
    name: str,
    model: Model = None,
    *,
    replace: bool = False,
    device: str | torch.device | None = None,
    **options: Unpack[LoadOptions],
) -> Registered:
    """Checks a model against its images, measures its clean accuracy, and registers it with a copy of its weights."""
    check_name(name)
    if options.get("index") is not None:
        raise InputError("a card's accuracy is not measured on hand-picked images: leave out --index")
    where = pick_device(device)
    loaded = load_model_and_data(model, device=where, **options)
    card, weights = _card_and_weights(name, loaded, where)
    store.check_free(name, card.dataset, replace=replace)
    _require_same_scores(card, weights, loaded, where)
    with seeded(0):
        accuracy = clean_accuracy(loaded.classifier, loaded.images, where)
    card = card.model_copy(update={"clean_accuracy": accuracy, "samples": len(loaded.images)})
    return describe(store.save_entry(card, weights, replace=replace))


def _card_and_weights(name: str, loaded: ModelAndData, device: torch.device) -> tuple[Card, bytes]:
    origin: dict[str, Any] = loaded.origin
    classifier, transform, network = loaded.classifier, loaded.images.transform, loaded.classifier.network
    dataset = origin["dataset"] or IN_MEMORY
    architecture = loaded.card.architecture if loaded.card else origin.get("arch") or origin["model"]
    if architecture is None:
        raise InputError("a model in memory cannot be built again: register it as file.py:factory, with its weights")
    whole_file = None
    if loaded.card:
        whole_file = choose_entry(origin["model"]).weights if loaded.card.weights_format == "pt" else None
    elif ":" not in architecture[2:] and not is_architecture(architecture):
        whole_file = Path(architecture)
    outputs = _scores(classifier, loaded, device).shape[1]
    if isinstance(network, Network) and isinstance(network.head, torch.nn.Linear):
        outputs = network.head.out_features  # a single logit counts as two scores
    mean, std = classifier.normalisation
    # A registered model that is added again, under another name, has still seen the same images.
    history = {}
    if loaded.card and loaded.card.dataset == dataset:
        history = loaded.card.model_dump(include={"split", "held_out", "recipe", "seed"})
    card = Card(
        name=name,
        architecture=architecture,
        dataset=dataset,
        size=loaded.images.shape[1:],
        channels=loaded.images.shape[0],
        crop=transform.crop,
        interpolation=transform.interpolation,  # type: ignore[arg-type]
        hub_transform=transform != transform.plain(),
        mean=mean and _short(mean),
        std=std and _short(std),
        channel_order=classifier.channel_order,  # type: ignore[arg-type]
        layout=classifier.layout,  # type: ignore[arg-type]
        classes=list(classifier.classes or ()) or outputs,
        data_options={key: origin[key] for key in get_args(DataOption) if key in origin},
        weights_format="pt" if whole_file else "safetensors",
        **history,
    )
    return card, whole_file.read_bytes() if whole_file else encode_weights(network.state_dict())


def _short(values: list[float]) -> list[float]:
    """The fewest digits that give the same float32."""
    return [float(str(value)) for value in torch.tensor(values).numpy()]


def _require_same_scores(card: Card, weights: bytes, loaded: ModelAndData, device: torch.device) -> None:
    """What is registered must be the model that was measured."""
    with writing(f"a trial copy of the weights to {tempfile.gettempdir()}"), tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, f"weights.{card.weights_format}")).write_bytes(weights)
        rebuilt = model_of(card, weights, file, device)[0]
    rebuilt.output, rebuilt.single_probability = loaded.classifier.output, loaded.classifier.single_probability
    rebuilt.workarounds = loaded.classifier.workarounds
    original, again = (_scores(classifier, loaded, device) for classifier in (loaded.classifier, rebuilt))
    if not torch.allclose(original, again, rtol=1e-3, atol=1e-3 * original.abs().max().item()):
        raise InputError(
            f"{loaded.name} gives other scores when it is built again from its weights, so it cannot be registered: "
            "all that it has learnt must be in its state_dict()"
        )


def _scores(classifier: Classifier, loaded: ModelAndData, device: torch.device) -> Tensor:
    with seeded(0), working_copy(classifier, device) as model, true_float32(device), torch.no_grad():
        return model(loaded.images.read(slice(4)).to(device))
