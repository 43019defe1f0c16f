"""Records and tables as text. Whatever a user named stays text in every format."""

import base64
import csv
import html
import io
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robench.errors import unknown_name
from robench.progress import printable
from robench.render.plots import Figure
from robench.render.table import Table

if TYPE_CHECKING:
    from pydantic import BaseModel

Records = Sequence["BaseModel"]

SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex", ".html": "html", ".htm": "html"}
_JSON_ONLY = {"threat", "finding_codes", "source_finding_codes"}
"""Programs may read CSV by position, so its columns stay those of version 1."""
FORMATS = ("table", "json", "csv", "markdown", "latex", "html")

_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "–": "--"}
    | {"ε": r"$\varepsilon$", "∞": r"$\infty$", "×": r"$\times$", "±": r"$\pm$", "α": r"$\alpha$", "β": r"$\beta$"}
    | {"−": "$-$", "≥": r"$\geq$", "≤": r"$\leq$", "≈": r"$\approx$"}
    | {"λ": r"$\lambda$", "Δ": r"$\Delta$"}
    | {letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "γδζηθκμνξπρστφχψω"}
)


def choose_format(name: str | None, output: Path | None) -> str:
    """The named format, else the one that the output file's suffix implies."""
    if name is None:
        return SUFFIXES.get(output.suffix.lower(), "table") if output else "table"
    if name.lower() not in FORMATS:
        raise unknown_name("format", name, FORMATS)
    return name.lower()


def render(records: Records, tables: Sequence[Table], form: str) -> str:
    """JSON and CSV hold the records' own values; the other formats hold the tables."""
    if form == "json":
        from robench.results.record import to_json

        return to_json(records)
    if form == "csv":
        return _csv(records)
    if form == "html":
        return _html_page(tables[0].title if tables else "robench", "".join(map(_html_table, tables)))
    return "\n".join(map({"table": plain, "markdown": markdown, "latex": _latex}[form], tables))


def _html_table(table: Table) -> str:
    notes = "".join(f"<p>{_html(note)}</p>\n" for note in table.notes)
    return f"<h2>{_html(table.title)}</h2>\n{_grid(table, 'unsafehtml', _html)}\n{notes}"


def _html_page(title: str, body: str) -> str:
    return (
        f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>{_html(title)}</title>\n'
        "<style>body{font-family:system-ui,sans-serif;margin:2rem}table{border-collapse:collapse}"
        "th,td{padding:.3rem .8rem;border-bottom:1px solid #ddd;text-align:left}</style>\n"
        f"{body}</html>\n"
    )


def illustrated_page(title: str, parts: Iterable[Table | Figure]) -> str:
    """One self-contained HTML page of sortable tables and plots."""
    body = "".join(_html_table(part) if isinstance(part, Table) else _picture(part) for part in parts)
    style, script = ((files("robench.render") / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    return _html_page(title, f"<style>\n{style}</style>\n{body}<script>\n{script}</script>\n")


def _picture(figure: Figure) -> str:
    figure.savefig(content := io.BytesIO(), format="png")
    data, width = base64.b64encode(content.getvalue()).decode(), round(figure.get_figwidth() * 96)
    return f'<img alt="A plot of the table above" width="{width}" src="data:image/png;base64,{data}">\n'


def _grid(table: Table, style: str, escape: Callable[[str], str]) -> str:
    from tabulate import tabulate

    rows = [[escape(text) for text in row] for row in table.texts()]
    headers = [escape(header) for header in table.headers]
    alignments = ["right" if header in table.numeric else "left" for header in table.headers]
    return tabulate(rows, headers, style, disable_numparse=True, colalign=alignments if rows else None)


def _html(text: str) -> str:
    return html.escape(printable(text))


def plain(table: Table, escape: Callable[[str], str] = printable) -> str:
    return "\n".join([escape(table.title), _grid(table, "simple", escape), *map(escape, table.notes)]) + "\n"


def as_printed(text: str) -> str:
    """With the symbols that standard output lacks spelt out already, so that columns are measured as they appear."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, sys.stdout.errors or "strict").decode(encoding)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#@])", r"\\\1", printable(text))


def markdown(table: Table) -> str:
    escape = markdown_text
    return "\n\n".join([f"**{escape(table.title)}**", _grid(table, "pipe", escape), *map(escape, table.notes)]) + "\n"


def _latex(table: Table) -> str:
    def escape(text: str) -> str:
        return printable(text).translate(_LATEX)

    notes = "".join(f"\\par {escape(note)}\n" for note in table.notes)
    grid = _grid(table, "latex_raw", escape)
    # tabulate gives a table without rows no columns, which LaTeX refuses.
    grid = grid.replace(r"\begin{tabular}{}", rf"\begin{{tabular}}{{{'l' * len(table.headers)}}}", 1)
    return f"\\begin{{table}}\n\\centering\n\\caption{{{escape(table.title)}}}\n{grid}\n{notes}\\end{{table}}\n"


def _csv(records: Records) -> str:
    dumps = (
        record.model_dump(mode="json", exclude=_JSON_ONLY.union(getattr(record, "not_in_csv", ())))
        for record in records
    )
    rows = [{key: _csv_cell(value) for key, value in dump.items()} for dump in dumps]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    # A spreadsheet would run text that looks like a formula.
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{printable(value)}" if is_formula else printable(value)
