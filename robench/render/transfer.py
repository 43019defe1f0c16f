"""Transfer matrices as tables and heat maps."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from robench.render.labels import attack_title, caveats
from robench.render.plots import Axes, Figure, literal, new_figure, wrapped
from robench.render.table import Cell, Table, grouped, percent
from robench.results.attack import TransferResult

METRICS = {
    "accuracy": "Accuracy over all images",
    "success": "Attack success rate on images that the target classifies correctly",
}
SHADES = ("#a50026", "#e5633e", "#fdbf71", "#ffffbf", "#bde2ee", "#6ea6ce", "#313695")
"""From a fully successful attack to one with no effect."""
ENSEMBLE = "(ensemble)"
LABEL_WIDTH = 30
MARKS = {
    "*": "* white-box, and left out of the means.",
    "!": "! beats a white-box attack on the target.",
    "?": "? suspect.",
}


@dataclass(frozen=True)
class Matrix:
    """The cells of one attack and ε. On the leaderboard some may be missing."""

    cells: dict[tuple[str, str], TransferResult]
    metric: str

    @property
    def furthest(self) -> TransferResult:
        """The cell whose examples moved a pixel most. Titles are taken from it."""
        return max(self.cells.values(), key=lambda cell: cell.pixel_distance)

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(source for source, _ in self.cells))

    @property
    def targets(self) -> list[str]:
        """In the order of the sources, so that white-box cells lie on the diagonal."""
        targets = dict.fromkeys(target for _, target in self.cells)
        return [*(name for name in self.sources if name in targets), *(n for n in targets if n not in self.sources)]

    def column(self, target: str) -> list[TransferResult]:
        return [cell for cell in self.cells.values() if cell.model == target]

    def value(self, cell: TransferResult | None) -> float | None:
        if cell is None:
            return None
        return cell.robust_accuracy if self.metric == "accuracy" else cell.success_rate

    def robustness(self, value: float) -> float:
        return value if self.metric == "accuracy" else 1 - value

    def text(self, cell: TransferResult | None) -> str:
        return "" if cell is None else _marks(cell) + percent(self.value(cell), 1)

    def mean(self, cells: Iterable[TransferResult | None]) -> str:
        others = [cell for cell in cells if cell and not cell.white_box]
        values = [value for value in map(self.value, others) if value is not None]
        mark = "?" if any(cell.verdict == "suspect" for cell in others) else ""
        return mark + percent(fmean(values), 1) if values else ""

    @property
    def ensemble(self) -> str | None:
        """The ensemble's name, if exactly one source is an ensemble."""
        names = {cell.source for cell in self.cells.values() if len(cell.source_provenance) > 1}
        return names.pop() if len(names) == 1 else None

    @property
    def source_labels(self) -> list[str]:
        return [ENSEMBLE if name == self.ensemble else name for name in self.sources]

    def legend(self) -> str:
        used = "".join(map(_marks, self.cells.values()))
        return " ".join(meaning for mark, meaning in MARKS.items() if mark in used)


def matrices(results: Sequence[TransferResult], metric: str) -> list[Matrix]:
    groups = grouped(results, lambda cell: (cell.attack, cell.steps, cell.eps))
    return [Matrix({(cell.source, cell.model): cell for cell in cells}, metric) for cells in groups.values()]


def transfer_tables(results: Sequence[TransferResult], metric: str = "accuracy") -> list[Table]:
    return [_table(matrix) for matrix in matrices(results, metric)]


def _table(matrix: Matrix) -> Table:
    first, targets = matrix.furthest, matrix.targets
    rows: list[list[str | Cell]] = [
        ["(clean accuracy)", *(f"{matrix.column(t)[0].clean_accuracy:.1%}" for t in targets), ""]
    ]
    for source, label in zip(matrix.sources, _without_folders(matrix.source_labels), strict=True):
        cells = [matrix.cells.get((source, target)) for target in targets]
        rows.append([label, *(_shaded(matrix, cell) for cell in cells), matrix.mean(cells)])
    rows.append(["(mean)", *(matrix.mean(matrix.column(t)) for t in targets), matrix.mean(matrix.cells.values())])
    findings = [finding for cell in matrix.cells.values() for finding in cell.findings]
    notes = [
        f"{METRICS[matrix.metric]}. Rows are sources, columns are targets. {matrix.legend()}".strip(),
        f"For every model, ε applies to images of {'×'.join(map(str, first.pixel_space))}. "
        "For white-box robustness use `robench attack`, which is stronger.",
    ]
    if matrix.ensemble:
        notes.append(f"The ensemble is {matrix.ensemble}.")
    notes += caveats(list(matrix.cells.values()), findings)
    headers = ["Source", *_without_folders(targets), "(mean)"]
    title = f"Transfer on {first.dataset}, {first.samples:,} images, {attack_title(first)}"
    return Table(title, headers, rows, notes, headers[1:])


