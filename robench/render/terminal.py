"""Tables on a terminal of any width. A number is never broken across lines."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from robench.render.formats import as_printed
from robench.render.table import Table

LONGEST_WHOLE_NAME = 16


def show(tables: Sequence[Table]) -> None:
    console = Console()
    for table in tables:
        console.print(Text(as_printed(table.title), "bold"))
        for columns in _blocks(table, console.width):
            console.print(_grid(table, columns, console.width))
        for note in table.notes:
            console.print(Text(as_printed(note)))


def _least_width(table: Table, column: int) -> int:
    header, *cells = (as_printed(line[column]) for line in [table.headers, *table.texts()])
    if table.headers[column] in table.numeric:
        return max(map(cell_len, [*header.split(), *cells]), default=1)
    return min(max(map(cell_len, " ".join([header, *cells]).split()), default=1), LONGEST_WHOLE_NAME)


def _blocks(table: Table, width: int) -> Iterator[list[int]]:
    """Columns that do not fit go to a block below, which repeats the leading ones that name each row."""
    needs = [_least_width(table, column) + 1 for column in range(len(table.headers))]
    numbers = (column for column, header in enumerate(table.headers) if column and header in table.numeric)
    names = list(range(next(numbers, len(needs))))
    block = list(names)
    for column in range(len(names), len(needs)):
        if block != names and sum(needs[one] for one in [*block, column]) + 1 > width:
            yield block
            block = list(names)
        block.append(column)
    yield block


def _grid(table: Table, columns: list[int], width: int) -> RichTable:
    lines = [table.headers, *table.texts()]
    roomy = sum(max(cell_len(as_printed(line[column])) for line in lines) + 2 for column in columns) <= width
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, padding=(0, int(roomy)))
    for column in columns:
        numeric = table.headers[column] in table.numeric
        grid.add_column(
            Text(as_printed(table.headers[column])),
            justify="right" if numeric else "left",
            overflow="fold",
            width=_least_width(table, column) if numeric and not roomy else None,
        )
    for row in table.cells():
        cells = (row[column] for column in columns)
        grid.add_row(*(Text(as_printed(cell.text), "bold" if cell.best else cell.style) for cell in cells))
    return grid
