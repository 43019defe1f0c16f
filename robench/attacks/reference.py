"""The reference AutoAttack, whole or a part at a time."""

import logging
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from robench.attacks.findings import Finding
from robench.attacks.job import Attack, Job
from robench.attacks.threats import Threat
from robench.errors import InputError
from robench.runtime.device import true_float32

NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}
VERSIONS = {
    "standard": ("apgd-ce", "apgd-t", "fab-t", "square"),
    "plus": ("apgd-ce", "apgd-dlr", "fab", "square", "apgd-t", "fab-t"),
    "rand": ("apgd-ce", "apgd-dlr"),
}
DLR_PARTS, FEWEST_CLASSES_FOR_DLR = ("apgd-t", "apgd-dlr"), 4

# robench reports its own findings. The package's would reach standard error once a chunk, even from the API.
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

    @property
    def weak(self) -> bool:  # type: ignore[override]
        return self.part is not None

    def check(self, threat: Threat, targeted: bool) -> None:
        if threat.norm not in NORMS:
            raise InputError(f"{self.name} has no --norm {threat.norm}: use sieve or pgd")
        if targeted:
            raise InputError(f"{self.name} is untargeted: leave out --target, or use sieve")

    def parts(self, classes: int) -> list[str]:
        named = [self.part] if self.part else VERSIONS[self.version]
        return [part for part in named if classes >= FEWEST_CLASSES_FOR_DLR or part not in DLR_PARTS]

    def run(self, job: Job) -> Tensor:
        probe, classes = job.probe, job.clean_scores.shape[1]
        if Finding.NO_GRADIENT in job.notes.findings and not probe.follows_user and self.part != "square":
            raise InputError(
                f"{self.name} needs gradients, and this model cannot be differentiated: use sieve or --bpda"
            )
        if not (parts := self.parts(classes)):
            raise InputError(f"{self.name} needs four classes for its DLR loss, not {classes}: use apgd")
        if not self.part and len(parts) < len(VERSIONS[self.version]):
            job.notes.findings.add(Finding.FEW_CLASSES)
        reference = self._reference(job)

        def attack(x: Tensor, labels: Tensor) -> Tensor:
            return reference.run_standard_evaluation(x, labels, batch_size=len(x))[0]

        examples, job.notes.part = job.origin.clone(), torch.zeros_like(job.goal.labels)
        left = torch.arange(len(examples), device=examples.device)
        # Each part seeds itself, so this is the package's own sequence. It changes only the images that it breaks.
        for index, part in enumerate(parts):
            if not len(left):
                break
            reference.attacks_to_run = [part]
            with true_float32(probe.device):
                examples[left] = probe.batcher.map(attack, job.origin[left], job.goal.labels[left])
            job.notes.part[left] = index
            left = left[(examples[left] == job.origin[left]).flatten(1).all(1)]
        return examples

    def _reference(self, job: Job) -> Any:
        import pyautoattack

        reference = pyautoattack.AutoAttack(
            job.probe.as_module(),
            norm=NORMS[job.threat.norm],
            eps=job.threat.eps,
            version=self.version,
            seed=int(torch.randint(2**31, ())),
            device=job.probe.device,
        )
        # It assumes 10 classes or more.
        for part in (reference.apgd_targeted, reference.fab):
            part.n_target_classes = min(part.n_target_classes, job.clean_scores.shape[1] - 1)
        settings = {"n_iter": self.steps, "n_restarts": self.restarts, "n_queries": self.queries}
        for part in (reference.apgd, reference.apgd_targeted, reference.fab, reference.square):
            for key, value in (settings | {"eot_iter": job.probe.eot_samples}).items():
                if value and hasattr(part, key):
                    setattr(part, key, value)
        return reference
