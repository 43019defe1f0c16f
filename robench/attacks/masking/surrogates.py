"""Wrappers that predict exactly as the model does, but give an attack better scores and gradients to follow.

The checks find a `Surrogate`. `Adaptive` holds those that the user gives.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from robench.attacks.criterion import are_probabilities, spread
from robench.attacks.masking.replay import Replay
from robench.attacks.masking.trace import Call, ScoreFn, Trace, Wrapper, record
from robench.errors import InputError
from robench.models.classifier import Function


@dataclass(frozen=True)
class Surrogate:
    """By default, the model as it is."""

    heads: tuple[int, ...] = ()
    """Follow the mean of these of the trace's heads, in place of the scores."""
    logarithm: bool = False
    """The scores are probabilities."""
    bpda: bool = False
    skips_preprocessing: bool = False
    """BPDA with the identity for everything before the first layer."""
    detached: bool = False
    """The model fails on an input that requires a gradient."""
    keeps_prediction: bool = True
    """Heads are made to predict the model's class. Not for a random model, where the two may be separate samples."""

    @property
    def keeps_scores(self) -> bool:
        return not (self.heads or self.logarithm)

    def __call__(self, model: ScoreFn) -> ScoreFn:
        def run(x: Tensor) -> Tensor:
            replayed = x.requires_grad and (self.bpda or self.skips_preprocessing)
            if not (self.heads or replayed):
                return self.on_logit_scale(model(x))
            trace = record(model, x.detach() if self.detached else x)
            found = trace.heads() if self.heads else []
            # Which calls a model makes may depend on its input.
            if heads := [found[index] for index in self.heads if index < len(found)]:
                logits = torch.stack([self.head_logits(trace, head, x, replayed) for head in heads]).mean(0)
                return with_prediction_of(trace.scores.tensor, logits) if self.keeps_prediction else logits
            if not replayed:
                return self.on_logit_scale(trace.scores.tensor)
            replay = Replay(trace, x, bpda=True, skips_preprocessing=self.skips_preprocessing)
            replay.run(trace.leading_to([trace.scores]))
            smooth = self.on_logit_scale(replay[trace.scores])
            return self.on_logit_scale(trace.scores.tensor.detach()) + (smooth - smooth.detach()).nan_to_num(0, 0, 0)

        return run

    def on_logit_scale(self, scores: Tensor) -> Tensor:
        return scores.float().clamp_min(1e-37).log() if self.logarithm else scores

    def head_logits(self, trace: Trace, head: Call, x: Tensor, replayed: bool = False) -> Tensor:
        """A single logit is that of class 1."""
        replay = Replay(trace, x, bpda=replayed, skips_preprocessing=self.skips_preprocessing)
        lost_its_gradient = x.requires_grad and not head.outputs[0].tensor.requires_grad
        if replayed or lost_its_gradient or trace.is_overwritten(head):
            replay.run(trace.leading_to(head.outputs, head))
        output = replay[head.outputs[0]]
        logits = output.reshape(len(output), -1).float()
        return logits if logits.shape[1] > 1 else functional.pad(logits, (1, 0))


def with_prediction_of(scores: Tensor, logits: Tensor) -> Tensor:
    """`logits`, with the class that `scores` choose raised just clear of the rest wherever the two disagree."""
    fixed, choice = logits.detach(), scores.argmax(1, keepdim=True)
    behind = fixed.amax(1, keepdim=True) - fixed.gather(1, choice)
    increase = behind + (behind > 0) * 1e-3 * spread(fixed)[:, None]
    return logits.scatter_add(1, choice, increase).masked_fill(scores.isnan().any(1, keepdim=True), torch.nan)


class Adaptive(nn.Module):
    """`model` with the user's gradients and EOT samples. As a module, it is copied and moved with all its parts."""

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
