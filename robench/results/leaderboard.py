"""Ranking the models that were tested on the same images under the same threat model."""

from collections import Counter
from typing import ClassVar, Literal

import numpy as np

from robench.results.attack import (
    RANDOM_MODEL,
    UNION,
    WORST_CASE,
    AttackResult,
    Checkpoints,
    Provenance,
    TransferResult,
    with_checksum,
)
from robench.results.attack_labels import attack_label
from robench.results.provenance import History
from robench.results.record import MayBeNaN, Record
from robench.results.statistics import CHANCE, sign_flip_p_value, wilson_interval

Key = tuple[str, str]
"""A model's name and checksum."""


class LeaderboardEntry(Record):
    """Only rows with the same `data_fingerprint` and `threat` are ranked against each other."""

    rank: int | None
    """None for a published result, as are the other fields that only a run can give."""
    model: str
    dataset: str
    norm: str
    eps: float
    samples: int
    clean_correct: int | None
    robust_correct: int
    """Images that no attack broke."""
    clean_accuracy: MayBeNaN
    robust_accuracy: float
    interval: tuple[float, float]
    pixel_distance: float | None
    """The most that any example changed any pixel."""
    attacks: list[str]
    verdict: Literal["ok", "suspect"]
    findings: list[str]
    weak: bool
    """Only attacks weaker than the default ran, so the robust accuracy may be too high."""
    p_value: float | None = None
    """Of the exact paired test against the next row."""
    tied_with_next: bool = False
    """The test cannot tell their difference from chance."""
    model_checksum: str | None
    data_fingerprint: str
    created: str | None
    """When the latest of its results was."""
    transfers: list[TransferResult]
    """The cells of transfer matrices in which it is the target."""
    threat: str
    finding_codes: list[str]
    by_attack: dict[str, float]
    """The lowest robust accuracy under each attack alone."""
    checkpoints: Checkpoints | None = None
    test_set: str | None = None
    published: bool = False
    """It is RobustBench's result. Its `data_fingerprint` only says which board it is shown on."""
    citation: str | None = None
    input: str | None = None
    """How the images were brought to the model's size."""
    mce: float | None = None
    """The mean corruption error, on ImageNet-C."""
    corruptions: str | None = None
    """`threat` again if it is a selection of corruptions, since CSV has only `norm` and `eps`."""
    access: str | None = None
    queries: int | None = None
    surrogate: str | None = None

    not_in_csv: ClassVar[set[str]] = {"transfers", "by_attack", "checkpoints", "test_set", "input"}
    in_csv_if_set: ClassVar[set[str]] = {
        "published",
        "citation",
        "mce",
        "corruptions",
        "access",
        "queries",
        "surrogate",
    }

    @property
    def has_several_norms(self) -> bool:
        """`eps` is then that of the first."""
        return UNION in self.norm


def ranked(board: dict[Key, list[AttackResult]], history: History) -> list[LeaderboardEntry]:
    namesakes = Counter(name for name, _ in board)
    eps = next(iter(board.values()))[0].eps
    names = {key: with_checksum(*key) if namesakes[key[0]] > 1 else key[0] for key in board}
    entries = [_entry(key[0], names[key], rows, _transfers(key, rows, names, history)) for key, rows in board.items()]
    entries.sort(key=lambda pair: (-pair[0].robust_accuracy, -(pair[0].clean_correct or 0), pair[0].model))
    ranking = []
    for at, (entry, robust) in enumerate(entries):
        rank = 1 + sum(other.robust_accuracy > entry.robust_accuracy for other, _ in entries)
        update: dict[str, object] = {"rank": rank, "eps": eps}
        if at + 1 < len(entries):
            _, next_robust = entries[at + 1]
            p_value = sign_flip_p_value(robust - next_robust)
            update |= {"p_value": p_value, "tied_with_next": p_value >= CHANCE}
        ranking.append(entry.model_copy(update=update))
    return ranking


def _transfers(key: Key, rows: list[AttackResult], names: dict[Key, str], history: History) -> list[TransferResult]:
    """The latest cell from each current source, under the names that the board uses."""

    def named(models: list[Provenance]) -> str:
        return " + ".join(names.get(history.key(one), history.key(one)[0]) for one in models)

    cells = (
        row.model_copy(update={"model": names[key], "source": named(row.source_provenance)})
        for row in rows
        if isinstance(row, TransferResult)
        and history.key(row.target_provenance) == key
        and all(map(history.is_current, row.source_provenance))
    )
    return list({(cell.source, cell.attack, cell.steps): cell for cell in cells}.values())


def _entry(
    name: str, shown_name: str, rows: list[AttackResult], transfers: list[TransferResult]
) -> tuple[LeaderboardEntry, np.ndarray]:
    """One model's worst case, and which images are robust."""
    latest, lowest = rows[-1], min(rows, key=lambda row: row.robust_accuracy)
    finding_codes = list(dict.fromkeys(code for row in rows for code in row.finding_codes))
    # Over many runs, a random model would lose every image once by chance. So would any under corruptions.
    is_random = RANDOM_MODEL in finding_codes or latest.corruptions
    robust = np.minimum.reduce([row.correct_counts() for row in ([lowest] if is_random else rows)])
    count = lowest.robust_accuracy * lowest.samples if is_random else int(robust.sum())
    # The lowest comes last, and so is the one that stays.
    single = sorted((row for row in rows if row.attack != WORST_CASE), key=lambda row: -row.robust_accuracy)
    return LeaderboardEntry(
        **latest.model_dump(include={"dataset", "norm", "eps", "samples", "model_checksum", "data_fingerprint"}),
        **latest.model_dump(include={"clean_correct", "clean_accuracy", "created", "input"}),
        threat=latest.board_threat,
        surrogate=latest.surrogate,
        access=latest.access,
        queries=latest.queries,
        rank=0,
        model=shown_name,
        robust_correct=round(count),
        robust_accuracy=count / latest.samples,
        interval=wilson_interval(count, latest.samples),
        pixel_distance=None if latest.corruptions else max(row.pixel_distance for row in rows),
        attacks=sorted({_attack_name(row) for row in rows if row.attack != WORST_CASE}),
        verdict="suspect" if any(map(_is_suspect, rows)) else "ok",
        findings=list(dict.fromkeys(finding for row in rows for finding in _own_findings(row))),
        finding_codes=finding_codes,
        weak=all(row.weak for row in rows),
        transfers=transfers,
        corruptions=latest.threat if latest.corruptions else None,
        mce=lowest.corruptions.mce if lowest.corruptions else None,
        by_attack={
            ("" if row.target is None else "Targeted ") + attack_label(row): row.robust_accuracy for row in single
        },
        checkpoints=next((row.checkpoints for row in reversed(rows) if row.model == name), None),
        test_set=next((row.test_set.name for row in rows if row.test_set), None),
    ), robust


def _attack_name(row: AttackResult) -> str:
    if isinstance(row, TransferResult) and row.source != row.model:
        return "transfer"
    return row.attack if row.target is None else f"targeted {row.attack}"


def _is_suspect(row: AttackResult) -> bool:
    """A masked source says nothing against its targets."""
    return row.model in row.suspects if isinstance(row, TransferResult) else row.verdict == "suspect"


def _own_findings(row: AttackResult) -> list[str]:
    if not isinstance(row, TransferResult):
        return row.findings
    prefix = f"{row.model}: "
    return [finding.removeprefix(prefix) for finding in row.findings if finding.startswith(prefix)]
