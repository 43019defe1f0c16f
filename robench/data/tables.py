"""A CSV of file names and labels."""

import csv
import io
from functools import cache, partial
from pathlib import Path
from unicodedata import normalize

from robench.data.images import ImageSet, Parts
from robench.data.labels import LABEL_NAMES, find_column, is_number, labelled
from robench.data.parts import Group, has_unclear_split, part_in, parts_from, parts_in_columns, with_unclear_split
from robench.data.pictures import IMAGE_SUFFIXES, FileStore, entries, is_picture
from robench.errors import InputError, blaming

MAX_TABLE_BYTES = 2**28
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
FILE_NAMES = (
    *("file", "file_name", "path", "file_path", "image_path", "image_name"),
    *("image", "img", "image_id", "id", "name"),
)
PART_COLUMNS = ("split", "part", "set", "subset")

Line = tuple[int, list[str]]
Listing = list[tuple[int, str, str]]
"""The line number, file and label of each image."""


class NoLabels(InputError):
    """A table that is not a list of labelled images."""


def read_table(path: Path) -> list[Line]:
    """The rows that are not blank, each with its line number."""
    with blaming(f"cannot read {path} as UTF-8 CSV"):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_TABLE_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        # The delimiter that most lines have, since a title or a name may hold any of them.
        head = text[:65536].splitlines()
        delimiter = max(",;\t|", key=lambda delimiter: sum(delimiter in line for line in head))
        delimiter = delimiter if any(delimiter in line for line in head) else " "
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(number, row) for number, row in lines if any(row)]


def table_parts(path: Path) -> Parts:
    return parts_from(path, table_groups(path))


def table_groups(path: Path, part: str | None = None) -> list[Group]:
    """Unless `part` is given, a column tells each image's part, else the table's name, else the image's folder."""
    lines = read_table(path)
    start, file_column, label_column = _columns(path, lines)
    header, lines = lines[start - 1][1] if start else [], lines[start:]
    if not lines:
        raise NoLabels(f"{path} lists no images")

    def column(place: int) -> list[str]:
        return [row[place] if place < len(row) else "" for _, row in lines]

    numbers = [number for number, _ in lines]
    files = [file.replace("\\", "/") for file in column(file_column)]
    labels = [normalize("NFKC", label) for label in column(label_column)]
    listing = list(zip(numbers, files, labels, strict=True))
    others = {name: column(place) for place, name in enumerate(header) if place not in (file_column, label_column)}
    stated = [part] * len(lines) if part else _parts_by_column(path, numbers, others)
    parts = stated or _parts_by_place(path, listing)
    unclear = set(parts) == {"all"} and has_unclear_split(others)

    listings: dict[str, Listing] = {}
    for its_part, line in zip(parts, listing, strict=True):
        listings.setdefault(its_part, []).append(line)
    # A competition lists its test images without their labels.
    listings = {name: its for name, its in listings.items() if any(label for *_, label in its)}
    if not listings:
        raise NoLabels(f"{path}, line {numbers[0]}: there is no label")
    kept = sorted(line for its in listings.values() for line in its)
    for number, file, label in kept:
        if not file or not label:
            raise InputError(f"{path}, line {number}: there is no {'label' if file else 'file name'}")
    _require_no_typos(path, {label: number for number, _, label in reversed(kept)})
    return [
        Group(path.name, name, {label for *_, label in its}, partial(_listed_images, path, name, its, unclear))
        for name, its in listings.items()
    ]


def _parts_by_column(path: Path, numbers: list[int], columns: dict[str, list[str]]) -> list[str] | None:
    place = find_column(list(columns), PART_COLUMNS)
    values = [] if place is None else list(columns.values())[place]
    if not any(map(part_in, values)):
        return parts_in_columns(path, columns)
    for number, value in zip(numbers, values, strict=True):
        if not part_in(value):
            raise InputError(f"{path}, line {number}: the split {value!r} is not train, val or test")
    return [str(part_in(value)) for value in values]


