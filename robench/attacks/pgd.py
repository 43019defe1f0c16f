"""The PGD family: FGSM, PGD and CW∞ as papers report them."""

import math
from dataclasses import dataclass

from torch import Tensor

from robench.attacks.base import IDLE_SHARE, Attack, Problem
from robench.attacks.findings import Finding
from robench.attacks.state import AttackState, CandidateBatch, StepSchedule
from robench.attacks.threats import Threat
from robench.errors import InputError
from robench.results.attack_labels import PGD_STEPS

FEWEST_STEPS_TO_JUDGE = 10
OUT_OF_REACH = 0.2
"""A candidate that has stalled is only retired while more than this share of its clean margin remains."""


@dataclass(frozen=True)
class Pgd(Attack):
    name: str = "pgd"
    steps: int = PGD_STEPS
    step_size: float | None = None
    """In the threat model's own units. By default a quarter of ε, or more if so few steps would not cross the ball."""
    restarts: int = 1
    random_start: bool = True
    on_margin: bool = False
    knows_reject_class = True
    returns_failures = True

    @property
    def tunable(self) -> tuple[str, ...]:
        return () if self.name == "fgsm" else ("steps", "step_size", "restarts", "random_start")

    @property
    def nested(self) -> bool:  # type: ignore[override]
        return self.steps >= FEWEST_STEPS_TO_JUDGE

    def check(self, threat: Threat, targeted: bool) -> None:
        super().check(threat, targeted)
        if threat.norm != "l2" and self.step_size and self.step_size >= 1:
            raise InputError(f"--step-size is for pixels in [0, 1]: did you mean {self.step_size:g}/255?")

    def sizes(self, eps: float) -> list[float]:
        size = max(0.25, min(1.0, 2 / self.steps)) if self.step_size is None else self.step_size / eps
        return [size] * self.steps

    def run(self, problem: Problem) -> Tensor:
        state = AttackState(problem)
        if not problem.model.has_gradients:
            return state.best
        # One step has no later one to correct what 16 bits got wrong.
        schedule = StepSchedule(
            self.sizes(problem.threat.eps), precise=self.steps == 1, unscored=self.steps == self.restarts == 1
        )
        if sum(schedule.sizes) < IDLE_SHARE:  # a random start alone would hide that
            problem.log.findings.add(Finding.IDLE)
        for _ in range(self.restarts):
            self._restart(state, schedule)
        return state.best

    def _restart(self, state: AttackState, schedule: StepSchedule) -> None:
        findings = state.problem.log.findings
        batch = _EarlyStoppingBatch(state, schedule, 1 / self.restarts)
        start = state.threat.sample(batch.x_clean) if self.random_start else batch.x_clean
        on_margin = self.on_margin or Finding.ODD_SCALE in findings
        batch.descend(start, schedule, None if on_margin else state.criterion.cross_entropy)
        if batch.had_zero_gradient:
            findings.add(Finding.ZERO_GRADIENT)
        if len(batch.history) > self.steps >= FEWEST_STEPS_TO_JUDGE:
            late = (batch.history[self.steps * 9 // 10 - 1] >= 0) & (batch.values < 0)
            if late.sum() > max(1, 0.01 * len(late)):
                findings.add(Finding.CUT_SHORT)


class _EarlyStoppingBatch(CandidateBatch):
    """Also retires a candidate that is far from breaking, and at its recent rate would still be at the last step."""

    def __init__(self, state: AttackState, schedule: StepSchedule, share: float) -> None:
        super().__init__(state, state.survivors())
        self.steps, self.share = len(schedule.sizes), share
        self.window = max(FEWEST_STEPS_TO_JUDGE, math.ceil(3 / schedule.sizes[0]))
        self.far = OUT_OF_REACH * state.clean_gaps[self.images].amin(1)

    def unfinished(self, rows: Tensor) -> Tensor:
        rows = super().unfinished(rows)
        self.state.problem.advance(self.share / (self.steps + 1))
        if len(self.history) <= self.window:
            return rows
        rate = (self.history[-1 - self.window] - self.values) / self.window
        return rows[(self.values - rate * (self.steps - len(self.history)) <= self.far)[rows]]
