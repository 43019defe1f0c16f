"""A run that starts from an existing model: making that model trainable, and finding out at once if it is not."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from safetensors.torch import load
from torch import Tensor, nn

from robench import progress
from robench.attacks.criterion import are_probabilities, log_odds
from robench.errors import InputError, blaming
from robench.models.classifier import TINY, Access, Classifier, access_of
from robench.models.head import graph_nodes, head_keys, weights_behind
from robench.runtime.device import half_precision
from robench.runtime.working_copy import duplicate

SIGMOID_MARGIN = 1e-7


class Trainable(nn.Module):
    """Someone else's classifier, which gives logits, and in training mode still the outputs that are evaluated."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier
        self.activation: str | None = None
        """softmax or sigmoid, if the network ends in one."""
        self.keeps_statistics = False
        """Whether batch norm stays in evaluation mode."""

    @property
    def network(self) -> nn.Module:
        return self.classifier.network

    def forward(self, x: Tensor) -> Tensor:
        scores = self.classifier(x).float()
        if self.activation == "softmax":
            return (scores + TINY).log()
        return scores.logit(SIGMOID_MARGIN) if self.activation == "sigmoid" else scores

    def copy(self) -> Self:
        """With no parameter frozen, not even TorchScript's, which copying freezes."""
        twin = duplicate(self)
        for weight in twin.parameters():
            weight.requires_grad_(weight.is_floating_point())
        return twin

    def train(self, mode: bool = True) -> Self:
        """Only layers, such as batch norm and dropout, change mode. Networks such as Inception would add outputs."""
        super().train(mode)
        for module in self.classifier.modules() if mode else ():
            is_batch_norm = hasattr(module, "running_mean")
            if self.keeps_statistics if is_batch_norm else any(True for _ in module.children()):
                module.training = False
        return self


@dataclass(frozen=True)
class Start:
    model: Trainable
    """Never trained itself: a run takes a copy."""
    head: list[str]
    """The keys of the head's tensors, if it has one that robench recognises."""
    identity: str
    """Of the weights, the code, the preprocessing and the classes."""
    pretrained: bool
    has_new_classes: bool
    """Whether some rows of the head have yet to be fitted."""
    needs_float32: bool

    def with_weights(self, weights: bytes) -> Classifier:
        classifier = duplicate(self.model.classifier)
        classifier.network.load_state_dict(load(weights))
        return classifier.eval()

    @property
    def weight_scale(self) -> float:
        """The typical size of a weight: the median, over the matrices and kernels, of their root mean square."""
        weights = [weight.detach() for weight in self.model.parameters() if weight.numel()]
        matrices = [weight for weight in weights if weight.ndim > 1] or weights
        return torch.stack([weight.square().mean().sqrt() for weight in matrices]).median().item()


def trainable_copy(classifier: Classifier, name: str, device: torch.device) -> Trainable:
    """In float32 on `device`, with no parameter frozen."""
    cannot = f"{name} cannot be trained"
    if not any(weight.is_floating_point() for weight in classifier.parameters()):
        raise InputError(
            f"{cannot}: it has no parameters, like a plain function or a frozen or quantised graph. "
            "Give the torch.nn.Module that it was made from"
        )
    if access_of(classifier) < Access.GRADIENTS:
        raise InputError(f"{cannot}: it offers only {access_of(classifier).name.lower()}, not gradients")
    if not classifier.workarounds.copied:
        raise InputError(f"{cannot}: it has no faithful copy, and robench never trains the original")
    with blaming(f"{cannot}: it cannot be copied"):
        model = Trainable(classifier).copy().to(device, torch.float32).eval()
    frozen = [weight for weight in classifier.parameters() if weight.is_floating_point() and not weight.requires_grad]
    if frozen:
        progress.say(f"Training all of {name}, including its {len(frozen)} frozen parameter tensors.")
    return model


@contextmanager
def _trial(model: Trainable) -> Iterator[Trainable]:
    """A copy, since a pass may change the model's statistics or leave its graph behind."""
    with torch.enable_grad():
        yield model.copy()


def find_head(model: Trainable, x: Tensor) -> list[str]:
    with _trial(model) as twin:
        outputs = twin.classifier.outputs(twin.classifier.prepare(x))
        scores = outputs[twin.classifier.output or next(iter(outputs))].reshape(len(x), -1)
        return head_keys(twin.network, scores, scores.shape[1])


def find_activation(model: Trainable, x: Tensor) -> str | None:
    """Cross-entropy takes logits. On probabilities it would still fall, and the network would barely learn."""
    with _trial(model) as twin:
        scores = twin.classifier(x)
    operations = {node.name() for node in graph_nodes(scores, head_only=True)}
    if "SigmoidBackward0" in operations:
        return "sigmoid" if ((scores >= 0) & (scores <= 1)).all() and not model.classifier.single_probability else None
    return "softmax" if are_probabilities(scores) else None


def require_gradients(model: Trainable, name: str, x: Tensor, y: Tensor) -> None:
    cannot = f"{name} cannot be trained"
    x = x.clone().requires_grad_()
    with _trial(model) as twin, blaming(f"{cannot}: it fails in training mode"):
        scores = twin.train()(x.clone())
        used = weights_behind(scores)
        own = {tensor.data_ptr() for tensor in twin.parameters()}
        if not used & own:
            raise InputError(f"{cannot}: no gradient reaches its parameters. Look for no_grad() or detach() in it")
        if used - own - {x.data_ptr()}:
            raise InputError(f"{cannot}: it uses weights that are not among its parameters(), as in a plain list")
        (gradient,) = torch.autograd.grad(log_odds(scores, y).sum(), x, materialize_grads=True)
    if not gradient.nan_to_num(0).any():
        raise InputError(
            f"{cannot}: no gradient reaches its input, so the training attack would do nothing. "
            "Look for no_grad(), detach() or rounding in it"
        )


def needs_float32(model: Trainable, x: Tensor) -> bool:
    """Whether bfloat16 fails on this model, or would give it wrong gradients."""
    if model.activation == "sigmoid" or model.classifier.single_probability:  # which would round to 1
        return True
    dtype = half_precision(x.device)
    try:
        with _trial(model) as twin, torch.autocast(x.device.type, dtype, enabled=dtype is not None):
            scores = twin.train()(x.clone())
            # Where a strided convolution meets a map of one pixel, oneDNN's bfloat16 weight gradient is garbage.
            convolutions = (node for node in graph_nodes(scores) if node.name() == "ConvolutionBackward0")
            if any(max(one._saved_stride) > 1 and min(one._saved_input.shape[2:]) == 1 for one in convolutions):
                return True
            scores.sum().backward()
    except (InputError, RuntimeError):
        return True
    return False
