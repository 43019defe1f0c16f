"""A data set in a folder: one subfolder per class, tables or parquet files, in any mixture."""

from collections.abc import Container
from contextlib import suppress
from functools import partial
from pathlib import Path

from robench import progress
from robench.data.images import ImageSet, Parts
from robench.data.labels import labelled
from robench.data.parquet import parquet_parts
from robench.data.parts import FILLERS, Group, is_plain, other_words, part_in, parts_from
from robench.data.pictures import FileStore, entries, files_under, is_picture
from robench.data.tables import TABLE_SUFFIXES, NoLabels, table_groups, table_parts
from robench.errors import InputError

FOLDER_TABLES = ("labels.csv", "metadata.csv")
PREDICTION_WORDS = {"submission", "submissions", "pred", "preds", "prediction", "predictions", "results", "log"}
"""A table with one of these in its name holds no true labels."""
NO_CLASSES = {"unknown", "unlabeled", "unlabelled", *FILLERS} - {"x", "y"}


def folder_parts(folder: Path) -> Parts:
    subfolders = class_names(folder)
    named = {name: part for name in sorted(subfolders) if (part := part_in(name))}
    inside = [group for name, part in named.items() for group in _part_folder(folder / name, part)]
    if _is_divided(subfolders, named, inside):
        return _divided(folder, subfolders, named, inside)
    if groups := _parts_within_classes(folder, subfolders):
        return parts_from(folder, groups)
    by_class = [class_folders(folder, "all", subfolders)] if subfolders else []
    # A single subfolder of images is more likely to be what a table lists than to be a class.
    if len(subfolders) > 1:
        with suppress(InputError):  # class folders need no table, so a stray one is not an error
            listed = [group for group in _listed(folder) if group.part != "all"]
            if len(parts := {group.part for group in listed}) > 1 and "train" in parts:
                return parts_from(folder, listed)
        return parts_from(folder, by_class)
    if files := sorted(file for pattern in ("[!.]*.parquet", "*/[!.]*.parquet") for file in folder.glob(pattern)):
        return parquet_parts(folder, files)
    if listed := _listed(folder):
        return parts_from(folder, listed, _unlabelled_tables(folder, listed))
    if tables := [table for table in _tables(folder) if table.suffix.lower() == ".csv"]:
        return table_parts(tables[0])
    if by_class:
        return parts_from(folder, by_class)
    if any(is_picture(file.name) for file in folder.rglob("[!.]*")):
        raise InputError(f"{folder} has no class folders: make one per class, or give a CSV of file names and labels")
    raise InputError(f"{folder} holds no images")


def _part_folder(folder: Path, part: str) -> list[Group]:
    """Empty if its images have no labels, or only in a table outside it."""
    classes = class_names(folder)
    if len(classes) == 1:
        (only,) = classes
        # As in test/images/ and test/test/.
        if only.lower() in NO_CLASSES or part_in(only) == part:
            inner = _listed(folder, part) or _part_folder(folder / only, part)
            return [group._replace(name=folder.name) for group in inner]
    if classes:
        return [class_folders(folder, part, classes)]
    return [group._replace(name=folder.name) for group in _listed(folder, part)]


def _is_divided(subfolders: set[str], named: dict[str, str], inside: list[Group]) -> bool:
    """Whether the subfolders are parts. A class too may be called train, or test tube."""
    if any(is_plain(group.name) and (group.part != "train" or len(group.classes) > 1) for group in inside):
        return True
    if inside:
        return 2 * len(named) >= len(subfolders)
    if len(set(named.values())) > 1:
        return len(named) == len(subfolders) or 2 * sum(map(is_plain, named)) > len(subfolders)
    return bool(named) and len(named) == len(subfolders) and all(map(is_plain, named))


def _divided(folder: Path, subfolders: set[str], named: dict[str, str], groups: list[Group]) -> Parts:
    labelled = {group.part for group in groups}
    if set(named.values()) - labelled or labelled <= {"train"}:
        groups = groups + _listed(folder, but=labelled)
    if not groups:
        raise InputError(f"{folder} has no class folders: make one per class, or give a CSV of file names and labels")
    labelled = {group.part for group in groups}
    unlabelled = [f"{name}/" for name, part in named.items() if part not in {"train", *labelled}]
    unnamed = [f"{name}/" for name in sorted(subfolders - named.keys())]
    return parts_from(folder, groups, unlabelled, unnamed)


def _parts_within_classes(folder: Path, classes: set[str]) -> list[Group]:
    """As in cat/train/ and cat/test/."""
    parts = set()
    for name in classes:
        for entry in entries(folder / name):
            if entry.is_dir() and (part := part_in(entry.name)) and is_plain(entry.name):
                parts.add(part)
            elif entry.is_dir() or is_picture(entry.name):
                return []
    return [class_folders(folder, part, classes, within_classes=True) for part in sorted(parts)]


def _tables(folder: Path) -> list[Path]:
    """Those named for a part or for labels, or else the only CSV."""
    files = [folder / entry.name for entry in entries(folder) if entry.name.lower().endswith(TABLE_SUFFIXES)]
    files = [file for file in files if not PREDICTION_WORDS & set(other_words(file.stem))]
    named = [file for file in files if part_in(file.stem) or file.name.lower() in FOLDER_TABLES]
    others = [file for file in files if file.suffix.lower() == ".csv" and file not in named]
    only = others if len(others) == 1 and not any(file.name.lower() in FOLDER_TABLES for file in named) else []
    return named + only


def _listed(folder: Path, part: str | None = None, but: Container[str] = ()) -> list[Group]:
    """What the folder's tables list with labels, for any part `but` these."""
    groups = []
    for table in _tables(folder):
        if part_in(table.stem) not in but:
            with suppress(NoLabels):
                groups += table_groups(table, part)
    return [group for group in groups if group.part not in but]


def _unlabelled_tables(folder: Path, listed: list[Group]) -> list[str]:
    known = {None, "train", *(group.part for group in listed)}
    return [
        table.name for table in _tables(folder) if table.suffix.lower() == ".csv" and part_in(table.stem) not in known
    ]


def class_folders(folder: Path, part: str, classes: set[str], within_classes: bool = False) -> Group:
    """`within_classes` says that each class folder has a subfolder for the part."""
    return Group(folder.name, part, classes, partial(_class_folders, folder, part if within_classes else None))


def class_names(folder: Path) -> set[str]:
    """The subfolders with images. If there are any, an empty one is a class too, since it keeps its place in order."""
    subfolders = [entry.name for entry in entries(folder) if entry.is_dir()]
    filled = {name for name in subfolders if any(map(is_picture, files_under(folder / name)))}
    if not filled:
        return set()
    return filled | {name for name in subfolders if name not in filled and not entries(folder / name)}


def _class_folders(folder: Path, part: str | None, classes: set[str]) -> ImageSet:
    files, labels, strays = [], [], []
    for file in files_under(folder):
        label, slash, rest = file.partition("/")
        if part and part_in(rest.partition("/")[0]) != part:
            continue
        if slash and is_picture(file):
            files.append(file)
            labels.append(label)
        else:
            strays.append(file)
    if strays:
        progress.say(f"Left out of {folder}, as not images in a class folder: {len(strays)} (such as {strays[0]}).")
    return labelled(folder.name, FileStore(folder.name, folder, files), len(files), labels, classes)
