"""One self-contained HTML page of sortable tables and plots."""

import base64
import io
from collections.abc import Iterable
from importlib.resources import files
from typing import TYPE_CHECKING

from robench.render.formats import html_page, html_table
from robench.render.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def illustrated_page(title: str, parts: Iterable["Table | Figure"]) -> str:
    body = "".join(html_table(part) if isinstance(part, Table) else _picture(part) for part in parts)
    style, script = ((files("robench.render") / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    return html_page(title, f"<style>\n{style}</style>\n{body}<script>\n{script}</script>\n")


def _picture(figure: "Figure") -> str:
    figure.savefig(content := io.BytesIO(), format="png")
    data, width = base64.b64encode(content.getvalue()).decode(), round(figure.get_figwidth() * 96)
    return f'<img alt="A plot of the table above" width="{width}" src="data:image/png;base64,{data}">\n'
