"""RobustBench's published results as rows of the leaderboard."""

from collections.abc import Callable, Sequence

from robench.data.published import PublishedEntry, published_entries
from robench.results.attack import threat_key
from robench.results.attack_labels import AUTOATTACK
from robench.results.leaderboard import LeaderboardEntry
from robench.results.statistics import wilson_interval

Board = list[LeaderboardEntry]


def beside_published(board: Board) -> Board:
    """With those on the same data set and under the same threat model, in order of robust accuracy."""
    first = max(board, key=lambda row: row.test_set is not None)  # results of release 0.1.0 do not say
    fitting = (one for one in _under_attack() if (one.dataset, _threat(one)) == (first.test_set, first.threat))
    return _in_order([*board, *(_row(one, first.data_fingerprint) for one in fitting)])


def published_boards(fits: Callable[[LeaderboardEntry], bool]) -> list[Board]:
    boards: dict[tuple[str, str], Board] = {}
    for row in filter(fits, (_row(one, one.dataset) for one in _under_attack())):
        boards.setdefault((row.dataset, row.threat), []).append(row)
    return [_in_order(board) for board in boards.values()]


def published_names() -> set[str]:
    return {entry.name for entry in _under_attack()}


def _under_attack() -> list[PublishedEntry]:
    return [entry for entry in published_entries() if entry.norm]


def _threat(entry: PublishedEntry) -> str:
    return threat_key(entry.norm or "", entry.eps or 0)


def _in_order(board: Sequence[LeaderboardEntry]) -> Board:
    return sorted(board, key=lambda row: -row.robust_accuracy)


def _row(entry: PublishedEntry, board_fingerprint: str) -> LeaderboardEntry:
    autoattack = entry.autoattack_accuracy or entry.robust_accuracy
    return LeaderboardEntry(
        rank=None,
        model=entry.name,
        dataset=entry.dataset,
        norm=entry.norm or "",
        eps=entry.eps or 0,
        threat=_threat(entry),
        samples=entry.samples,
        clean_correct=round(entry.clean_accuracy * entry.samples),
        robust_correct=round(entry.robust_accuracy * entry.samples),
        clean_accuracy=entry.clean_accuracy,
        robust_accuracy=entry.robust_accuracy,
        interval=wilson_interval(entry.robust_accuracy * entry.samples, entry.samples),
        pixel_distance=None,
        attacks=["autoattack", *(["others"] if entry.robust_accuracy < autoattack else [])],
        by_attack={AUTOATTACK: autoattack},
        verdict="suspect" if entry.unreliable else "ok",
        findings=["RobustBench flags its AutoAttack result as potentially unreliable."] if entry.unreliable else [],
        finding_codes=[],
        weak=False,
        model_checksum=None,
        data_fingerprint=board_fingerprint,
        created=None,
        transfers=[],
        test_set=entry.dataset,
        published=True,
        citation=entry.citation,
    )
