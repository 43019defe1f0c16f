"""`robench.leaderboard`: stored results, ranked. It runs no model, and so imports no torch."""

from collections import defaultdict
from collections.abc import Sequence

from robench import progress
from robench.api.models import spellings
from robench.errors import InputError, unknown_name
from robench.files import PathLike
from robench.quantities import listed, parse_number
from robench.results.attack import AttackResult, TransferResult, split_key, threat_key
from robench.results.corruptions import CORRUPTIONS
from robench.results.leaderboard import Key, LeaderboardEntry, ranked
from robench.results.provenance import History, provenance_of, with_todays_checksums
from robench.results.published import beside_published, published_boards, published_names
from robench.results.record import stored_records

Names = str | Sequence[str] | None
Radii = float | str | Sequence[float | str] | None


def leaderboard(
    model: Names = None,
    *,
    dataset: PathLike | None = None,
    norm: str | None = None,
    eps: Radii = None,
    published: bool = False,
) -> list[LeaderboardEntry]:
    """Ranks the stored results of `attack`, `corruptions` and `transfer_matrix`. The arguments narrow them down.

    With `published`, RobustBench's results are among those on its data sets, or alone if there are none of those.
    `model` may then name the published ones to keep.
    """
    chosen = published_names() & set(listed(model)) if published else set()
    own = [name for name in listed(model) if name not in chosen]
    results = StoredResults(own, dataset=dataset, norm=norm, eps=eps, may_be_empty=published)
    rankings = [ranked(models, results.history) for models in results.boards()]
    rankings.sort(key=lambda board: (board[0].dataset, board[0].norm, board[0].eps, -board[0].samples))
    if published:
        rankings = [beside_published(board) for board in rankings]
        if not any(entry.published for board in rankings for entry in board):
            if not (alone := published_boards(results.fits)):
                raise InputError("no published result fits these options: they are on cifar10, cifar100 and imagenet")
            progress.say("No stored result is on RobustBench's test images and under its threat model.")
            rankings += alone
    entries = [entry for board in rankings for entry in board]
    if absent := chosen - {entry.model for entry in entries}:
        raise InputError(f"{min(absent)} has no published result on these images under this threat model")
    return [entry for entry in entries if not (chosen and entry.published) or entry.model in chosen]


class StoredResults:
    """Those that the options of `leaderboard` select."""

    def __init__(
        self,
        model: Names = None,
        *,
        dataset: PathLike | None = None,
        norm: str | None = None,
        eps: Radii = None,
        may_be_empty: bool = False,
    ) -> None:
        self._models, self._dataset, self._norm = set(listed(model)), dataset, norm
        self._radii = [parse_number(radius, "--eps") for radius in listed(eps)]
        rows = [*stored_records("attack", AttackResult), *stored_records("transfer-matrix", TransferResult)]
        rows += stored_records(CORRUPTIONS, AttackResult)
        stored = with_todays_checksums(sorted(rows, key=lambda row: row.created))
        uses = (one for row in stored for one in (provenance_of(row), *getattr(row, "source_provenance", ())))
        self.history, self._fitting = History(uses), list(filter(self.fits, stored))
        if stored and not self._fitting and not may_be_empty:
            known = dict.fromkeys(f"{row.dataset} ({row.threat})" for row in reversed(stored))
            raise InputError(f"no stored result fits these options; the latest are on {', '.join(list(known)[:5])}")
        names = {name for row in self._fitting for name in _names(row)}
        if stored and (unknown := self._models - names):
            raise unknown_name("model among the stored results", min(unknown), names)

    def fits(self, row: AttackResult | LeaderboardEntry) -> bool:
        datasets = {row.dataset}
        if isinstance(row, AttackResult):
            datasets |= {row.repeat.get("dataset", ""), row.test_set.name if row.test_set else ""}
        return (
            (self._dataset is None or not datasets.isdisjoint(spellings(self._dataset)))
            and (self._norm is None or row.norm == self._norm.lower())
            and (not self._radii or split_key(row.threat)[0] in (threat_key(row.norm, eps) for eps in self._radii))
        )

    def boards(self) -> list[dict[Key, list[AttackResult]]]:
        """For each set of images and threat model, the current results of each model."""
        # The same weights may go by several names, and what broke one of them broke them all.
        evidence = defaultdict(list)
        for row in self._fitting:
            evidence[row.data_fingerprint, row.board_threat, row.model_checksum].append(row)
        boards: dict[tuple[str, str], dict[Key, list[AttackResult]]] = defaultdict(dict)
        replaced = set()
        for row in (row for row in self._fitting if not self._models or _names(row) & self._models):
            if self.history.is_current(provenance := provenance_of(row)):
                board = row.data_fingerprint, row.board_threat
                boards[board][self.history.key(provenance)] = evidence[*board, row.model_checksum]
            else:
                replaced.add(row.model)
        if names := ", ".join(sorted(replaced)):
            progress.say(f"Left out, as their weights were replaced or removed: results of {names}.")
        return list(boards.values())

    def rows(self) -> list[AttackResult]:
        return [row for board in self.boards() for rows in board.values() for row in rows]


def _names(row: AttackResult) -> set[str]:
    """As shown, and exactly, such as NAME@DATASET."""
    return row.aliases | {provenance_of(row).origin.get("model") or row.model}
