"""`robench.leaderboard`: stored results, ranked. It runs no model, and so imports no torch."""

from collections import defaultdict
from collections.abc import Sequence

from robench import progress
from robench.api.models import spellings
from robench.errors import InputError, unknown_name
from robench.files import PathLike
from robench.quantities import listed, parse_number
from robench.results.attack import AttackResult, TransferResult, threat_key
from robench.results.leaderboard import Key, LeaderboardEntry, ranked
from robench.results.provenance import Staleness, provenance_of, with_todays_checksums
from robench.results.record import stored_records


def leaderboard(
    model: str | Sequence[str] | None = None,
    *,
    dataset: PathLike | None = None,
    norm: str | None = None,
    eps: float | str | Sequence[float | str] | None = None,
) -> list[LeaderboardEntry]:
    """Ranks the stored results of `attack` and `transfer_matrix`, board by board. The arguments narrow them down."""
    radii = [parse_number(radius, "--eps") for radius in listed(eps)]
    rows = [*stored_records("attack", AttackResult), *stored_records("transfer-matrix", TransferResult)]
    stored = with_todays_checksums(sorted(rows, key=lambda row: row.created))
    staleness = Staleness(one for row in stored for one in (provenance_of(row), *getattr(row, "source_provenance", ())))
    fitting = [
        row
        for row in stored
        if (dataset is None or {row.dataset, row.repeat.get("dataset")}.intersection(spellings(dataset)))
        and (norm is None or row.norm == norm.lower())
        and (not radii or row.threat in (threat_key(row.norm, radius) for radius in radii))
    ]
    if stored and not fitting:
        known = dict.fromkeys(f"{row.dataset} ({row.threat})" for row in reversed(stored))
        raise InputError(f"no stored result fits these options; the latest are on {', '.join(list(known)[:5])}")
    names = {name for row in fitting for name in _names(row)}
    if stored and (unknown := set(listed(model)) - names):
        raise unknown_name("model among the stored results", min(unknown), names)
    wanted = [row for row in fitting if not listed(model) or _names(row).intersection(listed(model))]
    # The same weights may go by several names, and what broke one of them broke them all.
    evidence = defaultdict(list)
    for row in fitting:
        evidence[row.data_fingerprint, row.threat, row.model_checksum].append(row)
    boards: dict[tuple[str, str], dict[Key, list[AttackResult]]] = defaultdict(dict)
    replaced = set()
    for row in wanted:
        if staleness.is_current(provenance := provenance_of(row)):
            board = row.data_fingerprint, row.threat
            boards[board][provenance.name, row.model_checksum] = evidence[*board, row.model_checksum]
        else:
            replaced.add(row.model)
    if replaced:
        progress.say(f"Left out, as their weights were replaced or removed: results of {', '.join(sorted(replaced))}.")
    rankings = [ranked(models, staleness) for models in boards.values()]
    rankings.sort(key=lambda board: (board[0].dataset, board[0].norm, board[0].eps, -board[0].samples))
    return [entry for board in rankings for entry in board]


def _names(row: AttackResult) -> set[str]:
    """As shown, and exactly, such as NAME@DATASET."""
    return {row.model, provenance_of(row).origin.get("model") or row.model}
