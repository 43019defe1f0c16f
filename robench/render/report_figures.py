"""The figures of a study. Most are the plots of the commands that measured them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from robench.render.analysis import attack_title, eps_text
from robench.render.attack import norm_name
from robench.render.detection import detection_tables, histogram_plots
from robench.render.explanation import explanation_tables, picture_grid, tile
from robench.render.plots import literal, new_figure
from robench.render.spectrum import draw_eigenvalues, spectrum_plots, spectrum_tables
from robench.render.table import Table, grouped, percent
from robench.results.analysis import Explanation
from robench.results.report import StudyFigure

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.figure import Figure

_COMMAND_OUTPUTS: dict[str, tuple[Callable[[Any], list[Table]], Callable[[Any], "Figure"]]] = {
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


def draw(figure: StudyFigure) -> "Figure":
    own = {"eigenvalues": _eigenvalues, "calibration": _calibration, "examples": _examples, "bands": _bands}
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


def _colours(figure: StudyFigure) -> dict[str, str]:
    return {model: f"C{at}" for at, model in enumerate(dict.fromkeys(one.model for one in figure.series))}


def _eigenvalues(figure: StudyFigure) -> "Figure":
    """A line for each seed, in its model's colour."""
    drawing, colours = new_figure(10, 4), _colours(figure)
    clean, attacked = drawing.subplots(1, 2, sharex=True, sharey=True)
    for series in figure.series:
        row = _records(series)[0]
        draw_eigenvalues(clean, row.eigenvalues, row.pc_id, row.model, colours[series.model])
        draw_eigenvalues(attacked, row.attacked_eigenvalues, row.attacked_pc_id, row.model, colours[series.model])
    clean.set(ylabel="Eigenvalue / largest", yscale="log", xscale="log")
    for axes, title in ((clean, f"Clean {row.dataset}"), (attacked, attack_title(row))):
        axes.set(xlabel="Eigenvector, by decreasing eigenvalue", title=literal(title))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(fontsize=7)
    return drawing


def _calibration(figure: StudyFigure) -> "Figure":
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


def _examples(figure: StudyFigure) -> "Figure":
    lines = {"image": lambda row: tile("picture", row), "perturbation": lambda row: tile("perturbation", row)}
    return _gallery(_shown(figure), lines)


def _bands(figure: StudyFigure) -> "Figure":
    import torch

    from robench.analysis.frequency import reconstructions

    def band(row: Explanation, high: bool) -> "np.ndarray":
        image = torch.tensor(tile("picture", row)).permute(2, 0, 1) / 255
        return reconstructions(image[None], 1)[high][0].permute(1, 2, 0).numpy()

    lines = {
        "image": lambda row: tile("picture", row),
        "lowest frequency": lambda row: band(row, False),
        "other frequencies": lambda row: band(row, True),
    }
    return _gallery(_shown(figure), lines)


def _shown(figure: StudyFigure) -> list[Explanation]:
    """Each image, clean and under each attack on the first model."""
    return list({(row.image, row.eps and (row.norm, row.eps)): row for row in _records(figure.series[0])}.values())


def _attack(row: Explanation) -> str:
    return f"{norm_name(row.norm)} {eps_text(row)}" if row.eps else "clean"


def _gallery(columns: Sequence[Explanation], lines: dict[str, Any]) -> "Figure":
    drawing = new_figure(1.6 * len(columns) + 0.4, 1.6 * len(lines) + 0.6)
    grid = drawing.subplots(len(lines), len(columns), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for line, (name, picture) in zip(grid, lines.items(), strict=True):
        line[0].set_ylabel(name, fontsize=8)
        for axes, row in zip(line, columns, strict=True):
            axes.imshow(picture(row), interpolation="nearest")
    for axes, row in zip(grid[0], columns, strict=True):
        colour = "darkgreen" if row.correct else "firebrick"
        axes.set_title(literal(_attack(row)) + "\n" + literal(row.prediction[:16]), fontsize=7, color=colour)
    return drawing
