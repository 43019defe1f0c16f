"""Reaching into a model's forward pass by the torch functions that it calls, whether or not they have a module."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

Model = Callable[[Tensor], Tensor]
Wrapper = Callable[[Model], Model]
Handler = Callable[[Model, Tensor], Tensor]


def unchanged(model: Model) -> Model:
    return model


class Intercept(TorchFunctionMode):
    """Sends each call of a function that `handlers` names to `handler(call, first argument)`."""

    def __init__(self, handlers: dict[str, Handler]) -> None:
        super().__init__()
        self.handlers = handlers

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if args and (handler := self.handlers.get(getattr(func, "__name__", ""))):
            return handler(lambda first: func(first, *args[1:], **(kwargs or {})), args[0])
        return func(*args, **(kwargs or {}))


def recording(model: Model, x: Tensor, names: Iterable[str], *, results: bool = False) -> tuple[Tensor, list[Tensor]]:
    """The scores, and what went into each call of the named functions, or with `results` what came out."""
    seen: list[Tensor] = []

    def note(call: Model, before: Tensor) -> Tensor:
        after = call(before)
        seen.append(after if results else before)
        return after

    with Intercept(dict.fromkeys(names, note)):
        return model(x), seen
