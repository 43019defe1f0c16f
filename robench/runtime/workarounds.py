"""What a model needs beyond the defaults, if robench is to compute what it computes."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn

from robench.runtime.cpu_tensors import moving_cpu_tensors
from robench.runtime.references import modules_in, preserved

Reader = Callable[[Any], dict[str, Tensor]]


@dataclass(frozen=True)
class Workarounds:
    copied: bool = True
    float32: bool = True
    """False for a model that casts its own input."""
    takes_gradients: bool = False
    """Its parameters are not frozen, and autograd is always on."""
    skips_checkpoints: bool = False
    """Reentrant gradient checkpointing refuses `torch.autograd.grad`, and changes no value."""
    resets: bool = False
    """Every call starts from the state in which the model was given."""
    state_matters: bool = False
    """Without that, its scores would change from call to call."""
    pads_one: bool = False
    """It fails on a batch of one."""
    batch_size: int | None = None
    """The only one that it takes."""
    recurrent: bool = False
    """It runs without cuDNN, whose recurrent layers have no gradient in evaluation mode."""
    moves_tensors: bool = False
    """It uses tensors that stay on the CPU."""

    def call(self, network: Callable[[Tensor], Any], x: Tensor, read: Reader) -> dict[str, Tensor]:
        """`read` finds the tensors in what `network` returns."""
        if not (size := self.batch_size or (2 if self.pads_one and len(x) == 1 else None)):
            return self._once(network, x, read)
        padded = x[torch.arange(len(x) + -len(x) % size, device=x.device) % len(x)]
        each = [self._once(network, batch.clone(), read) for batch in padded.split(size)]
        joined = {name: torch.cat([_as_rows(outputs[name], size) for outputs in each]) for name in each[0]}
        return {name: rows[: len(x)] if len(rows) == len(padded) else rows for name, rows in joined.items()}

    def _once(self, network: Callable[[Tensor], Any], x: Tensor, read: Reader) -> dict[str, Tensor]:
        wants_gradient = torch.is_grad_enabled() and x.requires_grad
        with ExitStack() as stack:
            # Optimised TorchScript hides its operators from autograd's hooks, and on a GPU from a trace.
            stack.enter_context(torch.jit.optimized_execution(False))
            if "torch._dynamo" in sys.modules:  # so does a compiled part
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self.resets:
                stack.enter_context(preserved(modules_in(network), generators=False))
            if self.takes_gradients:
                stack.enter_context(torch.enable_grad())
            if self.recurrent:
                stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
                cudnn.enabled = False
            if self.moves_tensors:
                stack.enter_context(moving_cpu_tensors())
            if self.skips_checkpoints:
                from unittest.mock import patch

                stack.enter_context(patch("torch.utils.checkpoint.CheckpointFunction.apply", _directly))
            outputs = read(network(x))
        if self.takes_gradients and not wants_gradient:
            return {name: output.detach() for name, output in outputs.items()}
        return outputs


def _as_rows(output: Tensor, size: int) -> Tensor:
    return torch.atleast_2d(output) if size == 1 else torch.atleast_1d(output)


def _directly(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
    return function(*arguments)


def workarounds_in(model: nn.Module) -> list[Workarounds]:
    """Of the classifiers that it consists of."""
    return [found for module in model.modules() if isinstance(found := vars(module).get("workarounds"), Workarounds)]
