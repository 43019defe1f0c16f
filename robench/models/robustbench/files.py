"""Finds an entry's checkpoints on this machine, or downloads them."""

import os
from pathlib import Path

import torch

from robench import progress
from robench.data.published import GOOGLE_DRIVE, PublishedEntry
from robench.errors import InputError
from robench.files import check_writable, home
from robench.models.checkpoints import read_checkpoint
from robench.models.weights import Checkpoint

FOLDER_VARIABLE = "ROBENCH_ROBUSTBENCH_DIR"


def file_names(entry: PublishedEntry) -> list[Path]:
    """Where RobustBench keeps each of `entry.weights`, within its models folder."""
    ends = [f"_m{number}.pt" for number in range(len(entry.weights))] if len(entry.weights) > 1 else [""]
    return [Path(entry.dataset, entry.threat_model, f"{entry.name}.pt{end}") for end in ends]


def published_checkpoint(url: str, name: Path) -> Checkpoint:
    """Already read. The user's own folders come first, and are never written to."""
    for path in _kept_by_robustbench(url, name):
        try:
            checkpoint = _read(path)
        except InputError as error:
            progress.say(f"Skipping a file in RobustBench's folder: {error}.")
        else:
            progress.say(f"Taking the weights in {path}.")
            return checkpoint
    target = home() / "robustbench" / name
    if not target.exists():
        _download(url, target)
    try:
        return _read(target)
    except InputError as error:
        raise InputError(f"{error}. If you delete that file, it is downloaded again from {url}") from error


def _kept_by_robustbench(url: str, name: Path) -> list[Path]:
    folder = Path(os.environ.get(FOLDER_VARIABLE) or "models").expanduser()
    if os.environ.get(FOLDER_VARIABLE) and not folder.is_dir():
        raise InputError(f"{FOLDER_VARIABLE} names {folder}, which is not a folder")
    paths = [folder / name]
    if not url.startswith(GOOGLE_DRIVE):  # RobustBench leaves these downloads to torch.hub
        paths.append(Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2]))
    return [path for path in paths if path.is_file()]


def _read(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path)
    checkpoint.states = read_checkpoint(path)
    return checkpoint


def _download(url: str, target: Path) -> None:
    from filelock import FileLock

    from robench.data.download import fetch

    def fault(file: Path) -> str | None:
        try:
            read_checkpoint(file)
        except InputError as error:
            return f"is unusable ({str(error).replace(str(file), file.name).partition('. ')[0]})"
        return None

    by_hand = f"open {url} in a browser and save the file as {target}"
    with FileLock(check_writable(target.with_name(f".{target.name}.lock"))):
        if not target.exists():  # unless another command fetched it while this one waited
            fetch(target.name, url, target, fault, by_hand)
