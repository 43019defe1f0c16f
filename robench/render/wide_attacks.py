"""The wide table of `attack`, of a suite and of the leaderboard."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from robench.quantities import format_eps
from robench.render.attack import median_text
from robench.render.checkpoints import regrouped
from robench.render.labels import early_stop_note, family_text, images_text, radius_text, threat_text, weak_note
from robench.render.table import grouped
from robench.render.wide import CLEAN, Value, WideTable, shared
from robench.results.attack import TRAINING_IMAGES, AttackResult, Checkpoints, headline_rows
from robench.results.attack_labels import WORST, attack_label, weakest_first
from robench.results.corruptions import CORRUPTIONS
from robench.results.leaderboard import LeaderboardEntry

MOST_COLUMNS, PUBLISHED_IN_TABLES = 6, 24
type Row = AttackResult | LeaderboardEntry


@dataclass(frozen=True)
class _Accuracy[R: Row]:
    """Of one checkpoint under one attack."""

    row: R
    attack: str
    robust: float

    @property
    def published(self) -> bool:
        return isinstance(self.row, LeaderboardEntry) and self.row.published


def wide_attack_tables(results: Sequence[AttackResult]) -> list[WideTable]:
    """Only results on the same images share a table. Models and attacks are in the order given."""
    tables = []
    for rows, which in _by_images(results, lambda row: row.images_key):
        accuracies = [_Accuracy(row, attack_label(row), row.robust_accuracy) for row in rows]
        accuracies.sort(key=lambda one: one.attack == WORST)
        target = "" if rows[0].target is None else f", target {rows[0].target}"
        tables += _tables(accuracies, [one.attack for one in accuracies], _attack_notes, which, target)
    return tables


def _attack_notes(rows: Sequence[AttackResult]) -> list[str]:
    weak = [row for row in rows if row.weak] if any(row.weak for row in headline_rows(rows)) else []
    medians = dict.fromkeys(f"{median_text(row)} for {row.model}" for row in rows if row.radii)
    median_note = [f"The median of the smallest perturbations is {', '.join(medians)}."] if medians else []
    return [*early_stop_note(rows), *median_note, *weak_note(weak)]


def wide_leaderboard_tables(entries: Sequence[LeaderboardEntry]) -> list[WideTable]:
    tables = []
    for rows, which in _by_images(entries, lambda row: row.data_fingerprint):
        rows = regrouped([row for row in rows if row.eps] or rows, lambda row: row.data_fingerprint)
        accuracies = [_Accuracy(row, attack, share) for row in rows for attack, share in row.by_attack.items()]
        # Two runs of even one attack may break different images.
        accuracies += [_Accuracy(row, WORST, row.robust_accuracy) for row in rows]
        attacks = sorted({one.attack for one in accuracies}, key=weakest_first)
        tables += _tables(accuracies, attacks, _leaderboard_notes, which)
    return tables


def _leaderboard_notes(rows: Sequence[LeaderboardEntry]) -> list[str]:
    notes = []
    for eps, weak in grouped((row for row in rows if row.weak and row.eps), radius_text).items():
        models = ", ".join(row.model for row in weak)
        notes.append(f"Only weak attacks ran on {models} at ε = {eps}, so robustness may be overstated.")
    if seen := dict.fromkeys(row.model for row in rows if TRAINING_IMAGES in row.finding_codes):
        notes.append(f"Some of these images were used to train {', '.join(seen)}.")
    if published := [row for row in rows if row.published]:
        notes.append(f"Published results are RobustBench's, on {published[0].samples:,} test images.")
    if len(published) >= PUBLISHED_IN_TABLES:
        notes.append("Only the best of them are shown, and those nearest to the others. --model chooses them.")
    return notes


def _tables[R: Row](
    accuracies: list[_Accuracy[R]],
    attacks: list[str],
    notes_of: Callable[[list[R]], list[str]],
    which: str,
    more_title: str = "",
) -> list[WideTable]:
    """Several attacks at several ε get a table for each ε, if one would not fit on a page."""
    columns = {(one.attack, one.row.eps) for one in accuracies if one.attack != WORST}
    by_eps = grouped(sorted(accuracies, key=lambda one: one.row.eps), lambda one: one.row.eps)
    parts = by_eps.values() if len(columns) > MOST_COLUMNS and len(set(attacks) - {WORST}) > 1 else [accuracies]
    return [_table(part, attacks, notes_of(_rows(part)), which, more_title) for part in parts]


def _rows[R: Row](accuracies: list[_Accuracy[R]]) -> list[R]:
    return list({id(one.row): one.row for one in accuracies}.values())


def _table(
    accuracies: Sequence[_Accuracy[Row]], attacks: list[str], notes: list[str], which: str, more_title: str
) -> WideTable:
    first = min(accuracies, key=lambda one: one.published).row
    single = [one for one in accuracies if one.attack != WORST]
    eps, attack = shared(one.row.eps for one in accuracies), shared(one.attack for one in single)

    def column(one: _Accuracy[Row]) -> str:
        if eps is not None:
            return one.attack
        return f"ε = {format_eps(one.row.eps)}" if one.attack == attack else f"{one.attack} {format_eps(one.row.eps)}"

    values, incomplete, names = [], [], _row_names(accuracies)
    for model, own in grouped(accuracies, lambda one: names[id(one.row)]).items():
        clean = {one.row.model: one.row.clean_accuracy for one in own}
        if own[0].row.clean_correct is not None:
            values.append(Value(model, CLEAN, list(clean.values()), published=own[0].published))
        for header, same in grouped(own, column).items():
            # Two spellings of one attack are one column, with the lower result.
            lowest = [min(one.robust for one in its) for its in grouped(same, lambda one: one.row.model).values()]
            suspect = any(one.row.verdict == "suspect" for one in same)
            if len(lowest) == len(clean):  # a mean over some of the checkpoints would pass for one over all
                values.append(Value(model, header, lowest, suspect, published=own[0].published))
            else:
                incomplete.append(f"{header} of {model}")
    if incomplete:
        notes = [*notes, f"Left out, since only some of the checkpoints have them: {', '.join(incomplete)}."]
    if counts := {value.model: len(value.shares) for value in values if len(value.shares) > 1}:
        over = shared(counts.values()) or ", ".join(f"{count} ({model})" for model, count in counts.items())
        notes = [f"Mean ± standard deviation over {over} checkpoints.", *notes]
    threat = family_text(first) if eps is None else threat_text(first)
    under = f" under {attack}" if attack and eps is None else ""
    title = f"Accuracy (%){under} on {first.dataset}, {images_text(first.samples)}{which}, {threat}{more_title}"
    filled = {value.column for value in values}
    in_order = sorted(accuracies, key=lambda one: (one.row.eps, attacks.index(one.attack)))
    columns = [name for name in (CLEAN, *map(column, in_order)) if name in filled]
    worst = {
        column(one): [column(other) for other in single if other.row.eps == one.row.eps]
        for one in accuracies
        if one.attack == WORST
    }
    about = {"dataset": first.dataset + which, "norm": first.norm, "eps": eps, "samples": first.samples}
    if first.norm == CORRUPTIONS:
        about["corruptions"] = first.threat
    if first.has_several_norms:
        about["threat"] = first.threat
    if first.access:
        about |= {"access": first.access, "queries": first.queries}
    if isinstance(first, AttackResult) and first.sampled_from:
        about["sampled_from"] = first.sampled_from
    if first.surrogate:
        about["surrogate"] = first.surrogate
    return WideTable(title, about, values, notes, columns, worst)


def _row_names(accuracies: Sequence[_Accuracy[Row]]) -> dict[int, str]:
    """By the id of a result. Checkpoints share a row only if they were given together, whatever they are called."""
    namesakes: dict[str, list[Checkpoints | None]] = defaultdict(list)
    names = {}
    for one in accuracies:
        group = one.row.checkpoints
        name = f"{one.row.model} (published)" if one.published else group.name if group else one.row.model
        if group not in namesakes[name]:
            namesakes[name].append(group)
        place = namesakes[name].index(group)
        names[id(one.row)] = f"{name} ({place + 1})" if place else name
    return names


def _family(row: Row) -> str:
    """What the threat models of one table share: all but a single ε."""
    return row.threat if row.norm == CORRUPTIONS or row.has_several_norms else family_text(row)


def _by_images[R: Row](rows: Sequence[R], images: Callable[[R], str]) -> Iterator[tuple[list[R], str]]:
    """Rows of the same images and norm, and what tells them from other images of the same name and number."""
    groups = list(grouped(rows, lambda row: (images(row), _family(row))).values())
    firsts = [min(group, key=lambda row: getattr(row, "published", False)) for group in groups]
    for group, first in zip(groups, firsts, strict=True):
        alike = {
            images(row): row.input for row in firsts if (row.dataset, row.samples) == (first.dataset, first.samples)
        }
        by_input = first.input and [*alike.values()].count(first.input) == 1
        yield group, "" if len(alike) == 1 else f" [{first.input if by_input else images(first)[:6]}]"
