"""From a loaded model to the card that builds it again."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robench.data.images import ImageSet
from robench.errors import InputError, writing
from robench.loading.registered import model_of
from robench.models.architectures import is_architecture
from robench.models.classifier import Classifier
from robench.registry import Card
from robench.runtime.numerics import true_float32
from robench.runtime.seeding import seeded
from robench.runtime.working_copy import working_copy


def is_model_file(architecture: str) -> bool:
    return ":" not in architecture[2:] and not is_architecture(architecture)


def input_fields(classifier: Classifier, images: ImageSet) -> dict[str, Any]:
    """The fields of a card that say how images are resized and preprocessed."""
    transform, (mean, std) = images.transform, classifier.normalisation
    return {
        "size": images.shape[1:],
        "channels": images.shape[0],
        "crop": transform.crop,
        "interpolation": transform.interpolation,
        "hub_transform": transform != transform.plain(),
        "mean": mean and _short(mean),
        "std": std and _short(std),
        "channel_order": classifier.channel_order,
        "layout": classifier.layout,
    }


def _short(values: list[float]) -> list[float]:
    """The fewest digits that give the same float32."""
    return [float(str(value)) for value in torch.tensor(values).numpy()]


def require_same_scores(
    card: Card, weights: bytes, name: str, classifier: Classifier, images: ImageSet, device: torch.device
) -> None:
    """What is registered must be the model that was measured."""
    with writing(f"a trial copy of the weights to {tempfile.gettempdir()}"), tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, f"weights.{card.weights_format}")).write_bytes(weights)
        rebuilt = model_of(card, weights, file, device)[0]
    rebuilt.output, rebuilt.single_probability = classifier.output, classifier.single_probability
    rebuilt.workarounds = classifier.workarounds
    original, again = (first_scores(one, images, device) for one in (classifier, rebuilt))
    tolerance = 1e-3 * original.abs().max().item()
    if original.shape != again.shape or not torch.allclose(original, again, rtol=1e-3, atol=tolerance):
        raise InputError(
            f"{name} gives other scores when it is built again from its weights, so it cannot be registered: "
            "all that it has learnt must be in its state_dict()"
        )


def first_scores(classifier: Classifier, images: ImageSet, device: torch.device) -> Tensor:
    with seeded(0), working_copy(classifier, device) as model, true_float32(device), torch.no_grad():
        return model(images.read(slice(4)).to(device))
