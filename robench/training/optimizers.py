"""The optimiser and learning-rate schedule that a recipe names."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

from robench.extras import import_quickly
from robench.models.architectures import Network
from robench.training.recipe import Recipe

ADAM_LR_FACTOR = 0.3
"""Of Muon's learning rate, for the weights that Muon does not train."""


def rate_factor(recipe: Recipe, step: int, steps: int) -> float:
    """What the learning rate is multiplied by at `step`, counted from 0."""
    done = step / steps
    if done < recipe.warmup:
        return min(1, (step + 1) / steps / recipe.warmup)
    decayed = (done - recipe.warmup) / (1 - recipe.warmup)
    return {
        "constant": 1.0,
        "step": 0.1 ** sum(done >= milestone for milestone in recipe.milestones),
        "linear": 1 - decayed,
        "cosine": (1 + math.cos(math.pi * decayed)) / 2,
    }[recipe.schedule]


class Optimizer:
    """One of torch's optimisers over a network, or for Muon up to two."""

    def __init__(self, network: nn.Module, recipe: Recipe, head: Iterable[Tensor] = ()) -> None:
        import_quickly("torch._dynamo")  # which torch's optimisers would otherwise import slowly
        weights = [weight for weight in network.parameters() if weight.numel() and weight.is_floating_point()]
        self.weights, self.clip_norm = weights, recipe.clip_norm
        settings: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
        self.matrices: dict[Tensor, Tensor] = {}
        self.parts: list[optim.Optimizer]
        if recipe.optimizer == "sgd":
            self.parts = [optim.SGD(weights, momentum=recipe.momentum, fused=True, **settings)]
        elif recipe.optimizer == "adam":
            self.parts = [optim.AdamW(weights, betas=(recipe.momentum, 0.999), fused=True, **settings)]
        else:
            # Muon takes matrices only, so it is given views of the kernels. Adam trains the head and the vectors.
            head = set(network.head.parameters() if isinstance(network, Network) else head)
            self.matrices = {w: _as_matrix(w.detach()) for w in weights if w.ndim in (2, 4) and w not in head}
            rest = [weight for weight in weights if weight not in self.matrices]
            self.parts = [optim.AdamW(rest, recipe.lr * ADAM_LR_FACTOR, (0.9, 0.99), weight_decay=0, fused=True)]
            if matrices := list(self.matrices.values()):
                self.parts.insert(0, optim.Muon(matrices, momentum=recipe.momentum, ns_steps=4, **settings))

    def step(self, rate: float) -> None:
        """Updates the weights from their gradients, at `rate` of the recipe's learning rate."""
        if self.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.weights, self.clip_norm)
        for weight, matrix in self.matrices.items():
            matrix.grad = None if weight.grad is None else _as_matrix(weight.grad)
        for part in self.parts:
            part.param_groups[0]["lr"] = part.defaults["lr"] * rate
            part.step()

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)


def _as_matrix(tensor: Tensor) -> Tensor:
    """A view with a row for each output. The order of the columns, which Muon ignores, follows the layout."""
    return (tensor if tensor.is_contiguous() else tensor.movedim(1, -1)).view(len(tensor), -1)


def initialise(network: nn.Module, scheme: str) -> None:
    if scheme == "glorot":
        for name, weight in network.named_parameters():
            if weight.ndim > 1 and weight.numel():
                torch.nn.init.xavier_uniform_(weight)
            elif name.endswith("bias"):
                torch.nn.init.zeros_(weight)
