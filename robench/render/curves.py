"""Accuracy against ε, and beside it success against queries if there is a budget."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np

from robench.quantities import format_eps
from robench.render.labels import family_text, images_text, radius_text
from robench.render.plots import Axes, Figure, line_styles, model_colours, new_figure, wrapped
from robench.render.queries import success_panel
from robench.render.table import grouped
from robench.results.attack import WORST_CASE, AttackResult
from robench.results.attack_labels import attack_label
from robench.results.statistics import wilson_interval

MOST_TICKS = 9
SHOWN_SHARE = 0.99
"""Of the smallest perturbations. A few outliers would squeeze the curve."""


def robustness_curves(results: Sequence[AttackResult], colours: dict[str, Any] | None = None) -> Figure:
    """From the clean accuracy at 0, with 95% intervals. A model has one colour, and an attack one kind of line."""
    from matplotlib.lines import Line2D

    # The worst case is drawn only where it does not lie on the curve of one attack.
    single = {(row.model, row.threat, row.robust_accuracy) for row in results if row.attack != WORST_CASE}
    if all((row.model, row.threat, row.robust_accuracy) in single for row in results):
        results = [row for row in results if row.attack != WORST_CASE]
    colours = colours or model_colours(row.group for row in results)
    # The strongest gets the solid line.
    styles = line_styles(map(attack_label, sorted(results, key=lambda row: (row.weak, row.attack == WORST_CASE))))
    by_model = grouped(results, lambda row: row.group)
    by_norm = grouped(results, lambda row: row.threat if row.has_several_norms else family_text(row))
    panels = [partial(_panel, results=rows, colours=colours, styles=styles) for rows in by_norm.values()]
    panels += [partial(success_panel, results=rows, colours=colours) for rows in by_norm.values() if rows[0].access]
    figure = new_figure(6.2 * len(panels), 3.8 + 0.2 * max(len(by_model), len(styles)))
    for axes, draw in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes)
    suspect = {row.group for row in results if row.verdict == "suspect"}
    names = [f"{model} (suspect)" if model in suspect else model for model in by_model]
    models = [Line2D([], [], color=colours[model], linewidth=4) for model in by_model]
    attacks = [Line2D([], [], color="#444444", markersize=4, **style) for style in styles.values()]
    look: dict[str, Any] = {"frameon": False, "handlelength": 3, "fontsize": 9}
    figure.legend(models, [wrapped(name, 44) for name in names], loc="outside lower left", **look)
    figure.legend(attacks, [wrapped(attack, 22) for attack in styles], loc="outside lower right", **look)
    return figure


def _panel(axes: Axes, results: list[AttackResult], colours: dict[str, Any], styles: dict[str, Any]) -> None:
    ticks = sorted({0.0, *(row.eps for row in results)})
    if found := [row.minimal_radii for row in results if row.radii]:
        radii = np.concatenate(found)
        end = max(ticks[-1], np.quantile([0, *radii[np.isfinite(radii)]], SHOWN_SHARE)) or 1.0
    for (model, attack), rows in grouped(results, lambda row: (row.group, attack_label(row))).items():
        if rows[0].radii:
            _whole_curve(axes, rows, end, color=colours[model], linestyle=styles[attack]["linestyle"])
        else:
            _curve(axes, rows, color=colours[model], **styles[attack])
    if several_norms := results[0].has_several_norms:
        axes.set_xticks(ticks, ["0", radius_text(results[0])])
    elif not found:
        _eps_ticks(axes, ticks)
    elif results[0].norm == "linf":
        _level_ticks(axes, end)
    axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    title = "; ".join(dict.fromkeys(f"{row.dataset}, {images_text(row.samples)}" for row in results))
    axes.set(ylabel="Accuracy, with 95% interval", ylim=(-0.01, 1.02))
    axes.set_xlabel(wrapped(f"ε ({family_text(results[0])})", 64))
    if several_norms:
        title = f"Worst case over the norms: {title}"
    axes.set_title(wrapped(title, 60), fontsize=11)
    axes.grid(alpha=0.3)


def _whole_curve(axes: Axes, rows: list[AttackResult], end: float, **style: Any) -> None:
    """From each image's smallest perturbation."""
    grid, checkpoints = np.linspace(0, end, 400), {row.model: row for row in rows}.values()
    accuracy = [fmean(row.accuracy_at(eps) for row in checkpoints) for eps in grid]
    low, high = zip(*(wilson_interval(share * rows[0].samples, rows[0].samples) for share in accuracy), strict=True)
    axes.plot(grid, accuracy, **style)
    axes.fill_between(grid, low, high, color=style["color"], alpha=0.1, linewidth=0)


def _curve(axes: Axes, rows: list[AttackResult], **style: Any) -> None:
    """Over several checkpoints it is their mean, with the mean of their intervals."""
    points = {0.0: [(row.clean_accuracy, *row.clean_interval) for row in rows]}
    for eps, same in grouped(sorted(rows, key=lambda row: row.eps), lambda row: row.eps).items():
        points[eps] = [(row.robust_accuracy, *row.interval) for row in same]
    accuracy, low, high = ([fmean(one[part] for one in its) for its in points.values()] for part in range(3))
    axes.plot(list(points), accuracy, markersize=4, clip_on=False, **style)
    if len(points) > 1:
        axes.fill_between(list(points), low, high, color=style["color"], alpha=0.1, linewidth=0)
    axes.vlines(list(points), low, high, color=style["color"], alpha=0.5, linewidth=1)


def _eps_ticks(axes: Axes, radii: list[float]) -> None:
    """In the user's units: at their own values if those leave room, else at round ones."""
    if len(radii) <= MOST_TICKS and all(right - left > radii[-1] / 11 for left, right in pairwise(radii)):
        axes.set_xticks(radii, [format_eps(eps) for eps in radii])
    elif 2 * sum("/" in format_eps(eps) for eps in radii) >= len(radii) - 1:
        _level_ticks(axes, radii[-1])


def _level_ticks(axes: Axes, end: float) -> None:
    from matplotlib.ticker import MaxNLocator

    top = round(end * 255, 6)
    levels = [level for level in MaxNLocator(8, steps=[1, 2, 4, 5, 10]).tick_values(0, top) if level <= top]
    axes.set_xticks([level / 255 for level in levels], [f"{level:g}/255" if level else "0" for level in levels])
