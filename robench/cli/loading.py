"""The options that say which model and which images, for every command that tests a model."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from robench.cli import options
from robench.cli.options import option

if TYPE_CHECKING:
    from robench.loading.options import LoadOptions as LoadOptions
else:
    LoadOptions = dict


def _text(name: str, text: str, metavar: str) -> Any:
    return Annotated[str | None, option(name, text, metavar)]


OPTIONS: dict[str, Any] = {
    "weights": options.Weights,
    "weights_key": _text("--weights-key", "Which weights, if the checkpoint has several.", "KEY"),
    "arch": _text("--arch", "Instead of --model: the architecture that --weights fit.", "ARCH"),
    "mean": options.Mean,
    "std": options.Std,
    "channel_order": _text("--channel-order", "rgb, or bgr if the model, --mean and --std have blue first.", "ORDER"),
    "layout": _text("--layout", "nchw, or nhwc if the model takes channels last.", "LAYOUT"),
    "dataset": options.Dataset,
    "data_root": options.DataRoot,
    "labels": options.Labels,
    "part": _text("--part", "test, validation, train or all. Default: test.", "PART"),
    "samples": options.Samples,
    "image_size": _text("--image-size", "Resize images to SIDE or HEIGHTxWIDTH. Default: the model's.", "SIZE"),
    "crop": _text("--crop", "Share of an image that resizing keeps, as 0.875; none stretches it.", "SHARE"),
    "class_map": _text("--class-map", "The model's classes: cat=3,dog=5, a file, 1-based or alphabetical.", "MAP"),
    "allow_low_accuracy": Annotated[
        bool, option("--allow-low-accuracy", "Go on although clean accuracy suggests a mistake.")
    ],
}


def with_source(command: Callable[..., None], more: dict[str, Any] | None = None) -> Callable[..., None]:
    """Replaces the command's parameter `source` by these options and `more`, and hands it those given as one dict.

    An option for which the command has a parameter of its own is left to it.
    """
    own = inspect.signature(command).parameters
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_default(name), annotation=annotation)
        for name, annotation in (OPTIONS | (more or {})).items()
        if name not in own
    ]
    parameters = [
        parameter
        for name, original in own.items()
        for parameter in (added if name == "source" else [original.replace(kind=inspect.Parameter.KEYWORD_ONLY)])
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        values = {parameter.name: arguments.pop(parameter.name) for parameter in added}
        command(source={name: value for name, value in values.items() if value is not _default(name)}, **arguments)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _default(name: str) -> bool | None:
    return False if name == "allow_low_accuracy" else None
