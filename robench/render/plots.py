"""Making and saving figures, without pyplot and its global state."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from robench.files import PathLike, replacing
from robench.progress import printable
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


def save_figure(figure: Figure, path: PathLike) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format=Path(path).suffix.lower().lstrip("."), metadata={"Creator": CREATOR})
