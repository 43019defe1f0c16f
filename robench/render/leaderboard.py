"""Leaderboards as tables, plots and a page."""

from collections.abc import Sequence
from typing import Any

from robench.render.labels import images_text, threat_text
from robench.render.page import Part, Section, Text, page
from robench.render.plots import Axes, Figure, model_colours, new_figure, wrapped
from robench.render.table import Cell, Columns, Table, from_columns, grouped, percent, percent_range
from robench.render.transfer import heat_maps, transfer_tables
from robench.results.attack import TRAINING_IMAGES, TransferResult
from robench.results.corruptions import CORRUPTIONS
from robench.results.leaderboard import LeaderboardEntry

Board = list[LeaderboardEntry]

TITLE = "Robustness leaderboard"
COLUMNS: Columns[LeaderboardEntry] = {
    "Rank": lambda row: str(row.rank or ""),
    "Model": lambda row: row.model,
    "Clean": lambda row: percent(row.clean_accuracy),
    "Robust": lambda row: Cell(percent(row.robust_accuracy), "dim" if row.published else "bold"),
    "95% interval": lambda row: percent_range(row.interval),
    "Attacks": lambda row: ", ".join(row.attacks),
    "Notes": lambda row: Cell(", ".join(_marks(row)), _ink(row)),
}
TEXT_COLUMNS = ("Model", "Images", "Threat model", "Attacks", "Attacks, or paper", "Notes")
MARKS = {
    "published": "as RobustBench lists it, on its whole test set. robench did not measure it, and does not rank it.",
    "suspect": "the robust accuracy may be too high, and the model may need an adaptive attack.",
    "weak": "only attacks weaker than sieve ran, so robustness may be overstated.",
    "training images": "the model was trained on some of these images, which favours it.",
    "tied with next": "the difference is not significant at the 5% level (exact paired test).",
}
NOTHING = "No current results are stored. Run `robench attack` or `robench transfer-matrix` first."
OTHERS = "Results with nothing to compare with"
PUBLISHED_IN_PLOTS = 8


def _boards(entries: Sequence[LeaderboardEntry]) -> tuple[list[Board], list[Board]]:
    """Those that get a table each, with the most to compare first, and those of one model, which share a table."""
    boards = list(grouped(entries, lambda row: (row.data_fingerprint, row.threat)).values())
    boards.sort(key=lambda board: (not board[0].eps, not _own(board), -len(board), -_first(board).samples))
    single = [board for board in boards if len(board) == 1]
    return (boards, []) if len(boards) == 1 else ([board for board in boards if len(board) > 1], single)


def in_order_shown(entries: Sequence[LeaderboardEntry], most_published: int = 0) -> list[LeaderboardEntry]:
    return [row for boards in _boards(entries) for board in boards for row in _shortened(board, most_published)]


def _own(board: Board) -> Board:
    return [row for row in board if not row.published]


def _first(board: Board) -> LeaderboardEntry:
    return (_own(board) or board)[0]


def _images(row: LeaderboardEntry) -> str:
    return f"{row.dataset}, {images_text(row.samples)}" + ("" if row.published else f" [{row.data_fingerprint[:6]}]")


def _title(board: Board) -> str:
    return f"{_images(_first(board))}, {threat_text(board[0])}"


def _marks(row: LeaderboardEntry) -> list[str]:
    has_seen = TRAINING_IMAGES in row.finding_codes
    applies = row.published, row.verdict == "suspect", row.weak and row.eps > 0, has_seen, row.tied_with_next
    return [mark for mark, its in zip(MARKS, applies, strict=True) if its]


def _ink(row: LeaderboardEntry) -> str:
    return "bold red" if row.verdict == "suspect" else "dim" if row.published else "yellow"


def _transfers(board: Board) -> list[TransferResult]:
    """Sources are in the order of the board, and those that are not on it come last."""
    places = {row.model: at for at, row in enumerate(board)}
    cells = [cell for row in board for cell in row.transfers]
    return sorted(cells, key=lambda cell: places.get(cell.source, len(board)))


def _table(title: str, rows: Board, columns: Columns[LeaderboardEntry]) -> Table:
    notes = [f"{mark.capitalize()}: {why}" for mark, why in MARKS.items() if any(mark in _marks(row) for row in rows)]
    notes += [f"{row.model}: {finding}" for row in _own(rows) if row.verdict == "suspect" for finding in row.findings]
    for fingerprint, its in grouped((row for row in rows if row.input), lambda row: row.data_fingerprint).items():
        notes.append(f"Images [{fingerprint[:6]}]: {its[0].input}.")
    if distances := [row.pixel_distance or 0 for row in rows if row.norm == "dct"]:
        notes.append(f"Examples changed a pixel by up to {max(distances):.3f}.")
    if any(row.norm == CORRUPTIONS for row in rows):
        notes.append("Under corruptions, the robust accuracy is the mean over the corruptions and severities.")
    if any(row.mce is not None for row in rows):
        columns = columns | {"mCE": lambda row: percent(row.mce, 1)}
    return from_columns(title, rows, columns, list(dict.fromkeys(notes)), text=TEXT_COLUMNS)


