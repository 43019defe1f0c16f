"""Running someone's model without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
from torch import nn

from robench.errors import InputError
from robench.runtime.copying import duplicate
from robench.runtime.references import modules_in, outermost
from robench.runtime.state import preserved
from robench.runtime.workarounds import workarounds_in

M = TypeVar("M", bound=nn.Module)


@contextmanager
def working_copy(model: M, device: torch.device) -> Iterator[M]:
    """Yields `model` in evaluation mode on `device`. What cannot be copied is borrowed, and put back afterwards."""
    workarounds, twin = workarounds_in(model), model
    if all(one.copied for one in workarounds):
        with suppress(Exception):
            twin = duplicate(model)
    modules = modules_in(twin)
    theirs = {id(module) for module in modules_in(model)}
    borrowed = [module for module in modules if id(module) in theirs]
    float32 = all(one.float32 for one in workarounds)
    frozen = not any(one.takes_gradients for one in workarounds)
    with preserved(borrowed):
        # The model itself comes last, so that its own train() has the last word.
        for module in reversed(outermost(modules)):
            if id(module) not in theirs:
                module.to(device, torch.float32 if float32 else None)
                for parameter in module.parameters() if frozen else ():
                    parameter.requires_grad_(False)
            elif twin is model and any(parameter.device != device for parameter in module.parameters()):
                raise InputError(f"the model cannot be copied, so move it to {device} yourself")
            with suppress(NotImplementedError):  # the mode of an exported graph is fixed
                module.eval()
        yield twin
