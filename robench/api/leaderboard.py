"""`robench.leaderboard`: stored results, ranked. It runs no model, and so imports no torch."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from robench import progress
from robench.api.models import spellings
from robench.attacks.findings import RANDOM_OUTPUT
from robench.errors import InputError, unknown_name
from robench.files import PathLike
from robench.quantities import format_eps, listed, parse_number
from robench.results.attack import WORST_CASE, AttackResult, unpack_bits
from robench.results.leaderboard import LeaderboardEntry
from robench.results.provenance import Provenance
from robench.results.staleness import Staleness, provenance_of, with_todays_checksums
from robench.results.statistics import CHANCE, paired_p_value, wilson_interval
from robench.results.store import load_runs
from robench.results.transfer import TransferResult

Key = tuple[str, str]
"""A model's name and checksum."""
Board = tuple[str, str, float]

EPS_DIGITS = 12
"""Enough to keep 0.031 from 8/255, and few enough that two ways of writing one fraction meet."""


def leaderboard(
    model: str | Sequence[str] | None = None,
    *,
    dataset: PathLike | None = None,
    norm: str | None = None,
    eps: float | str | Sequence[float | str] | None = None,
) -> list[LeaderboardEntry]:
    """Ranks the stored results of `attack` and `transfer_matrix`, board by board. The arguments narrow them down."""
    radii = {round(parse_number(radius, "--eps"), EPS_DIGITS) for radius in listed(eps)}
    runs: list[Sequence[AttackResult]] = [
        *load_runs("attack", AttackResult),
        *load_runs("transfer-matrix", TransferResult),
    ]
    stored = with_todays_checksums(sorted((row for run in runs for row in run), key=lambda row: row.created))
    currency = Staleness(one for row in stored for one in (provenance_of(row), *getattr(row, "source_provenance", ())))
    fitting = [
        row
        for row in stored
        if (dataset is None or {row.dataset, row.repeat.get("dataset")}.intersection(spellings(dataset)))
        and (norm is None or row.norm == norm.lower())
        and (not radii or round(row.eps, EPS_DIGITS) in radii)
    ]
    if stored and not fitting:
        known = dict.fromkeys(f"{row.dataset} ({row.norm} {format_eps(row.eps)})" for row in reversed(stored))
        raise InputError(f"no stored result fits these options; the latest are on {', '.join(list(known)[:5])}")
    names = {name for row in fitting for name in _names(row)}
    for name in set(listed(model)) - names if stored else ():
        raise unknown_name("model among the stored results", name, names)
    wanted = [row for row in fitting if not listed(model) or _names(row).intersection(listed(model))]
    # The same weights may go by several names, and what broke one of them broke them all.
    evidence = defaultdict(list)
    for row in fitting:
        evidence[_board(row), row.model_checksum].append(row)
    boards: dict[Board, dict[Key, list[AttackResult]]] = defaultdict(dict)
    replaced = set()
    for row in wanted:
        if currency.is_current(provenance := provenance_of(row)):
            boards[_board(row)][provenance.name, row.model_checksum] = evidence[_board(row), row.model_checksum]
        else:
            replaced.add(row.model)
    if replaced:
        progress.say(f"Left out, as their weights were replaced or removed: results of {', '.join(sorted(replaced))}.")
    ranked = [_ranked(board, currency) for board in boards.values()]
    ranked.sort(key=lambda board: (board[0].dataset, board[0].norm, board[0].eps, -board[0].samples))
    return [standing for board in ranked for standing in board]


def _board(row: AttackResult) -> Board:
    return row.data_fingerprint, row.norm, round(row.eps, EPS_DIGITS)


def _names(row: AttackResult) -> set[str]:
    """As shown, and exactly, such as NAME@DATASET."""
    return {row.model, provenance_of(row).origin.get("model") or row.model}


def _ranked(board: dict[Key, list[AttackResult]], currency: Staleness) -> list[LeaderboardEntry]:
    namesakes, shared = Counter(name for name, _ in board), next(iter(board.values()))[0]
    names = {key: f"{key[0]} [{key[1][:6]}]" if namesakes[key[0]] > 1 else key[0] for key in board}
    entries = [_standing(names[key], rows, _transfers(key, rows, names, currency)) for key, rows in board.items()]
    entries.sort(key=lambda entry: (-entry[0].robust_accuracy, -entry[0].clean_accuracy, entry[0].model))
    standings = []
    for at, (standing, stood) in enumerate(entries):
        rank = 1 + sum(other.robust_accuracy > standing.robust_accuracy for other, _ in entries)
        update: dict[str, object] = {"rank": rank, "eps": shared.eps}
        for _, next_stood in entries[at + 1 : at + 2]:
            p_value = paired_p_value(int((stood & ~next_stood).sum()), int((next_stood & ~stood).sum()))
            update |= {"p_value": p_value, "tied_with_next": p_value >= CHANCE}
        standings.append(standing.model_copy(update=update))
    return standings


def _transfers(key: Key, rows: list[AttackResult], names: dict[Key, str], currency: Staleness) -> list[TransferResult]:
    """The latest cell from each current source, under the names that the board uses."""

    def named(models: list[Provenance]) -> str:
        return " + ".join(names.get((one.name, one.checksum), one.name) for one in models)

    cells = (
        row.model_copy(update={"model": names[key], "source": named(row.source_provenance)})
        for row in rows
        if isinstance(row, TransferResult)
        and row.target_provenance.name == key[0]
        and all(map(currency.is_current, row.source_provenance))
    )
    return list({(cell.source, cell.attack, cell.steps): cell for cell in cells}.values())


def _standing(
    name: str, rows: list[AttackResult], transfers: list[TransferResult]
) -> tuple[LeaderboardEntry, np.ndarray]:
    """One model's worst case, and which images stood."""
    latest, lowest = rows[-1], min(rows, key=lambda row: row.robust_accuracy)
    # Over many runs, a random model would lose every image once by chance.
    is_random = any(RANDOM_OUTPUT in finding for row in rows for finding in _own_findings(row))
    bits = [unpack_bits(row.robust_bits, row.samples) for row in ([lowest] if is_random else rows)]
    stood = np.logical_and.reduce(bits)
    standing = lowest.robust_accuracy * lowest.samples if is_random else int(stood.sum())
    return LeaderboardEntry(
        **latest.model_dump(include={"dataset", "norm", "eps", "samples", "model_checksum", "data_fingerprint"}),
        **latest.model_dump(include={"clean_correct", "clean_accuracy", "created"}),
        rank=0,
        model=name,
        robust_correct=round(standing),
        robust_accuracy=standing / latest.samples,
        interval=wilson_interval(standing, latest.samples),
        pixel_distance=max(row.pixel_distance for row in rows),
        attacks=sorted({_attack_name(row) for row in rows if row.attack != WORST_CASE}),
        verdict="suspect" if any(map(_is_suspect, rows)) else "ok",
        findings=list(dict.fromkeys(finding for row in rows for finding in _own_findings(row))),
        weak=all(row.weak for row in rows),
        transfers=transfers,
    ), stood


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
