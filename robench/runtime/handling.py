"""What a model needs beyond the defaults, if robench is to compute what it computes."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from robench.runtime.references import modules_in
from robench.runtime.state import preserved


@dataclass(frozen=True)
class Handling:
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
    batches: Literal["any", "not one", "only one"] = "any"

    def call(self, network: nn.Module, x: Tensor, read: Callable[[Any], dict[str, Tensor]]) -> dict[str, Tensor]:
        """`read` finds the tensors in what `network` returns."""
        if self.batches == "only one":
            each = [self._once(network, one.clone(), read) for one in x.split(1)]
            return {name: torch.cat([torch.atleast_2d(outputs[name]) for outputs in each]) for name in each[0]}
        if self.batches == "not one" and len(x) == 1:
            outputs = self._once(network, torch.cat([x, x]), read)
            return {name: output[:1] for name, output in outputs.items() if output.ndim}
        return self._once(network, x, read)

    def _once(self, network: nn.Module, x: Tensor, read: Callable[[Any], dict[str, Tensor]]) -> dict[str, Tensor]:
        wants_gradient = torch.is_grad_enabled() and x.requires_grad
        with ExitStack() as stack:
            # Optimised TorchScript hides its operators from autograd's hooks, and on a GPU from a trace.
            stack.enter_context(torch.jit.optimized_execution(False))
            if self.resets:
                stack.enter_context(preserved(modules_in(network), generators=False))
            if self.takes_gradients:
                stack.enter_context(torch.enable_grad())
            if self.skips_checkpoints:
                from unittest.mock import patch

                stack.enter_context(patch("torch.utils.checkpoint.CheckpointFunction.apply", _directly))
            outputs = read(network(x))
        if self.takes_gradients and not wants_gradient:
            return {name: output.detach() for name, output in outputs.items()}
        return outputs


def _directly(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
    return function(*arguments)


def handlings_in(model: nn.Module) -> list[Handling]:
    """Of the classifiers that it consists of."""
    return [found for module in model.modules() if isinstance(found := vars(module).get("handling"), Handling)]
