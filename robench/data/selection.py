"""`--index`: particular images, by the index or the file that `--per-image` and a failed gate give for them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from robench.data.images import ImageSet
from robench.data.tables import TABLE_SUFFIXES, read_table
from robench.documents import check_json_limits
from robench.errors import InputError, blaming
from robench.files import PathLike
from robench.quantities import listed

Index = PathLike | int | Sequence[int | str]


def is_listing(item: str) -> bool:
    return item.lower().endswith((*TABLE_SUFFIXES, ".json"))


def checked_index(given: Index) -> str | list[str]:
    """The absolute path of a per-image table, or the items of a list."""
    items = [str(item) for item in listed(given)]
    if not items:
        raise InputError("--index names no image")
    if len(items) == 1 and is_listing(items[0]):
        return str(Path(items[0]).expanduser().absolute())
    return list(dict.fromkeys(items))


def chosen_rows(images: ImageSet, index: str | list[str]) -> np.ndarray:
    """In the order given. `images` have the model's class indices."""
    wanted = _lines(index)
    places = {str(number): row for row, number in enumerate(images.store_rows.tolist())}
    if files := [line["index"] for line in wanted if not line["index"].isdecimal()]:
        places |= _places_of_files(images, files)
    rows = []
    for line in wanted:
        if (row := places.get(line["index"])) is None:
            raise InputError(f"--index: {line['index']} is not among the {len(images):,} images of {images.name}")
        label = int(images.labels[row])
        names = {str(label), *(images.classes or ())[label : label + 1]}
        if "label" in line and not names & {line["label"], line.get("label_name")}:
            raise InputError(
                f"{index} is not about {images.name}, whose image {line['index']} has another label: "
                "give the --dataset and --part that it was made with"
            )
        rows.append(row)
    return np.array(list(dict.fromkeys(rows)))


def chosen_count(index: str | list[str]) -> int:
    return len({line["index"] for line in _lines(index)})


def _lines(index: str | list[str]) -> list[dict[str, str]]:
    return _broken_in(Path(index)) if isinstance(index, str) else [{"index": item} for item in index]


def _places_of_files(images: ImageSet, wanted: list[str]) -> dict[str, int]:
    """A file may be given as results name it, or by any path to it."""
    files = {file: row for row, file in enumerate(images.files) if file}
    places = {}
    for name in wanted:
        parts = Path(os.path.abspath(name) if os.path.exists(name) else name.replace("\\", "/")).parts  # noqa: PTH100, PTH110
        if ends := [end for start in range(len(parts)) if (end := Path(*parts[start:]).as_posix()) in files]:
            places[name] = files[ends[0]]
    return places


def _broken_in(path: Path) -> list[dict[str, str]]:
    """The lines of images that were classified correctly, and are not robust."""
    lines = _json_lines(path) if path.suffix.lower() == ".json" else _csv_lines(path)
    if not all("index" in line for line in lines):
        raise InputError(f"--index: {path} has no column called index, as the table of --per-image has")
    broken = [line for line in lines if line.get("robust", "0") == "0" and _was_correct(line)]
    if not broken:
        raise InputError(f"--index: {path} lists no image that an attack broke")
    return broken


def _was_correct(line: dict[str, str]) -> bool:
    return "prediction" not in line or line["prediction"] == line.get("label")


def _csv_lines(path: Path) -> list[dict[str, str]]:
    header, *rows = [row for _, row in read_table(path)] or [[]]
    return [dict(zip(map(str.lower, header), row + [""] * len(header), strict=False)) for row in rows]


def _json_lines(path: Path) -> list[dict[str, str]]:
    """Of a suite's results, the images that its gates lost."""
    with blaming(f"cannot read {path} as robench's JSON"):
        check_json_limits(path)
        rows = json.loads(path.read_bytes())["results"]
        if all("gates" in row for row in rows):
            rows = [image for row in rows for gate in row["gates"] for image in gate.get("lost") or ()]
        return [{key: str(value) for key, value in row.items()} for row in rows]