def _without_folders(names: list[str]) -> list[str]:
    """A path at every row and column would not fit on a terminal."""
    short = [re.sub(r"^.*[/\\](?=\w+\.(py:|pt))", "", name) for name in names]
    return short if len(set(short)) == len(names) else names


def _marks(cell: TransferResult) -> str:
    white_box = "*" if cell.white_box else ""
    if cell.beats_white_box:
        return f"{white_box}!"
    return f"{white_box}?" if cell.verdict == "suspect" else white_box


def _shaded(matrix: Matrix, cell: TransferResult | None) -> Cell:
    if (value := matrix.value(cell)) is None:
        return Cell("")
    return shaded(matrix.text(cell), matrix.robustness(value))


def shaded(text: str, robustness: float) -> Cell:
    return Cell(text, f"{ink(robustness)} on {SHADES[round(robustness * (len(SHADES) - 1))]}")


def ink(robustness: float) -> str:
    return "#000000" if 0.12 < robustness < 0.88 else "#ffffff"


def heat_maps(results: Sequence[TransferResult], metric: str = "accuracy") -> Figure:
    all_of = matrices(results, metric)
    columns = min(len(all_of), 2)
    rows = -(-len(all_of) // columns)
    longest = max(len(name) for matrix in all_of for name in matrix.source_labels + matrix.targets)
    margin, more_lines = 0.075 * min(longest, LABEL_WIDTH), longest // LABEL_WIDTH
    width = max(3.2, (0.85 + 0.25 * more_lines) * max(len(matrix.targets) for matrix in all_of)) + margin + 1.4
    height = (0.55 + 0.1 * more_lines) * max(len(matrix.sources) for matrix in all_of) + margin / 2 + 1.6
    figure = new_figure(columns * width, rows * height)
    for place, matrix in enumerate(all_of, 1):
        _heat_map(figure.add_subplot(rows, columns, place), matrix)
    first = all_of[0].furthest
    figure.suptitle(f"{METRICS[metric]}\n{literal(first.dataset)}, {first.samples:,} images", fontsize=10)
    figure.supxlabel(max((matrix.legend() for matrix in all_of), key=len), fontsize=8)
    return figure


def _label(name: str) -> str:
    return wrapped(name, LABEL_WIDTH)


def _heat_map(axes: Axes, matrix: Matrix) -> None:
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.patches import Rectangle

    sources, targets = matrix.sources, matrix.targets
    grid = [[float("nan")] * len(targets) for _ in sources]
    for (source, target), cell in matrix.cells.items():
        row, column = sources.index(source), targets.index(target)
        if (value := matrix.value(cell)) is not None:
            grid[row][column] = value
            axes.text(column, row, matrix.text(cell), ha="center", va="center", color=ink(matrix.robustness(value)))
        if cell.white_box:
            axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, edgecolor="black", linewidth=1.5))
    colours = LinearSegmentedColormap.from_list("", SHADES if matrix.metric == "accuracy" else SHADES[::-1])
    image = axes.imshow(grid, colours, vmin=0, vmax=1, aspect="auto")
    axes.figure.colorbar(image, ax=axes, format=lambda share, _: f"{share:.0%}")
    clean = [f"{_label(name)}\n(clean {matrix.column(name)[0].clean_accuracy:.1%})" for name in targets]
    axes.set_xticks(range(len(targets)), clean, rotation=30, ha="right", rotation_mode="anchor", fontsize=8)
    axes.set_yticks(range(len(sources)), map(_label, matrix.source_labels), fontsize=8)
    axes.set(xlabel="Target", ylabel="Source")
    axes.set_title(literal(attack_title(matrix.furthest)), fontsize=10)
