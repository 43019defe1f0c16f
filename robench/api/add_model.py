"""`robench models add`."""

from pathlib import Path
from typing import Any, Unpack, get_args

import torch

from robench.api.models import describe
from robench.errors import InputError
from robench.loading.cards import first_scores, input_fields, is_model_file, require_same_scores
from robench.loading.model_and_data import LoadOptions, ModelAndData, load_model_and_data
from robench.loading.models import Model
from robench.loading.registered import choose_entry
from robench.models.architectures import Network
from robench.models.onnx_network import OnnxNetwork
from robench.registry import Card, store
from robench.registry.card import IN_MEMORY, DataOption, Registered, WeightsFormat, check_name
from robench.registry.weights import clean_accuracy, encode_weights
from robench.runtime.device import pick_device
from robench.runtime.seeding import seeded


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
    require_same_scores(card, weights, loaded.name, loaded.classifier, loaded.images, where)
    with seeded(0):
        accuracy = clean_accuracy(loaded.classifier, loaded.images, where)
    card = card.model_copy(update={"clean_accuracy": accuracy, "samples": len(loaded.images)})
    return describe(store.save_entry(card, weights, replace=replace))


def _card_and_weights(name: str, loaded: ModelAndData, device: torch.device) -> tuple[Card, bytes]:
    origin: dict[str, Any] = loaded.origin
    classifier, network = loaded.classifier, loaded.classifier.network
    dataset = origin["dataset"] or IN_MEMORY
    architecture = loaded.card.architecture if loaded.card else origin.get("arch") or origin["model"]
    if architecture is None:
        raise InputError("a model in memory cannot be built again: register it as file.py:factory, with its weights")
    weights_format, weights = _weights(loaded, architecture)
    outputs = first_scores(classifier, loaded.images, device).shape[1]
    if isinstance(network, Network) and isinstance(network.head, torch.nn.Linear):
        outputs = network.head.out_features  # a single logit counts as two scores
    # A registered model that is added again, under another name, has still seen the same images.
    history = {}
    if loaded.card and loaded.card.dataset == dataset:
        history = loaded.card.model_dump(include={"split", "held_out", "recipe", "seed"})
    card = Card(
        name=name,
        architecture=architecture,
        dataset=dataset,
        base=loaded.card.base if loaded.card else None,
        **input_fields(classifier, loaded.images),
        classes=list(classifier.classes or ()) or outputs,
        data_options={key: origin[key] for key in get_args(DataOption) if key in origin},
        weights_format=weights_format,
        **history,
    )
    return card, weights


def _weights(loaded: ModelAndData, architecture: str) -> tuple[WeightsFormat, bytes]:
    network, whole_file = loaded.classifier.network, None
    if isinstance(network, OnnxNetwork):
        return "onnx", network.graph.content
    if loaded.card:
        whole_file = choose_entry(str(loaded.origin["model"])).weights if loaded.card.weights_format == "pt" else None
    elif is_model_file(architecture):
        whole_file = Path(architecture)
    return ("pt", whole_file.read_bytes()) if whole_file else ("safetensors", encode_weights(network.state_dict()))
