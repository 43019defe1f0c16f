"""Records and tables as text. Whatever a user named stays text in every format."""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from robench.errors import InputError, unknown_name
from robench.progress import printable
from robench.render.latex import latex
from robench.render.page import page
from robench.render.table import Table

if TYPE_CHECKING:
    from pydantic import BaseModel

Records = Sequence["BaseModel"]

SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex", ".html": "html", ".htm": "html"}
NOT_TEXT = {
    **dict.fromkeys((".pth", ".pt", ".pt2", ".ckpt", ".safetensors", ".onnx"), "weights, which go to the registry"),
    **dict.fromkeys((".png", ".jpg", ".svg", ".pdf"), "a picture"),
    **dict.fromkeys((".npz", ".npy", ".parquet", ".xlsx", ".docx"), "a file of that kind"),
}
FORMATS = ("table", "json", "csv", "markdown", "latex", "html")
SUBMISSION = "robustbench"


def choose_format(name: str | None, output: Path | None, submits: bool = False) -> str:
    """The named format, else the one that the output file's suffix implies."""
    if name is None:
        if output and output.suffix.lower() in NOT_TEXT:
            raise InputError(
                f"--output is for the report, not {NOT_TEXT[output.suffix.lower()]}: use {', '.join(SUFFIXES)}"
            )
        return SUFFIXES.get(output.suffix.lower(), "table") if output else "table"
    if name.lower() == SUBMISSION and not submits:
        raise InputError(f"--format {SUBMISSION} is for `robench attack` and `robench leaderboard`")
    if name.lower() not in (*FORMATS, SUBMISSION):
        raise unknown_name("format", name, [*FORMATS, *([SUBMISSION] if submits else [])])
    return name.lower()


def render(records: Records, tables: Sequence[Table], form: str) -> str:
    """JSON and CSV hold the records' own values; the other formats hold the tables."""
    if form in ("json", "csv"):
        from robench.results.record import to_csv, to_json

        return to_json(records) if form == "json" else to_csv(records)
    if form == "html":
        return page(tables[0].title if tables else "robench", tables)
    if form == "latex":
        return latex(tables)
    return "\n".join(map(plain if form == "table" else markdown, tables))


def _grid(table: Table, style: str, escape: Callable[[str], str], best: str) -> str:
    from tabulate import tabulate

    rows = [
        [best.format(escape(cell.text)) if cell.best else escape(cell.text) for cell in row] for row in table.cells()
    ]
    headers = [escape(header) for header in table.headers]
    alignments = ["right" if header in table.numeric else "left" for header in table.headers]
    return tabulate(rows, headers, style, disable_numparse=True, colalign=alignments if rows else None)


def plain(table: Table, escape: Callable[[str], str] = printable) -> str:
    """Plain text has no bold."""
    notes = ["* best in its column."] if any(cell.best for row in table.cells() for cell in row) else []
    lines = [escape(table.title), _grid(table, "simple", escape, "*{}"), *notes, *map(escape, table.notes)]
    return "\n".join(lines) + "\n"


def as_printed(text: str) -> str:
    """With the symbols that standard output lacks spelt out already, so that columns are measured as they appear."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, sys.stdout.errors or "strict").decode(encoding)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#@])", r"\\\1", printable(text))


def markdown(table: Table) -> str:
    title, notes = markdown_text(table.title), map(markdown_text, table.notes)
    return "\n\n".join([f"**{title}**", _grid(table, "pipe", markdown_text, "**{}**"), *notes]) + "\n"