def _parts_by_place(path: Path, listing: Listing) -> list[str]:
    """By the table's name, or else by folders such as train/ and test/, if every image lies in one."""
    if part := part_in(path.stem):
        return [part] * len(listing)
    base, _ = _where(path, listing[0][1], "all")

    @cache
    def part_of(folder: str, label: str) -> str:
        place = base / folder
        names = place.relative_to(path.parent).parts if place.is_relative_to(path.parent) else ()
        return next((part for name in names if name != label and (part := part_in(name))), "all")

    parts = [part_of(file.rpartition("/")[0], label) for _, file, label in listing]
    return ["all"] * len(parts) if "all" in parts else parts


def _require_no_typos(path: Path, first_lines: dict[str, int]) -> None:
    """A mistyped label would become a class of its own, and shift the others."""
    words = [label for label in first_lines if not is_number(label)]
    if len(words) == 1 and len(first_lines) > 2:
        raise InputError(
            f"{path}, line {first_lines[words[0]]}: the label {words[0]!r} is not a number, but the others are"
        )
    spellings: dict[str, str] = {}
    for word in words:
        # Single letters are left alone: in a data set of handwriting, a and A do differ.
        if (other := spellings.setdefault(word.casefold().rstrip("."), word)) != word and len(word) > 1:
            raise InputError(f"{path}, line {first_lines[word]}: the label {word!r} is also spelt {other!r}: use one")


def _columns(path: Path, lines: list[Line]) -> tuple[int, int, int]:
    """Where the images start, and the columns of their files and labels."""
    first = next((place for place, (_, row) in enumerate(lines) if any(map(is_picture, row))), None)
    for place, (_, header) in enumerate(lines[: 20 if first is None else first]):
        file, label = find_column(header, FILE_NAMES), find_column(header, LABEL_NAMES)
        if first is not None:
            pictures = [column for column, cell in enumerate(lines[first][1]) if is_picture(cell)]
            file = file if file in pictures else pictures[0]
        if file is not None and label is not None and file != label:
            return place + 1, file, label
    if first is not None:
        filled = [column for column, cell in enumerate(lines[first][1]) if cell]
        if len(filled) == 2:
            file, label = sorted(filled, key=lambda column: not is_picture(lines[first][1][column]))
            return min(first, 1), file, label
    raise NoLabels(f"{path} needs a column named file and a column named label")


def _listed_images(path: Path, part: str, lines: Listing, unclear_split: bool, classes: set[str]) -> ImageSet:
    folder, suffix = _where(path, lines[0][1], part)
    files = [file + suffix for _, file, _ in lines]
    for (number, *_), file in zip(lines, files, strict=True):
        if not (folder / file).is_file():
            raise InputError(f"{path}, line {number}: there is no image {folder / file}")
    images = labelled(path.name, FileStore(path.name, folder, files), len(files), [line[2] for line in lines], classes)
    return with_unclear_split(path, images) if unclear_split else images


def _where(path: Path, file: str, part: str) -> tuple[Path, str]:
    """The folder that the names are relative to, and the suffix that they leave out, judging by one of them."""
    beside = [Path(entry.path) for entry in entries(path.parent) if entry.is_dir()]
    suffixes = [""] if is_picture(file) else ["", *IMAGE_SUFFIXES, ".JPG", ".JPEG", ".PNG"]
    of_part = [folder for folder in beside if part_in(folder.name) == part]
    for folders in ([path.parent], [path.with_suffix("")], of_part, beside, [Path.cwd()]):
        found = [(folder, suffix) for folder in folders for suffix in suffixes if (folder / (file + suffix)).is_file()]
        if len({folder for folder, _ in found}) > 1:
            raise InputError(f"{path} lists {file}, which is in both {found[0][0]} and {found[-1][0]}: add the folder")
        if found:
            return found[0]
    return path.parent, ""
