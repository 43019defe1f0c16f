"""Self-contained HTML pages: they load nothing, and whatever a user named stays text."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from robench.progress import printable
from robench.render.plots import Figure, write_figure
from robench.render.table import Cell, Table

LARGEST_PNG = 96
"""Larger pictures are JPEG, in which a perturbation takes a fifth of the room."""
LONGEST_UNBROKEN = 24


@dataclass(frozen=True)
class Text:
    text: str
    style: str = "plain"
    """Or note, lead, good, warning or bad."""


@dataclass(frozen=True)
class Command:
    text: str


@dataclass(frozen=True)
class Folded:
    title: str
    parts: Sequence["Part"]


@dataclass(frozen=True)
class Tile:
    pixels: Any
    """H×W×C bytes."""
    role: str
    text: str
    style: str = "plain"

    @property
    def is_small(self) -> bool:
        return max(self.pixels.shape[:2]) <= LARGEST_PNG

    def data_url(self) -> str:
        from PIL import Image

        form = "png" if self.is_small else "jpeg"
        picture = Image.fromarray(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels)
        picture.save(content := io.BytesIO(), form, quality=80)
        return _data_url(content, form)


@dataclass(frozen=True)
class Gallery:
    title: str
    figures: Sequence[tuple[str, Sequence[Tile]]]


Part = Table | Text | Command | Folded | Gallery | Figure


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part]
    about: str = ""
    """What the index says of it."""


def page(title: str, parts: Sequence[Part], sections: Sequence[Section] = ()) -> str:
    """`parts` come before the index of `sections`."""
    from jinja2 import Environment, PackageLoader

    loader = PackageLoader("robench.render")
    templates = Environment(loader=loader, autoescape=True, trim_blocks=True, finalize=_shown)
    values = {"title": title, "parts": parts, "sections": [section for section in sections if section.parts]}
    return templates.get_template("page.html").render(values, cell_class=_cell_class, plot_url=_plot_url) + "\n"


def _shown(value: object) -> object:
    """Markup, which macros return, is a subclass of str."""
    return printable(value) if type(value) is str else value


def _cell_class(cell: Cell, is_number: bool) -> str:
    shape = "number" if is_number else "long" if len(cell.text) > LONGEST_UNBROKEN else "short"
    return " ".join(
        [shape, *(word for word in cell.style.split() if word in ("red", "green", "yellow", "dim", "reverse"))]
    )


def _plot_url(figure: Figure) -> str:
    write_figure(figure, content := io.BytesIO(), "png")
    return _data_url(content, "png")


def _data_url(content: io.BytesIO, form: str) -> str:
    return f"data:image/{form};base64,{base64.b64encode(content.getvalue()).decode()}"
