"""One target against every set of examples: a column of the transfer matrix."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robench import progress
from robench.analysis.spool import Spool
from robench.api.attack_records import Recorder
from robench.api.evaluation import Evaluation, Plan
from robench.api.inquiry import steps_of
from robench.api.panel import Panel
from robench.api.subjects import Subject
from robench.attacks import judge
from robench.attacks.chunk import Chunk, Cost, Tally, attack_chunk
from robench.attacks.classic import Pgd
from robench.attacks.findings import SUSPECT, Finding, sentences
from robench.attacks.goal import Goal
from robench.attacks.job import Attack
from robench.attacks.probe import Probe
from robench.attacks.threats import Threat
from robench.data.images import runs
from robench.results.statistics import CHANCE, paired_p_value
from robench.results.transfer import TransferResult

CONTROL = Pgd(steps=50)
"""The white-box attack on a target that is not a source."""


@dataclass(frozen=True)
class Examples:
    """What one attack made of all the images, on one source or ensemble."""

    name: str
    sources: list[int]
    attack: Attack
    threat: Threat
    spool: Spool
    findings: set[Finding]
    cost: Cost


def score_target(
    panel: Panel, index: int, made: list[Examples], pays: list[bool], repeat: dict[str, Any]
) -> list[TransferResult]:
    """A cell for each of `made`. `pays` says for which of them the making is booked here."""
    with panel.probing(index) as (subject, probe):
        return _Target(panel, index, subject, probe).cells(made, pays, repeat)


class _Target:
    def __init__(self, panel: Panel, index: int, subject: Subject, probe: Probe) -> None:
        self.panel, self.index, self.subject, self.probe = panel, index, subject, probe
        # The other findings say how an attack was steered, and a target steers none.
        self.findings = probe.traits.findings & SUSPECT
        self._controls: dict[Threat, dict[int, bool]] = {}

    def cells(self, made: list[Examples], pays: list[bool], repeat: dict[str, Any]) -> list[TransferResult]:
        with progress.task(f"Scoring {self.subject.name}", len(made) + 1) as advance:
            clean = self._clean()
            advance(1)
            tallies = []
            for examples, paid in zip(made, pays, strict=True):
                tallies.append(self._attacked(examples, clean))
                tallies[-1].cost = self.panel.charge() + (examples.cost if paid else Cost())
                advance(1)
        own = {
            (one.attack.name, one.threat): tally for one, tally in zip(made, tallies, strict=True) if self._is_own(one)
        }
        beaten = []
        for examples, tally in zip(made, tallies, strict=True):
            white_box = own.get((examples.attack.name, examples.threat))
            beaten.append(not self._is_white_box(examples) and self._beats(examples.threat, clean, tally, white_box))
            tally.cost += self.panel.charge()
        if any(beaten):
            self.findings.add(Finding.TRANSFER_WON)
        return [
            self._cell(one, clean, tally, won, repeat) for one, tally, won in zip(made, tallies, beaten, strict=True)
        ]

    def _is_white_box(self, examples: Examples) -> bool:
        """The same weights may go by two names."""
        return self.subject.checksum in (self.panel.members[at].subject.checksum for at in examples.sources)

    def _is_own(self, examples: Examples) -> bool:
        return len(examples.sources) == 1 and self._is_white_box(examples)

    def _clean(self) -> Tally:
        tally = Tally.of(torch.zeros(len(self.subject.images)))
        done = 0
        for x, goal in self.panel.inquiry.batches(self.subject.images):
            self._rule(tally, torch.arange(done, done := done + len(x)), x, goal)
        return tally

    def _attacked(self, examples: Examples, clean: Tally) -> Tally:
        tally = copy.deepcopy(clean)
        done = 0
        for (origin, goal), x in zip(self.panel.inquiry.batches(self.subject.images), examples.spool, strict=True):
            rows, x = torch.arange(done, done := done + len(x)), x.to(origin.device)
            tally.pixel_distance[rows] = (x - origin).abs().flatten(1).amax(1).cpu()
            tally.distance[rows] = examples.threat.distance(x, origin).cpu()
            # An image that is wrong already does not come to stand by being perturbed.
            if len(right := clean.correct[rows].nonzero()[:, 0]):
                self._rule(tally, rows[right], x[right], goal.subset(right))
        return tally

    def _rule(self, tally: Tally, rows: Tensor, x: Tensor, goal: Goal) -> None:
        ruling = judge.rule(self.probe, x, goal, self.findings)
        for name in ("correct", "hit", "confidence"):
            getattr(tally, name)[rows] = getattr(ruling, name).cpu()

    def _beats(self, threat: Threat, clean: Tally, transfer: Tally, white_box: Tally | None) -> bool:
        right = clean.correct > 0.5
        broken = right & (transfer.correct <= 0.5)
        stood = white_box.correct > 0.5 if white_box else self._control(threat, broken)
        if not white_box and (stood & broken).any():
            stood = self._control(threat, right)
        lost, gained = int((stood & broken).sum()), int((right & ~stood & ~broken).sum())
        return lost > gained and paired_p_value(lost, gained, one_sided=True) < CHANCE

    def _control(self, threat: Threat, wanted: Tensor) -> Tensor:
        """Which of the wanted images stand PGD. On an honest model, what a transfer broke falls in a step or two."""
        images, known = self.subject.images, self._controls.setdefault(threat, {})
        new = torch.tensor([row for row in wanted.nonzero()[:, 0].tolist() if row not in known], dtype=torch.int64)
        for rows in map(torch.from_numpy, runs(new.numpy(), images.shape)):
            chunk = Chunk(CONTROL, [threat], rows, Goal(images.labels[rows]), self.panel.inquiry.seed)
            result = attack_chunk(self.probe, chunk, images.read(rows))
            self.findings |= result.findings & SUSPECT
            known.update(zip(rows.tolist(), (result.attacked[0].correct > 0.5).tolist(), strict=True))
        return torch.tensor([known.get(row, False) for row in range(len(images))])

    def _cell(
        self, examples: Examples, clean: Tally, tally: Tally, won: bool, repeat: dict[str, Any]
    ) -> TransferResult:
        inquiry, subject, members = self.panel.inquiry, self.subject, self.panel.members
        plan = Plan([examples.threat], Goal(subject.images.labels), inquiry.seed, inquiry.device, True)
        evaluation = Evaluation(clean, [tally], self.findings | examples.findings)
        (row,) = Recorder(subject, plan, repeat).rows(examples.attack.name, True, evaluation)
        blamed = {subject.name: self.findings}
        blamed[examples.name] = blamed.get(examples.name, set()) | examples.findings
        findings = [f"{name}: {sentence}" for name, found in blamed.items() for sentence in sentences(found)]
        return TransferResult(
            **dict(row.model_copy(update={"findings": findings})),
            source=examples.name,
            white_box=self._is_white_box(examples),
            success_rate=max(0, 1 - row.robust_accuracy / row.clean_accuracy) if row.clean_accuracy else None,
            success_rate_over_all=1 - row.robust_accuracy,
            beats_white_box=won,
            suspects=[name for name, found in blamed.items() if found & SUSPECT],
            steps=steps_of(examples.attack),
            pixel_space=subject.images.shape,
            target_provenance=members[self.index].provenance,
            source_provenance=[members[index].provenance for index in examples.sources],
        )
