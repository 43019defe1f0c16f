"""The keywords by which every API function is told about a model and its images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, get_args

from robench import progress
from robench.data.classes import ClassMap, read_class_map
from robench.data.named import known_name
from robench.data.selection import Index, checked_index
from robench.data.sources import Data, dataset_key
from robench.data.transform import Size, parse_size
from robench.errors import InputError, unknown_name
from robench.files import PathLike, data_folder
from robench.models.factories import absolute_spec
from robench.quantities import listed, parse_number, parse_share, positive_count, require_positive
from robench.registry.card import ChannelOrder, Layout

Numbers = str | float | Sequence[float]


class LoadOptions(TypedDict, total=False):
    """Each is the option of the same name on the command line. None means not given."""

    weights: Any
    """A file. Commands that evaluate also take several."""
    weights_key: str | None
    arch: str | None
    mean: Numbers | None
    std: Numbers | None
    channel_order: str | None
    layout: str | None
    dataset: Data
    data_root: PathLike | None
    labels: PathLike | None
    part: str | None
    samples: int | None
    index: Index | None
    image_size: Size | None
    crop: str | float | None
    class_map: ClassMap | None
    allow_low_accuracy: bool


def checked_options(options: LoadOptions) -> dict[str, Any]:
    """What was given, checked and in one form: absolute paths, lists of numbers. Only the data set may not be JSON."""
    # The run's norm comes along, since it can decide which of RobustBench's entries a name means.
    if unknown := options.keys() - {*LoadOptions.__annotations__, "norm"}:
        raise unknown_name("argument", min(unknown), LoadOptions.__annotations__)
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None and value is not False}
    readers: dict[str, Any] = {
        "weights": _absolute,
        "arch": absolute_spec,
        "labels": _absolute,
        "samples": lambda count: positive_count(count, "samples"),
        "index": checked_index,
        "mean": _mean,
        "std": _std,
        "channel_order": lambda order: _one_of(order, "--channel-order", get_args(ChannelOrder)),
        "layout": lambda layout: _one_of(layout, "--layout", get_args(Layout)),
        "image_size": lambda size: list(parse_size(size)),
        "crop": lambda crop: 0.0 if str(crop).lower() == "none" else _crop(crop),
        "class_map": read_class_map,
        "dataset": lambda dataset: dataset_key(dataset, given.get("data_root")) or dataset,
    }
    plain = {key: readers[key](value) if key in readers else value for key, value in given.items()}
    if isinstance(name := given.get("dataset"), str) and known_name(name) and Path(name).is_dir():
        progress.say(f"Taking the named data set {name}. For the folder of that name, write ./{name}")
    return plain | {"data_root": _absolute(data_folder(given.get("data_root")))}


def _absolute(path: PathLike) -> str:
    return str(Path(path).expanduser().absolute())


def _one_of(value: object, option: str, choices: Sequence[str]) -> str:
    if (text := str(value).strip().lower()) not in choices:
        raise InputError(f"{option} must be {' or '.join(choices)}, not {value!r}")
    return text


def _numbers(values: Any, what: str) -> list[float]:
    if isinstance(values, str):
        values = values.strip("()[] ").replace(",", " ").split()
    elif hasattr(values, "tolist"):
        values = values.tolist()
    if numbers := [parse_number(value, what) for value in listed(values)]:
        return numbers
    raise InputError(f"{what} needs one number, or one per channel")


def _mean(values: Numbers) -> list[float]:
    mean = _numbers(values, "--mean")
    if (largest := max(map(abs, mean))) > 1:
        raise InputError(f"--mean is for pixels in [0, 1]: write {largest:g}/255, not {largest:g}, and --std likewise")
    return mean


def _std(values: Numbers) -> list[float]:
    std = _numbers(values, "--std")
    require_positive(std=min(std))
    return std


def _crop(value: str | float) -> float:
    share = parse_share(value, "--crop")
    if 0 < share < 0.25:
        raise InputError(f"--crop {value} would keep too little of an image: give 0.25 to 1, or none")
    return share
