"""The results of `detect` as tables and histograms."""

from collections.abc import Sequence

from robench.quantities import format_eps
from robench.render.labels import attack_title, caveats
from robench.render.plots import Figure, literal, new_figure
from robench.render.table import Cell, Table, percent, percent_range
from robench.results.analysis import DetectionResult, FileVerdict

COLOURS = {"clean": "tab:blue", "attacked": "tab:red", "noise": "tab:gray"}


def detection_tables(results: Sequence[DetectionResult]) -> list[Table]:
    return list(map(_table, results))


def _table(row: DetectionResult) -> Table:
    def line(images: str, tpr: float | None = None, fpr: float | None = None, auroc: float | None = None) -> list[str]:
        accuracy = None if tpr is None or fpr is None else (tpr + 1 - fpr) / 2
        return [images, *map(percent, (accuracy, tpr, fpr)), "" if auroc is None else f"{auroc:.3f}"]

    rows = [
        line(f"Seen: {row.attack}, ε = {format_eps(row.eps)}", row.tpr, row.fpr, row.auroc),
        line("Seen, rounded to 8 bits", row.rounded_tpr, row.rounded_fpr),
        *(line(f"Unseen: {one.attack}, ε = {format_eps(one.eps)}", one.tpr, row.fpr, one.auroc) for one in row.unseen),
        line("Random noise, same ε", fpr=row.noise_fpr),
        line("JPEG recompression", fpr=row.jpeg_fpr),
    ]
    notes = [
        f"Fitted on {row.samples - row.held_out:,} images and tested on {row.held_out:,} others. 95% intervals: "
        f"TPR {percent_range(row.tpr_interval)}, FPR {percent_range(row.fpr_interval)}.",
        f"The model's accuracy under this attack is {percent(row.attacked_accuracy)}.",
    ]
    if row.tpr_interval[0] > row.fpr_interval[1] and row.noise_fpr - row.fpr > (row.tpr - row.fpr) / 2:
        notes.append("Random noise triggers the detector too, so it mostly detects noise, not attacks.")
    headers = ["Test images", "Detection accuracy", "TPR", "FPR", "AUROC"]
    title = f"Detector for {row.model} on {row.dataset}, {attack_title(row)}"
    return Table(title, headers, rows, [*notes, *caveats([row])], headers[1:])


def histogram_plots(results: Sequence[DetectionResult]) -> Figure:
    figure = new_figure(9, 3.1 * len(results))
    for row, part in zip(results, figure.subfigures(len(results), squeeze=False)[:, 0], strict=True):
        part.suptitle(literal(f"{row.model} on {row.dataset}, {attack_title(row)}"), fontsize=10)
        left, right = part.subplots(1, 2)
        for axes, histogram in ((left, row.coefficient_histogram), (right, row.pixel_histogram)):
            for name, shares in histogram.shares.items():
                axes.stairs(
                    shares, histogram.edges, label=name, color=COLOURS[name], ls=":" if name == "noise" else "-"
                )
            axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        left.axvspan(-3, 3, color="black", alpha=0.06, linewidth=0, label="seen by the detector")
        left.set(xlabel="Block-DCT coefficient", ylabel="Share of values")
        right.set(xlabel="Pixel value")
        left.legend(fontsize=8)
    return figure


def verdict_tables(results: Sequence[FileVerdict]) -> list[Table]:
    rows: list[list[str | Cell]] = []
    for row in results:
        verdict = f"{row.verdict} (resized)" if row.resized else row.verdict
        rows.append([row.file, Cell(verdict, "bold red" if row.attacked else "green"), f"{row.score:.2f}"])
    notes = [f"Fitted on {results[0].detector}. Random noise may be flagged as an attack."]
    if any(row.resized for row in results):
        notes.append("Resizing can hide a perturbation or look like one, so verdicts on resized files are unreliable.")
    title = f"{sum(row.attacked for row in results):,} of {len(results):,} files look attacked"
    return [Table(title, ["File", "Verdict", "Score"], rows, notes, ["Score"])]


def score_plot(results: Sequence[FileVerdict]) -> Figure:
    figure = new_figure(5.5, 3.4)
    axes = figure.subplots()
    kinds = ("clean", "attacked")
    scores = [[row.score for row in results if row.verdict == kind] for kind in kinds]
    axes.hist(scores, 20, range=(0, 1), stacked=True, label=kinds, color=[COLOURS[kind] for kind in kinds])
    axes.set(xlabel="Detector score", ylabel="Files")
    axes.legend()
    return figure
