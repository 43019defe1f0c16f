"""A folder with one subfolder a class, perhaps under train/, val/ and test/."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from robench import progress
from robench.data.images import ImageSet, Parts
from robench.data.labels import PART_NAMES, labelled
from robench.data.pictures import FileStore
from robench.errors import blaming

# The last of these cannot be decoded. They are listed so that such an image is named, not passed over as a stray file.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".jp2", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".nef"),
)


def is_picture(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """In order of name, without what operating systems and notebooks leave behind."""
    with blaming(f"cannot read {folder}"), os.scandir(folder) as found:
        visible = [entry for entry in found if entry.name[0] != "." and entry.name not in ("__MACOSX", "__pycache__")]
    return sorted(visible, key=lambda entry: entry.name)


def folder_parts(folder: Path) -> Parts:
    """Empty if there are no class folders. A part without any is unlabelled, as ImageNet's test images are."""
    classes = {path: class_names(path) for path in part_folders(folder).values()}
    paths = {part: path for part, path in part_folders(folder).items() if classes[path]}
    if not paths:
        classes, paths = {folder: class_names(folder)}, {"all": folder}
    names = set().union(*classes.values())
    if all(name.lower() in PART_NAMES for name in names):
        return {}
    return {part: partial(_class_folders, folder.name, path, names) for part, path in paths.items()}


def part_folders(folder: Path) -> dict[str, Path]:
    names = (entry.name for entry in entries(folder) if entry.is_dir())
    return {PART_NAMES[name.lower()]: folder / name for name in names if name.lower() in PART_NAMES}


def class_names(folder: Path) -> set[str]:
    """The subfolders with images. If there are any, an empty one is a class too, since it keeps its place in order."""
    subfolders = [entry.name for entry in entries(folder) if entry.is_dir()]
    filled = {name for name in subfolders if any(map(is_picture, _files(folder / name, "", frozenset())))}
    return filled and filled | {name for name in subfolders if name not in filled and not entries(folder / name)}


def picture_files(folder: Path) -> list[str]:
    """The paths of all the images under `folder`, relative to it."""
    return list(filter(is_picture, _files(folder, "", frozenset())))


def _class_folders(name: str, folder: Path, classes: set[str]) -> ImageSet:
    files, labels, strays = [], [], []
    for file in _files(folder, "", frozenset()):
        label, slash, _ = file.partition("/")
        if slash and is_picture(file):
            files.append(file)
            labels.append(label)
        else:
            strays.append(file)
    if strays:
        progress.say(f"Left out of {folder}, as not images in a class folder: {len(strays)} (such as {strays[0]}).")
    return labelled(name, FileStore(name, folder, files), len(files), labels, classes)


def _files(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    """`above` keeps a link to a parent folder from being followed for ever."""
    if (real := folder.resolve()) in above:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from _files(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name
