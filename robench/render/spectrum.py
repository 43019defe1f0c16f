"""The results of `spectrum` as tables and plots."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from robench.render.labels import attack_text, caveats, eps_text, norm_name
from robench.render.plots import Axes, Figure, SubFigure, line_styles, literal, model_colours, new_figure
from robench.render.table import Columns, Table, from_columns, grouped, percent
from robench.results.analysis import FeatureSpectrum, FrequencyResponse, LayerSimilarity, SpectrumResult

Styles = Callable[[SpectrumResult], dict[str, Any]]
HATCHES = ("", "///", "...", "xxx", "---", "\\\\\\")


def _varies(rows: Sequence[SpectrumResult], field: str) -> bool:
    return len({getattr(row, field) for row in rows}) > 1


def spectrum_tables(results: Sequence[SpectrumResult]) -> list[Table]:
    makers: dict[str, Any] = {"features": _feature_tables, "frequency": _frequency_tables, "layers": _layer_tables}
    views = grouped(results, lambda row: row.view)
    return [table for view, rows in views.items() for table in makers[view](rows)]


def _table(title: str, rows: Sequence[Any], columns: Columns[Any], notes: list[str]) -> Table:
    """An attack or ε that all the rows share goes in the title, which leaves room on a terminal."""
    varied: Columns[Any] = {"Model": lambda row: row.model}
    if _varies(rows, "attack"):
        varied["Attack"] = attack_text
    if _varies(rows, "eps"):
        varied["ε"] = eps_text
    title = _title(title, rows) + _common(rows)
    return from_columns(title, rows, varied | columns, [*notes, *caveats(rows)], text=["Model", "Attack"])


def _title(title: str, rows: Sequence[SpectrumResult]) -> str:
    data = "; ".join(dict.fromkeys(f"{row.dataset}, {row.samples:,} images" for row in rows))
    return f"{title} on {data}, {norm_name(rows[0].norm)}"


def _feature_tables(rows: list[FeatureSpectrum]) -> list[Table]:
    columns: Columns[FeatureSpectrum] = {
        "Dimensions": lambda row: f"{row.dimensions:,}",
        "PC-ID clean": lambda row: str(row.pc_id),
        "PC-ID attacked": lambda row: str(row.attacked_pc_id),
        "Variation (top PCs)": lambda row: _mean(row.variation[: row.pc_id]),
        "Variation (other PCs)": lambda row: _mean(row.variation[row.pc_id :]),
    }
    notes = [
        "PC-ID is the number of principal components (the top PCs) that explain 90% of the variance.",
        "Variation is the features' alignment with a PC, attacked over clean. Above 1, the attack amplifies that PC.",
    ]
    return [_table(f"Feature spectrum at {rows[0].layer}", rows, columns, notes)]


def _mean(values: list[float]) -> str:
    return f"{fmean(values):.2f}" if values else ""


def _frequency_tables(rows: list[FrequencyResponse]) -> list[Table]:
    columns: Columns[FrequencyResponse] = {
        "Cut-off": lambda row: str(row.cutoff),
        "Clean": lambda row: percent(row.clean_accuracy),
        "Clean low": lambda row: percent(row.clean_low_accuracy),
        "Clean high": lambda row: percent(row.clean_high_accuracy),
        "Attacked": lambda row: percent(row.attacked_accuracy),
        "Attacked low": lambda row: percent(row.attacked_low_accuracy),
        "Attacked high": lambda row: percent(row.attacked_high_accuracy),
        "Low-band energy": lambda row: percent(sum(row.energy[: row.cutoff])),
    }
    notes = [
        "Low and high are low- and high-pass filtered images. The cut-off counts DCT frequencies, of 64 per block.",
        "Low-band energy is the share of the perturbation's energy below the cut-off.",
    ]
    return [_table("Accuracy by frequency band", rows, columns, notes)]


def _layer_tables(rows: list[LayerSimilarity]) -> list[Table]:
    """Models with the same layers are shown side by side."""
    tables = []
    for layers, group in _by_layers(rows).items():
        headers = ["Layer", *(_label(row, rows) for row in group)]
        cells = [[layer, *(f"{row.similarity[at]:.3f}" for row in group)] for at, layer in enumerate(layers)]
        title = _title("Cosine similarity of clean and attacked activations", group)
        tables.append(Table(title + _common(rows), headers, cells, caveats(group), headers[1:]))
    return tables


def _by_layers(rows: list[LayerSimilarity]) -> dict[tuple[str, ...], list[LayerSimilarity]]:
    return grouped(rows, lambda row: tuple(row.layers))


def _differences(row: SpectrumResult, rows: Sequence[SpectrumResult]) -> list[str]:
    """What sets the row's attack apart from the others'."""
    parts = [row.attack] if _varies(rows, "attack") else []
    return [*parts, f"ε = {eps_text(row)}"] if _varies(rows, "eps") else parts


def _label(row: SpectrumResult, rows: Sequence[SpectrumResult]) -> str:
    return ", ".join([row.model, *_differences(row, rows)])


def _common(rows: Sequence[SpectrumResult]) -> str:
    """What the attacks of all the rows share."""
    eps = "" if _varies(rows, "eps") else f" ε = {eps_text(max(rows, key=lambda row: row.pixel_distance))}"
    return eps if _varies(rows, "attack") else f"{eps}, {attack_text(rows[0])}"


def spectrum_plots(results: Sequence[SpectrumResult]) -> Figure:
    views = grouped(results, lambda row: row.view)
    models = {row.model for row in results}
    drawers: dict[str, Any] = {"features": _draw_features, "frequency": _draw_frequency, "layers": _draw_layers}
    heights = [3 * len(models) if view == "features" else 3.6 for view in views]
    figure = new_figure(12, sum(heights) + 0.3)
    figure.suptitle(literal(_title("Spectrum", results) + _common(results)), fontsize=11)
    parts = figure.subfigures(len(views), height_ratios=heights, squeeze=False)[:, 0]
    for part, (view, rows) in zip(parts, views.items(), strict=True):
        drawers[view](part, rows, _styles(results))
    return figure


def _styles(results: Sequence[SpectrumResult]) -> Styles:
    """Each of several models has one colour, and dashes tell its attacks apart. A lone model's attacks get colours."""
    variants = line_styles((row.attack, row.eps) for row in results)
    if not _varies(results, "model"):
        return lambda row: {"color": f"C{[*variants].index((row.attack, row.eps))}"}
    colours = model_colours(row.model for row in results)
    return lambda row: {"color": colours[row.model], "linestyle": variants[row.attack, row.eps]["linestyle"]}


