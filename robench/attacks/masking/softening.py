"""Activations that compute the same values, but pass some gradient where they are off or saturated."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robench.attacks.masking.trace import OperatorMode, ScoreFn, name_of
from robench.errors import ModelError

_RECTIFIERS = ("relu", "clamp_min", "clamp", "hardtanh", "threshold")


def _rectifier_slope(before: Tensor, width: Tensor, ceiling: float | None = None) -> Tensor:
    width = width.clamp_min(1e-30)
    slope = (before / width).sigmoid_()
    return slope if ceiling is None else slope.mul_(((ceiling - before) / width).sigmoid_())


def _tanh_slope(before: Tensor, width: Tensor) -> Tensor:
    """Stretched only if the input is large enough to saturate it."""
    stretch = (2 * width).clamp_min(1)
    return (before / stretch).cosh_().pow_(-2).div_(stretch)


def _sigmoid_slope(before: Tensor, width: Tensor) -> Tensor:
    return _tanh_slope(before / 2, width / 2) / 4


def _slope_for(name: str, bounds: list[Any]) -> Callable[[Tensor, Tensor], Tensor] | None:
    """A clamp is a ReLU only if it is at zero. Others guard a division or a logarithm."""
    if name not in _RECTIFIERS:
        return {"tanh": _tanh_slope, "sigmoid": _sigmoid_slope}[name]
    if name != "relu" and not (bounds and isinstance(bounds[0], int | float) and bounds[0] == 0):
        return None
    return partial(_rectifier_slope, ceiling=bounds[1] if name in ("clamp", "hardtanh") and bounds[1:] else None)


def softened(model: ScoreFn, softness: float, units: Collection[str] = (*_RECTIFIERS, "tanh", "sigmoid")) -> ScoreFn:
    """`softness` is the width of a unit's bend, as a share of the typical size of its input."""

    def run(x: Tensor) -> Tensor:
        try:
            with _Softener(softness, units) as softener:
                scores = model(x)
        except ModelError:  # some operators, such as torch.cond, cannot be watched
            return model(x)
        # Only now has autograd given the results their nodes.
        for name, result, slope in softener.found:
            if (node := result.grad_fn) and node.name().lower().startswith(name.replace("_", "")):
                node.register_hook(partial(_pass_on, slope))
        return scores

    return run


def _pass_on(slope: Tensor, own: tuple[Tensor, ...], incoming: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
    return None if incoming[0] is None else (incoming[0] * slope,)


class _Softener(OperatorMode):
    def __init__(self, softness: float, units: Collection[str]) -> None:
        super().__init__()
        self.softness, self.units = softness, units
        self.found: list[tuple[str, Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        wanted = name in self.units and args[0].requires_grad and args[0].ndim > 1
        if not wanted or not (slope_at := _slope_for(name, args[1:])):
            return func(*args, **(kwargs or {}))
        with torch.no_grad():
            width = self.softness * args[0].abs().mean(tuple(range(1, args[0].ndim)), keepdim=True)
            slope = slope_at(args[0], width)
        result = func(*args, **(kwargs or {}))
        self.found.append((name, result, slope))
        return result
