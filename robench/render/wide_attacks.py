"""The wide table of `attack`, of a suite and of the leaderboard."""

from collections.abc import Sequence
from dataclasses import dataclass

from robench.quantities import format_eps
from robench.render.labels import images_text, norm_name, weak_note
from robench.render.table import grouped
from robench.render.wide import CLEAN, Value, WideTable, shared
from robench.results.attack import AttackResult, Checkpoints, headline_rows
from robench.results.attack_labels import WORST, attack_label, weakest_first
from robench.results.leaderboard import LeaderboardEntry

MOST_COLUMNS = 6


@dataclass(frozen=True)
class _Accuracy:
    """Of one checkpoint under one attack."""

    row: AttackResult | LeaderboardEntry
    attack: str
    robust: float

    @property
    def published(self) -> bool:
        return isinstance(self.row, LeaderboardEntry) and self.row.published


def wide_attack_tables(results: Sequence[AttackResult]) -> list[WideTable]:
    """Only results on the same images share a table. Models and attacks are in the order given."""
    tables = []
    for rows in grouped(results, lambda row: (row.source_fingerprint or row.data_fingerprint, row.norm)).values():
        weak = [row for row in rows if row.weak] if any(row.weak for row in headline_rows(rows)) else []
        accuracies = [_Accuracy(row, attack_label(row), row.robust_accuracy) for row in rows]
        accuracies.sort(key=lambda one: one.attack == WORST)
        target = "" if rows[0].target is None else f", target {rows[0].target}"
        tables += _tables(accuracies, [one.attack for one in accuracies], weak_note(weak), target)
    return tables


def wide_leaderboard_tables(entries: Sequence[LeaderboardEntry]) -> list[WideTable]:
    tables = []
    for rows in grouped(entries, lambda row: (row.data_fingerprint, row.norm)).values():
        rows = [row for row in rows if row.eps] or rows
        accuracies = [_Accuracy(row, attack, share) for row in rows for attack, share in row.by_attack.items()]
        if len({one.attack for one in accuracies}) > 1:
            accuracies += [_Accuracy(row, WORST, row.robust_accuracy) for row in rows]
        notes = []
        if weak := dict.fromkeys(row.model for row in rows if row.weak and row.eps):
            notes.append(f"Only weak attacks ran on {', '.join(weak)}, so robustness may be overstated.")
        if any(row.published for row in rows):
            notes.append("Published results are RobustBench's, on its own test images.")
        attacks = sorted({one.attack for one in accuracies}, key=weakest_first)
        tables += _tables(accuracies, attacks, notes)
    return tables


def _tables(accuracies: list[_Accuracy], attacks: list[str], notes: list[str], more_title: str = "") -> list[WideTable]:
    """Several attacks at several ε get a table for each ε, if one would not fit on a page."""
    columns = {(one.attack, one.row.eps) for one in accuracies if one.attack != WORST}
    by_eps = grouped(sorted(accuracies, key=lambda one: one.row.eps), lambda one: one.row.eps)
    parts = by_eps.values() if len(columns) > MOST_COLUMNS and len(set(attacks)) > 1 else [accuracies]
    return [_table(part, attacks, notes, more_title) for part in parts]


def _table(accuracies: list[_Accuracy], attacks: list[str], notes: list[str], more_title: str) -> WideTable:
    first = min(accuracies, key=lambda one: one.published).row
    eps, attack = shared(one.row.eps for one in accuracies), shared(one.attack for one in accuracies)

    def column(one: _Accuracy) -> str:
        if eps is not None:
            return one.attack
        return f"ε = {format_eps(one.row.eps)}" if attack else f"{one.attack} {format_eps(one.row.eps)}"

    values, names = [], _row_names(accuracies)
    for model, own in grouped(accuracies, lambda one: names[id(one.row)]).items():
        clean = {one.row.model: one.row.clean_accuracy for one in own}
        values.append(Value(model, CLEAN, list(clean.values()), published=own[0].published))
        for header, same in grouped(own, column).items():
            # Two spellings of one attack are one column, with the lower result.
            lowest = [min(one.robust for one in its) for its in grouped(same, lambda one: one.row.model).values()]
            suspect = any(one.row.verdict == "suspect" for one in same)
            if len(lowest) == len(clean):  # a mean over some of the checkpoints would pass for one over all
                values.append(Value(model, header, lowest, suspect, published=own[0].published))
    if counts := {value.model: len(value.shares) for value in values if len(value.shares) > 1}:
        over = shared(counts.values()) or ", ".join(f"{count} ({model})" for model, count in counts.items())
        notes = [f"Mean ± standard deviation over {over} checkpoints.", *notes]
    threat = norm_name(first.norm) + (f" ε = {format_eps(eps)}" if eps is not None else "")
    under = f" under {attack}" if attack and eps is None else ""
    title = f"Accuracy (%){under} on {first.dataset}, {images_text(first.samples)}, {threat}{more_title}"
    in_order = sorted(accuracies, key=lambda one: (one.row.eps, attacks.index(one.attack)))
    worst = {column(one) for one in accuracies if one.attack == WORST}
    about = {"dataset": first.dataset, "norm": first.norm, "eps": eps, "samples": first.samples}
    return WideTable(title, about, values, notes, [CLEAN, *map(column, in_order)], worst)


def _row_names(accuracies: list[_Accuracy]) -> dict[int, str]:
    """By the id of a result. Checkpoints share a row only if they were given together."""
    groups: list[Checkpoints] = []
    names = {}
    for one in accuracies:
        row, name = one.row, one.row.model
        if group := row.checkpoints:
            groups += [group] if group not in groups else []
            place = [other for other in groups if other.name == group.name].index(group)
            name = f"{group.name} ({place + 1})" if place else group.name
        names[id(row)] = f"{name} (published)" if one.published else name
    return names
