"""Whether results are good enough for CI."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from robench.quantities import points
from robench.results.attack import WORST_CASE, AttackResult
from robench.results.record import Record
from robench.results.statistics import paired_p_value, sign_flip_p_value, wilson_interval

EARLY_STOP_RISK = 0.001
"""For all the gates of a run together."""

Accuracy = Literal["robust", "clean"]
Bound = Literal["estimate", "lower"]
MOST_NAMED = 20
"""In a message. The record has them all."""


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"

    @property
    def exit_status(self) -> int:
        return {"passed": 0, "failed": 1, "inconclusive": 3}[self]


class LostImage(Record):
    index: int
    file: str | None


class GateResult(Record):
    """One gate's outcome on one result."""

    gate: str
    subject: str
    """Which model, images and threat model."""
    outcome: Outcome
    reason: str
    measured: float
    reference: float
    """The floor, or the baseline's accuracy."""
    p_value: float | None = None
    settled: bool = Field(default=True, exclude=True)
    """False while a sample of the images is too small to say what all of them would."""
    lost: list[LostImage] | None = None
    """If a baseline gate failed: the images that were correct in the baseline, and are not now."""


Gates = Sequence[tuple[AttackResult, GateResult]]
"""Each with the result that it judged."""


class GatedResult(AttackResult):
    gates: list[GateResult]

    @classmethod
    def of(cls, row: AttackResult, gates: list[GateResult]) -> Self:
        gated = cls(**dict(row), gates=gates)
        return gated if row.corruptions else gated.with_images(row.images)


class SuiteResult(Record):
    name: str
    results: list[GatedResult]
    wide: bool = False
    """Whether the suite asks for the wide table."""

    @property
    def gates(self) -> list[GateResult]:
        return [gate for row in self.results for gate in row.gates]

    @property
    def outcome(self) -> Outcome:
        return overall(gate.outcome for gate in self.gates)

    @property
    def passed(self) -> bool:
        """There are gates, and every one passed."""
        return self.outcome is Outcome.PASSED

    def explain(self) -> str:
        """A line for each gate that did not pass."""
        held = [gate for gate in self.gates if gate.outcome is not Outcome.PASSED]
        lines = [f"Gate {gate.outcome}: {gate.subject}: {gate.reason}." for gate in held]
        return "\n".join(lines) or ("Every gate passed." if self.gates else "No gate was judged.")


def overall(outcomes: Iterable[Outcome]) -> Outcome:
    found = set(outcomes)
    if Outcome.FAILED in found:
        return Outcome.FAILED
    return Outcome.PASSED if found == {Outcome.PASSED} else Outcome.INCONCLUSIVE


def _attacks_of(row: AttackResult) -> str:
    return " and ".join(row.repeat["attack"]) if row.attack == WORST_CASE else row.attack


BEFORE_LOST = ". Lost images: "


def _naming(lost: list[LostImage]) -> str:
    names = ", ".join(one.file or str(one.index) for one in lost[:MOST_NAMED])
    return names + (f" and {len(lost) - MOST_NAMED:,} more" if len(lost) > MOST_NAMED else "")


def _on_sample(row: AttackResult) -> str:
    return f", on a sample of {row.samples:,} of the {row.sampled_from:,} images, which settles it"


