"""Attacks that are not robench's code. They get the unmodified model, and the judge decides what they are worth."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from robench.attacks.base import Attack, Problem
from robench.attacks.threats import Threat
from robench.errors import InputError, first_line, unknown_name
from robench.models.classifier import Access
from robench.models.factories import absolute_spec, use_own_code
from robench.runtime.batching import is_out_of_memory
from robench.runtime.numerics import true_float32

_ALWAYS_GIVEN = ("model", "x", "y", "eps")
_GIVEN_IF_NAMED = ("norm", "targets", "reject_class")


@contextmanager
def running_external(name: str, problem: Problem) -> Iterator[None]:
    try:
        with torch.enable_grad(), true_float32(problem.model.device):
            yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, InputError):
            raise
        raise InputError(f"{name} cannot run with this model and these settings ({first_line(error)})") from error


@dataclass(frozen=True)
class CustomAttack(Attack):
    """`file.py:function`, which takes (model, x, y, eps) and returns one example per image."""

    name: str
    spec: str
    code: str
    """A digest of its source files, so that a run does not resume across an edit."""
    parameters: Mapping[str, Any]
    chunk_limit = 250
    returns_failures = True
    needs = Access.LABELS

    @classmethod
    def named(cls, spec: str, given: Mapping[str, Any], shared: Mapping[str, Any]) -> Self:
        """`given` are this attack's own parameters; `shared` ones apply where it has a parameter of that name."""
        function, code = use_own_code(spec)
        accepted = [*inspect.signature(function).parameters] if callable(function) else []
        if len(accepted) < len(_ALWAYS_GIVEN):
            raise InputError(f"{spec} must be a function of ({', '.join(_ALWAYS_GIVEN)})")
        tunable = set(accepted[len(_ALWAYS_GIVEN) :]).difference(_GIVEN_IF_NAMED)
        if unknown := given.keys() - tunable:
            raise unknown_name(f"parameter of {spec}", min(unknown), tunable)
        name = spec + "".join(f":{key}={value}" for key, value in given.items())
        return cls(name, absolute_spec(spec), code, {key: shared[key] for key in shared if key in tunable} | {**given})

    def _takes(self, parameter: str) -> bool:
        return parameter in inspect.signature(_function(self.spec, self.code)).parameters

    @property
    def knows_reject_class(self) -> bool:  # type: ignore[override]
        return self._takes("reject_class")

    def check(self, threat: Threat, targeted: bool) -> None:
        if targeted and not self._takes("targets"):
            raise InputError(f"{self.name} has no parameter named targets: add one, or leave out --target")

    def run(self, problem: Problem) -> Tensor:
        function, model = _function(self.spec, self.code), problem.model.as_module(averaged=True)

        def attack(rows: Tensor) -> Tensor:
            # Indexing copies, so the function cannot change what the judge compares its examples with.
            x, criterion = problem.x_clean[rows], problem.criterion.subset(rows)
            told = {"norm": problem.threat.norm, "targets": criterion.targets, "reject_class": criterion.reject}
            options = {key: value for key, value in told.items() if self._takes(key)} | {**self.parameters}
            examples = function(model, x, criterion.labels, problem.threat.eps, **options)
            if not isinstance(examples, Tensor) or examples.shape != x.shape:
                raise InputError(f"{self.name} must return a tensor of the shape of x, {tuple(x.shape)}")
            return examples.detach().to(problem.x_clean)

        with running_external(self.name, problem):
            return problem.model.batcher.map(attack, torch.arange(len(problem.x_clean), device=problem.x_clean.device))


@cache
def _function(spec: str, code: str) -> Callable[..., Any]:
    """An attack is sent to workers without its function, so each process loads that once."""
    function, found = use_own_code(spec)
    if found != code:
        raise InputError(f"{spec} has changed since this run began")
    return function
