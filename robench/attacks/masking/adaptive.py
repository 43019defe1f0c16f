"""A user's own knowledge of a defence: where its gradient should come from, and how many samples EOT needs."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robench.attacks.criterion import are_probabilities
from robench.attacks.masking.surrogates import Surrogate, with_prediction_of
from robench.attacks.masking.trace import ScoreFn, Wrapper
from robench.errors import InputError
from robench.models.classifier import Function


class Adaptive(nn.Module):
    """Computes what `model` does. As a module, it is copied, moved and sent to workers with all its parts."""

    def __init__(
        self, model: nn.Module, surrogate: nn.Module | None, bpda: Mapping[str, ScoreFn], eot_samples: int | None
    ) -> None:
        """`bpda` maps the names of `model`'s submodules to their differentiable approximations."""
        super().__init__()
        self.model, self.surrogate, self.eot_samples = model, surrogate, eot_samples
        self.names = list(bpda)
        self.approximations = nn.ModuleList(map(Function, bpda.values()))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

    def surrogates(self, logits: Surrogate) -> list[Wrapper]:
        """`logits` is the surrogate that the checks found for the model's scores."""
        surrogates: list[Wrapper] = []
        if self.names:
            surrogates.append(lambda model: logits(partial(self._with_bpda, model)))
        if self.surrogate is not None:
            surrogates.append(lambda model: lambda x: self._substituted(model, x, logits.keeps_prediction))
        return surrogates

    def _substituted(self, model: ScoreFn, x: Tensor, keeps_prediction: bool) -> Tensor:
        assert self.surrogate is not None
        with torch.no_grad():
            scores = model(x.detach())
        own = self.surrogate(x.clone()).float()
        logits = Surrogate(logarithm=are_probabilities(own)).on_logit_scale(own)
        if logits.shape[1] < scores.shape[1]:  # it has no reject class
            logits = functional.pad(logits - logits.detach().amin(1, keepdim=True), (0, 1))
        return with_prediction_of(scores, logits) if keeps_prediction else scores + (logits - logits.detach())

    def _with_bpda(self, model: ScoreFn, x: Tensor) -> Tensor:
        with ExitStack() as hooks:
            if x.requires_grad:
                for name, approximation in zip(self.names, self.approximations, strict=True):
                    module, bypass = self.model.get_submodule(name), _Bypass(name, approximation)
                    hooks.enter_context(module.register_forward_pre_hook(bypass.before))
                    hooks.enter_context(module.register_forward_hook(bypass.after))
            return model(x)


class _Bypass:
    """BPDA for one submodule: its own values, with the gradient of its approximation."""

    def __init__(self, name: str, approximation: ScoreFn) -> None:
        self.name, self.approximation = name.removeprefix("network."), approximation

    def before(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.input = inputs[0]
        return self.input.detach().clone(), *inputs[1:]

    def after(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Tensor:
        smooth = self.approximation(self.input.clone())
        shapes = [tuple(one.shape) if isinstance(one, Tensor) else type(one).__name__ for one in (output, smooth)]
        if shapes[0] != shapes[1] or not isinstance(output, Tensor):
            raise InputError(
                f"--bpda {self.name}: the submodule gives {shapes[0]}, but its approximation gives {shapes[1]}. "
                f"Write --bpda {self.name}=file.py:function, with a function that gives the same shape"
            )
        return output.detach() + (smooth - smooth.detach())
