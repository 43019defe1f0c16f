"""Success against queries."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from robench.render.labels import radius_text
from robench.render.plots import Axes, line_styles
from robench.render.table import Columns, Table, from_columns, grouped, percent
from robench.results.attack import AttackResult

TITLE = "Attack success against queries"
MOST_COLUMNS = 6


def success_tables(results: Sequence[AttackResult]) -> list[Table]:
    """Of results with one budget. There is none without a budget."""
    if not (rows := [row for row in results if row.success_curve]):
        return []
    counts = [count for count, _ in rows[0].success_curve or ()]
    columns: Columns[AttackResult] = {"Model": lambda row: row.model, "ε": radius_text}
    for count in counts[:: -1 if len(counts) <= MOST_COLUMNS else -2][:MOST_COLUMNS][::-1]:
        columns[f"{count:,}"] = lambda row, count=count: percent(dict(row.success_curve)[count])  # type: ignore[misc]
    note = "The share of the correctly classified images that the attack broke within this many queries."
    return [from_columns(TITLE, rows, columns, [note], text=["Model", "ε"])]


def success_panel(axes: Axes, results: list[AttackResult], colours: dict[str, Any]) -> None:
    styles = line_styles(map(radius_text, results))
    # Checkpoints share a colour and a name in the legend, so they share a line, as they do against ε.
    lines = grouped(
        (row for row in results if row.success_curve), lambda row: (row.group, row.dataset, radius_text(row))
    )
    for (model, _, eps), rows in lines.items():
        counts, shares = np.array([row.success_curve for row in rows]).transpose(2, 0, 1)
        axes.plot(counts[0], shares.mean(0), color=colours[model], markersize=4, clip_on=False, **styles[eps])
        if len(rows) > 1:
            axes.fill_between(counts[0], shares.min(0), shares.max(0), color=colours[model], alpha=0.1, linewidth=0)
    for eps, style in styles.items():
        axes.plot([], [], color="#444444", markersize=4, label=f"ε = {eps}", **style)
    if any(len(rows) > 1 for rows in lines.values()):
        axes.fill_between([], [], color="#444444", alpha=0.1, label="range of the checkpoints, around their mean")
    axes.set(xscale="log", xlabel="Queries per image", ylabel="Correct images broken", ylim=(-0.01, 1.02))
    axes.xaxis.set_major_formatter(lambda count, _: f"{count:,.0f}")
    axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    axes.set_title(TITLE, fontsize=11)
    axes.legend(frameon=False, fontsize=9, loc="upper left")
    axes.grid(alpha=0.3)
