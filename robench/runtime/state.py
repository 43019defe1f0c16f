"""Putting modules back as they were: their modes, attributes and tensors."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robench.runtime.references import reachable

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]


@contextmanager
def preserved(modules: Iterable[nn.Module], *, generators: bool = True) -> Iterator[None]:
    """Without `generators`, their own random number generators move on, so a random model stays random."""
    with ExitStack() as stack:
        for value in reachable(*modules, through_code=False):
            if restore := _restorer(value) or (generators and _generator_restorer(value)):
                stack.callback(restore)
        yield


def _restorer(value: Any) -> Callable[[], object] | None:
    if isinstance(value, torch.jit.ScriptModule):
        return partial(setattr, value, "training", value.training) if hasattr(value, "training") else None
    if isinstance(value, nn.Module):  # a lazy layer changes its class
        return partial(setattr, value, "__class__", type(value))
    if isinstance(value, dict | list | set | deque):
        return partial(_refill, value, _items(value))
    if isinstance(value, np.ndarray):
        return partial(np.copyto, value, value.copy()) if value.flags.writeable else None
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return None
    if value.layout is not torch.strided or value.is_meta or value.is_inference():
        return None
    return partial(_rewrite, value, value.detach().clone(), value.grad if value.is_leaf else None)


def _items(container: Container) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _refill(container: Container, items: list[Any]) -> None:
    if [*map(id, _items(container))] == [*map(id, items)]:
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _rewrite(tensor: Tensor, values: Tensor, gradient: Tensor | None) -> None:
    # Not in place, since a backward pass may still need the tensor.
    if (tensor.dtype, tensor.device) != (values.dtype, values.device) or not torch.equal(tensor, values):
        tensor.data = values
    if tensor.is_leaf:
        tensor.grad = gradient


def _generator_restorer(value: Any) -> Callable[[], object] | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None
