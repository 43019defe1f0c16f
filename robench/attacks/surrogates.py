"""Views of a model that decide as it does but give a more useful score or gradient.

They intercept torch functions, so they also reach code that is not in a module of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Model = Callable[[Tensor], Tensor]
Handler = Callable[[Model, Tensor], Tensor]

_SQUASHES = {"softmax", "sigmoid", "tanh"}
_STAIRS = {"round", "floor", "ceil", "trunc", "sign", "round_", "floor_", "ceil_"}
_FIRST_LAYERS = {"conv2d", "linear"}


class _Intercept(TorchFunctionMode):
    """Sends each call of a function that `handlers` names to `handler(call, first argument)`."""

    def __init__(self, handlers: dict[str, Handler]) -> None:
        super().__init__()
        self.handlers = handlers

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if args and (handler := self.handlers.get(getattr(func, "__name__", ""))):
            return handler(lambda first: func(first, *args[1:], **(kwargs or {})), args[0])
        return func(*args, **(kwargs or {}))


def _with_squash_input(model: Model, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The scores, and what went into the softmax, sigmoid or tanh that they came straight out of."""
    last: list[Tensor] = []

    def note(call: Model, before: Tensor) -> Tensor:
        last[:] = before, call(before)
        return last[1]

    with _Intercept(dict.fromkeys(_SQUASHES, note)):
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

    with _Intercept({"softmax": note}):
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
        with _Intercept(dict.fromkeys(_STAIRS, stair)):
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

        with _Intercept(dict.fromkeys(_FIRST_LAYERS, attach)):
            return model(x.detach())

    return run


class _WithSlope(torch.autograd.Function):
    """`call(before)`, with `slope` for its derivative."""

    @staticmethod
    def forward(context: Any, before: Tensor, call: Model, slope: Tensor) -> Tensor:
        context.save_for_backward(slope)
        return call(before.clone())  # a copy, since it may work in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.saved_tensors[0], None, None


def _relu_slope(before: Tensor, width: Tensor) -> Tensor:
    return (before / width.clamp_min(1e-30)).sigmoid_()


def _tanh_slope(before: Tensor, width: Tensor) -> Tensor:
    """Stretched only if the input is large enough to saturate it."""
    stretch = (2 * width).clamp_min(1)
    return (before / stretch).cosh_().pow_(-2).div_(stretch)


def _sigmoid_slope(before: Tensor, width: Tensor) -> Tensor:
    return _tanh_slope(before / 2, width / 2) / 4


_SLOPES = {"relu": _relu_slope, "tanh": _tanh_slope, "sigmoid": _sigmoid_slope}


def softened(model: Model, softness: float) -> Model:
    """A unit that is off or saturated, but need not stay so, passes some gradient, so the attack sees past flat ground.

    `softness` is the width of its bend, as a share of the typical size of its input.
    """

    def soften(slope: Callable[[Tensor, Tensor], Tensor], call: Model, before: Tensor) -> Tensor:
        if not before.requires_grad or before.ndim < 2:
            return call(before)
        width = softness * before.detach().abs().mean(tuple(range(1, before.ndim)), keepdim=True)
        return _WithSlope.apply(before, call, slope(before.detach(), width))

    def run(x: Tensor) -> Tensor:
        with _Intercept({name: partial(soften, slope) for name, slope in _SLOPES.items()}):
            return model(x)

    return run
