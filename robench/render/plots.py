"""Making and saving figures, without pyplot and its global state."""

import textwrap
import warnings
from collections.abc import Hashable, Iterable
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from robench.files import PathLike, replacing
from robench.progress import printable, say
from robench.render.kinds import CREATOR

# For annotations in every module that draws. Matplotlib is slow to import, and most runs draw nothing.
if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure
else:
    Axes = Figure = SubFigure = Any

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def new_figure(width: float, height: float) -> Figure:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def literal(text: str) -> str:
    """`text` such that matplotlib neither reads it as mathematics nor hides it from a legend."""
    text = printable(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def wrapped(text: str, width: int) -> str:
    """As `literal`, on as many lines as it needs. The end of a name is often what tells it from the others."""
    return "\n".join(map(literal, textwrap.wrap(printable(text), width)))


def model_colours(models: Iterable[str]) -> dict[str, Any]:
    from matplotlib import colormaps

    names = list(dict.fromkeys(models))
    if len(names) <= 10:
        return {name: f"C{at}" for at, name in enumerate(names)}
    return {name: colormaps["turbo"](0.05 + 0.9 * at / (len(names) - 1)) for at, name in enumerate(names)}


def line_styles(variants: Iterable[Hashable]) -> dict[Any, dict[str, Any]]:
    """For what differs between the lines of one model, which share its colour."""
    dashes, markers = cycle(("-", "--", "-.", ":")), cycle("os^Dvx+")
    return {one: {"linestyle": next(dashes), "marker": next(markers)} for one in dict.fromkeys(variants)}


def write_figure(figure: Figure, file: Path | BinaryIO, form: str) -> None:
    """The picture grows to hold any label that reaches beyond the figure."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(file, format=form, metadata={"Creator": CREATOR}, bbox_inches="tight", pad_inches=0.08)
    if any("missing from" in str(warning.message) for warning in caught):
        say("The plot's font lacks some characters of the names: set font.family in a matplotlibrc file.")


def save_figure(figure: Figure, path: PathLike) -> None:
    with replacing(path) as scratch:
        write_figure(figure, scratch, Path(path).suffix.lower().lstrip("."))
