"""The options and the output that `transfer-matrix`, `detect`, `spectrum` and `explain` share."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any

from robench.cli import options
from robench.cli.loading import with_source
from robench.cli.options import option
from robench.cli.output import Destination
from robench.render.page import illustrated_page
from robench.render.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pydantic import BaseModel

    from robench.evaluation.config import EvalOptions as InquiryOptions
else:
    InquiryOptions = dict

with_inquiry = partial(
    with_source,
    more={
        "norm": Annotated[str | None, option("--norm", "linf, l2 or dct. Default: linf.", "NORM")],
        "steps": Annotated[int | None, option("--steps", "Steps of an iterative attack. Default: 20.", "N")],
        "step_size": options.StepSize,
        "random_start": Annotated[
            bool | None, option("--random-start/--no-random-start", "Default: pgd and cw start at random.")
        ],
        "device": options.Device,
        "batch_size": options.BatchSize,
        "seed": options.Seed,
    },
)


def eps_option(default: str) -> Any:
    return option("--eps", f"Radius, as 0.03 or 8/255; several with commas. Default: {default}.", "EPS")


def attack_option(default: str, several: bool = True) -> Any:
    names = "pgd, fgsm, cw, mi-fgsm, di-fgsm, ti-fgsm, mi-di-ti-fgsm, torchattacks:NAME or file.py:function"
    return option("--attack", f"{names}{'; several with commas' * several}. Default: {default}.", "ATTACK")


def emit_illustrated(
    destination: Destination, records: Sequence["BaseModel"], tables: Sequence[Table], draw: Callable[[], "Figure"]
) -> None:
    """As HTML, the result holds its plot too."""
    draw = cache(draw)
    destination.emit(records, tables, draw, lambda: illustrated_page(tables[0].title, [*tables, draw()]))
