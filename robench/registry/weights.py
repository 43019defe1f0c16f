"""The weights of an entry: storing them, restoring the classifier, and measuring the accuracy for its card."""

from collections.abc import Mapping
from math import prod

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from robench import progress
from robench.data.images import ImageSet
from robench.errors import blaming
from robench.models.architectures import Network, build_architecture
from robench.models.classifier import Classifier
from robench.models.head import resize_head
from robench.registry.card import Card
from robench.runtime.batching import Batcher
from robench.runtime.numerics import true_float32
from robench.runtime.seeding import seeded
from robench.runtime.working_copy import working_copy

VALUES_PER_BATCH = 2**20


def encode_weights(state: Mapping[str, Tensor], precision: str | None = None) -> bytes:
    """`precision` applies to matrices and kernels only: batch-norm statistics can overflow float16, and are small."""

    def stored(tensor: Tensor) -> Tensor:
        dtype = getattr(torch, precision) if precision and tensor.ndim > 1 and tensor.is_floating_point() else None
        return tensor.detach().to("cpu", dtype, copy=True).contiguous()

    return save({key: stored(tensor) for key, tensor in state.items()})


def fresh_network(card: Card) -> Network:
    return build_architecture(card.architecture, classes=card.class_count, channels=card.channels, size=card.size)


def as_classifier(network: nn.Module, card: Card) -> Classifier:
    preprocessing = card.model_dump(include={"mean", "std", "channel_order", "layout"})
    names = None if isinstance(card.classes, int) else card.classes
    return Classifier(network, size=card.size, classes=names, **preprocessing)


def restore(card: Card, weights: bytes) -> Classifier:
    """The architecture that `card` names, with `weights`, in evaluation mode on the CPU."""
    with seeded(0):
        network = fresh_network(card)
    return as_classifier(with_weights(network, card, weights), card).eval()


def with_weights(network: nn.Module, card: Card, weights: bytes) -> nn.Module:
    with blaming(f"the weights of {card.name} no longer fit {card.architecture}"):
        state = load(weights)
        if card.base:
            resize_head(network, state)
        network.load_state_dict(state)
    return network


def clean_accuracy(classifier: Classifier, images: ImageSet, device: torch.device) -> float:
    with (
        working_copy(classifier, device) as model,
        true_float32(device),
        torch.no_grad(),
        progress.task(f"Measuring on {images.name}", len(images)) as advance,
    ):

        def count_correct(part: slice) -> int:
            predicted = model(images.read(part).to(device)).argmax(1).cpu()
            advance(len(predicted))
            return int((predicted == images.labels[part]).sum())

        batcher = Batcher(max(8, VALUES_PER_BATCH // prod(images.shape)))
        return sum(batcher.run(len(images), count_correct)) / len(images)
