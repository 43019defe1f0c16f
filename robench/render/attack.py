"""The results of `attack` as tables."""

from collections.abc import Sequence

from robench.render.corruptions import corruption_tables
from robench.render.labels import budget_text, early_stop_note, family_text, images_text, radius_text, weak_note
from robench.render.queries import success_tables
from robench.render.table import Cell, Columns, Table, from_columns, grouped, percent, percent_range
from robench.results.attack import AttackResult
from robench.results.per_image import ClassResult

CHECKS = "Attack checks"
"""The verdict's column. It is about the evaluation, and must not read as a judgement of the model."""


def attack_tables(results: Sequence[AttackResult]) -> list[Table]:
    """A table for each set of images, since only results on the same images compare."""
    attacked = (row for row in results if not row.corruptions)
    groups = grouped(attacked, lambda row: (row.dataset, row.samples, family_text(row)))
    tables = [table for rows in groups.values() for table in (_summary(rows), *_means(rows), *success_tables(rows))]
    tables += corruption_tables([row for row in results if row.corruptions])
    return [*tables, *(_per_class(row) for row in results if row.per_class)]


def _summary(rows: list[AttackResult]) -> Table:
    first = rows[0]
    columns: Columns[AttackResult] = {
        "Model": lambda row: row.model,
        "Attack": lambda row: row.attack,
        "ε": radius_text,
        "Clean": lambda row: percent(row.clean_accuracy),
        "Robust": lambda row: Cell(percent(row.robust_accuracy), "bold"),
        "95% interval": lambda row: percent_range(row.interval),
    }
    if first.norm == "dct":
        columns["Pixel distance"] = lambda row: f"{row.pixel_distance:.3f}"
    if any(row.attack.startswith("cw-l2") for row in rows):
        columns["Median L2"] = lambda row: "" if row.median_distance is None else f"{row.median_distance:.3f}"
    if any(row.radii for row in rows):
        columns["Median radius"] = lambda row: median_text(row) if row.radii else ""
    if first.target is not None:
        columns["Target success"] = lambda row: percent(row.target_success_rate)
    if first.clean_calibration_error is not None:
        columns["Clean ECE"] = lambda row: percent(row.clean_calibration_error)
        columns["Attacked ECE"] = lambda row: percent(row.robust_calibration_error)
    columns |= {
        CHECKS: lambda row: verdict_cell(row.verdict),
        "Queries per image" if first.access else "Fwd+bwd per image": _passes,
        "Time": lambda row: f"{row.seconds:.1f} s",
    }
    title = f"{first.dataset}, {images_text(first.samples)}, {family_text(first)}"
    if first.target is not None:
        title += f", target {first.target}"
    return from_columns(title, _ranked(rows), columns, _notes(rows), text=["Model", "Attack", "ε", CHECKS])


def _means(rows: list[AttackResult]) -> list[Table]:
    averaged = [row for row in rows if row.checkpoints and row.robust_mean is not None]
    groups = grouped(averaged, lambda row: (row.group, row.attack, row.threat)).values()
    columns: Columns[list[AttackResult]] = {
        "Model": lambda same: same[0].group,
        "Attack": lambda same: same[0].attack,
        "ε": lambda same: radius_text(same[0]),
        "Checkpoints": lambda same: str(len(same)),
        "Clean": lambda same: f"{percent(same[0].clean_mean)} ± {percent(same[0].clean_std)}",
        "Robust": lambda same: Cell(f"{percent(same[0].robust_mean)} ± {percent(same[0].robust_std)}", "bold"),
        CHECKS: lambda same: verdict_cell("ok" if all(row.verdict == "ok" for row in same) else "suspect"),
    }
    title = "Mean ± standard deviation over the checkpoints"
    return [from_columns(title, groups, columns, text=["Model", "Attack", "ε", CHECKS])] if averaged else []


def median_text(row: AttackResult) -> str:
    if (median := row.median_distance) is None:
        return "none"
    return f"{255 * median:.3g}/255" if row.norm == "linf" else f"{median:.4g}"


def verdict_cell(verdict: str) -> Cell:
    return Cell(verdict, "green" if verdict == "ok" else "bold red")


def _passes(row: AttackResult) -> str:
    forward = f"{row.forward_passes / row.samples:.0f}"
    return forward if row.access else f"{forward}+{row.backward_passes / row.samples:.0f}"


def _ranked(rows: list[AttackResult]) -> list[AttackResult]:
    """The most robust model first, by its lowest robust accuracy. Each model's rows keep their order."""
    by_model = grouped(rows, lambda row: (row.model, row.model_checksum))
    lowest = {model: min(row.robust_accuracy for row in own) for model, own in by_model.items()}
    return sorted(rows, key=lambda row: -lowest[row.model, row.model_checksum])


def _notes(rows: list[AttackResult]) -> list[str]:
    notes = [f"{row.model}: {finding}" for row in rows for finding in row.findings]
    for row in rows:
        where = row.model if len({one.eps for one in rows}) == 1 else f"{row.model} at ε = {radius_text(row)}"
        if row.rechecked and not row.radii:
            notes.append(f"{where}: independent attacks rechecked {row.rechecked:,} of the images that sieve pruned.")
        if row.parts:
            accuracies = ", ".join(f"{percent(accuracy)} after {part}" for part, accuracy in row.parts.items())
            notes.append(f"{where}: robust accuracy under {row.attack} was {accuracies}.")
    if population := rows[0].sampled_from:
        notes += [*early_stop_note(rows), f"The intervals are of the accuracy on all {population:,} images."]
    if any(row.radii for row in rows):
        notes.append("The median radius is that of the smallest perturbations of the correctly classified images.")
    if rows[0].has_several_norms:
        notes.append("An image counts as robust only if it is so in every one of these norms.")
    if any(row.verdict == "ok" for row in rows):
        notes.append('"ok" means that no check casts doubt on the robust accuracy, not that the model is robust.')
    if any(row.verdict == "suspect" for row in rows):
        notes.append('"suspect" means that the robust accuracy may be too high, and that another attack may lower it.')
    return list(dict.fromkeys([*notes, *weak_note(rows)]))


def _per_class(row: AttackResult) -> Table:
    columns: Columns[ClassResult] = {
        "Class": lambda one: one.name,
        "Images": lambda one: f"{one.samples:,}",
        "Clean": lambda one: percent(one.clean_correct / one.samples),
        "Robust": lambda one: percent(one.robust_correct / one.samples),
    }
    title = f"{row.model}, {row.attack}, ε = {radius_text(row)}{budget_text(row)}, by class"
    return from_columns(title, row.per_class or [], columns, text=["Class"])
