"""The transfer matrix: each source is attacked once, and every target is scored on those same examples."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import IO, Any

import torch
from torch import Tensor

from robench.analysis.spool import Spool, spool_file
from robench.attacks.base import Attack
from robench.attacks.findings import SUSPECT, Finding, codes, sentences
from robench.attacks.pgd import Pgd
from robench.attacks.threats import Threat
from robench.attacks.transfer.attack import ManyCopies
from robench.evaluation.config import EvalConfig
from robench.evaluation.measurement import Measured, analysis_fields, measure, pixels, scores
from robench.evaluation.records import accuracy_fields
from robench.evaluation.robustness import attack_images
from robench.evaluation.task import EvalTask, Run
from robench.execution.executor import Executor
from robench.loading.group import ModelGroup
from robench.loading.model_and_data import ModelAndData
from robench.results.attack import Provenance, TransferResult
from robench.results.statistics import CHANCE, paired_p_value

CONTROL = Pgd(steps=50)
"""The white-box attack on a target that is not a source, or whose own examples were not made to break it."""


@dataclass(frozen=True)
class _Examples:
    """What one attack made of all the images, on one source or ensemble."""

    name: str
    sources: list[ModelAndData]
    attack: Attack
    spool: Spool
    made: Measured
    payer: ModelAndData
    """The target whose cell includes the cost of making them: the white-box one, or else the first."""


def transfer_cells(
    group: ModelGroup,
    sources: list[list[int]],
    targets: list[int],
    config: EvalConfig,
    executor: Executor,
    repeat: dict[str, Any],
) -> list[TransferResult]:
    """Row by row. Each of `sources` is one member of the group, or several as an ensemble."""
    tasks, images = [EvalTask(member, config) for member in group.members], group.members[0].images

    def attack_source(members: list[int], file: IO[bytes]) -> list[_Examples]:
        payer = group.members[next((index for index in members if index in targets), targets[0])]
        made = []
        with ExitStack() as stack:
            models = [stack.enter_context(group.in_memory(index)) for index in members]
            run = stack.enter_context(tasks[members[0]].started(executor, ensemble=models[1:]))
            for attack, threat in config.pairs:
                measured = measure(run, attack, threat, [pixels], spools={"example": (spool := Spool(file))})
                made.append(_Examples(" + ".join(one.name for one in models), models, attack, spool, measured, payer))
        return made

    def score_target(index: int, made: list[_Examples]) -> list[TransferResult]:
        with group.in_memory(index), tasks[index].started(executor, attacks=False) as run:
            return _Target(run).cells(made, repeat)

    with spool_file(len(sources) * len(config.pairs) * len(images) * math.prod(images.shape)) as file:
        made = [examples for members in sources for examples in attack_source(members, file)]
        columns = [score_target(index, made) for index in targets]
    return [cell for row in zip(*columns, strict=True) for cell in row]


class _Target:
    """One column of the matrix."""

    def __init__(self, run: Run) -> None:
        self.run, self.loaded = run, run.task.loaded
        self.clean = measure(run, None, run.task.config.threats[0], [scores])
        self.findings = set(self.clean.findings)
        self._correct_under_control: dict[Threat, Tensor] = {}

    def cells(self, made: list[_Examples], repeat: dict[str, Any]) -> list[TransferResult]:
        scored = [(examples, self._score(examples)) for examples in made]
        scored[0][1].cost += self.clean.cost
        # Attacks on many copies are weaker on their source, so an honest model's own can lose to a transfer.
        white_box = {
            (examples.attack.name, its.threat): its.columns["correct"] > 0.5
            for examples, its in scored
            if len(examples.sources) == 1
            and self._is_white_box(examples)
            and not isinstance(examples.attack, ManyCopies)
        }
        wins = [
            not self._is_white_box(examples)
            and self._beats_white_box(its, white_box.get((examples.attack.name, its.threat)))
            for examples, its in scored
        ]
        # The other findings say how an attack was run on a model, and none was on a target.
        self.findings &= SUSPECT
        if any(wins):
            self.findings.add(Finding.TRANSFER_WON)
        return [self._cell(examples, its, won, repeat) for (examples, its), won in zip(scored, wins, strict=True)]

    def _is_white_box(self, examples: _Examples) -> bool:
        """The same weights may go by two names."""
        return any(source.checksum == self.loaded.checksum for source in examples.sources)

    def _score(self, examples: _Examples) -> Measured:
        measured = measure(self.run, examples.spool, examples.made.threat, [scores])
        self.findings |= measured.findings
        if examples.payer is self.loaded:
            measured.cost += examples.made.cost
        # An image that is wrong already does not become robust by being perturbed.
        wrong = self.clean.columns["correct"] == 0
        for name in ("correct", "success"):
            measured.columns[name][wrong] = self.clean.columns[name][wrong]
        return measured

    def _beats_white_box(self, transfer: Measured, robust: Tensor | None) -> bool:
        """`robust` is under the target's own examples, or None to compare with the control attack."""
        correct = self.clean.columns["correct"] > 0.5
        broken = correct & (transfer.columns["correct"] <= 0.5)
        if robust is None:
            # On an honest model, what a transfer broke falls in a step or two, and the other images are spared.
            robust = self._control(broken, transfer)
            if (robust & broken).any():
                robust = self._control(correct, transfer)
        lost, gained = int((robust & broken).sum()), int((correct & ~robust & ~broken).sum())
        return lost > gained and paired_p_value(lost, gained, one_sided=True) < CHANCE

    def _control(self, wanted: Tensor, transfer: Measured) -> Tensor:
        """Which images are robust to the control attack, of those `wanted` now or earlier."""
        correct = self._correct_under_control.setdefault(transfer.threat, torch.full(wanted.shape, torch.nan))
        if len(rows := (wanted & correct.isnan()).nonzero()[:, 0]):
            results = attack_images(self.run, CONTROL, [transfer.threat], rows)
            correct[rows] = results.attacked[0]["correct"][rows]
            self.findings |= results.findings
            transfer.cost += results.costs[0]
        return correct > 0.5

    def _cell(self, examples: _Examples, scored: Measured, won: bool, repeat: dict[str, Any]) -> TransferResult:
        findings = {self.loaded.name: self.findings}
        findings[examples.name] = findings.get(examples.name, set()) | examples.made.findings
        both = replace(scored, findings=self.findings | examples.made.findings)
        fields = analysis_fields(self.run.task, examples.attack, both)
        fields |= accuracy_fields(self.run, self.clean.columns, scored.columns, scored.cost)
        fields["findings"] = [f"{name}: {text}" for name, found in findings.items() for text in sentences(found)]
        fields["finding_codes"] = codes(findings[self.loaded.name])
        clean, robust = fields["clean_accuracy"], fields["robust_accuracy"]
        return TransferResult(
            **fields,
            source_finding_codes=codes(examples.made.findings),
            weak=True,
            repeat=repeat,
            source=examples.name,
            white_box=self._is_white_box(examples),
            success_rate=max(0, 1 - robust / clean) if clean else None,
            success_rate_over_all=1 - robust,
            beats_white_box=won,
            suspects=[name for name, found in findings.items() if found & SUSPECT],
            pixel_space=self.loaded.images.shape,
            target_provenance=Provenance.model_validate(self.loaded, from_attributes=True),
            source_provenance=[Provenance.model_validate(one, from_attributes=True) for one in examples.sources],
        )
