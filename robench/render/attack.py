"""The results of `attack` as tables and as a curve."""

from collections.abc import Sequence
from itertools import pairwise

from robench.quantities import format_eps
from robench.render.labels import norm_name
from robench.render.plots import Figure, literal, new_figure
from robench.render.table import Cell, Columns, Table, from_columns, grouped, percent, percent_range
from robench.results.attack import WORST_CASE, AttackResult
from robench.results.per_image import ClassResult

CHECKS = "Attack checks"
"""The verdict's column. It is about the evaluation, and must not read as a judgement of the model."""


def attack_tables(results: Sequence[AttackResult]) -> list[Table]:
    """A table for each set of images, since only results on the same images compare."""
    groups = grouped(results, lambda row: (row.dataset, row.samples))
    return [*map(_summary, groups.values()), *(_per_class(row) for row in results if row.per_class)]


def _summary(rows: list[AttackResult]) -> Table:
    first = rows[0]
    columns: Columns[AttackResult] = {
        "Model": lambda row: row.model,
        "Attack": lambda row: row.attack,
        "ε": lambda row: format_eps(row.eps),
        "Clean": lambda row: percent(row.clean_accuracy),
        "Robust": lambda row: Cell(percent(row.robust_accuracy), "bold"),
        "95% interval": lambda row: percent_range(row.interval),
    }
    if first.norm == "dct":
        columns["Pixel distance"] = lambda row: f"{row.pixel_distance:.3f}"
    if any(row.attack.startswith("cw-l2") for row in rows):
        columns["Median L2"] = lambda row: "" if row.median_distance is None else f"{row.median_distance:.3f}"
    if first.target is not None:
        columns["Target success"] = lambda row: percent(row.target_success_rate)
    if first.clean_calibration_error is not None:
        columns["Clean ECE"] = lambda row: percent(row.clean_calibration_error)
        columns["Attacked ECE"] = lambda row: percent(row.robust_calibration_error)
    columns |= {
        CHECKS: lambda row: Cell(row.verdict, "green" if row.verdict == "ok" else "bold red"),
        "Fwd+bwd per image": _passes,
        "Time": lambda row: f"{row.seconds:.1f} s",
    }
    images = "1 image" if first.samples == 1 else f"{first.samples:,} images"
    title = f"{first.dataset}, {images}, {norm_name(first.norm)}"
    if first.target is not None:
        title += f", target {first.target}"
    return from_columns(title, _ranked(rows), columns, _notes(rows), text=["Model", "Attack", "ε", CHECKS])


def _passes(row: AttackResult) -> str:
    return f"{row.forward_passes / row.samples:.0f}+{row.backward_passes / row.samples:.0f}"


def _ranked(rows: list[AttackResult]) -> list[AttackResult]:
    """The most robust model first, by its lowest robust accuracy. Each model's rows keep their order."""
    by_model = grouped(rows, lambda row: (row.model, row.model_checksum))
    lowest = {model: min(row.robust_accuracy for row in own) for model, own in by_model.items()}
    return sorted(rows, key=lambda row: -lowest[row.model, row.model_checksum])


def _notes(rows: list[AttackResult]) -> list[str]:
    notes = [f"{row.model}: {finding}" for row in rows for finding in row.findings]
    for row in rows:
        where = row.model if len({one.eps for one in rows}) == 1 else f"{row.model} at ε = {format_eps(row.eps)}"
        if row.rechecked:
            notes.append(f"{where}: independent attacks rechecked {row.rechecked:,} of the images that sieve pruned.")
        if row.parts:
            accuracies = ", ".join(f"{percent(accuracy)} after {part}" for part, accuracy in row.parts.items())
            notes.append(f"{where}: robust accuracy under {row.attack} was {accuracies}.")
    if any(row.verdict == "ok" for row in rows):
        notes.append('"ok" means that no check casts doubt on the robust accuracy, not that the model is robust.')
    if any(row.verdict == "suspect" for row in rows):
        notes.append('"suspect" means that the robust accuracy may be too high, and that another attack may lower it.')
    if rows[0].target is not None:
        notes.append("A targeted attack aims at one class only, so an untargeted one would leave less accuracy.")
    elif weak := dict.fromkeys(row.attack for row in rows if row.weak and row.attack != WORST_CASE):
        verb = "is" if len(weak) == 1 else "are"
        notes.append(f"{', '.join(weak)} {verb} usually weaker than the default, sieve, and may overstate robustness.")
    return list(dict.fromkeys(notes))


def _per_class(row: AttackResult) -> Table:
    columns: Columns[ClassResult] = {
        "Class": lambda one: one.name,
        "Images": lambda one: f"{one.samples:,}",
        "Clean": lambda one: percent(one.clean_correct / one.samples),
        "Robust": lambda one: percent(one.robust_correct / one.samples),
    }
    title = f"{row.model}, {row.attack}, ε = {format_eps(row.eps)}, by class"
    return from_columns(title, row.per_class or [], columns, text=["Class"])


def robustness_curves(results: Sequence[AttackResult]) -> Figure:
    """Accuracy against ε, from the clean accuracy at 0, with 95% intervals."""
    curves = grouped(results, lambda row: (row.model, row.attack, row.model_checksum))
    figure = new_figure(6.5, 4 + 0.22 * len(curves))
    axes = figure.subplots()
    for (model, attack, _), rows in curves.items():
        rows.sort(key=lambda row: row.eps)
        radii = [0.0, *(row.eps for row in rows)]
        low, high = zip(rows[0].clean_interval, *(row.interval for row in rows), strict=True)
        label = f"{model}, {attack}"
        if any(row.verdict == "suspect" for row in rows):
            label += " (suspect)"
        accuracies = [rows[0].clean_accuracy, *(row.robust_accuracy for row in rows)]
        # The worst case often lies on the strongest attack's curve, which must still show.
        style = "x:" if attack == WORST_CASE else "o--" if rows[0].weak else "o-"
        (line,) = axes.plot(radii, accuracies, style, markersize=5, label=literal(label))
        axes.fill_between(radii, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    radii = sorted({0.0, *(row.eps for row in results)})
    if len(radii) <= 9 and all(right - left > radii[-1] / 14 for left, right in pairwise(radii)):
        axes.set_xticks(radii, [format_eps(eps) for eps in radii])
    axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    title = literal(", ".join(dict.fromkeys(row.dataset for row in results)))
    axes.set(
        xlabel=f"ε ({norm_name(results[0].norm)})", ylabel="Accuracy, with 95% interval", ylim=(0, 1.02), title=title
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", frameon=False)
    return figure
