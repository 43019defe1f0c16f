"""Between networks and the bytes of their weights files."""

from collections.abc import Mapping

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from robench.errors import blaming
from robench.models.architectures import Network, build_architecture
from robench.models.classifier import Classifier
from robench.registry.card import Card
from robench.runtime.seeding import seeded


def encode_weights(state: Mapping[str, Tensor], precision: str | None = None) -> bytes:
    """`precision` applies to matrices and kernels only: batch-norm statistics can overflow float16, and are small."""

    def stored(tensor: Tensor) -> Tensor:
        dtype = getattr(torch, precision) if precision and tensor.ndim > 1 else tensor.dtype
        return tensor.detach().to("cpu", dtype, copy=True).contiguous()

    return save({key: stored(tensor) for key, tensor in state.items()})


def fresh_network(card: Card) -> Network:
    return build_architecture(card.architecture, classes=card.class_count, channels=card.channels, size=card.size)


def as_classifier(network: nn.Module, card: Card) -> Classifier:
    preprocessing = card.model_dump(include={"mean", "std", "channel_order", "layout"})
    return Classifier(network, size=card.size, classes=card.class_names, **preprocessing)


def restore(card: Card, weights: bytes) -> Classifier:
    """The built-in architecture that `card` names, with `weights`, in evaluation mode on the CPU."""
    with seeded(0):
        network = fresh_network(card)
    return as_classifier(with_weights(network, card, weights), card).eval()


def with_weights(network: nn.Module, card: Card, weights: bytes) -> nn.Module:
    with blaming(f"the weights of {card.name} no longer fit {card.architecture}"):
        network.load_state_dict(load(weights))
    return network
