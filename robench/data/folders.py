"""A folder with one subfolder per class."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from robench import progress
from robench.data.images import ImageSet
from robench.data.labels import labelled
from robench.data.parts import Group, part_in
from robench.data.pictures import FileStore
from robench.errors import blaming

# The last of these cannot be decoded. They are listed so that such an image is reported, not skipped as a stray file.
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


def class_folders(folder: Path, part: str, classes: set[str], within_classes: bool = False) -> Group:
    """`within_classes` says that each class folder has a subfolder for the part."""
    return Group(folder.name, part, classes, partial(_class_folders, folder, part if within_classes else None))


def class_names(folder: Path) -> set[str]:
    """The subfolders with images. If there are any, an empty one is a class too, since it keeps its place in order."""
    subfolders = [entry.name for entry in entries(folder) if entry.is_dir()]
    filled = {name for name in subfolders if any(map(is_picture, _files(folder / name)))}
    if not filled:
        return set()
    return filled | {name for name in subfolders if name not in filled and not entries(folder / name)}


def picture_files(folder: Path) -> list[str]:
    """The paths of all the images under `folder`, relative to it."""
    return list(filter(is_picture, _files(folder)))


def _class_folders(folder: Path, part: str | None, classes: set[str]) -> ImageSet:
    files, labels, strays = [], [], []
    for file in _files(folder):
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


def _files(folder: Path, prefix: str = "", above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """`above` holds the folders on the way here, so that a link back to one of them is not followed."""
    if (real := folder.resolve()) in above:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from _files(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name
