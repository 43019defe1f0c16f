"""What an attack is given, and what an attack is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar

from torch import Tensor

from robench.attacks.findings import Finding
from robench.attacks.goal import Goal
from robench.attacks.probe import Probe
from robench.attacks.threats import Threat, searchable
from robench.progress import Advance


@dataclass
class Notes:
    """What an attack learns about the model on one chunk of images. It carries over from one ε to the next."""

    findings: set[Finding] = field(default_factory=set)
    audits_left: int = 0


@dataclass(frozen=True)
class Job:
    probe: Probe
    threat: Threat
    origin: Tensor
    goal: Goal
    clean_scores: Tensor
    notes: Notes = field(default_factory=Notes)
    advance: Advance = lambda share: None
    """Takes the share of this job that was just done."""

    def subset(self, images: Tensor) -> "Job":
        return replace(
            self, origin=self.origin[images], goal=self.goal.subset(images), clean_scores=self.clean_scores[images]
        )


class Attack(ABC):
    name: str
    weak: ClassVar[bool] = True
    """Weaker than the default, so that its figure flatters."""
    nested: ClassVar[bool] = False
    """An image that survives it at one ε can be taken to survive it at every smaller one."""
    escalates: ClassVar[bool] = False
    chunk_limit: ClassVar[int | None] = None

    def check(self, threat: Threat, targeted: bool) -> None:
        """Refuses, before any work, what the attack cannot do."""
        searchable(threat)

    def settings(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "name"}

    @abstractmethod
    def run(self, job: Job) -> Tensor:
        """One example an image. The judge decides what they are worth."""
