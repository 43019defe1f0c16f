"""Views of a model that decide as it does but give a more useful score or gradient.

They intercept torch functions, so they also reach code that is not in a module of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Model = Callable[[Tensor], Tensor]

_SQUASHES = {"softmax", "sigmoid", "tanh"}
_STAIRS = {"round", "floor", "ceil", "trunc", "sign", "round_", "floor_", "ceil_"}
_FIRST_LAYERS = {"conv2d", "linear"}


class _Intercept(TorchFunctionMode):
    """Sends calls of the functions named in `names` to `handler(call, first argument)`."""

    def __init__(self, names: set[str], handler: Callable[[Model, Tensor], Tensor]) -> None:
        super().__init__()
        self.names, self.handler = names, handler

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if args and getattr(func, "__name__", "") in self.names:
            return self.handler(lambda first: func(first, *args[1:], **(kwargs or {})), args[0])
        return func(*args, **(kwargs or {}))


def _with_squash_input(model: Model, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The scores, and what went into the softmax, sigmoid or tanh that they came straight out of."""
    last: list[Tensor] = []

    def note(call: Model, before: Tensor) -> Tensor:
        last[:] = before, call(before)
        return last[1]

    with _Intercept(_SQUASHES, note):
        scores = model(x)
    return scores, last[0] if last and last[1] is scores else None


def ends_in_squash(model: Model, x: Tensor) -> bool:
    return _with_squash_input(model, x)[1] is not None


def unsquashed(model: Model) -> Model:
    """Returns what went into a final softmax, sigmoid or tanh, and the logarithm of other probabilities."""

    def run(x: Tensor) -> Tensor:
        scores, logits = _with_squash_input(model, x)
        return scores.float().clamp_min(1e-37).log() if logits is None else logits

    return run


def are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 0.02).all())


def pooled(model: Model) -> Model:
    """An average of softmaxes has no gradient from its confident members. This takes that of their mean logits."""

    def run(x: Tensor) -> Tensor:
        scores, members = with_members(model, x)
        mean = torch.stack(members).mean(0)
        return scores.detach() + (mean - mean.detach())

    return run


def with_members(model: Model, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The scores, and the logits of every softmax over classes that went into them."""
    seen: list[Tensor] = []

    def note(call: Model, before: Tensor) -> Tensor:
        seen.append(before)
        return call(before)

    with _Intercept({"softmax"}, note):
        scores = model(x)
    shaped = [logits for logits in seen if logits.ndim in (2, 3) and logits.shape[-1] == scores.shape[1]]
    stacked = [logits for logits in shaped if len(x) in logits.shape[:-1]]
    members = [logits.movedim(logits.shape[:-1].index(len(x)), -2).reshape(-1, *scores.shape) for logits in stacked]
    return scores, [member for group in members for member in group]


def straight_through(model: Model) -> Model:
    """Rounding passes its gradient on unchanged."""

    def stair(call: Model, before: Tensor) -> Tensor:
        return call(before.detach().clone()) + (before - before.detach()) if before.requires_grad else call(before)

    def run(x: Tensor) -> Tensor:
        with _Intercept(_STAIRS, stair):
            return model(x)

    return run


def bridged(model: Model) -> Model:
    """Whatever the model does to an image before its first layer is taken to have the gradient of doing nothing."""

    def run(x: Tensor) -> Tensor:
        def attach(call: Model, image: Tensor) -> Tensor:
            nothing = x - x.detach()
            if image.requires_grad or len(image) != len(x):
                return call(image)
            if image.numel() == x.numel():
                return call(image + nothing.reshape(image.shape))
            if image.ndim == 4 and image.shape[1] == x.shape[1]:
                return call(image + functional.interpolate(nothing, image.shape[2:], mode="bilinear"))
            return call(image)

        with _Intercept(_FIRST_LAYERS, attach):
            return model(x.detach())

    return run


class _SoftRelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, before: Tensor, softness: float) -> Tensor:
        width = before.abs().mean(tuple(range(1, before.ndim)), keepdim=True).mul_(softness).clamp_min_(1e-30)
        context.save_for_backward((before / width).sigmoid_())
        return before.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.saved_tensors[0], None


def softened(model: Model, softness: float) -> Model:
    """A ReLU that is off but could be turned on passes some gradient, so the attack sees past flat ground.

    `softness` is the width of the bend, as a share of the typical size of the ReLU's input.
    """

    def relu(call: Model, before: Tensor) -> Tensor:
        return _SoftRelu.apply(before, softness) if before.requires_grad and before.ndim > 1 else call(before)

    def run(x: Tensor) -> Tensor:
        with _Intercept({"relu"}, relu):
            return model(x)

    return run
