"""Whether results are good enough for CI."""

from collections.abc import Sequence
from enum import IntEnum

from robench.results.attack import AttackResult


class Outcome(IntEnum):
    """The values are exit statuses."""

    PASSED = 0
    FAILED = 1
    INCONCLUSIVE = 3


def floor_outcome(row: AttackResult, floor: float, allow_suspect: bool = False) -> Outcome:
    """A suspect figure can only be too high, so it can fail a gate but not pass one."""
    if row.robust_accuracy < floor:
        return Outcome.FAILED
    return Outcome.INCONCLUSIVE if row.verdict == "suspect" and not allow_suspect else Outcome.PASSED


def overall(outcomes: Sequence[Outcome]) -> Outcome:
    if Outcome.FAILED in outcomes:
        return Outcome.FAILED
    return max(outcomes, default=Outcome.INCONCLUSIVE)
