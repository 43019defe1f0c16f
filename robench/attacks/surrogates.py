"""Views of a model that compute the same scores but give a more useful gradient."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from robench.attacks.intercept import Intercept, Model

_STAIRS = {"round", "floor", "ceil", "trunc", "sign", "round_", "floor_", "ceil_"}
_FIRST_LAYERS = {"conv2d", "linear"}


def straight_through(model: Model) -> Model:
    """Rounding passes its gradient on unchanged."""

    def stair(call: Model, before: Tensor) -> Tensor:
        return call(before.detach().clone()) + (before - before.detach()) if before.requires_grad else call(before)

    def run(x: Tensor) -> Tensor:
        with Intercept(dict.fromkeys(_STAIRS, stair)):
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

        with Intercept(dict.fromkeys(_FIRST_LAYERS, attach)):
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


def softened(model: Model, softness: float, units: Iterable[str] = _SLOPES) -> Model:
    """A unit that is off or saturated, but need not stay so, passes some gradient, so the attack sees past flat ground.

    `softness` is the width of its bend, as a share of the typical size of its input.
    """

    def soften(slope: Callable[[Tensor, Tensor], Tensor], call: Model, before: Tensor) -> Tensor:
        if not before.requires_grad or before.ndim < 2:
            return call(before)
        width = softness * before.detach().abs().mean(tuple(range(1, before.ndim)), keepdim=True)
        return _WithSlope.apply(before, call, slope(before.detach(), width))

    def run(x: Tensor) -> Tensor:
        with Intercept({name: partial(soften, _SLOPES[name]) for name in units}):
            return model(x)

    return run
