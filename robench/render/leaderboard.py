"""Leaderboards as tables, plots and a page."""

from collections.abc import Sequence

from robench.quantities import format_eps
from robench.render.formats import illustrated_page
from robench.render.labels import norm_name
from robench.render.plots import Axes, Figure, literal, new_figure
from robench.render.table import Cell, Columns, Table, from_columns, grouped, percent, percent_range
from robench.render.transfer import heat_maps, transfer_tables
from robench.results.attack import TransferResult
from robench.results.leaderboard import LeaderboardEntry

COLUMNS: Columns[LeaderboardEntry] = {
    "Rank": lambda row: str(row.rank),
    "Model": lambda row: row.model,
    "Clean": lambda row: percent(row.clean_accuracy),
    "Robust": lambda row: Cell(percent(row.robust_accuracy), "bold"),
    "95% interval": lambda row: percent_range(row.interval),
    "Attacks": lambda row: ", ".join(row.attacks),
    "Notes": lambda row: Cell(", ".join(_marks(row)), "bold red" if row.verdict == "suspect" else "yellow"),
}
MARKS = {
    "suspect": "the robust accuracy may be too high, and the model may need an adaptive attack.",
    "weak": "only attacks weaker than sieve ran, so robustness may be overstated.",
    "tied with next": "the difference is not significant at the 5% level (exact paired test).",
}
NOTHING = "No current results are stored. Run `robench attack` or `robench transfer-matrix` first."


def _boards(entries: Sequence[LeaderboardEntry]) -> list[list[LeaderboardEntry]]:
    return list(grouped(entries, lambda row: (row.data_fingerprint, row.threat)).values())


def _title(board: list[LeaderboardEntry]) -> str:
    first = board[0]
    images = f"{first.samples:,} images [{first.data_fingerprint[:6]}]"
    return f"{first.dataset}, {images}, {norm_name(first.norm)} ε = {format_eps(first.eps)}"


def _marks(row: LeaderboardEntry) -> list[str]:
    marks = {"suspect": row.verdict == "suspect", "weak": row.weak, "tied with next": row.tied_with_next}
    return [mark for mark, applies in marks.items() if applies]


def _transfers(board: list[LeaderboardEntry]) -> list[TransferResult]:
    """Sources are in the order of the board, and those that are not on it come last."""
    places = {row.model: at for at, row in enumerate(board)}
    cells = [cell for row in board for cell in row.transfers]
    return sorted(cells, key=lambda cell: places.get(cell.source, len(board)))


def _ranking(board: list[LeaderboardEntry]) -> Table:
    notes = [f"{mark.capitalize()}: {why}" for mark, why in MARKS.items() if any(mark in _marks(row) for row in board)]
    notes += [f"{row.model}: {finding}" for row in board if row.verdict == "suspect" for finding in row.findings]
    if board[0].norm == "dct":
        notes.append(f"Examples changed a pixel by up to {max(row.pixel_distance for row in board):.3f}.")
    return from_columns(_title(board), board, COLUMNS, notes, text=["Model", "Attacks", "Notes"])


def leaderboard_tables(entries: Sequence[LeaderboardEntry]) -> list[Table]:
    tables = [table for board in _boards(entries) for table in (_ranking(board), *transfer_tables(_transfers(board)))]
    return tables or [Table("Leaderboard", list(COLUMNS), [], [NOTHING])]


def leaderboard_page(entries: Sequence[LeaderboardEntry]) -> str:
    parts: list[Table | Figure] = []
    for board in _boards(entries):
        parts += [_ranking(board), ranking_plots(board)]
        if cells := _transfers(board):
            parts += [*transfer_tables(cells), heat_maps(cells)]
    return illustrated_page("robench leaderboard", parts or leaderboard_tables([]))


def ranking_plots(entries: Sequence[LeaderboardEntry]) -> Figure:
    boards = _boards(entries)
    heights = [0.32 * len(board) + 1.1 for board in boards]
    figure = new_figure(8, sum(heights) + 0.4)
    if not boards:
        figure.suptitle(NOTHING, fontsize=9)
        return figure
    grid = figure.subplots(len(boards), squeeze=False, height_ratios=[len(board) + 0.5 for board in boards])
    for axes, board in zip(grid[:, 0], boards, strict=True):
        _draw_ranking(axes, board)
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, fontsize=8, frameon=False
    )
    return figure


def _label(row: LeaderboardEntry) -> str:
    doubts = ", ".join(mark for mark in _marks(row) if mark != "tied with next")
    return f"{row.model[-40:]} ({doubts})" if doubts else row.model[-40:]


def _draw_ranking(axes: Axes, board: list[LeaderboardEntry]) -> None:
    places, robust = range(len(board)), [row.robust_accuracy for row in board]
    errors = [[abs(row.interval[side] - row.robust_accuracy) for row in board] for side in (0, 1)]
    axes.barh(places, [row.clean_accuracy for row in board], 0.7, color="#dddddd", label="clean")
    axes.barh(places, robust, 0.7, xerr=errors, color="#6ea6ce", label="worst case, with 95% interval")
    axes.set_yticks(places, [literal(_label(row)) for row in board], fontsize=9)
    axes.xaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    axes.set(xlim=(0, 1), ylim=(len(board) - 0.4, -0.6))
    axes.set_title(literal(_title(board)), fontsize=10)
