"""The figures of a study. Most are the plots of the commands that measured them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from robench.analysis.frequency import reconstructions
from robench.render.detection import detection_tables, histogram_plots
from robench.render.explanation import explanation_tables, picture_grid, tile
from robench.render.labels import attack_title, eps_text, first_synonym, norm_name
from robench.render.plots import Figure, literal, model_colours, new_figure, wrapped
from robench.render.spectrum import draw_eigenvalues, spectrum_plots, spectrum_tables
from robench.render.table import Table, grouped, percent
from robench.results.analysis import Explanation
from robench.results.report import StudyFigure

_COMMAND_OUTPUTS: dict[str, tuple[Callable[[Any], list[Table]], Callable[[Any], Figure]]] = {
    "eigenvalues": (spectrum_tables, spectrum_plots),
    "variation": (spectrum_tables, spectrum_plots),
    "layers": (spectrum_tables, spectrum_plots),
    "histograms": (detection_tables, histogram_plots),
    "grad-cam": (explanation_tables, picture_grid),
}


def tables(figure: StudyFigure) -> list[Table]:
    """The first has the figure's title."""
    if figure.plot in _COMMAND_OUTPUTS:
        # A command's own table is of one norm.
        by_norm = grouped(_records(*figure.series), lambda row: row.norm)
        first, *rest = (table for rows in by_norm.values() for table in _COMMAND_OUTPUTS[figure.plot][0](rows))
    else:
        first, *rest = _calibration_table(figure) if figure.plot == "calibration" else _predictions(figure)
    return [replace(first, title=f"{figure.title}. {first.title}", notes=[*first.notes, *figure.notes]), *rest]


def draw(figure: StudyFigure) -> Figure:
    own = {"eigenvalues": _eigenvalues, "calibration": _calibration, "examples": _gallery, "bands": _gallery}
    if figure.plot in own:
        return own[figure.plot](figure)
    return _COMMAND_OUTPUTS[figure.plot][1](_records(*figure.series))


def _records(*series: Any) -> list[Any]:
    """Each ε of `explain` comes with the clean image, which is kept once."""
    records = [row for one in series for row in one.records]
    if not isinstance(records[0], Explanation):
        return records
    return sorted({(row.image, row.model, row.eps, row.norm): row for row in records}.values(), key=lambda r: r.image)


def _calibration_table(figure: StudyFigure) -> list[Table]:
    rows = [[one.model, str(len(one.records)), percent(_records(one)[-1].calibration_error)] for one in figure.series]
    headers = ["Model", "Epochs", "Last calibration error"]
    return [Table("On validation images, one row per seed", headers, rows, (), headers[1:])]


def _predictions(figure: StudyFigure) -> list[Table]:
    rows = [[str(row.image), row.label, _attack(row), row.prediction] for row in _shown(figure)]
    return [Table(f"Predictions of {figure.series[0].model}", ["Image", "Label", "Attack", "Prediction"], rows)]


def _colours(figure: StudyFigure) -> dict[str, Any]:
    return model_colours(one.model for one in figure.series)


def _eigenvalues(figure: StudyFigure) -> Figure:
    """A line for each seed, in its model's colour."""
    drawing, colours = new_figure(10, 4), _colours(figure)
    clean, attacked = drawing.subplots(1, 2, sharex=True, sharey=True)
    for series in figure.series:
        row = _records(series)[0]
        draw_eigenvalues(clean, row.eigenvalues, row.pc_id, row.model, color=colours[series.model])
        draw_eigenvalues(attacked, row.attacked_eigenvalues, row.attacked_pc_id, row.model, color=colours[series.model])
    clean.set(ylabel="Eigenvalue / largest", yscale="log", xscale="log")
    for axes, title in ((clean, f"Clean {row.dataset}"), (attacked, attack_title(row))):
        axes.set(xlabel="Eigenvector, by decreasing eigenvalue", title=literal(title))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(fontsize=7)
    return drawing


def _calibration(figure: StudyFigure) -> Figure:
    drawing, colours = new_figure(6, 3.6), _colours(figure)
    axes, lines = drawing.subplots(), {}
    for series in figure.series:
        points = [(epoch.epoch, 100 * epoch.calibration_error) for epoch in _records(series)]
        (lines[literal(series.model)],) = axes.plot(*zip(*points, strict=True), ".-", color=colours[series.model])
    axes.set(xlabel="Epoch", ylabel="Validation calibration error (%)", ylim=(0, None))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.legend(lines.values(), lines)
    axes.grid(alpha=0.3)
    return drawing


def _bands(row: Explanation) -> dict[str, np.ndarray]:
    image = torch.tensor(tile("picture", row)).permute(2, 0, 1) / 255
    low, high = (band[0].permute(1, 2, 0).numpy() for band in reconstructions(image[None], 1))
    return {"lowest frequency": low, "other frequencies": high}


def _shown(figure: StudyFigure) -> list[Explanation]:
    """Each image, clean and under each attack on the first model."""
    return list({(row.image, row.eps and (row.norm, row.eps)): row for row in _records(figure.series[0])}.values())


def _attack(row: Explanation) -> str:
    return f"{norm_name(row.norm)} {eps_text(row)}" if row.eps else "clean"


def _gallery(figure: StudyFigure) -> Figure:
    """A column for each image and attack: the image above its frequency bands, or above its perturbation."""
    shown = _shown(figure)
    columns = []
    for row in shown:
        below = _bands(row) if figure.plot == "bands" else {"perturbation": tile("perturbation", row)}
        columns.append({"image": tile("picture", row), **below})
    drawing = new_figure(1.6 * len(columns) + 0.4, 1.6 * len(columns[0]) + 0.6)
    grid = drawing.subplots(len(columns[0]), len(columns), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for line, name in zip(grid, columns[0], strict=True):
        line[0].set_ylabel(name, fontsize=8)
        for axes, column in zip(line, columns, strict=True):
            axes.imshow(column[name], interpolation="nearest")
    for axes, row in zip(grid[0], shown, strict=True):
        colour = "darkgreen" if row.correct else "firebrick"
        axes.set_title(
            literal(_attack(row)) + "\n" + wrapped(first_synonym(row.prediction), 24), fontsize=7, color=colour
        )
    return drawing
