"""Whether results are good enough for CI."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, Self

from robench.quantities import points
from robench.results.attack import WORST_CASE, AttackResult
from robench.results.record import Record
from robench.results.statistics import paired_p_value, sign_flip_p_value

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


@dataclass(frozen=True)
class Gate:
    name: str
    accuracy: Accuracy = "robust"
    allow_suspect: bool = False

    def floor(self, row: AttackResult, floor: float, bound: Bound = "estimate") -> GateResult:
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
        dropped = round((lost - gained) / (row.samples * per_image), 12) > tolerance
        named = None
        if dropped and p_value <= alpha and row.corruptions:
            outcome = Outcome.FAILED
        elif dropped and p_value <= alpha:
            rows = (gains < 0).nonzero()[0].tolist()
            named = [LostImage(index=int(row.images.index[at]), file=row.images.file[at]) for at in rows]
            outcome, reason = Outcome.FAILED, f"{reason}{BEFORE_LOST}{_naming(named)}"
        elif dropped and paired_p_value(int((before > 0).sum()), 0, one_sided=True) > alpha:
            outcome, reason = Outcome.INCONCLUSIVE, f"{reason}, and on so few images no drop could be significant"
        else:
            outcome, reason = self._qualified_pass(row, reason)
        return self._result(row, outcome, reason, measured=measured, reference=reference, p_value=p_value, lost=named)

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
