"""One target against every set of examples: a column of the transfer matrix."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robench import progress
from robench.analysis.spool import Spool
from robench.attacks.base import Attack
from robench.attacks.criterion import Criterion
from robench.attacks.findings import SUSPECT, Finding, sentences
from robench.attacks.model import AttackModel
from robench.attacks.pgd import Pgd
from robench.attacks.threats import Threat
from robench.data.images import runs
from robench.evaluation import judge
from robench.evaluation.chunk import Chunk, Cost, PerImageResults, attack_chunk
from robench.evaluation.measurement import steps_of
from robench.evaluation.records import Recorder
from robench.evaluation.robustness import Evaluation, Plan
from robench.loading.group import ModelGroup
from robench.loading.model_and_data import ModelAndData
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
    panel: ModelGroup, index: int, made: list[Examples], pays: list[bool], repeat: dict[str, Any]
) -> list[TransferResult]:
    """A cell for each of `made`. `pays` says for which of them the making is booked here."""
    with panel.probing(index) as (loaded, probe):
        return _Target(panel, index, loaded, probe).cells(made, pays, repeat)


class _Target:
    def __init__(self, panel: ModelGroup, index: int, loaded: ModelAndData, probe: AttackModel) -> None:
        self.panel, self.index, self.loaded, self.probe = panel, index, loaded, probe
        # The other findings say how an attack was steered, and a target steers none.
        self.findings = probe.diagnostics.findings & SUSPECT
        self._controls: dict[Threat, dict[int, bool]] = {}

    def cells(self, made: list[Examples], pays: list[bool], repeat: dict[str, Any]) -> list[TransferResult]:
        with progress.task(f"Scoring {self.loaded.name}", len(made) + 1) as advance:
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
        return self.loaded.checksum in (self.panel.members[at].loaded.checksum for at in examples.sources)

    def _is_own(self, examples: Examples) -> bool:
        return len(examples.sources) == 1 and self._is_white_box(examples)

    def _clean(self) -> PerImageResults:
        tally = PerImageResults.of(torch.zeros(len(self.loaded.images)))
        done = 0
        for x, criterion in self.panel.inquiry.batches(self.loaded.images):
            self._rule(tally, torch.arange(done, done := done + len(x)), x, criterion)
        return tally

    def _attacked(self, examples: Examples, clean: PerImageResults) -> PerImageResults:
        tally = copy.deepcopy(clean)
        done = 0
        for (origin, criterion), x in zip(self.panel.inquiry.batches(self.loaded.images), examples.spool, strict=True):
            rows, x = torch.arange(done, done := done + len(x)), x.to(origin.device)
            tally.pixel_distance[rows] = (x - origin).abs().flatten(1).amax(1).cpu()
            tally.distance[rows] = examples.threat.distance(x, origin).cpu()
            # An image that is wrong already does not come to stand by being perturbed.
            if len(right := clean.correct[rows].nonzero()[:, 0]):
                self._rule(tally, rows[right], x[right], criterion.subset(right))
        return tally

    def _rule(self, tally: PerImageResults, rows: Tensor, x: Tensor, criterion: Criterion) -> None:
        ruling = judge.rule(self.probe, x, criterion, self.findings)
        for name in ("correct", "hit", "confidence"):
            getattr(tally, name)[rows] = getattr(ruling, name).cpu()

    def _beats(
        self, threat: Threat, clean: PerImageResults, transfer: PerImageResults, white_box: PerImageResults | None
    ) -> bool:
        right = clean.correct > 0.5
        broken = right & (transfer.correct <= 0.5)
        stood = white_box.correct > 0.5 if white_box else self._control(threat, broken)
        if not white_box and (stood & broken).any():
            stood = self._control(threat, right)
        lost, gained = int((stood & broken).sum()), int((right & ~stood & ~broken).sum())
        return lost > gained and paired_p_value(lost, gained, one_sided=True) < CHANCE

    def _control(self, threat: Threat, wanted: Tensor) -> Tensor:
        """Which of the wanted images stand PGD. On an honest model, what a transfer broke falls in a step or two."""
        images, known = self.loaded.images, self._controls.setdefault(threat, {})
        new = torch.tensor([row for row in wanted.nonzero()[:, 0].tolist() if row not in known], dtype=torch.int64)
        for rows in map(torch.from_numpy, runs(new.numpy(), images.shape)):
            chunk = Chunk(CONTROL, [threat], rows, Criterion(images.labels[rows]), self.panel.inquiry.seed)
            result = attack_chunk(self.probe, chunk, images.read(rows))
            self.findings |= result.findings & SUSPECT
            known.update(zip(rows.tolist(), (result.attacked[0].correct > 0.5).tolist(), strict=True))
        return torch.tensor([known.get(row, False) for row in range(len(images))])

    def _cell(
        self, examples: Examples, clean: PerImageResults, tally: PerImageResults, won: bool, repeat: dict[str, Any]
    ) -> TransferResult:
        inquiry, loaded, members = self.panel.inquiry, self.loaded, self.panel.members
        plan = Plan([examples.threat], Criterion(loaded.images.labels), inquiry.seed, inquiry.device, True)
        evaluation = Evaluation(clean, [tally], self.findings | examples.findings)
        (row,) = Recorder(loaded, plan, repeat).rows(examples.attack.name, True, evaluation)
        blamed = {loaded.name: self.findings}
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
            pixel_space=loaded.images.shape,
            target_provenance=members[self.index].provenance,
            source_provenance=[members[index].provenance for index in examples.sources],
        )
