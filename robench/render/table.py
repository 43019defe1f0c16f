"""A table as its reader will see it, before any format is chosen."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""
    """A rich style, used on a terminal. A page takes its colour."""
    best: bool = False
    """Bold in every format."""


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    notes: Sequence[str] = ()
    numeric: Sequence[str] = ()
    """The headers of the columns that align right."""

    def cells(self) -> list[list[Cell]]:
        return [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in self.rows]

    def texts(self) -> list[list[str]]:
        return [[cell.text for cell in row] for row in self.cells()]


type Columns[Row] = dict[str, Callable[[Row], str | Cell]]
"""Each header, with what a row shows under it."""


def from_columns[Row](
    title: str, rows: Iterable[Row], columns: Columns[Row], notes: Sequence[str] = (), *, text: Sequence[str]
) -> Table:
    """Columns hold numbers, and so align right, unless `text` names them."""
    cells = [[column(row) for column in columns.values()] for row in rows]
    return Table(title, list(columns), cells, notes, [header for header in columns if header not in text])


def grouped[Row, Key](rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    """Groups are in the order of their first rows."""
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def percent(share: float | None, digits: int = 2) -> str:
    return "" if share is None or math.isnan(share) else f"{share:.{digits}%}"


def percent_range(interval: tuple[float, float]) -> str:
    return f"{interval[0] * 100:.1f}–{interval[1]:.1%}"