@dataclass(frozen=True)
class Gate:
    name: str
    accuracy: Accuracy = "robust"
    allow_suspect: bool = False
    risk: float = EARLY_STOP_RISK
    """Of deciding otherwise on a sample than on all of the images."""

    def floor(self, row: AttackResult, floor: float, bound: Bound = "estimate") -> GateResult:
        if row.sampled_from:
            return self._floor_on_sample(row, row.sampled_from, floor, bound)
        measured, what = self._share(row), self._what(row)
        if bound == "lower":
            measured = (row.interval if self.accuracy == "robust" else row.clean_interval)[0]
            what = f"the lower bound of {what}"
        if round(measured, 12) < floor:  # as floors are rounded, so that 2/3 meets a floor of 2/3
            outcome, reason = Outcome.FAILED, f"{what} is {measured:.2%}, under {floor:.2%}"
        else:
            outcome, reason = self._qualified_pass(row, f"{what} is {measured:.2%}, against a floor of {floor:.2%}")
        return self._result(row, outcome, reason, measured=measured, reference=floor)

    def no_regression(self, row: AttackResult, baseline: AttackResult, alpha: float, tolerance: float) -> GateResult:
        """Both must be of the same images. It fails on a drop that is both significant and beyond `tolerance`."""
        whole = baseline.correct_counts(self.accuracy)
        if row.sampled_from:
            assert row.images.places is not None
            baseline = baseline.narrowed(row.images.places)
        before = baseline.correct_counts(self.accuracy)
        gains = row.correct_counts(self.accuracy) - before
        lost, gained = int(-gains[gains < 0].sum()), int(gains[gains > 0].sum())
        p_value = sign_flip_p_value(gains, one_sided=True)
        measured, reference = self._share(row), self._share(baseline)
        whose = "the baseline" if baseline.model == row.model else f"the baseline {baseline.model}"
        reason = (
            f"{self._what(row)} is {measured:.2%}, against {reference:.2%} for {whose} "
            f"({lost} lost, {gained} gained, p = {p_value:.2g}, tolerance {points(tolerance)})"
        )
        if baseline.input not in (None, row.input):
            reason += f", on the same source images as {row.input} where the baseline had {baseline.input}"
        per_image = row.corruptions.size if row.corruptions and self.accuracy == "robust" else 1

        def outcome_of(lost: int, gained: int, p_value: float) -> Outcome:
            if round((lost - gained) / (len(whole) * per_image), 12) <= tolerance:
                return Outcome.PASSED
            if p_value <= alpha:
                return Outcome.FAILED
            is_powerless = paired_p_value(int((whole > 0).sum()), 0, one_sided=True) > alpha
            return Outcome.INCONCLUSIVE if is_powerless else Outcome.PASSED

        outcomes, named = {outcome_of(lost, gained, p_value)}, None
        if row.sampled_from:
            extremes = self._extremes(lost, gained, before, whole)
            outcomes = {outcome_of(*one, paired_p_value(*one, one_sided=True)) for one in extremes}
            reason += _on_sample(row)
        if outcomes == {Outcome.FAILED} and row.corruptions:
            outcome = Outcome.FAILED
        elif outcomes == {Outcome.FAILED}:
            rows = (gains < 0).nonzero()[0].tolist()
            named = [LostImage(index=int(row.images.index[at]), file=row.images.file[at]) for at in rows]
            outcome, reason = Outcome.FAILED, f"{reason}{BEFORE_LOST}{_naming(named)}"
        elif outcomes != {Outcome.PASSED}:
            outcome, reason = Outcome.INCONCLUSIVE, f"{reason}, and on so few images no drop could be significant"
        else:
            outcome, reason = self._qualified_pass(row, reason)
        fields = {"measured": measured, "reference": reference, "p_value": p_value, "lost": named}
        return self._result(row, outcome, reason, **fields, settled=len(outcomes) == 1)

    def _floor_on_sample(self, row: AttackResult, population: int, floor: float, bound: Bound) -> GateResult:
        from robench.results.sequential import reaches

        def passes(correct: int) -> bool:
            share = wilson_interval(correct, population)[0] if bound == "lower" else correct / population
            return round(share, 12) >= floor

        needed = bisect_left(range(population + 1), True, key=passes)
        answer = reaches(needed, int(row.correct_counts(self.accuracy).sum()), row.samples, population, self.risk)
        measured = self._share(row)
        reason = f"{self._what(row)} is {measured:.2%}, against a floor of {floor:.2%}{_on_sample(row)}"
        outcome, reason = self._qualified_pass(row, reason) if answer else (Outcome.FAILED, reason)
        return self._result(row, outcome, reason, measured=measured, reference=floor, settled=answer is not None)

    def _extremes(self, lost: int, gained: int, before: np.ndarray, whole: np.ndarray) -> list[tuple[int, int]]:
        """The best and the worst that all images could lose and gain. `before` is the baseline's sample of `whole`."""
        from robench.results.sequential import total_bounds

        right, all_right = int(before.sum()), int(whole.sum())
        losses = total_bounds(lost, right, all_right, self.risk / 2)
        gains = total_bounds(gained, len(before) - right, len(whole) - all_right, self.risk / 2)
        return [(losses[0], gains[1]), (losses[1], gains[0])]

    def _result(self, row: AttackResult, outcome: Outcome, reason: str, **fields: Any) -> GateResult:
        threat = f", {row.threat}" if self.accuracy == "robust" else ""
        # CI shows only the name of a test that passed.
        weak = f" ({_attacks_of(row)} alone)" if self.accuracy == "robust" and row.weak else ""
        subject = f"{row.model} on {row.dataset}{threat}"
        return GateResult(gate=self.name + weak, subject=subject, outcome=outcome, reason=reason, **fields)

    def _what(self, row: AttackResult) -> str:
        return "mean accuracy" if row.corruptions and self.accuracy == "robust" else f"{self.accuracy} accuracy"

    def _share(self, row: AttackResult) -> float:
        return row.robust_accuracy if self.accuracy == "robust" else row.clean_accuracy

    def _qualified_pass(self, row: AttackResult, reason: str) -> tuple[Outcome, str]:
        """A suspect accuracy can only be too high, so it can fail a gate but not pass one. A weak attack is named."""
        if self.accuracy == "clean":
            return Outcome.PASSED, reason
        if row.weak:
            reason += f", under {_attacks_of(row)} alone, which may overstate robustness"
        if row.verdict != "suspect":
            return Outcome.PASSED, reason
        if self.allow_suspect:
            return Outcome.PASSED, f"{reason}, and the result is suspect, which was allowed"
        return Outcome.INCONCLUSIVE, f"{reason}, but the result is suspect (--allow-suspect accepts it)"
