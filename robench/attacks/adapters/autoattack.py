"""The reference AutoAttack, whole or a part at a time."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from robench.attacks.base import Attack, Problem
from robench.attacks.findings import Finding
from robench.attacks.threats import Threat
from robench.errors import InputError
from robench.models.classifier import Access
from robench.runtime.numerics import true_float32

NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}
VERSIONS = {
    "standard": ("apgd-ce", "apgd-t", "fab-t", "square"),
    "plus": ("apgd-ce", "apgd-dlr", "fab", "square", "apgd-t", "fab-t"),
    "rand": ("apgd-ce", "apgd-dlr"),
}
TUNABLE = {
    "apgd-ce": ("steps", "restarts"),
    "apgd-t": ("steps", "restarts"),
    "fab-t": ("steps",),
    "square": ("queries", "restarts"),
}
DLR_PARTS, FEWEST_CLASSES_FOR_DLR = ("apgd-t", "apgd-dlr"), 4

# robench reports its own findings. The package's would reach standard error once per chunk, even from the API.
logging.getLogger("auto-attack").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class AutoAttack(Attack):
    name: str = "autoattack"
    version: Literal["standard", "plus", "rand"] = "standard"
    part: str | None = None
    """Run only this one."""
    steps: int | None = None
    restarts: int | None = None
    queries: int | None = None
    chunk_limit = 250
    columns = ("part",)

    @property
    def tunable(self) -> tuple[str, ...]:
        return TUNABLE.get(self.part or "", ())

    @property
    def needs(self) -> Access:  # type: ignore[override]
        return Access.SCORES if self.part == "square" else Access.GRADIENTS

    @property
    def weak(self) -> bool:  # type: ignore[override]
        return self.part is not None

    def check(self, threat: Threat, targeted: bool) -> None:
        if threat.norm not in NORMS:
            raise InputError(f"{self.name} has no --norm {threat.norm}: use sieve")
        if targeted:
            raise InputError(f"{self.name} is untargeted: leave out --target, or use sieve")

    def parts(self, classes: int) -> list[str]:
        named = [self.part] if self.part else VERSIONS[self.version]
        return [part for part in named if classes >= FEWEST_CLASSES_FOR_DLR or part not in DLR_PARTS]

    def run(self, problem: Problem) -> Tensor:
        model, classes = problem.model, problem.clean_scores.shape[1]
        lacks_gradients = Finding.NO_GRADIENT in problem.log.findings and not model.has_user_gradient
        if lacks_gradients and self.needs == Access.GRADIENTS:
            raise InputError(
                f"{self.name} needs gradients, and this model cannot be differentiated: use sieve or --bpda"
            )
        if not (parts := self.parts(classes)):
            raise InputError(f"{self.name} needs four classes for its DLR loss, not {classes}: use apgd")
        if not self.part and len(parts) < len(VERSIONS[self.version]):
            problem.log.findings.add(Finding.FEW_CLASSES)
        reference = self._reference(problem)

        def attack(x: Tensor, labels: Tensor) -> Tensor:
            return reference.run_standard_evaluation(x, labels, batch_size=len(x))[0]

        examples = problem.x_clean.clone()
        made_by = problem.log.columns["part"] = torch.zeros_like(problem.criterion.labels)
        left = torch.arange(len(examples), device=examples.device)
        # Each part seeds itself, so this is the package's own sequence. It changes only the images that it breaks.
        for index, part in enumerate(parts):
            if not len(left):
                break
            reference.attacks_to_run = [part]
            with true_float32(model.device):
                examples[left] = model.batcher.map(attack, problem.x_clean[left], problem.criterion.labels[left])
            made_by[left] = index
            left = left[(examples[left] == problem.x_clean[left]).flatten(1).all(1)]
        return examples

    def _reference(self, problem: Problem) -> Any:
        import pyautoattack

        reference = pyautoattack.AutoAttack(
            problem.model.as_module(),
            norm=NORMS[problem.threat.norm],
            eps=problem.threat.eps,
            version=self.version,
            seed=int(torch.randint(2**31, ())),
            device=problem.model.device,
        )
        # It assumes 10 classes or more.
        for part in (reference.apgd_targeted, reference.fab):
            part.n_target_classes = min(part.n_target_classes, problem.clean_scores.shape[1] - 1)
        settings = {"n_iter": self.steps, "n_restarts": self.restarts, "n_queries": self.queries}
        for part in (reference.apgd, reference.apgd_targeted, reference.fab, reference.square):
            for key, value in (settings | {"eot_iter": problem.model.eot_samples}).items():
                if value and hasattr(part, key):
                    setattr(part, key, value)
        return reference