def _draw_features(part: SubFigure, rows: list[FeatureSpectrum], style: Styles) -> None:
    """A row of plots for each model, on shared scales."""
    models = list(dict.fromkeys(row.model for row in rows))
    grid = part.subplots(len(models), 3, squeeze=False, sharex=True, sharey="col")
    for model, (spectra, alignments, variations) in zip(models, grid, strict=True):
        own = [row for row in rows if row.model == model]
        draw_eigenvalues(spectra, own[0].eigenvalues, own[0].pc_id, "clean", color="black")
        _by_rank(alignments, own[0].alignment, color="black")
        for row in own:
            label = ", ".join(_differences(row, rows)) or "attacked"
            draw_eigenvalues(spectra, row.attacked_eigenvalues, row.attacked_pc_id, label, **style(row))
            _by_rank(alignments, row.attacked_alignment, **style(row))
            _by_rank(variations, row.variation, **style(row))
        variations.axhline(1, color="black", linewidth=0.8)
        spectra.set(ylabel="Eigenvalue / largest", yscale="log", xscale="log")
        spectra.set_title(literal(f"{model}, {own[0].layer}"), loc="left", fontsize=10)
        alignments.set(ylabel="Alignment", yscale="log")
        variations.set(ylabel="Variation", yscale="log")
        spectra.legend(fontsize=8)
    for axes in grid[-1]:
        axes.set(xlabel="Eigenvector, by decreasing eigenvalue")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda rank, _: f"{rank:g}" if f"{rank:g}"[0] in "25" else "")


def _by_rank(axes: Axes, values: list[float], **style: Any) -> None:
    axes.plot(range(1, len(values) + 1), values, linewidth=1.1, **style)
    axes.grid(alpha=0.3)


def draw_eigenvalues(axes: Axes, values: list[float], pc_id: int, label: str, **style: Any) -> None:
    marked = [pc_id - 1] if values else []
    _by_rank(axes, values, label=literal(f"{label}: PC-ID {pc_id}"), marker="o", markevery=marked, **style)


def _draw_frequency(part: SubFigure, rows: list[FrequencyResponse], style: Styles) -> None:
    bars, energies = part.subplots(1, 2)
    names = [f"{images}{band}" for images in ("clean", "attacked") for band in ("", "_low", "_high")]
    width = 0.8 / len(rows)
    several = _varies(rows, "cutoff")
    for at, row in enumerate(rows):
        label = _label(row, rows)
        places = [place - 0.4 + (at + 0.5) * width for place in range(len(names))]
        heights = [getattr(row, f"{name}_accuracy") for name in names]
        bar_label = f"{label}, cut-off {row.cutoff}" if several else label
        colour = style(row)["color"]
        hatch = HATCHES[[style(one)["color"] for one in rows[:at]].count(colour) % len(HATCHES)]
        bars.bar(places, heights, width, color=colour, hatch=hatch, edgecolor="white", label=literal(bar_label))
        if row.cutoff == rows[0].cutoff:
            _by_rank(energies, row.energy, label=literal(label), **style(row))
    bars.set_xticks(range(len(names)), [name.replace("_", ",\n") for name in names])
    bars.set(ylabel="Accuracy", ylim=(0, 1), xlabel="" if several else f"Cut-off: {rows[0].cutoff} of 64")
    energies.axhline(1 / 64, color="black", linewidth=0.8, label="white noise")
    energies.set(xlabel="Frequency, in zigzag order", ylabel="Share of the perturbation's energy", ylim=(0, None))
    for axes in (bars, energies):
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    bars.legend(fontsize=8, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    energies.legend(fontsize=8)


def _draw_layers(part: SubFigure, rows: list[LayerSimilarity], style: Styles) -> None:
    groups = _by_layers(rows)
    row_of_axes = part.subplots(1, len(groups), squeeze=False, sharey=True)[0]
    row_of_axes[0].set(ylabel="Cosine similarity, clean to attacked")
    for axes, (layers, group) in zip(row_of_axes, groups.items(), strict=True):
        for row in group:
            axes.plot(row.similarity, marker="o", markersize=4, label=literal(_label(row, rows)), **style(row))
        axes.set_xticks(range(len(layers)), map(literal, layers), rotation=30, ha="right", fontsize=8)
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
