"""What an attack is given, and what an attack is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from robench.attacks.criterion import Criterion
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.attacks.threats import Threat, searchable
from robench.models.classifier import Access
from robench.progress import Advance

IDLE_SHARE = 0.25
"""Of ε. An attack that goes no further than this did not use the threat model."""


@dataclass
class QueryLog:
    """What a query attack has spent and found on one chunk of images."""

    limit: int = 0
    """For each image."""
    answers: list[Tensor] = field(default_factory=list)
    """One for each batch of queries. Those beyond `asked` are from an interrupted run."""
    asked: int = 0
    spent: Tensor | None = None
    directions: Tensor | None = None


@dataclass
class AttackLog:
    """What an attack learns about the model on one chunk of images. It carries over from one ε to the next."""

    findings: set[Finding] = field(default_factory=set)
    rechecks: int = 0
    """This chunk's share of the recheck's sample."""
    rechecked: Tensor | None = None
    """Which of the problem's images were rechecked."""
    columns: dict[str, Tensor] = field(default_factory=dict)
    """The attack's own per-image results, which stay with its examples: see `Attack.columns`."""
    queries: QueryLog = field(default_factory=QueryLog)


@dataclass(frozen=True)
class Problem:
    """Images to attack, on the model's device."""

    model: AttackModel
    threat: Threat
    x_clean: Tensor
    criterion: Criterion
    clean_scores: Tensor
    log: AttackLog = field(default_factory=AttackLog)
    advance: Advance = lambda share: None
    """Takes the share of this problem that was just done."""
    whole: "Problem | None" = None
    """The problem that this is a subset of."""
    ensemble: Sequence[AttackModel] = ()
    """More models to attack at once."""
    images: Tensor | slice = field(default_factory=lambda: slice(None))
    """Which images these are, of the problem that it was last taken from."""

    def neighbours(self) -> tuple[Tensor, Tensor]:
        """Images at hand, and their predicted classes. Plain ones are added, in case all the rest are of one class."""
        problem = self.whole or self
        extra = self.model.sample
        if len(problem.x_clean) >= len(extra) and len(problem.clean_scores.argmax(1).unique()) > 1:
            return problem.x_clean, problem.clean_scores.argmax(1)
        plain = torch.linspace(0, 1, 3, device=extra.device).view(-1, 1, 1, 1).expand(-1, *extra.shape[1:])
        extra = torch.cat([extra, 1 - extra[:2], torch.rand_like(extra[:2]), plain])
        return torch.cat([problem.x_clean, extra]), torch.cat([problem.clean_scores, self.model.exact(extra)]).argmax(1)

    def subset(self, images: Tensor) -> "Problem":
        x_clean, scores = self.x_clean[images], self.clean_scores[images]
        criterion, whole = self.criterion.subset(images), self.whole or self
        return replace(self, x_clean=x_clean, criterion=criterion, clean_scores=scores, whole=whole, images=images)


class Attack(ABC):
    name: str
    weak: ClassVar[bool] = True
    """Weaker than the default, so that its robust accuracy may be too high."""
    nested: ClassVar[bool] = False
    """An image that survives it at one ε can be taken to survive it at every smaller one."""
    minimises: ClassVar[bool] = False
    """It finds each image's nearest example, however far. It runs once, in a ball that holds every image."""
    escalates: ClassVar[bool] = False
    knows_reject_class: ClassVar[bool] = False
    returns_failures: ClassVar[bool] = False
    """Where it fails it still returns its last or best point, so its examples show whether it moved at all."""
    chunk_limit: ClassVar[int | None] = None
    needs: ClassVar[Access] = Access.GRADIENTS
    """The least that the model must offer."""
    columns: ClassVar[tuple[str, ...]] = ()
    """The names of what it puts in `AttackLog.columns`."""

    @property
    def tunable(self) -> tuple[str, ...]:
        """The parameters that users may set, as in `pgd:steps=20`."""
        return ()

    def check(self, threat: Threat, targeted: bool) -> None:
        """Refuses, before any work, what the attack cannot do."""
        searchable(threat)

    def parts(self, classes: int) -> list[str]:
        """The attacks that it runs in turn, if it is a sequence of them."""
        return []

    @abstractmethod
    def run(self, problem: Problem) -> Tensor:
        """One example per image. The judge decides what they are worth."""
