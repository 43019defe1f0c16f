"""A CSV of file names and labels."""

import csv
import io
from functools import partial
from pathlib import Path
from unicodedata import normalize

from robench.data.folders import IMAGE_SUFFIXES, entries, is_picture
from robench.data.images import ImageSet, Parts
from robench.data.labels import LABEL_NAMES, find_column, is_number, labelled, part_in
from robench.data.pictures import FileStore
from robench.errors import InputError, blaming

MAX_TABLE_BYTES = 2**28
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
FILE_NAMES = (
    *("file", "file_name", "path", "file_path", "image_path", "image_name"),
    *("image", "img", "image_id", "id", "name"),
)

Line = tuple[int, list[str]]
Listing = list[tuple[int, str, str]]
"""The line number, file and label of each image."""


def read_table(path: Path) -> list[Line]:
    """The rows that are not blank, each with its line number."""
    with blaming(f"cannot read {path} as UTF-8 CSV"):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_TABLE_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        # The mark that most lines have, since a title or a name may hold any of them.
        head = text[:65536].splitlines()
        mark = max(",;\t|", key=lambda mark: sum(mark in line for line in head))
        mark = mark if any(mark in line for line in head) else " "
        reader = csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(number, row) for number, row in lines if any(row)]


def table_parts(tables: dict[str, Path]) -> Parts:
    """`tables` has one table a part, or one for `all`, which a column of its own may divide."""
    listings = {
        part if whole == "all" else whole: (path, listing)
        for whole, path in tables.items()
        for part, listing in _listings(path, divided=whole == "all").items()
    }
    classes = {label for _, listing in listings.values() for *_, label in listing}
    return {part: partial(_listed_images, path, listing, classes) for part, (path, listing) in listings.items()}


def _listings(path: Path, divided: bool) -> dict[str, Listing]:
    lines = read_table(path)
    start, file_column, label_column, part_column = _columns(path, lines)
    part_column = part_column if divided else None
    groups: dict[str, Listing] = {}
    for number, row in lines[start:]:
        file, label, part = (
            row[column] if column is not None and column < len(row) else ""
            for column in (file_column, label_column, part_column)
        )
        if not file or not label:
            raise InputError(f"{path}, line {number}: there is no {'label' if file else 'file name'}")
        if part_column is not None and not part_in(part):
            raise InputError(f"{path}, line {number}: the split {part!r} is not train, val or test")
        groups.setdefault(part_in(part) or "all", []).append(
            (number, file.replace("\\", "/"), normalize("NFKC", label))
        )
    if not groups:
        raise InputError(f"{path} lists no images")
    _require_no_slips(path, {label: number for group in groups.values() for number, _, label in reversed(group)})
    return groups


def _require_no_slips(path: Path, first_lines: dict[str, int]) -> None:
    """A mistyped label would become a class of its own, and shift the others."""
    words = [label for label in first_lines if not is_number(label)]
    if len(words) == 1 and len(first_lines) > 2:
        raise InputError(
            f"{path}, line {first_lines[words[0]]}: the label {words[0]!r} is no number, as the others are"
        )
    spellings: dict[str, str] = {}
    for word in words:
        # Single letters are left alone: in a data set of handwriting, a and A do differ.
        if (other := spellings.setdefault(word.casefold().rstrip("."), word)) != word and len(word) > 1:
            raise InputError(f"{path}, line {first_lines[word]}: the label {word!r} is also spelt {other!r}: use one")


def _columns(path: Path, lines: list[Line]) -> tuple[int, int, int, int | None]:
    """Where the images start, and the columns of their files, labels and parts."""
    first = next((place for place, (_, row) in enumerate(lines) if any(map(is_picture, row))), None)
    for place, (_, header) in enumerate(lines[: 20 if first is None else first]):
        file, label = find_column(header, FILE_NAMES), find_column(header, LABEL_NAMES)
        if first is not None:
            pictures = [column for column, cell in enumerate(lines[first][1]) if is_picture(cell)]
            file = file if file in pictures else pictures[0]
        if file is not None and label is not None and file != label:
            part = find_column(header, ("split", "part", "set", "subset"))
            divides = part is not None and any(part_in(" ".join(row[part : part + 1])) for _, row in lines[place + 1 :])
            return place + 1, file, label, part if divides else None
    if first is not None:
        filled = [column for column, cell in enumerate(lines[first][1]) if cell]
        if len(filled) == 2:
            file, label = sorted(filled, key=lambda column: not is_picture(lines[first][1][column]))
            return min(first, 1), file, label, None
    raise InputError(f"{path} needs a column named file and a column named label")


def _listed_images(path: Path, lines: Listing, classes: set[str]) -> ImageSet:
    folder, suffix = _where(path, lines[0][1])
    files = [file + suffix for _, file, _ in lines]
    for (number, *_), file in zip(lines, files, strict=True):
        if not (folder / file).is_file():
            raise InputError(f"{path}, line {number}: there is no image {folder / file}")
    return labelled(path.name, FileStore(path.name, folder, files), len(files), [line[2] for line in lines], classes)


def _where(path: Path, file: str) -> tuple[Path, str]:
    """The folder that the names are relative to, and the suffix that they leave out, judging by one of them."""
    beside = [Path(entry.path) for entry in entries(path.parent) if entry.is_dir()]
    suffixes = [""] if is_picture(file) else ["", *IMAGE_SUFFIXES, ".JPG", ".JPEG", ".PNG"]
    for folders in ([path.parent], [path.with_suffix("")], beside, [Path.cwd()]):
        found = [(folder, suffix) for folder in folders for suffix in suffixes if (folder / (file + suffix)).is_file()]
        if len({folder for folder, _ in found}) > 1:
            raise InputError(f"{path} lists {file}, which is in both {found[0][0]} and {found[-1][0]}: add the folder")
        if found:
            return found[0]
    return path.parent, ""
