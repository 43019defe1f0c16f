"""Running someone's model without changing it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from robench.errors import InputError, first_line

M = TypeVar("M", bound=nn.Module)


@contextmanager
def working_copy(model: M, device: torch.device) -> Iterator[M]:
    """Yields `model` in evaluation mode and float32 on `device`, and leaves the caller's as it was."""
    try:
        twin = duplicate(model)
    except Exception as error:
        if any(t.device != device or (t.is_floating_point() and t.dtype != torch.float32) for t in _tensors(model)):
            raise InputError(
                f"the model cannot be copied ({first_line(error)}), so move it to {device} in float32 yourself"
            ) from error
        twin = model
    else:
        for parameter in twin.parameters():
            parameter.requires_grad_(False)
        twin.to(device, torch.float32)
    modes = [(module, module.training) for module in twin.modules() if hasattr(module, "training")]
    try:
        yield twin.eval()
    finally:
        for module, training in modes:
            module.training = training


def duplicate(model: M) -> M:
    """A deep copy, even of layers such as weight norm that keep a computed tensor, which `deepcopy` refuses."""
    computed = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    with torch.no_grad():  # or the copies of TorchScript's parameters are computed tensors too
        return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed if not value.is_leaf})


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return chain(model.parameters(), model.buffers())
