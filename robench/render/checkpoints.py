"""Which checkpoints share a row, and what that row is called."""

from collections.abc import Callable, Sequence

from robench.render.table import grouped
from robench.results.attack import AttackResult, Checkpoints, with_means
from robench.results.leaderboard import LeaderboardEntry


def regrouped[R: (AttackResult, LeaderboardEntry)](rows: Sequence[R], images: Callable[[R], str]) -> list[R]:
    """Of the checkpoints that were given together, only those with the same images and threat model stay so.

    The others may have stopped early elsewhere, or have been renamed or replaced since.
    """

    def key(row: R) -> str:
        return repr((row.checkpoints, row.dataset, images(row), row.threat))

    present = {its: sorted({row.model for row in same}) for its, same in grouped(rows, key).items()}
    return [row.model_copy(update={"checkpoints": _narrowed(row.checkpoints, present[key(row)])}) for row in rows]


def as_shown(results: Sequence[AttackResult]) -> list[AttackResult]:
    """For tables and plots. The records themselves keep the checkpoints as they were given, to repeat the run."""
    return with_means(regrouped(results, lambda row: row.images_key))


def _narrowed(given: Checkpoints | None, models: list[str]) -> Checkpoints | None:
    if given is None or len(models) >= len(given.weights):
        return given
    return Checkpoints(name=_joint_name(models), weights=models) if len(models) > 1 else None


def _joint_name(models: list[str]) -> str:
    """`net (a.pth)` and `net (b.pth)` make `net (a.pth, b.pth)`."""
    network, bracket, _ = models[0].rpartition(" (")
    if not bracket or not all(model.startswith(network + bracket) and model.endswith(")") for model in models):
        return ", ".join(models)
    return f"{network} ({', '.join(model.removeprefix(network + bracket)[:-1] for model in models)})"
