"""Making and saving figures, without pyplot and its global state."""

from pathlib import Path
from typing import TYPE_CHECKING

from robench.errors import InputError
from robench.files import PathLike, check_writable, replacing
from robench.progress import printable
from robench.render.kinds import CREATOR

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot_path(path: PathLike) -> Path:
    if Path(path).suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"--plot {path}: the name must end in {', '.join(PLOT_SUFFIXES)}")
    return check_writable(path)


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def literal(text: str) -> str:
    """`text` such that matplotlib neither reads it as mathematics nor hides it from a legend."""
    text = printable(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def save_figure(figure: "Figure", path: PathLike) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format=Path(path).suffix.lower().lstrip("."), metadata={"Creator": CREATOR})
