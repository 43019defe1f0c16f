"""The reference AutoAttack, on the unmodified model."""

import logging
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from robench.attacks.findings import Finding
from robench.attacks.job import Attack, Job
from robench.attacks.threats import Threat
from robench.errors import InputError
from robench.runtime.device import true_float32

NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}
FEWEST_CLASSES_FOR_DLR = 4

# robench reports its own findings. The package's would reach standard error once a chunk, even from the API.
logging.getLogger("auto-attack").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class AutoAttack(Attack):
    name: str = "autoattack"
    version: Literal["standard", "plus", "rand"] = "standard"
    weak = False
    chunk_limit = 250

    def check(self, threat: Threat, targeted: bool) -> None:
        if threat.norm not in NORMS:
            raise InputError(f"{self.name} has no --norm {threat.norm}: use sieve or pgd")
        if targeted:
            raise InputError(f"{self.name} is untargeted: leave out --target, or use sieve")

    def run(self, job: Job) -> Tensor:
        import pyautoattack

        if Finding.NO_GRADIENT in job.notes.findings:
            raise InputError(f"{self.name} needs gradients, and this model cannot be differentiated: use sieve")
        reference = pyautoattack.AutoAttack(
            job.probe.unmodified,
            norm=NORMS[job.threat.norm],
            eps=job.threat.eps,
            version=self.version,
            seed=int(torch.randint(2**31, ())),
            device=job.probe.device,
        )
        # It assumes 10 classes or more. Its DLR losses need 4, so with fewer only the other parts can run.
        classes = job.clean_scores.shape[1]
        for part in (reference.apgd_targeted, reference.fab):
            part.n_target_classes = min(part.n_target_classes, classes - 1)
        if classes < FEWEST_CLASSES_FOR_DLR:
            reference.attacks_to_run = [part for part in reference.attacks_to_run if part not in ("apgd-t", "apgd-dlr")]
            job.notes.findings.add(Finding.FEW_CLASSES)

        def attack(x: Tensor, labels: Tensor) -> Tensor:
            return reference.run_standard_evaluation(x, labels, batch_size=len(x))[0]

        with true_float32(job.probe.device):
            return job.probe.batcher.map(attack, job.origin, job.goal.labels)