def _ranking(board: Board) -> Table:
    if len(_own(board)) == len(board):
        return _table(_title(board), board, COLUMNS)
    # One's own rows must be easy to find among a hundred.
    columns: Columns[LeaderboardEntry] = {
        "Model": lambda row: Cell(row.model, "dim" if row.published else "bold reverse"),
        "Attacks": lambda row: row.citation or ", ".join(row.attacks),
    }
    columns = {"Attacks, or paper" if name == "Attacks" else name: its for name, its in (COLUMNS | columns).items()}
    return _table(_title(board), board, columns)


def _others(boards: list[Board]) -> list[Table]:
    rows = sorted((row for (row,) in boards), key=lambda row: (not row.eps, row.model))
    columns = {"Model": COLUMNS["Model"], "Images": _images, "Threat model": threat_text} | COLUMNS
    del columns["Rank"]
    matrices = [table for board in boards for table in transfer_tables(_transfers(board))]
    return [_table(OTHERS, rows, columns), *matrices] if rows else []


def leaderboard_tables(entries: Sequence[LeaderboardEntry]) -> list[Table]:
    boards, single = _boards(entries)
    tables = [table for board in boards for table in (_ranking(board), *transfer_tables(_transfers(board)))]
    return [*tables, *_others(single)] or [Table("Leaderboard", list(COLUMNS), [], [NOTHING])]


def leaderboard_page(entries: Sequence[LeaderboardEntry], wide: Sequence[Table] = ()) -> str:
    boards, single = _boards(entries)
    colours, sections = _colours(entries), [Section(table.title, [table]) for table in wide]
    for board in boards:
        parts: list[Part] = [_ranking(board), ranking_plots(board, colours)]
        if len(board) > len(_own(board)):
            parts.reverse()  # the plot shows the user's place at a glance, and the table is long
        if cells := _transfers(board):
            parts += [*transfer_tables(cells), heat_maps(cells)]
        sections.append(Section(_title(board), parts, _about(board)))
    sections.append(Section(OTHERS, _others(single), f"{len(single)} in all"))
    lead = "Models rank together only if they were tested on the same images under the same threat model."
    latest = max((row.created[:10] for row in entries if row.created), default=None)
    return page(
        TITLE,
        [Text(lead + (f" Latest result: {latest}." if latest else "") if entries else NOTHING)],
        sections,
    )


def _about(board: Board) -> str:
    own = _own(board)
    counts = [f"{len(rows)} {what}" for rows, what in ((own, "measured"), (board[len(own) :], "published")) if rows]
    return ", ".join(counts) + (f"; first is {own[0].model}" if len(own) > 1 and own[1].rank != 1 else "")


def _colours(entries: Sequence[LeaderboardEntry]) -> dict[str, Any]:
    return model_colours(row.model for row in in_order_shown(entries))


def ranking_plots(entries: Sequence[LeaderboardEntry], colours: dict[str, Any] | None = None) -> Figure:
    from matplotlib.patches import Patch

    several, single = _boards(entries)
    boards = [_shortened(board, PUBLISHED_IN_PLOTS) for board in several or single]
    lines = [sum(max(_label(row).count("\n") * 0.6 + 0.4, 1) for row in board) for board in boards]
    figure = new_figure(8, sum(0.34 * count + 0.9 for count in lines) + 0.4)
    if not boards:
        figure.suptitle(NOTHING, fontsize=9)
        return figure
    grid = figure.subplots(len(boards), squeeze=False, height_ratios=[count + 0.5 for count in lines])
    for axes, board in zip(grid[:, 0], boards, strict=True):
        _draw_ranking(axes, board, colours or _colours(entries))
    kinds = ("mean over corruptions" if board[0].norm == CORRUPTIONS else "worst case" for board in boards)
    robust = " or ".join(dict.fromkeys(kinds))
    legend = [
        Patch(color="#555555", alpha=0.2, label="clean"),
        Patch(color="#555555", label=f"{robust}, with 95% interval"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    return figure


def _shortened(board: Board, most_published: int) -> Board:
    """Of the published results only the best, and those nearest to the user's own."""
    own = [at for at, row in enumerate(board) if not row.published]
    others = [at for at, row in enumerate(board) if row.published]
    nearest = sorted(others, key=lambda at: min(abs(at - place) for place in [0, *own]))[:most_published]
    return [board[at] for at in sorted([*own, *nearest])]


def _label(row: LeaderboardEntry) -> str:
    doubts = ", ".join(mark for mark in _marks(row) if mark != "tied with next")
    return wrapped(f"{row.model} ({doubts})" if doubts else row.model, 44)


def _draw_ranking(axes: Axes, board: Board, colours: dict[str, Any]) -> None:
    places, robust = range(len(board)), [row.robust_accuracy for row in board]
    errors = [[abs(row.interval[side] - row.robust_accuracy) for row in board] for side in (0, 1)]
    inks = ["#999999" if row.published else colours[row.model] for row in board]
    axes.barh(places, [row.clean_accuracy for row in board], 0.7, color=inks, alpha=0.2)
    axes.barh(places, robust, 0.7, xerr=errors, color=inks)
    axes.set_yticks(places, [_label(row) for row in board], fontsize=9)
    axes.xaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    axes.set(xlim=(0, 1), ylim=(len(board) - 0.4, -0.6))
    axes.set_title(wrapped(_title(board), 64), fontsize=10)
